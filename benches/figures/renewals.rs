//! Renewals while a hosted lease moves bulk data through the same daemon.

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use bytes::Bytes;
use prost::Message;
use tokio::time::{MissedTickBehavior, interval};
use tonic::transport::Channel;
use tpud::{api::v1, client::Client};

use crate::support::{
    Server, bare, chips,
    measure::{Times, timed},
    table,
};

const LENGTH: Duration = Duration::from_secs(15);
const BUFFER_MIB: usize = 64;
const RENEW_EVERY: Duration = Duration::from_millis(2);

/// Puts, gets and deletes buffers at up to 1 GiB a second, and returns the GiB a second that it has reached.
#[tokio::main(flavor = "current_thread")]
async fn move_data(daemon: &Server) -> f64 {
    let channel = daemon.unix_channel().await;
    let client = Client::connect(daemon.socket().parse().unwrap(), None).await.unwrap();
    let hosted = client.acquire(v1::AcquireRequest { hosted: true, ..chips(1) }).await.unwrap();
    let (lease_id, secret) = (hosted.lease.unwrap().id, hosted.secret);
    let array = v1::ArrayType { element_type: v1::ElementType::U8.into(), dims: vec![(BUFFER_MIB << 20) as i64] };
    let first = v1::PutBufferRequest {
        lease_id: lease_id.clone(),
        secret: secret.clone(),
        r#type: Some(array),
        ..Default::default()
    };
    let piece = v1::PutBufferRequest { data: vec![7; 1 << 20].into(), ..Default::default() };
    let mut pieces = vec![Bytes::from(first.encode_to_vec())];
    pieces.extend(vec![Bytes::from(piece.encode_to_vec()); BUFFER_MIB]);

    let gib_a_round = 2.0 * BUFFER_MIB as f64 / 1024.0;
    let mut pace = interval(Duration::from_secs_f64(gib_a_round));
    let (started, mut moved_gib) = (Instant::now(), 0.0);
    while started.elapsed() < LENGTH {
        pace.tick().await;
        let put = bare::upload(&channel, "/tpud.v1.ContextService/PutBuffer", pieces.clone()).await;
        let handle = v1::PutBufferResponse::decode(put).unwrap().buffer.unwrap().handle;
        let get = v1::GetBufferRequest { lease_id: lease_id.clone(), secret: secret.clone(), handle: handle.clone() };
        bare::download(&channel, "/tpud.v1.ContextService/GetBuffer", get.encode_to_vec().into()).await;
        let delete =
            v1::DeleteResourcesRequest { lease_id: lease_id.clone(), secret: secret.clone(), handles: vec![handle] };
        client.contexts().delete_resources(delete).await.unwrap();
        moved_gib += gib_a_round;
    }
    moved_gib / started.elapsed().as_secs_f64()
}

async fn time_calls(channel: Channel, path: &'static str, request: Bytes, goes_on: impl Fn() -> bool) -> Times {
    let (mut pace, mut times) = (interval(RENEW_EVERY), Vec::new());
    pace.set_missed_tick_behavior(MissedTickBehavior::Delay);
    while goes_on() {
        pace.tick().await;
        times.push(timed(bare::call(&channel, path, request.clone())).await);
    }
    times.into_iter().collect()
}

pub async fn run() {
    let (daemon, idle) = (Arc::new(Server::cpu_plugin()), Server::bare());
    let held = daemon.client().await.acquire(chips(1)).await.unwrap();
    let renewal = v1::RenewRequest { lease_id: held.lease.unwrap().id, secret: held.secret, ttl: None };
    let (ours, theirs) = (daemon.channel().await, idle.channel().await);
    let mover = thread::spawn({
        let daemon = daemon.clone();
        move || move_data(&daemon)
    });
    // The bare server moves nothing, so its calls show what the busy cores alone cost.
    let (renewals, bare_calls) = tokio::join!(
        time_calls(ours, "/tpud.v1.LeaseService/Renew", renewal.encode_to_vec().into(), || !mover.is_finished()),
        time_calls(theirs, bare::CALL, bare::asking_for(8), || !mover.is_finished()),
    );
    table("Moved through the daemon | `Renew` | A call to an idle bare server");
    println!("| {:.2} GiB/s | {renewals} | {bare_calls} |", mover.join().unwrap());
}
