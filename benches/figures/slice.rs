//! Daemons that share a three-member etcd, all on this machine.

use std::time::{Duration, Instant};

use itertools::Itertools;
use nix::sys::signal::Signal;
use tpud::{api::v1, client::Client};

use crate::support::{
    Server, chips, etcd,
    measure::{Times, brief, in_turns, repeat, timed},
    table,
};

async fn start(members: &[Server], hosts: usize) -> Vec<Server> {
    let (urls, mut daemons) = (members.iter().map(|member| &member.address).join(","), Vec::new());
    for host in 0..hosts {
        daemons
            .push(Server::tpud(&format!("--simulate v4-{} --host {host} --etcd {urls} --slice of-{hosts}", hosts * 8)));
        daemons[host].client().await.inventory().get_inventory(v1::GetInventoryRequest::default()).await.unwrap();
    }
    daemons
}

/// How long the grant took, if there was one.
async fn try_grant(client: &Client, count: usize) -> Option<Duration> {
    let started = Instant::now();
    let v1::AcquireResponse { secret, lease } = client.acquire(chips(count as i32)).await.ok()?;
    let took = started.elapsed();
    client.release(&lease?.id, &secret).await.unwrap();
    Some(took)
}

async fn cost(members: &[Server], hosts: usize) {
    let daemons = start(members, hosts).await;
    let (client, channel) = (daemons[hosts - 1].client().await, members[0].channel().await);
    let transaction = async || {
        let took = timed(etcd::create(&channel, "key")).await;
        etcd::delete(&channel, "key").await;
        took
    };
    let [four, whole, one] = in_turns(9, async || {
        let grants = async |count| repeat(30, async || try_grant(&client, count).await.unwrap()).await.p50();
        [grants(16).await, grants(hosts * 4).await, repeat(30, transaction).await.p50()]
    })
    .await;

    let idle = Duration::from_secs(6);
    let before = [&daemons[0], &daemons[1]].map(Server::cpu);
    tokio::time::sleep(idle).await;
    let [leader, member] =
        [0, 1].map(|host| daemons[host].cpu().saturating_sub(before[host]).div_duration_f64(idle) * 100.0);
    println!(
        "| {hosts} | {} | {} | {:.1}x | {} | {:.1} MiB, {leader:.2}% | {:.1} MiB, {member:.2}% |",
        brief(one),
        brief(four),
        four.div_duration_f64(one),
        brief(whole),
        daemons[0].resident_mib(),
        daemons[1].resident_mib(),
    );
}

async fn losses(members: &mut [Server]) {
    let mut daemons = start(members, 4).await;
    table("Killed, each in turn | Until the next grant");
    let (mut of_daemons, mut of_etcd) = (Vec::new(), Vec::new());
    for victim in (0..7).cycle().take(14) {
        let client = daemons[(victim + 1) % 4].client().await;
        while try_grant(&client, 16).await.is_none() {}
        let (server, times) =
            if victim < 4 { (&mut daemons[victim], &mut of_daemons) } else { (&mut members[victim - 4], &mut of_etcd) };
        server.stop(Signal::SIGKILL);
        times.push(timed(async { while try_grant(&client, 4).await.is_none() {} }).await);
        server.start_again();
        tokio::time::sleep(Duration::from_secs(2)).await;
    }
    for (name, times) in [("A daemon", of_daemons), ("An etcd member", of_etcd)] {
        let longest = brief(*times.iter().max().unwrap());
        println!("| {name} | median {}, longest {longest} |", brief(times.into_iter().collect::<Times>().p50()));
    }
}

pub async fn run() {
    let mut members = etcd::start(3).await;
    table("Daemons | etcd transaction | 4-host grant | Ratio | Whole-slice grant | Idle leader | Idle member");
    for hosts in [4, 16, 64] {
        cost(&members, hosts).await;
    }
    losses(&mut members).await;
}
