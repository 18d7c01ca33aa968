//! Twenty minutes of mixed work, to show that nothing grows.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tpud::api::v1;

use crate::support::{Server, chips, hour, measure::time_command, table};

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
    if hosted {
        let mut job = daemon.command("run --chips 4 -- cat");
        job.arg(daemon.folder.path().join("state/dev/accel0"));
        tokio::task::spawn_blocking(move || time_command(&mut job)).await.unwrap();
    }
}

pub async fn run() {
    let (daemon, started, mut rounds) = (Server::simulate("v5p-128"), Instant::now(), 0);
    table("Minutes | Leases so far | Memory without file pages | Descriptors | Store");
    for sample in 1..=SAMPLES {
        while started.elapsed() < BETWEEN_SAMPLES * sample {
            round(&daemon, rounds).await;
            rounds += 1;
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        let files = daemon.folder.path().join("state").read_dir().unwrap();
        let stored: u64 = files.map(|file| file.unwrap().metadata().unwrap().len()).sum();
        let (minutes, descriptors) = (started.elapsed().as_secs() / 60, daemon.process().fd_count().unwrap());
        println!(
            "| {minutes} | {} | {:.1} MiB | {descriptors} | {} KiB |",
            rounds * 7 + rounds / 10,
            daemon.private_mib(),
            stored / 1024
        );
    }
}
