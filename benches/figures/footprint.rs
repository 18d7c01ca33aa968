//! What the daemon costs to start and to keep, beside etcd.

use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use nix::sys::signal::Signal;
use tpud::api::v1;

use crate::support::{
    Server, chips, etcd,
    measure::{brief, in_turns},
    table,
};

const IDLE: Duration = Duration::from_secs(10);

async fn until_serving(server: &Server) {
    server
        .client()
        .await
        .topology()
        .has_chip(v1::HasChipRequest { chip: Some(Default::default()), ..Default::default() })
        .await
        .unwrap();
}

fn memory(server: &Server) -> String {
    format!("{:.1} MiB | {:.1} MiB", server.resident_mib(), server.private_mib())
}

async fn restart(server: &mut Server) -> Duration {
    server.stop(Signal::SIGKILL);
    let started = Instant::now();
    server.start_again();
    until_serving(server).await;
    started.elapsed()
}

pub async fn run() {
    let root = tempfile::tempdir().unwrap();
    let mut daemons = [Server::simulate("v4-8"), Server::made_up_v4_8(root.path()), Server::simulate("tpu7x-18432")];
    for daemon in &daemons {
        until_serving(daemon).await;
    }
    let starts = in_turns(9, async || {
        let started = Instant::now();
        let (_peer, took) = (etcd::start(1).await, started.elapsed());
        let [small, cached, large] = &mut daemons;
        [restart(small).await, restart(cached).await, restart(large).await, took]
    })
    .await;

    let peer = etcd::start(1).await.remove(0);
    let servers = [&daemons[0], &daemons[1], &daemons[2], &peer];
    tokio::time::sleep(Duration::from_secs(1)).await;
    let before = servers.map(Server::cpu);
    tokio::time::sleep(IDLE).await;
    table("Server | Start to serving | Idle memory | Without file pages | Idle CPU");
    let names = ["tpud, simulated v4-8", "tpud, cached topology", "tpud, simulated tpu7x-18432", "etcd"];
    for (name, server, start, before) in itertools::izip!(names, servers, starts, before) {
        let share = server.cpu().saturating_sub(before).div_duration_f64(IDLE) * 100.0;
        println!("| {name} | {} | {} | {share:.3}% |", brief(start), memory(server));
    }

    let (large, mut held) = (&mut daemons[2], 0);
    for count in [900, 9000] {
        let client = large.client().await;
        stream::iter(held..count)
            .for_each_concurrent(64, async |_| drop(client.acquire(chips(1)).await.unwrap()))
            .await;
        held = count;
        let [took] = in_turns(5, async || [restart(large).await]).await;
        println!("| The last tpud, killed with {count} leases | {} | {} | |", brief(took), memory(large));
    }
}
