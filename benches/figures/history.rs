//! The history's queries, and start-up, with a million records.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use nix::sys::signal::Signal;
use tpud::{api::v1, client::Client};

use crate::support::{
    Server, chips,
    measure::{brief, in_turns, time_command},
    table,
};

const CALLERS: usize = 64;

async fn pass_leases(daemon: &Server, count: usize) {
    daemon.channel().await;
    let client = Client::connect(daemon.socket().parse().unwrap(), None).await.unwrap();
    let caller = async |number: usize| {
        for _ in 0..count / CALLERS {
            let request = v1::AcquireRequest {
                owner: format!("user-{}", number % 32),
                name: "python train.py".to_owned(),
                ..chips(1)
            };
            let reply = client.leases().acquire(request).await.unwrap().into_inner();
            client.release(&reply.lease.unwrap().id, &reply.secret).await.unwrap();
        }
    };
    join_all((0..CALLERS).map(caller)).await;
}

async fn restart(daemon: &mut Server) -> Duration {
    daemon.stop(Signal::SIGTERM);
    let started = Instant::now();
    daemon.start_again();
    daemon.client().await.inventory().get_inventory(v1::GetInventoryRequest::default()).await.unwrap();
    started.elapsed()
}

pub async fn run() {
    let mut daemons = [Server::simulate("v5p-256"), Server::simulate("v5p-256")];
    pass_leases(&daemons[0], 1024).await;
    pass_leases(&daemons[1], 1_000_000).await;

    table("Through the command line, with 32 owners | 1,024 records | 1,000,000 records");
    for line in ["usage", "usage --since 30s", "history", "history 500", "history --failed", "history --name nobody"] {
        let [few, many] = in_turns(5, async || daemons.each_ref().map(|it| time_command(&mut it.command(line)))).await;
        println!("| `tpud {line}` | {} | {} |", brief(few), brief(many));
    }
    let [few, many] = in_turns(21, async || [restart(&mut daemons[0]).await, restart(&mut daemons[1]).await]).await;
    println!("| Start to serving | {} | {} |", brief(few), brief(many));
}
