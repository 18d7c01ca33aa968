//! Hosted leases on the real XLA CPU plugin, over the Unix socket: beside bare tonic, and beside the plugin in process.

use std::time::Duration;

use bytes::Bytes;
use itertools::Itertools;
use prost::Message;
use tonic::transport::Channel;
use tpud::api::v1::{
    self, argument::Source, context_service_client::ContextServiceClient, lease_service_client::LeaseServiceClient,
};

use crate::{
    backend::{self, Buffer, Executable, Launch, LibrarySource, Place},
    support::{
        CPU_PLUGIN, Python, Server, bare, chips, installed,
        measure::{brief, in_turns, repeat, time_command, timed},
        table,
    },
};

const NEGATE: &str = "func.func @main(%a: tensor<f32>) -> tensor<f32> {
    %b = stablehlo.negate %a : tensor<f32>
    return %b : tensor<f32>
}";

fn floats(dims: &[i64]) -> v1::ArrayType {
    v1::ArrayType { element_type: v1::ElementType::F32.into(), dims: dims.to_vec() }
}

fn filled(array: &v1::ArrayType) -> Bytes {
    0.001f32.to_le_bytes().repeat(array.byte_size().unwrap() / 4).into()
}

fn inline(array: &v1::ArrayType) -> v1::Argument {
    v1::Argument { r#type: Some(array.clone()), source: Some(Source::Data(filled(array))) }
}

struct Hosted {
    channel: Channel,
    lease_id: String,
}

impl Hosted {
    async fn new(channel: Channel) -> Self {
        let reply =
            LeaseServiceClient::new(channel.clone()).acquire(v1::AcquireRequest { hosted: true, ..chips(1) }).await;
        Self { channel, lease_id: reply.unwrap().into_inner().lease.unwrap().id }
    }

    async fn release(self) {
        let request = v1::ReleaseRequest { lease_id: self.lease_id, ..Default::default() };
        LeaseServiceClient::new(self.channel).release(request).await.unwrap();
    }

    fn contexts(&self) -> ContextServiceClient<Channel> {
        ContextServiceClient::new(self.channel.clone())
    }

    /// A call with every argument inline.
    async fn compile(&self, program: &str, parameters: &[v1::ArrayType]) -> v1::ExecuteRequest {
        let (lease_id, program) = (self.lease_id.clone(), program.to_owned().into());
        let request = v1::CompileRequest {
            lease_id: lease_id.clone(),
            program,
            parameters: parameters.to_vec(),
            ..Default::default()
        };
        let executable = self.contexts().compile(request).await.unwrap().into_inner().executable;
        v1::ExecuteRequest {
            lease_id,
            executable,
            arguments: parameters.iter().map(inline).collect(),
            ..Default::default()
        }
    }

    /// Makes `request` the next step: all results but the last become its first arguments.
    async fn step(&self, request: &mut v1::ExecuteRequest) {
        let mut results = self.contexts().execute(request.clone()).await.unwrap().into_inner().results;
        request.delete = vec![results.pop().unwrap().handle];
        for (argument, result) in request.arguments.iter_mut().zip(results) {
            *argument = v1::Argument { r#type: None, source: Some(Source::Handle(result.handle)) };
        }
    }
}

async fn trivial(hosted: &Hosted, limit: &Channel) {
    let mut request = hosted.compile(NEGATE, &[floats(&[])]).await;
    let [ours, best] = in_turns(7, async || {
        let ours = repeat(2000, async || timed(hosted.step(&mut request)).await).await;
        let best = repeat(2000, async || timed(bare::call(limit, bare::CALL, bare::asking_for(24))).await).await;
        [ours.p50(), best.p50()]
    })
    .await;
    println!(
        "| Trivial Execute | {} | bare tonic call, {} | {:.2}x the time |",
        brief(ours),
        brief(best),
        ours.div_duration_f64(best)
    );
}

async fn housekeeping(hosted: &Hosted) {
    let mut serial = 0;
    let fresh = async || {
        serial += 1;
        timed(hosted.compile(&format!("{NEGATE} // {serial}"), &[floats(&[])])).await
    };
    let fresh = repeat(15, fresh).await;
    let cached = repeat(300, async || timed(hosted.compile(NEGATE, &[floats(&[])])).await).await;
    println!("| Trivial Compile | {fresh} | | |\n| The same, cached | {cached} | | |");

    let request = hosted.compile(NEGATE, &[floats(&[])]).await;
    let delete = async || {
        let results = hosted.contexts().execute(request.clone()).await.unwrap().into_inner().results;
        let handles = results.into_iter().map(|result| result.handle).collect();
        let request = v1::DeleteResourcesRequest { lease_id: hosted.lease_id.clone(), handles, secret: String::new() };
        timed(async { hosted.contexts().delete_resources(request).await.unwrap() }).await
    };
    println!("| DeleteResources | {} | | |", repeat(300, delete).await);
}

async fn transfers(hosted: &Hosted, limit: &Channel, mib: usize) {
    let (lease_id, array) = (hosted.lease_id.clone(), floats(&[mib as i64, 1 << 18]));
    let first = v1::PutBufferRequest { lease_id: lease_id.clone(), r#type: Some(array), ..Default::default() };
    let piece =
        Bytes::from(v1::PutBufferRequest { data: vec![7; 1 << 20].into(), ..Default::default() }.encode_to_vec());
    let pieces = [first.encode_to_vec().into()].into_iter().chain(vec![piece; mib]).collect_vec();
    let [put, up, get, down] = in_turns(9, async || {
        let mut handle = String::new();
        let put = timed(async {
            let reply = bare::upload(&hosted.channel, "/tpud.v1.ContextService/PutBuffer", pieces.clone()).await;
            handle = v1::PutBufferResponse::decode(reply).unwrap().buffer.unwrap().handle;
        });
        let (put, up) = (put.await, timed(bare::upload(limit, bare::UPLOAD, pieces.clone())).await);
        let asked = v1::GetBufferRequest { lease_id: lease_id.clone(), handle: handle.clone(), secret: String::new() };
        let get =
            timed(bare::download(&hosted.channel, "/tpud.v1.ContextService/GetBuffer", asked.encode_to_vec().into()))
                .await;
        let down = timed(bare::download(limit, bare::DOWNLOAD, bare::asking_for(mib << 20))).await;
        let request =
            v1::DeleteResourcesRequest { lease_id: lease_id.clone(), handles: vec![handle], secret: String::new() };
        hosted.contexts().delete_resources(request).await.unwrap();
        [put, up, get, down]
    })
    .await;
    let rate = |took: Duration| mib as f64 / 1024.0 / took.as_secs_f64();
    for (name, ours, best) in [("PutBuffer", rate(put), rate(up)), ("GetBuffer", rate(get), rate(down))] {
        println!(
            "| {name}, {mib} MiB | {ours:.2} GiB/s | bare tonic stream, {best:.2} GiB/s | {:.0}% |",
            ours / best * 100.0
        );
    }
}

async fn training(hosted: &Hosted, python: &mut Python, program: &str) {
    let parameters =
        [&[896][..], &[256, 896], &[896], &[896, 896], &[1], &[896, 1], &[256, 256], &[256, 1]].map(floats);
    let mut request = hosted.compile(program, &parameters).await;

    let source = LibrarySource {
        path: Some(installed(CPU_PLUGIN)),
        abi: None,
        options: vec!["cpu_device_count=2".parse().unwrap()],
    };
    let client = backend::load(&backend::Source::Library(source)).unwrap().client().unwrap();
    let executable = Executable::compile_replicated(&client, program.as_bytes(), parameters.len(), &[]).unwrap();
    let (data, upload) = (parameters.each_ref().map(filled), |array, data: &[u8]| {
        Buffer::copied(&client, Place::Device(0), array, data).unwrap()
    });
    let mut layers = (0..6).map(|number| upload(&parameters[number], &data[number])).collect_vec();
    let mut in_process = async || {
        layers.extend((6..8).map(|number| upload(&parameters[number], &data[number])));
        let arguments = layers.iter().collect_vec();
        let launch = Launch { device: Some(0), device_count: 1, arguments: &arguments, ..Launch::default() };
        layers = executable.launch(&launch).unwrap().0;
        layers.pop().unwrap().read_into(0, &mut [0; 4]).unwrap();
    };

    let [best, rust, jit] = in_turns(15, async || {
        let best = repeat(20, async || timed(in_process()).await).await;
        [best.p50(), repeat(20, async || timed(hosted.step(&mut request)).await).await.p50(), python.time("step")]
    })
    .await;
    for (name, ours) in [("gRPC", rust), ("Python", jit)] {
        let more = (ours.div_duration_f64(best) - 1.0) * 100.0;
        println!(
            "| Training step with a 257 KiB batch, {name} | {} | in process, {} | {more:+.1}% |",
            brief(ours),
            brief(best)
        );
    }
}

pub async fn run() {
    let (daemon, limit) = (Server::cpu_plugin(), Server::bare());
    let (channel, limit) = (daemon.unix_channel().await, limit.unix_channel().await);
    table("Work | tpud | Beside | Ratio");
    let lives = repeat(15, async || timed(async { Hosted::new(channel.clone()).await.release().await }).await);
    println!("| Hosted lease, acquired and released | {} | | |", lives.await);

    println!("| `tpud probe` | {} | | |", repeat(7, async || time_command(&mut daemon.command("probe"))).await);

    let hosted = Hosted::new(channel).await;
    trivial(&hosted, &limit).await;
    housekeeping(&hosted).await;
    for mib in [4, 64, 512] {
        transfers(&hosted, &limit, mib).await;
    }
    let mut python = Python::start(Python::command("venv").args(["-m", "benchmarks.client", &daemon.socket()]));
    let program = python.line();
    training(&hosted, &mut python, &program).await;
    hosted.release().await;

    table("From Python | Median time");
    for (work, name) in [
        ("poll", "Unchanged `inventory()`"),
        ("acquire", "`acquire` and release"),
        ("history", "`history` of 100 leases"),
        ("usage", "`usage`"),
        ("trivial", "Trivial `jit` call"),
        ("put", "`put`, 256 MiB"),
        ("get", "`numpy.asarray`, 256 MiB"),
    ] {
        println!("| {name} | {} |", brief(python.time(work)));
    }
}
