//! What tpud says is true, names the cause and the way out, and is short.

use futures_util::future::join_all;
use itertools::Itertools;
use nix::sys::signal::Signal;
use tpud::api::v1;

use crate::support::{slice::Pod, *};

#[tokio::test]
async fn the_log_and_the_metrics_have_the_real_cause_of_each_end() {
    let daemon = Launch::new("--simulate v4-8 --notice 1h --metrics-listen 127.0.0.1:0").start().await;
    let ended = async |lease: u32| {
        let line = daemon.logged(&format!("ended\",\"lease\":{lease},")).await;
        (line["cause"].as_str().unwrap().to_owned(), line["exit_status"].as_i64(), line["why"].to_string())
    };
    let saves = "trap 'exit 0' TERM; echo started; sleep 1000 & wait";

    daemon.run("run --chips 1 -- sh -c 'exit 3'").await;
    assert_eq!(ended(1).await, ("job_failed".into(), Some(3), "\"its job failed: exit status: 3\"".into()));

    let _revoked = daemon.job("--chips 1", "echo started; exec sleep 1000").await;
    daemon.run("revoke 2 --reason 'for the demo'").await.ok();
    let (cause, status, why) = ended(2).await;
    assert_eq!((&*cause, status), ("revoked", Some(143)));
    assert!(why.contains("revoked by ") && why.contains(": for the demo; its job ended with signal: 15"), "{why}");

    let mut preempted = daemon.job("--chips 4 --preemptible", saves).await;
    let _urgent = daemon.enqueue(v1::AcquireRequest { owner: "carol".into(), name: "urgent".into(), ..chips(4) }).await;
    assert_says(&preempted.finish().await.stderr, "preempted by lease 4 of carol (urgent)");
    assert_eq!(ended(3).await, ("preempted".into(), Some(0), "\"preempted by lease 4 of carol (urgent)\"".into()));

    let mut waiter = Running::start(&mut daemon.command("run --chips 1 -- true"));
    waiter.logs("in the queue").await;
    daemon.run("release 5").await.ok();
    assert_says(&waiter.finish().await.failure(), "cancelled before it was granted");
    let waiter = Running::start(&mut daemon.command("run --chips 1 -- true"));
    waiter.logs("in the queue").await;
    waiter.signal(Signal::SIGINT);
    assert_eq!(ended(6).await.0, "cancelled");
    daemon.run("release 4").await.ok();
    assert_says(&ended(4).await.2, "released by ");

    let _cut_off = daemon.job("--chips 1", "echo started; exec sleep 1000").await;
    daemon.run("revoke 7 --grace 0").await.ok();
    assert_eq!(daemon.logged("\"job ended\",\"lease\":7").await["exit_status"], 143);

    let metrics = scrape(&daemon).await;
    for (cause, count) in [("job_failed", 1), ("revoked", 2), ("preempted", 1), ("cancelled", 2), ("released", 1)] {
        assert_says(&metrics, &format!("tpud_ends_total{{cause=\"{cause}\"}} {count}"));
    }
}

#[tokio::test]
async fn fit_and_run_agree_on_a_slice_whose_room_is_elsewhere() {
    let Pod { daemons, .. } = &Pod::v4_32().await;
    daemons[0].acquire(chip_ids(&[0, 1, 2, 3])).await;
    daemons[0].acquire(chip_ids(&[8])).await;
    let fit = daemons[0].run("fit --chips 1").await.ok();
    assert_eq!(
        fit,
        "Fits now, on chip 9 of host 2.\n`tpud run` uses this host, number 0, where it does not fit now.\n"
    );
    let refusal = daemons[0].run("run --chips 1 --no-wait -- true").await.failure();
    assert_says(
        &refusal,
        "0 of 4 on host-0 are free; it fits on host-2, but it is confined to host-0, as `tpud run` is",
    );
    assert_says(&daemons[1].run("fit --chips 1").await.ok(), "number 1, where it fits on chip 4 of host 1");
    assert_says(&daemons[1].run("run --chips 16 -- true").await.failure(), "`tpud run --gang NAME` on every host");
}

#[tokio::test]
async fn a_waiter_is_told_what_is_in_its_way() {
    let daemon = Launch::new("--simulate v5e-8 --chips-per-user 4").start().await;
    let told = async |arguments: &str| {
        let waiter = Running::start(&mut daemon.command(&format!("run {arguments} -- true")));
        let line = waiter.logs("in the queue").await;
        waiter.signal(Signal::SIGTERM);
        line
    };
    let foreign = holding(&daemon.launch, "state/dev/accel7").await;
    until_chip(&daemon, 7, |chip| !chip.holders.is_empty()).await;
    assert_says(&told("--chip-ids 7").await, &format!("a chip is open without a lease, in pid {} of ", foreign.pid));
    daemon.run("cordon 6 --reason 'HBM errors'").await.ok();
    assert_says(&told("--chip-ids 6").await, "a chip is cordoned (HBM errors)");

    daemon.acquire(chip_ids(&[0])).await;
    assert_says(&told("--chips 4").await, "over the cap of 4 chips");
    let large = daemon.enqueue(v1::AcquireRequest { owner: "carol".into(), ..chips(4) }).await;
    let earmark = format!("earmarked for an earlier waiter, lease {} of carol", large.lease().id);
    assert_says(&told("--chip-ids 1").await, &earmark);
}

#[tokio::test]
async fn a_long_queue_makes_a_few_lines_and_calls_for_each_job() {
    const JOBS: usize = 100;
    let daemon = Launch::new("--simulate v5e-1 --metrics-listen 127.0.0.1:0").start().await;
    let first = daemon.acquire(v1::AcquireRequest { owner: "carol".into(), name: "first".into(), ..chips(1) }).await;
    let mut jobs = Vec::new();
    for _ in 0..JOBS {
        jobs.push(Running::start(&mut daemon.command("run --chips 1 -- sleep 0.05")));
        jobs.last().unwrap().logs("in the queue").await;
    }
    let last = jobs[JOBS - 1].logs("in the queue").await;
    assert!(last.ends_with(" (99 jobs). Holding: carol (first, 1 chip)") || !last.contains("Ahead"), "{last}");

    daemon.release(&first).await;
    let finished = join_all(jobs.iter_mut().map(Running::finish)).await;
    let lines = finished.iter().map(|job| job.stderr.lines().count()).collect_vec();
    assert!(finished.iter().all(|job| job.status.success()) && lines.iter().all(|&count| count <= 6), "{lines:?}");
    let calls = scrape(&daemon).await.lines().find_map(|line| line.strip_prefix("tpud_calls_total ")?.parse().ok());
    assert!(calls.is_some_and(|calls: usize| calls <= 8 * JOBS), "{calls:?}");
}
