//! JAX through the plugin, over TLS on loopback: beside TensorFlow's remote eager worker, a Ray actor, a bare stream and
//! the same library in process.

use std::{path::Path, process::Command, time::Duration};

use bytes::Bytes;
use futures_util::future::join_all;
use itertools::iproduct;
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::mpsc,
    time::{Instant, sleep_until},
};
use tonic::transport::{Channel, Endpoint};
use tpud::{
    api::{FLOW_WINDOW_BYTES, LARGEST_FRAME_BYTES},
    client::Identity,
};

use crate::support::{
    CPU_PLUGIN, Python, Server, Team, bare, free_address, installed,
    measure::{brief, in_turns, time_command, timed},
    table,
};

const CONTENDER: [&str; 2] = ["-m", "benchmarks.remote"];
const STEP: Duration = Duration::from_millis(10);

const DEVICES: usize = 4;

fn leasing(address: &str, credentials: &Path, chips: usize) -> Command {
    let mut command = Python::command("peers");
    command.env("TPUD_CHIPS", chips.to_string());
    command.env("TPUD_ADDRESS", address).env("TPUD_IDENTITY", credentials.join("users/alice"));
    command
}

/// Forwards to `target`, with this much added to each round trip.
#[tokio::main(flavor = "current_thread")]
async fn relay(address: String, target: String, round_trip: Duration) {
    async fn forward(mut source: OwnedReadHalf, mut sink: OwnedWriteHalf, delay: Duration) {
        let (sender, mut delayed) = mpsc::unbounded_channel::<(Instant, Vec<u8>)>();
        tokio::spawn(async move {
            while let Some((due, bytes)) = delayed.recv().await {
                sleep_until(due).await;
                sink.write_all(&bytes).await.ok()?;
            }
            Some(())
        });
        let mut bytes = vec![0; 1 << 20];
        while let Ok(count @ 1..) = source.read(&mut bytes).await {
            let _ = sender.send((Instant::now() + delay, bytes[..count].to_vec()));
        }
    }
    let listener = TcpListener::bind(address).await.unwrap();
    loop {
        let ends = [listener.accept().await.unwrap().0, TcpStream::connect(&target).await.unwrap()];
        let [(from_client, to_client), (from_server, to_server)] =
            ends.map(|end| end.set_nodelay(true).map(|()| end.into_split()).unwrap());
        tokio::spawn(forward(from_client, to_server, round_trip / 2));
        tokio::spawn(forward(from_server, to_client, round_trip / 2));
    }
}

async fn bare_stream(server: &Server, credentials: &Path) -> Channel {
    server.unix_channel().await;
    let tls = Identity::load(&credentials.join("users/alice")).unwrap().tls();
    (Endpoint::from_shared(format!("https://{}", server.address)).unwrap().tls_config(tls).unwrap())
        .max_frame_size(LARGEST_FRAME_BYTES)
        .initial_stream_window_size(FLOW_WINDOW_BYTES)
        .initial_connection_window_size(FLOW_WINDOW_BYTES)
        .connect_lazy()
}

async fn bare_transfer(limit: &Channel, way: &str, mib: usize) {
    if way == "up" {
        bare::upload(limit, bare::UPLOAD, vec![Bytes::from(vec![7; 256 << 10]); mib * 4]).await;
    } else {
        bare::download(limit, bare::DOWNLOAD, bare::asking_for(mib << 20)).await;
    }
}

/// Each of `limits` is one client's connection to the bare server.
async fn beside_peers(plugin: &mut Team, limits: &[Channel]) {
    let clients = limits.len();
    let [mut tensorflow, mut ray] =
        ["tensorflow", "ray"].map(|peer| Team::start(clients, Python::alone("peers").args(CONTENDER).arg(peer)));
    table("Work | tpud | TensorFlow | Ray | Against the best peer | Bare stream");
    for (name, work) in [("1,000 dependent eager ops", "chain"), ("One op and its value back", "round_trip")] {
        let [ours, first, second] =
            in_turns(9, async || [plugin.time(work), tensorflow.time(work), ray.time(work)]).await;
        let ratio = first.min(second).div_duration_f64(ours);
        println!("| {name} | {} | {} | {} | {ratio:.1}x | |", brief(ours), brief(first), brief(second));
    }
    let sizes = if clients == 1 { &[256, 2048][..] } else { &[256] };
    for (&mib, way) in iproduct!(sizes, ["up", "down"]) {
        let work = format!("{way} {mib}");
        let [ours, first, second, best] = in_turns(5, async || {
            let best = timed(join_all(limits.iter().map(|limit| bare_transfer(limit, way, mib)))).await;
            // TensorFlow sends an array as one message, which cannot reach 2 GiB.
            let first = if mib < 2048 { tensorflow.time(&work) } else { Duration::MAX };
            [plugin.time(&work), first, ray.time(&work), best]
        })
        .await;
        let rate = |took: Duration| match took {
            Duration::MAX => "cannot".to_owned(),
            _ => format!("{:.0} MiB/s", (clients * mib) as f64 / took.as_secs_f64()),
        };
        let (ratio, share) = (first.min(second).div_duration_f64(ours), best.div_duration_f64(ours) * 100.0);
        let [ours, first, second, best] = [ours, first, second, best].map(rate);
        println!("| {mib} MiB {way} | {ours} | {first} | {second} | {ratio:.1}x | {best}, {share:.0}% |");
    }
}

async fn beside_in_process(name: &str, work: &str, plugin: &mut Team, in_process: &mut Team) {
    let [ours, best] = in_turns(9, async || [plugin.time(work), in_process.time(work)]).await;
    println!("| {name} | {} | {} | {:+.1}% |", brief(ours), brief(best), (ours.div_duration_f64(best) - 1.0) * 100.0);
}

pub async fn run() {
    let folder = TempDir::new().unwrap();
    let (credentials, library) = (folder.path().join("credentials"), installed(CPU_PLUGIN));
    time_command(
        Command::new(env!("CARGO_BIN_EXE_tpud")).arg("credentials").arg(&credentials).args(["--user", "alice"]),
    );
    let daemon = Server::tpud(&format!(
        "--plugin-option cpu_device_count={DEVICES} --library {} --credentials {} --compute-users alice",
        library.display(),
        credentials.display()
    ));
    let limit = Server::bare_with(Some(&credentials));
    daemon.unix_channel().await;
    let far = free_address();
    let (address, target) = (far.clone(), daemon.address.clone());
    std::thread::spawn(|| relay(address, target, Duration::from_millis(20)));

    for clients in [1, DEVICES] {
        println!("\n### Clients at once: {clients}");
        let devices = DEVICES / clients;
        let through =
            |address: &str| Team::start(clients, leasing(address, &credentials, devices).args(CONTENDER).arg("jax"));
        let mut plugin = through(&daemon.address);
        beside_peers(&mut plugin, &join_all((0..clients).map(|_| bare_stream(&limit, &credentials))).await).await;

        table("Work | tpud | In process | More");
        let options = format!(r#"{{"cpu_device_count": {devices}}}"#);
        let mut in_process =
            Team::start(clients, Python::command("peers").args(CONTENDER).arg("jax").arg(&library).arg(options));
        // The width of network whose step, with the cores to itself, is nearest to 10 ms on this machine.
        let widths = (2..=8).map(|blocks| format!("training {}", blocks * 128));
        let training = widths.min_by_key(|work| in_process.time(work).abs_diff(STEP * clients as u32)).unwrap();
        beside_in_process("Training step with a fresh batch", &training, &mut plugin, &mut in_process).await;
        beside_in_process("Step with 1,000 arrays on each device", "many_arrays", &mut plugin, &mut in_process).await;
        drop(plugin);
        beside_in_process("Training step, 20 ms away", &training, &mut through(&far), &mut in_process).await;
    }

    let script = "import time; started = time.perf_counter(); import jax; int(jax.numpy.arange(3).sum()); \
                  print(time.perf_counter() - started)";
    let first_result = |command: &mut Command| Python::start(command.args(["-c", script])).seconds();
    let [ours, best] = in_turns(9, async || {
        [
            first_result(&mut leasing(&daemon.address, &credentials, DEVICES)),
            first_result(&mut Python::command("peers")),
        ]
    })
    .await;
    println!(
        "| `import jax` to the first result | {} | {} | {} |",
        brief(ours),
        brief(best),
        brief(ours.saturating_sub(best))
    );
}
