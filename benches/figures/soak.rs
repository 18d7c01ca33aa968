//! Twenty minutes of mixed work, to show that nothing grows.

use std::{
    io::Write,
    thread,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use tempfile::NamedTempFile;
use tpud::api::v1;

use crate::support::{Python, Server, Team, chips, hour, measure::time_command, table};

const SAMPLES: u32 = 5;
const BETWEEN_SAMPLES: Duration = Duration::from_secs(240);

/// On a connection of its own, as are all its kinds of ending.
async fn round(daemon: &Server, number: usize) {
    let client = daemon.client().await;
    let mut watch = client.inventory().watch_inventory(v1::WatchInventoryRequest {}).await.unwrap();
    watch.get_mut().message().await.unwrap();
    let hold =
        async |count| client.hold(v1::AcquireRequest { wait: hour(), ..chips(count) }.into()).granted().await.unwrap();
    join_all([16, 64, 4, 32, 1, 8].map(hold)).await;

    let brief = Some(tpud::api::duration(Duration::from_millis(5)));
    let hosted = number.is_multiple_of(10);
    client
        .acquire(v1::AcquireRequest { ttl: brief, wait: hour(), hosted, name: number.to_string(), ..chips(2) })
        .await
        .unwrap();
    client.list_leases(v1::ListLeasesRequest::default()).await.unwrap();
    client.acquire(chips(3)).await.unwrap_err();
    client.history(v1::ListHistoryRequest::default(), 20).await.unwrap();
    client.leases().get_usage(v1::GetUsageRequest::default()).await.unwrap();
    if hosted {
        let mut detached = daemon.command("run --chips 1 --detach --time 1m -- echo done");
        detached.env("XDG_STATE_HOME", daemon.folder.path());
        tokio::task::spawn_blocking(move || time_command(&mut detached)).await.unwrap();
        let mut job = daemon.command("run --chips 4 -- cat");
        job.arg(daemon.folder.path().join("state/dev/accel0"));
        tokio::task::spawn_blocking(move || time_command(&mut job)).await.unwrap();
    }
}

/// One JAX program after another, each with a lease of its own. Returns how many there were.
fn train_remotely(address: &str) -> usize {
    let (started, mut programs) = (Instant::now(), 0);
    while started.elapsed() < BETWEEN_SAMPLES {
        let mut command = Python::command("peers");
        command.env("TPUD_CHIPS", "2").env("TPUD_ADDRESS", address).args(["-m", "benchmarks.remote", "jax"]);
        let mut jax = Team::start(1, &mut command);
        for work in ["chain", "training 256", "up 64", "down 64"] {
            jax.time(work);
        }
        programs += 1;
    }
    programs
}

fn footprint(daemon: &Server) -> String {
    let files = daemon.folder.path().join("state").read_dir().unwrap();
    let stored: u64 = files.map(|file| file.unwrap().metadata().unwrap().len()).sum();
    let descriptors = daemon.process().fd_count().unwrap();
    format!("{:.1} MiB, {descriptors} descriptors, {} KiB stored", daemon.private_mib(), stored / 1024)
}

pub async fn run() {
    // A small bound, so that the history is seen to keep to it.
    let mut config = NamedTempFile::new().unwrap();
    writeln!(config, "[limits]\nhistory_mib = 4").unwrap();
    let leasing = Server::tpud(&format!("--simulate v5p-128 --config {}", config.path().display()));
    let computing = Server::cpu_plugin();
    computing.channel().await;

    let (started, mut rounds, mut programs) = (Instant::now(), 0, 0);
    table("Minutes | Leases so far | Their daemon | JAX programs so far | Their daemon");
    for _ in 0..SAMPLES {
        let address = computing.socket();
        let trainer = thread::spawn(move || train_remotely(&address));
        while !trainer.is_finished() {
            round(&leasing, rounds).await;
            rounds += 1;
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        programs += trainer.join().unwrap();
        let (minutes, leases) = (started.elapsed().as_secs() / 60, rounds * 7 + rounds / 5);
        println!("| {minutes} | {leases} | {} | {programs} | {} |", footprint(&leasing), footprint(&computing));
    }
}
