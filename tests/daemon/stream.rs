//! The plugin's stream, from clients that are not the plugin.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::{StreamExt, stream};
use prost::Message;
use tonic::{Code, Status, Streaming};
use tpud::{
    api::{
        frame,
        stream::{command::Kind, *},
        v1,
    },
    client::Client,
};

use crate::{compute::ADD, support::*};

/// One replica and one partition, for any device.
const PORTABLE: &[u8] = &[0x1a, 4, 0x20, 1, 0x28, 1, 0x20, 1];
const PROGRAM: u64 = 2;

struct Attached {
    requests: tokio::sync::mpsc::UnboundedSender<AttachRequest>,
    responses: Streaming<AttachResponse>,
    sent: u64,
    unread: BytesMut,
}

impl Attached {
    async fn new(client: &Client, lease: &v1::Lease, client_id: &str) -> Result<Self, Status> {
        let (requests, mut queued) = tokio::sync::mpsc::unbounded_channel();
        let lease_id = lease.id.clone();
        let pipe = PipeKind::Commands.into();
        let opening = AttachRequest { lease_id, client_id: client_id.into(), pipe, ..Default::default() };
        let outbound = stream::iter([opening]).chain(stream::poll_fn(move |context| queued.poll_recv(context)));
        Ok(Self {
            requests,
            responses: client.streams().attach(outbound).await?.into_inner(),
            sent: 0,
            unread: BytesMut::new(),
        })
    }

    fn send_segment(&self, segment: Segment) {
        let _ = self.requests.send(AttachRequest { segment: Some(segment), ..Default::default() });
    }

    fn send(&mut self, data: impl Into<Bytes>) {
        let offset = self.sent;
        let data = data.into();
        self.sent += data.len() as u64;
        self.send_segment(Segment { offset, data, acknowledged: 0 });
    }

    /// Skips other replies, but for one that ends the stream. Returns it with the bytes that came for it.
    async fn reply_to(&mut self, id: u64) -> Result<(Reply, Vec<u8>), Status> {
        let mut data = Vec::new();
        loop {
            let header = self.take(5).await?;
            let reply = Reply::decode(self.take(u32::from_be_bytes(header[1..].try_into().unwrap())).await?).unwrap();
            let piece = self.take(reply.data_bytes).await?;
            match reply.id {
                same if same == id && !piece.is_empty() => data.extend(piece),
                last if last == id || last == 0 => return Ok((reply, data)),
                _ => {}
            }
        }
    }

    async fn take(&mut self, count: u32) -> Result<Bytes, Status> {
        while self.unread.len() < count as usize {
            self.unread.extend(self.responses.message().await?.unwrap().segment.unwrap().data);
        }
        Ok(self.unread.split_to(count as usize).freeze())
    }

    /// Greets, and compiles [`ADD`] as [`PROGRAM`].
    async fn prepare(&mut self) {
        self.send(frame(&command(1, Kind::Hello(Hello {}))));
        let compile = Compile { code: ADD.into(), format: "mlir".into(), options: PORTABLE.into() };
        self.send(frame(&command(PROGRAM, Kind::Compile(compile))));
        assert!(matches!(self.reply_to(PROGRAM).await.unwrap().0.kind, Some(reply::Kind::Program(_))));
    }
}

fn command(id: u64, kind: Kind) -> Command {
    Command { id, kind: Some(kind), ..Command::default() }
}

/// Doubles a pair of numbers, and ends with the download `base + 9`. Each number in it goes through `vary`.
fn doubling(base: u64, mut vary: impl FnMut(u64) -> u64) -> Vec<u8> {
    let pair = v1::ArrayType { element_type: vary(11) as i32, dims: vec![vary(2) as i64] };
    let upload = command(vary(base), Kind::Upload(Upload { r#type: Some(pair.clone()), memory: vary(0) as u32 }));
    let execute = Execute {
        program: vary(PROGRAM),
        arguments: vec![vary(base), vary(base + 1)],
        device: Some(vary(0) as u32),
        non_donatable: vec![vary(0) as i64],
        ..Execute::default()
    };
    let download = Download { buffer: vary(base + 3), minor_to_major: vec![vary(0) as i64], bytes: vary(8) };
    let rest = [
        command(vary(base + 1), Kind::Copy(Copy { buffer: vary(base), memory: vary(0) as u32 })),
        command(vary(base + 2), Kind::Execute(execute)),
        command(base + 4, Kind::AwaitBuffer(vary(base + 3))),
        command(base + 5, Kind::CostAnalysis(vary(PROGRAM))),
        command(base + 6, Kind::MemoryStats(vary(0) as u32)),
        command(base + 7, Kind::DefaultLayout(pair)),
        Command { deletes: vec![vary(base), vary(base + 1)], ..command(base + 9, Kind::Download(download)) },
    ];
    let mut bytes = frame(&Command { data_bytes: vary(8) as u32, ..upload }).to_vec();
    bytes.extend([1f32, 2.0].map(f32::to_le_bytes).concat());
    bytes.extend(rest.iter().flat_map(frame));
    bytes
}

async fn assert_computes(attached: &mut Attached, base: u64) {
    attached.send(doubling(base, |number| number));
    assert_eq!(attached.reply_to(base + 9).await.unwrap().1, [2f32, 4.0].map(f32::to_le_bytes).concat());
}

#[tokio::test]
async fn a_fuzzed_stream_costs_its_own_lease_alone() {
    let rounds: u64 = std::env::var("TPUD_FUZZ_ROUNDS").map_or(40, |rounds| rounds.parse().unwrap());
    let daemon = Launch::cpu_plugin(2).start().await;
    let mut bystander = Attached::new(&daemon.client, &daemon.acquire(hosted(chips(1))).await, "a").await.unwrap();
    bystander.prepare().await;
    let mut random = fastrand::Rng::with_seed(12);
    let mut survived = 0;
    for round in 1..=rounds {
        let lease = daemon.acquire(hosted(chips(1))).await;
        let mut victim = Attached::new(&daemon.client, &lease, "b").await.unwrap();
        victim.prepare().await;
        for base in (10..).step_by(10).take(50) {
            let wild = [0, 1, 3, 23, base + 3, 1 << 31, 1 << 40, u64::MAX];
            let mut bytes =
                doubling(base, |number| if random.u8(..16) == 0 { random.choice(wild).unwrap() } else { number });
            if round % 2 == 0 {
                let place = random.usize(..bytes.len());
                bytes[place] = random.u8(..);
            }
            victim.send(bytes);
            victim.send(frame(&command(base + 8, Kind::Hello(Hello {}))));
            // It may rightly be waiting for bytes that have been announced.
            match tokio::time::timeout(Duration::from_millis(300), victim.reply_to(base + 8)).await {
                Ok(Ok((reply, _))) if reply.id != 0 => survived += 1,
                Ok(Ok(_)) | Err(_) => break,
                Ok(Err(status)) => {
                    assert!(!status.message().contains("panicked"), "{status}");
                    break;
                }
            }
        }
        assert_computes(&mut bystander, round * 10).await;
        let _ = daemon.client.release(&lease.id, "").await;
        daemon.until_map("#.").await;
    }
    assert!(survived > rounds / 4, "the fuzzer never gets past the decoder");
}

#[tokio::test]
async fn segments_out_of_turn_and_strangers_are_refused() {
    let daemon = Launch::cpu_plugin(4).start().await;
    for segment in
        [Segment { offset: 1, data: "x".into(), acknowledged: 0 }, Segment { acknowledged: 1, ..Segment::default() }]
    {
        let lease = daemon.acquire(hosted(chips(1))).await;
        let mut attached = Attached::new(&daemon.client, &lease, "a").await.unwrap();
        attached.send_segment(segment);
        assert_refused(attached.reply_to(1).await, Code::InvalidArgument, "out of turn");
    }

    let lease = daemon.acquire(hosted(chips(1))).await;
    let mut attached = Attached::new(&daemon.client, &lease, "a").await.unwrap();
    let second = Attached::new(&daemon.client, &lease, "b").await;
    assert_refused(second.map(drop), Code::FailedPrecondition, "another process");
    let anonymous = Attached::new(&daemon.anonymous().await, &lease, "a").await;
    assert_refused(anonymous.map(drop), Code::PermissionDenied, "needs an identity");

    // For one replica on device 0, which is another lease's.
    let options = Bytes::from_static(&[0x1a, 15, 0x20, 1, 0x28, 1, 0x4a, 9, 8, 1, 0x10, 1, 0x1a, 3, 0x0a, 1, 0]);
    attached.send(frame(&command(1, Kind::Compile(Compile { code: ADD.into(), format: "mlir".into(), options }))));
    assert_says(&format!("{:?}", attached.reply_to(1).await.unwrap()), "not this lease's");
}

#[tokio::test]
async fn a_program_that_is_deleted_while_it_compiles_is_not_kept() {
    let daemon = Launch::cpu_plugin(1).start().await;
    let lease = daemon.acquire(v1::AcquireRequest { hosted: true, ..chips(1) }).await;
    let mut stream = Attached::new(&daemon.client, &lease, "a").await.unwrap();
    let compile = Compile { code: ADD.into(), format: "mlir".into(), options: PORTABLE.into() };
    let delete = Command { deletes: vec![PROGRAM], ..Command::default() };
    stream.send([frame(&command(PROGRAM, Kind::Compile(compile))), frame(&delete)].concat());
    stream.reply_to(PROGRAM).await.unwrap();
    stream.send(frame(&command(3, Kind::Serialize(PROGRAM))));
    assert_says(&format!("{:?}", stream.reply_to(3).await), "there is no program 2");
}
