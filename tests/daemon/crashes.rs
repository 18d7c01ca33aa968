//! SIGKILL under load, with what the clients saw checked afterwards. `TPUD_CRASH_ROUNDS` makes the run longer.

use std::{collections::BTreeSet, fs, sync::atomic::Ordering::SeqCst};

use nix::sys::signal::Signal;
use tokio::{sync::watch, task::JoinSet};
use tokio_util::sync::CancellationToken;
use tpud::client::Client;

use crate::support::{history::*, *};

const CLIENTS: u64 = 32;

/// `while_down` is given the round's number between each kill and the restart.
async fn record(rounds: usize, while_down: impl Fn(&Launch, usize)) -> History {
    let mut daemon = Daemon::simulate("v4-64").await;
    let clock = Clock::default();
    let grants = watch::Sender::new(0);
    let stop = CancellationToken::new();
    // Clients hold their leases so briefly that a kill may find none held.
    let now = || clock.fetch_add(1, SeqCst);
    let asked = now();
    let lease = daemon.acquire(chips(1)).await;
    let granted = now();
    let mut clients = JoinSet::new();
    for seed in 0..CLIENTS {
        let client = Client::connect(daemon.socket.clone(), None).await.unwrap();
        clients.spawn(work(client, seed, &[1, 1, 1, 2, 4, 8], clock.clone(), grants.clone(), stop.clone()));
    }

    let mut history = History::default();
    let mut rng = fastrand::Rng::with_seed(0);
    for round in 0..rounds {
        let goal = *grants.borrow() + rng.usize(30..150);
        soon(grants.subscribe().wait_for(|&count| count >= goal)).await.unwrap();
        daemon.stop(Signal::SIGKILL).await;
        while_down(&daemon.launch, round);
        daemon.start_again().await;
        history.take_census(&daemon, &clock).await;
    }
    stop.cancel();
    history.tenures = soon(clients.join_all()).await.concat();
    let releasing = now();
    let was_lost = daemon.client.release(&lease.id, "").await.is_err();
    history.tenures.push(Tenure { lease, asked, granted, releasing, released: now(), was_lost });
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
    assert!(history.faults().contains("double grant") && history.faults().contains("fences out of order"));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_checker_catches_a_daemon_that_forgets() {
    let history = record(4, |launch, round| {
        if round % 2 == 1 {
            fs::remove_dir_all(launch.path("state")).unwrap();
        }
    });
    let faults = history.await.faults();
    assert!(!faults.contains("fences out of order") && faults.contains("lost acknowledgement"), "{faults:?}");
}
