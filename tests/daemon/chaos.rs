//! Four daemons and three etcd members, each on a machine of its own, under kills, pauses and partitions.
//! `TPUD_CHAOS_ROUNDS` makes the run longer.

use std::{
    collections::BTreeSet,
    sync::atomic::Ordering::SeqCst,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use itertools::Itertools;
use nix::sys::signal::Signal;
use tokio::{sync::watch, task::JoinSet};
use tokio_util::sync::CancellationToken;
use tpud::{
    api::v1,
    client::{Client, JobEnd},
};

use crate::support::{history::*, slice::*, *};

#[derive(Clone, Copy, Debug)]
enum Fault {
    Kill,
    Pause,
    Partition,
}

#[derive(Clone, Copy, Debug)]
enum Victim {
    Leader,
    Daemon,
    EtcdMember,
    Quorum,
}

/// Joins gangs from every host. What the ranks are given must add up to one whole lease.
async fn gangs(clients: Vec<Client>, name: usize, clock: Clock, stop: CancellationToken) -> Vec<Tenure> {
    let mut tenures = Vec::new();
    let now = || clock.fetch_add(1, SeqCst);
    for attempt in (0..).take_while(|_| !stop.is_cancelled()) {
        let request = v1::HoldRequest {
            gang: format!("{name}-{attempt}"),
            local_job: true,
            barrier: seconds(2.0),
            wait: seconds(10.0),
            ..waiting(chips(8))
        };
        let asked = now();
        let mut ranks = clients.iter().map(|client| client.hold(request.clone())).collect_vec();
        let outcomes = join_all(ranks.iter_mut().map(|rank| rank.granted())).await;
        let (granted, releasing) = (now(), now());
        let was_lost = join_all(ranks.into_iter().map(|rank| rank.finish(JobEnd { is_gone: true, failure: None })))
            .await
            .iter()
            .any(Result::is_err);
        for mut parts in outcomes.into_iter().flatten().into_group_map_by(|lease| lease.fence).into_values() {
            let chips = parts.iter().flat_map(|part| part.chips.clone()).collect();
            tenures.push(Tenure {
                lease: v1::Lease { chips, ..parts.remove(0) },
                asked,
                granted,
                releasing,
                released: now(),
                was_lost,
            });
        }
    }
    tenures
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root"]
async fn kills_pauses_and_partitions_break_no_promise() {
    let rounds = std::env::var("TPUD_CHAOS_ROUNDS").map_or(12, |rounds| rounds.parse().unwrap());
    let network = Network::new(7).await;
    let etcd = EtcdCluster::at((4..7).map(Network::address).collect()).await;
    let start_member = |number: usize| Running::start(&mut network.machines[4 + number].enter(&etcd.command(number)));
    let start_daemon =
        async |launch: Launch, host: usize| launch.start_as(network.machines[host].enter(&launch.command())).await;
    let mut members = (0..3).map(start_member).collect_vec();
    let mut daemons = join_all((0..4).map(|host| start_daemon(etcd.member("v4-32", host), host))).await;

    let clock = Clock::default();
    let grants = watch::Sender::new(0);
    let stop = CancellationToken::new();
    let mut clients = JoinSet::new();
    for (seed, daemon) in daemons.iter().cycle().take(8).enumerate() {
        clients.spawn(work(
            daemon.client.clone(),
            seed as u64,
            &[1, 4, 8, 8, 16],
            clock.clone(),
            grants.clone(),
            stop.clone(),
        ));
    }
    for name in 0..2 {
        clients.spawn(gangs(
            daemons.iter().map(|daemon| daemon.client.clone()).collect(),
            name,
            clock.clone(),
            stop.clone(),
        ));
    }

    let mut history = History::default();
    let mut rng = fastrand::Rng::with_seed(0);
    let victims = [Victim::Leader, Victim::Daemon, Victim::EtcdMember, Victim::Quorum];
    for (victim, fault) in
        itertools::iproduct!(victims, [Fault::Kill, Fault::Pause, Fault::Partition]).cycle().take(rounds)
    {
        let goal = *grants.borrow() + rng.usize(10..40);
        soon(grants.subscribe().wait_for(|&count| count >= goal)).await.unwrap();
        let machines = match victim {
            Victim::Leader => vec![last_to_lead(&daemons)],
            Victim::Daemon => vec![rng.usize(..4)],
            Victim::EtcdMember => vec![rng.usize(4..7)],
            Victim::Quorum => rng.choose_multiple(4..7, 2),
        };
        println!("{fault:?} {victim:?} {machines:?}");

        for is_healing in [false, true] {
            for &machine in &machines {
                let process = if machine < 4 { &mut daemons[machine].process } else { &mut members[machine - 4] };
                match (fault, is_healing) {
                    (Fault::Kill, false) => process.child.kill().await.unwrap(),
                    (Fault::Kill, true) if machine >= 4 => *process = start_member(machine - 4),
                    (Fault::Kill, true) => {
                        daemons[machine] = start_daemon(daemons[machine].launch.clone(), machine).await
                    }
                    (Fault::Pause, _) => process.signal(if is_healing { Signal::SIGCONT } else { Signal::SIGSTOP }),
                    (Fault::Partition, _) => network.set_connected(machine, is_healing).await,
                }
            }
            // How long a fault lasts is an input: some end before the others notice, and most after.
            tokio::time::sleep(Duration::from_millis(if is_healing { 0 } else { rng.u64(500..6000) })).await;
        }
        history.take_census(&daemons[rng.usize(..4)], &clock).await;
    }

    stop.cancel();
    history.tenures = soon(clients.join_all()).await.concat();
    // Sooner than `eventually` gives up, so that a failure shows what was left.
    let give_up_at = Instant::now() + PATIENCE * 9 / 10;
    let left_over = async || {
        let leases = daemons[0].client.list_leases(Default::default()).await.ok()?;
        (leases.is_empty() || Instant::now() > give_up_at).then_some(leases)
    };
    history.left_over = eventually("the slice has a leader", left_over).await;
    let in_gangs = history.tenures.iter().filter(|tenure| !tenure.lease.gang.is_empty()).count();
    println!("{rounds} faults, {} leases, {in_gangs} of them gangs", history.tenures.len());
    assert_eq!(history.faults(), BTreeSet::new(), "{:?}", history.left_over);
    daemons[0].until_map("................").await;
    assert!(in_gangs > 0);
}
