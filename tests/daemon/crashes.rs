//! SIGKILL under load, with what the clients saw checked afterwards. `TPUD_CRASH_ROUNDS` makes the run longer.

use std::{
    collections::BTreeSet,
    fs,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
};

use itertools::Itertools;
use nix::sys::signal::Signal;
use tokio::{sync::watch, task::JoinSet};
use tokio_util::sync::CancellationToken;
use tonic::Code;
use tpud::{api::v1, client::Client};

use crate::support::*;

const CLIENTS: u64 = 32;

/// Orders what all the clients do.
type Clock = Arc<AtomicU64>;

/// One lease, as its client saw it.
#[derive(Clone, Debug)]
struct Tenure {
    lease: v1::Lease,
    asked: u64,
    granted: u64,
    releasing: u64,
    released: u64,
    /// The daemon denied all knowledge of it while it was held.
    was_lost: bool,
}

/// The leases that the daemon listed between two moments.
struct Census {
    asked: u64,
    answered: u64,
    fences: BTreeSet<u64>,
}

#[derive(Default)]
struct History {
    tenures: Vec<Tenure>,
    censuses: Vec<Census>,
    left_over: Vec<v1::Lease>,
}

impl History {
    fn faults(&self) -> BTreeSet<&'static str> {
        let mut faults = BTreeSet::new();
        let mut check = |fault, is_present: bool| faults.extend(is_present.then_some(fault));

        let by_chip = self
            .tenures
            .iter()
            .flat_map(|tenure| ids_of(&tenure.lease).into_iter().map(move |id| (id, tenure)))
            .into_group_map();
        for tenures in by_chip.values() {
            for (earlier, later) in tenures.iter().sorted_by_key(|tenure| tenure.granted).tuple_windows() {
                check("double grant", later.granted < earlier.releasing);
                check("fences out of order", later.lease.fence <= earlier.lease.fence);
            }
        }
        // Walking down the fences: nothing with a higher one may have been granted before this was asked for.
        let mut first_higher_grant = u64::MAX;
        for tenure in self.tenures.iter().sorted_by_key(|tenure| tenure.lease.fence).rev() {
            check("fences out of order", first_higher_grant < tenure.asked);
            first_higher_grant = first_higher_grant.min(tenure.granted);
        }
        check("fences out of order", !self.tenures.iter().map(|tenure| tenure.lease.fence).all_unique());

        for tenure in &self.tenures {
            check("partial grant", !tenure.lease.demand.starts_with(&format!("{} chip", tenure.lease.chips.len())));
            check("lost acknowledgement", tenure.was_lost);
            for census in &self.censuses {
                let is_listed = census.fences.contains(&tenure.lease.fence);
                check(
                    "lost acknowledgement",
                    !is_listed && tenure.granted < census.asked && census.answered < tenure.releasing,
                );
                check("lost acknowledgement", is_listed && tenure.released < census.asked);
            }
        }
        check("leaked lease", !self.left_over.is_empty());
        faults
    }
}

async fn work(
    client: Client,
    seed: u64,
    clock: Clock,
    grants: watch::Sender<usize>,
    stop: CancellationToken,
) -> Vec<Tenure> {
    let (mut rng, mut tenures) = (fastrand::Rng::with_seed(seed), Vec::new());
    let now = || clock.fetch_add(1, SeqCst);
    while !stop.is_cancelled() {
        let wait = seconds(if rng.bool() { 20.0 } else { 0.0 });
        let asked = now();
        let reply =
            match client.acquire(v1::AcquireRequest { wait, ..chips(*rng.choice(&[1, 1, 1, 2, 4, 8]).unwrap()) }).await
            {
                Err(status) if matches!(status.code(), Code::ResourceExhausted | Code::DeadlineExceeded) => continue,
                outcome => outcome.unwrap(),
            };
        let (lease, granted) = (reply.lease.unwrap(), now());
        grants.send_modify(|count| *count += 1);
        let mut was_lost = false;
        for _ in 0..rng.usize(1..4) {
            let renewal = client
                .leases()
                .renew(v1::RenewRequest { lease_id: lease.id.clone(), secret: reply.secret.clone() })
                .await;
            was_lost |= renewal.is_err_and(|status| matches!(status.code(), Code::NotFound | Code::PermissionDenied));
        }
        let releasing = now();
        was_lost |= client.release(&lease.id, &reply.secret).await.is_err();
        tenures.push(Tenure { lease, asked, granted, releasing, released: now(), was_lost });
    }
    tenures
}

/// `while_down` is given the round's number between each kill and the restart.
async fn record(rounds: usize, while_down: impl Fn(&Launch, usize)) -> History {
    let mut daemon = Daemon::simulate("v4-64").await;
    let (clock, grants, stop) = (Clock::default(), watch::Sender::new(0), CancellationToken::new());
    let mut clients = JoinSet::new();
    for seed in 0..CLIENTS {
        let client = Client::connect(daemon.socket.clone(), None).await.unwrap();
        clients.spawn(work(client, seed, clock.clone(), grants.clone(), stop.clone()));
    }

    let (mut history, mut rng) = (History::default(), fastrand::Rng::with_seed(0));
    for round in 0..rounds {
        let goal = *grants.borrow() + rng.usize(30..150);
        soon(grants.subscribe().wait_for(|&count| count >= goal)).await.unwrap();
        daemon.stop(Signal::SIGKILL).await;
        while_down(&daemon.launch, round);
        daemon.start_again().await;
        let asked = clock.fetch_add(1, SeqCst);
        let fences = daemon.leases().await.iter().map(|lease| lease.fence).collect();
        history.censuses.push(Census { asked, answered: clock.fetch_add(1, SeqCst), fences });
    }
    stop.cancel();
    history.tenures = soon(clients.join_all()).await.concat();
    history.left_over = daemon.leases().await;
    history
}

#[tokio::test(flavor = "multi_thread")]
async fn sigkill_under_load_breaks_no_promise() {
    let rounds = std::env::var("TPUD_CRASH_ROUNDS").map_or(15, |rounds| rounds.parse().unwrap());
    let mut history = record(rounds, |_, _| {}).await;
    println!("{rounds} rounds, {CLIENTS} clients, {} leases", history.tenures.len());
    assert_eq!(history.faults(), BTreeSet::new());

    // The same history, with one lease's chips also given to another.
    let twin = Tenure { granted: history.tenures[0].releasing - 1, ..history.tenures[0].clone() };
    history.tenures.push(twin);
    assert!(history.faults().contains("double grant"));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_checker_catches_a_daemon_that_forgets() {
    let history = record(4, |launch, round| {
        if round % 2 == 1 {
            fs::remove_dir_all(launch.path("state")).unwrap();
        }
    });
    let faults = history.await.faults();
    assert!(faults.contains("fences out of order") && faults.contains("lost acknowledgement"), "{faults:?}");
}
