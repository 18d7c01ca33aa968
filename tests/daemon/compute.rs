//! Running programs on the real XLA CPU plugin.

use bytes::Bytes;
use futures_util::{Stream, stream};
use itertools::Itertools;
use serde_json::json;
use tonic::{Code, Status};
use tpud::{
    api::v1::{self, ElementType, argument::Source},
    client::{Client, Identity},
};

use crate::support::*;

pub const ADD: &str = "func.func @main(%a: tensor<2xf32>, %b: tensor<2xf32>) -> tensor<2xf32> {
    %sum = stablehlo.add %a, %b : tensor<2xf32>
    return %sum : tensor<2xf32>
}";

const ENDLESS: &str = "func.func @main(%a: tensor<f32>) -> tensor<f32> {
    %last = stablehlo.while(%x = %a) : tensor<f32>
    cond {
        %go = stablehlo.compare EQ, %x, %x : (tensor<f32>, tensor<f32>) -> tensor<i1>
        stablehlo.return %go : tensor<i1>
    } do {
        %next = stablehlo.cosine %x : tensor<f32>
        stablehlo.return %next : tensor<f32>
    }
    return %last : tensor<f32>
}";

fn array(element: ElementType, dims: &[i64]) -> v1::ArrayType {
    v1::ArrayType { element_type: element.into(), dims: dims.to_vec() }
}

fn pair() -> v1::ArrayType {
    array(ElementType::F32, &[2])
}

fn floats(values: &[f32]) -> Bytes {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

fn inline(array: v1::ArrayType, values: &[f32]) -> v1::Argument {
    v1::Argument { r#type: Some(array), source: Some(Source::Data(floats(values))) }
}

fn by_handle(buffer: &v1::Buffer) -> v1::Argument {
    v1::Argument { r#type: None, source: Some(Source::Handle(buffer.handle.clone())) }
}

#[derive(Clone)]
struct Session {
    client: Client,
    lease_id: String,
}

impl Session {
    async fn new(client: &Client, count: i32) -> Self {
        Self { client: client.clone(), lease_id: client.acquire(hosted(chips(count))).await.unwrap().lease.unwrap().id }
    }

    async fn compile(&self, program: &str, parameters: Vec<v1::ArrayType>) -> Result<v1::CompileResponse, Status> {
        let lease_id = self.lease_id.clone();
        let program = program.to_owned().into();
        let request = v1::CompileRequest { lease_id, program, parameters, ..Default::default() };
        Ok(self.client.contexts().compile(request).await?.into_inner())
    }

    async fn put(
        &self,
        array: v1::ArrayType,
        ordinal: i32,
        pieces: impl Stream<Item = Bytes> + Send + 'static,
    ) -> Result<v1::Buffer, Status> {
        use futures_util::StreamExt;
        let first = v1::PutBufferRequest {
            lease_id: self.lease_id.clone(),
            r#type: Some(array),
            ordinal,
            ..Default::default()
        };
        let pieces =
            stream::iter([first]).chain(pieces.map(|data| v1::PutBufferRequest { data, ..Default::default() }));
        Ok(self.client.contexts().put_buffer(pieces).await?.into_inner().buffer.unwrap())
    }

    async fn get(&self, buffer: &v1::Buffer) -> Result<tonic::Streaming<v1::GetBufferResponse>, Status> {
        let request = v1::GetBufferRequest {
            lease_id: self.lease_id.clone(),
            handle: buffer.handle.clone(),
            secret: String::new(),
        };
        Ok(self.client.contexts().get_buffer(request).await?.into_inner())
    }

    fn call(&self, compiled: &v1::CompileResponse, arguments: Vec<v1::Argument>) -> v1::ExecuteRequest {
        v1::ExecuteRequest {
            lease_id: self.lease_id.clone(),
            executable: compiled.executable.clone(),
            arguments,
            ..Default::default()
        }
    }

    async fn execute(&self, request: v1::ExecuteRequest) -> Result<v1::ExecuteResponse, Status> {
        Ok(self.client.contexts().execute(request).await?.into_inner())
    }

    async fn buffer_count(&self) -> usize {
        let request = v1::ListResourcesRequest { lease_id: self.lease_id.clone(), ..Default::default() };
        let listed = self.client.contexts().list_resources(request).await.unwrap().into_inner();
        listed.resources.iter().filter(|resource| resource.r#type == "buffer").count()
    }

    async fn add(&self) -> Result<(), Status> {
        let add = self.compile(ADD, vec![pair(); 2]).await?;
        let reply =
            self.execute(self.call(&add, vec![inline(pair(), &[1.0, 2.0]), inline(pair(), &[3.0, 4.0])])).await?;
        assert_eq!(reply.results[0].data, Some(floats(&[4.0, 6.0])));
        Ok(())
    }
}

#[tokio::test]
async fn grpcurl_compiles_once_and_runs_a_program() {
    let daemon = Launch::cpu_plugin(2).start().await;
    let call = async |method: &str, request: serde_json::Value| {
        let mut grpcurl = tools::grpcurl();
        grpcurl.args(["-plaintext", "-authority", "localhost", "-d", &request.to_string()]);
        let socket = daemon.socket.to_string().replace("unix:", "unix://");
        finish(grpcurl.args([&socket, &format!("tpud.v1.{method}")])).await.json()
    };
    call("LeaseService/Acquire", json!({"chips": 1, "hosted": true})).await;
    let program = finish(&mut shell(&format!("printf %s '{ADD}' | base64 -w0"))).await.ok();
    let f32x2 = json!({"elementType": "ELEMENT_TYPE_F32", "dims": ["2"]});
    let compile = json!({"lease_id": "1", "program": program.trim(), "parameters": [f32x2, f32x2]});
    let compiled = call("ContextService/Compile", compile.clone()).await;
    assert_eq!((&compiled["results"], &compiled["cached"]), (&json!([f32x2]), &json!(null)));
    assert_eq!(call("ContextService/Compile", compile).await["cached"], true);

    let one_and_two = json!({"type": f32x2, "data": "AACAPwAAAEA="});
    let execute =
        json!({"lease_id": "1", "executable": compiled["executable"], "arguments": [one_and_two, one_and_two]});
    assert_eq!(call("ContextService/Execute", execute).await["results"][0]["data"], "AAAAQAAAgEA=");
}

#[tokio::test]
async fn bad_input_is_refused_before_the_plugin_sees_it_and_harms_nobody() {
    let daemon = Launch::cpu_plugin(4).start().await;
    let (session, other) = (Session::new(&daemon.client, 2).await, Session::new(&daemon.client, 1).await);
    let put =
        async |array, ordinal, bytes: usize| session.put(array, ordinal, stream::iter([vec![0; bytes].into()])).await;
    for (array, ordinal, bytes, saying) in [
        (v1::ArrayType { element_type: 0, ..pair() }, 0, 8, "0 is not an element type"),
        (v1::ArrayType { element_type: 99, ..pair() }, 0, 8, "99 is not an element type"),
        (array(ElementType::F32, &[-2]), 0, 8, "negative"),
        (array(ElementType::F32, &[1 << 40, 0, 1 << 40]), 0, 0, "impossibly large"),
        (pair(), 0, 7, "ended after 7"),
        (pair(), 0, 9, "has more"),
    ] {
        assert_refused(put(array, ordinal, bytes).await, Code::InvalidArgument, saying);
    }
    assert_refused(put(pair(), 2, 8).await, Code::NotFound, "no ordinal 2");
    assert_eq!(session.buffer_count().await, 0);

    for (program, saying) in
        [("", "program is missing"), ("not a program", "error"), (&ADD.replace("main", "other"), "main")]
    {
        assert_refused(session.compile(program, vec![]).await, Code::InvalidArgument, saying);
    }
    let mistaken = vec![pair(), array(ElementType::S32, &[2])];
    assert_refused(session.compile(ADD, mistaken).await, Code::InvalidArgument, "takes (f32[2], f32[2]), but");
    // No field of Compile sets the compile options, which kill the plugin when they are empty.
    let add = session.compile(ADD, vec![pair(); 2]).await.unwrap();
    let integers = put(array(ElementType::S32, &[2]), 0, 8).await.unwrap();
    let elsewhere = put(pair(), 1, 8).await.unwrap();
    let good = || inline(pair(), &[0.0; 2]);
    for (second, saying) in [
        (Some(by_handle(&integers)), "argument 1: it is s32[2], but the program takes f32[2]"),
        (Some(inline(array(ElementType::F32, &[1, 2]), &[0.0; 2])), "it is f32[1,2]"),
        (Some(inline(pair(), &[0.0; 3])), "takes 8 bytes, not 12"),
        (Some(by_handle(&elsewhere)), "is on ordinal 1"),
        (None, "takes 2 arguments, but got 1"),
    ] {
        let request = session.call(&add, [good()].into_iter().chain(second).collect());
        assert_refused(session.execute(request).await, Code::InvalidArgument, saying);
    }

    other.add().await.unwrap();
    assert_refused(other.get(&integers).await, Code::NotFound, "no buffer");
    assert_refused(other.execute(other.call(&add, vec![good(), good()])).await, Code::NotFound, "no executable");
    session.add().await.unwrap();
}

#[tokio::test]
async fn an_option_that_kills_the_plugin_is_a_clear_error() {
    let launch = Launch::new("--plugin-option cpu_device_count=four --library").argument(&tools::cpu_plugin());
    assert_says(&launch.refusal().await, "the driver process was killed by SIGABRT");
    launch.with("--simulate v4-8").start().await.acquire(chips(1)).await;
}

#[tokio::test]
async fn an_endless_or_crashing_program_costs_its_own_lease_and_nothing_else() {
    let daemon = Launch::cpu_plugin(4).start().await;
    let bystander = Session::new(&daemon.client, 1).await;
    let its_driver = daemon.process.children();
    for (ending, saying) in [("release 2", "has ended"), ("revoke 3 --grace 0", "has ended"), ("crash", "SIGSEGV")] {
        let session = Session::new(&daemon.client, 1).await;
        let driver = daemon.process.children().into_iter().find(|pid| !its_driver.contains(pid)).unwrap();
        let scalar = array(ElementType::F32, &[]);
        let endless = session.compile(ENDLESS, vec![scalar.clone()]).await.unwrap();
        let caller = session.clone();
        let request = session.call(&endless, vec![inline(scalar, &[1.0])]);
        let running = tokio::spawn(async move { caller.execute(request).await });
        let spent = || procfs::process::Process::new(driver as i32).unwrap().stat().unwrap().utime;
        let before = spent();
        eventually("it is running", async || (spent() > before + 5).then_some(())).await;
        assert_eq!(session.buffer_count().await, 0, "the lease still answers");
        bystander.add().await.unwrap();

        match ending {
            // Rust's own handler takes the first SIGSEGV that no fault caused.
            "crash" => finish(&mut shell(&format!("while kill -SEGV {driver}; do :; done"))).await.ok(),
            command => daemon.run(command).await.ok(),
        };
        assert_refused(soon(running).await.unwrap(), Code::Aborted, saying);
        daemon.until_map("#...").await;
    }
    bystander.add().await.unwrap();
}

#[tokio::test]
async fn a_gibibyte_goes_up_and_comes_back_intact_through_a_small_daemon() {
    let daemon = Launch::cpu_plugin(1).config("limits.hosted_mib_per_chip = 1100").start().await;
    let session = Session::new(&daemon.client, 1).await;
    let mut noise = vec![0; 2 << 20];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    let noise = Bytes::from(noise);
    let piece = move |number: usize| noise.slice(number * 1001..).slice(..1 << 20);
    let buffer =
        session.put(array(ElementType::U8, &[1 << 30]), 0, stream::iter((0..1024).map(piece.clone()))).await.unwrap();

    let mut replies = session.get(&buffer).await.unwrap();
    let mut offset = 0;
    while let Some(reply) = replies.message().await.unwrap() {
        assert!(piece(offset >> 20)[offset % (1 << 20)..].starts_with(&reply.data), "damaged at {offset}");
        offset += reply.data.len();
    }
    assert_eq!(offset, 1 << 30);
    let peak_kib = procfs::process::Process::new(daemon.process.pid as i32).unwrap().status().unwrap().vmhwm.unwrap();
    assert!(peak_kib < 128 << 10, "{peak_kib} KiB");
}

#[tokio::test]
async fn a_lease_has_a_memory_limit_for_buffers_results_and_working_memory() {
    let daemon = Launch::cpu_plugin(2).config("limits.hosted_mib_per_chip = 8").start().await;
    let (session, bystander) = (Session::new(&daemon.client, 1).await, Session::new(&daemon.client, 1).await);
    let five_mib = || session.put(array(ElementType::U8, &[5 << 20]), 0, stream::iter([vec![0; 5 << 20].into()]));
    let buffer = five_mib().await.unwrap();
    assert_refused(five_mib().await, Code::ResourceExhausted, "limit of 8 MiB");
    let iota = "func.func @main() -> tensor<1000000xf32> {
        %all = stablehlo.iota dim = 0 : tensor<1000000xf32>
        return %all : tensor<1000000xf32>
    }";
    let request = session.call(&session.compile(iota, vec![]).await.unwrap(), vec![]);
    assert_refused(session.execute(request.clone()).await, Code::ResourceExhausted, "limit of 8 MiB");
    session.execute(v1::ExecuteRequest { delete: vec![buffer.handle], ..request }).await.unwrap();

    // Its product takes 1 TB, and only a sum of that is returned.
    let greedy = "func.func @main(%a: tensor<500000x2xf32>) -> tensor<f32> {
        %product = stablehlo.dot_general %a, %a, contracting_dims = [1] x [1]
            : (tensor<500000x2xf32>, tensor<500000x2xf32>) -> tensor<500000x500000xf32>
        %sum = stablehlo.dot_general %product, %product, contracting_dims = [0, 1] x [0, 1]
            : (tensor<500000x500000xf32>, tensor<500000x500000xf32>) -> tensor<f32>
        return %sum : tensor<f32>
    }";
    let tall = array(ElementType::F32, &[500_000, 2]);
    let compiled = session.compile(greedy, vec![tall.clone()]).await.unwrap();
    let refusal =
        session.execute(session.call(&compiled, vec![inline(tall, &vec![0.0; 1_000_000])])).await.unwrap_err();
    assert_says(refusal.message(), "Out of memory");
    bystander.add().await.unwrap();
}

#[tokio::test]
async fn a_repeated_request_id_runs_nothing_again() {
    let daemon = Launch::cpu_plugin(1).start().await;
    let session = Session::new(&daemon.client, 1).await;
    let donating = ADD.replace("%a: tensor<2xf32>", "%a: tensor<2xf32> {tf.aliasing_output = 0 : i32}");
    let add = session.compile(&donating, vec![pair(); 2]).await.unwrap();
    let first = session.put(pair(), 0, stream::iter([floats(&[1.0]), floats(&[2.0])])).await.unwrap();
    let request = session.call(&add, vec![by_handle(&first), inline(pair(), &[1.0; 2])]);

    let with_id = v1::ExecuteRequest { request_id: "step 1".into(), ..request.clone() };
    let reply = session.execute(with_id.clone()).await.unwrap();
    assert_eq!((&reply.donated, &reply.results[0].data), (&vec![first.handle], &Some(floats(&[2.0, 3.0]))));
    assert_eq!((session.execute(with_id).await.unwrap(), session.buffer_count().await), (reply, 1));
    assert_refused(session.execute(request).await, Code::NotFound, "donated");
}

#[tokio::test]
async fn only_an_owner_who_is_allowed_may_run_programs() {
    let launch = Launch::cpu_plugin(4).with("--credentials $DIR/keys --compute-users alice,carol");
    finish(&mut tpud(launch.expand("credentials $DIR/keys --user alice,bob,carol,dan:admin").split(' '))).await.ok();
    let daemon = launch.start().await;
    let as_user = async |name: &str| {
        let identity = Identity::load(&launch.path(&format!("keys/users/{name}"))).unwrap();
        Client::connect(daemon.tcp.parse().unwrap(), Some(identity)).await.unwrap()
    };
    let alices = Session::new(&as_user("alice").await, 1).await;
    alices.add().await.unwrap();
    Session::new(&as_user("dan").await, 1).await.add().await.unwrap();
    assert_refused(Session::new(&as_user("bob").await, 1).await.add().await, Code::PermissionDenied, "--compute-users");
    for (name, saying) in [("carol", "belongs to alice"), ("dan", "only alice")] {
        let theirs = Session { client: as_user(name).await, ..alices.clone() };
        assert_refused(theirs.add().await, Code::PermissionDenied, saying);
    }

    let open = Launch::cpu_plugin(1).with("--compute-users *").start().await;
    assert_refused(
        Session::new(&open.anonymous().await, 1).await.add().await,
        Code::PermissionDenied,
        "needs an identity",
    );
}

#[tokio::test]
async fn a_platform_that_cannot_compute_names_one_that_can() {
    for (launch, saying) in [
        (Launch::new("--simulate v4-8"), "XLA's CPU plugin"),
        (Launch::standin("legacy.c"), "a PJRT library can"),
        (Launch::cpu_plugin(1).with("--simulate v4-8 --platform simulator"), "--platform cpu"),
        (Launch::standin("pjrt.c"), "lacks the function PJRT_Client_Compile"),
    ] {
        let daemon = launch.start().await;
        assert_refused(Session::new(&daemon.client, 1).await.add().await, Code::Unimplemented, saying);
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn the_driver_has_none_of_the_daemons_capabilities_secrets_or_descriptors() {
    let launch = Launch::cpu_plugin(1).env("TPUD_SECRET", "hush").env("NOTIFY_SOCKET", "$DIR/hush");
    let daemon = launch.start_as(launch.command_in("--", "exec 9<$DIR/root")).await;
    Session::new(&daemon.client, 1).await.add().await.unwrap();
    let driver = procfs::process::Process::new(daemon.process.children()[0] as i32).unwrap();
    for status in driver.tasks().unwrap().filter_map(|task| task.ok()?.status().ok()) {
        assert_eq!((status.capeff, status.capprm, status.capamb, status.nonewprivs), (0, 0, Some(0), Some(1)));
    }
    assert!(!format!("{:?}", driver.environ().unwrap()).contains("hush"));
    // Its control socket twice, its output twice, and one lane.
    let descriptors = || driver.fd().unwrap().flatten().map(|open| format!("{:?}", open.target)).collect_vec();
    eventually("the lane that opened it has closed", async || (descriptors().len() <= 5).then_some(())).await;
    assert!(descriptors().iter().all(|target| target.starts_with("Socket") || target.starts_with("Pipe")));
}
