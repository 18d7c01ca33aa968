//! Jobs that outlive the terminal, are requeued, are cancelled, or run in someone else's lease.

use std::{os::unix::process::ExitStatusExt, time::Duration};

use nix::sys::signal::Signal;
use tpud::api::v1::{self, EndCause};

use crate::support::*;

#[tokio::test]
async fn a_detached_job_waits_runs_and_leaves_its_output() {
    let mut daemon = Daemon::simulate("v4-8").await;
    let holder = daemon.acquire(chips(4)).await;
    let submitted =
        daemon.run("run --chips 1 --detach -- sh -c 'echo chip $TPU_VISIBLE_CHIPS; echo oops >&2; exit 3'").await;
    assert_eq!((&*submitted.stdout, &*submitted.stderr), ("2\n", ""));
    let mut follower = Running::start(&mut daemon.command("logs 2 --follow"));
    follower.prints("waiting for 1 chip").await;
    daemon.restart(Signal::SIGKILL).await;
    daemon.release(&holder).await;
    assert_says(&follower.finish().await.ok(), "chip 0\noops\n");
    assert_eq!(daemon.past("2").await.exit_status, Some(3));
    assert_says(&daemon.run("logs 1").await.failure(), "job 1 has no output here");
}

#[tokio::test]
async fn a_request_that_is_refused_is_refused_at_the_terminal() {
    let daemon = Daemon::simulate("v4-8").await;
    daemon.acquire(chips(4)).await;
    assert_says(&daemon.run("run --chips 3 --detach true").await.failure(), "a job cannot use 3 chips");
    assert_eq!(daemon.run("run --chips 1 --no-wait --detach true").await.status.code(), Some(75));
}

#[tokio::test]
async fn a_sweep_is_cancelled_by_label_and_none_of_its_waiters_starts() {
    let daemon = Daemon::simulate("v4-8").await;
    for _ in 0..3 {
        daemon.run("run --chips 4 --detach --label sweep=a -- sh -c 'echo >> $DIR/starts; exec sleep 600'").await.ok();
    }
    daemon.run("run --chips 4 --detach --name other true").await.ok();
    eventually("the first starts", async || daemon.launch.path("starts").exists().then_some(())).await;
    assert_eq!(daemon.run("cancel --label sweep=a").await.ok(), "Cancelled 3 jobs: 1-3.\n");
    assert_eq!(daemon.past("4").await.exit_status, Some(0));
    assert_eq!(std::fs::read_to_string(daemon.launch.path("starts")).unwrap(), "\n");
    let first = daemon.past("1").await;
    assert_eq!((first.ending.unwrap().cause(), first.exit_status), (EndCause::Cancelled, Some(143)));
    assert_says(&daemon.run("cancel --name other").await.failure(), "no job");
    assert_says(&daemon.run("cancel 1").await.failure(), "lease 1 has ended");
}

#[tokio::test]
async fn a_preempted_job_runs_again_and_is_still_known_by_its_first_id() {
    let daemon = Daemon::simulate("v4-8").await;
    daemon
        .run("run --chips 4 --detach --preemptible --requeue -- sh -c 'echo in $TPUD_LEASE; exec sleep 600'")
        .await
        .ok();
    let mut follower = Running::start(&mut daemon.command("logs 1 --follow"));
    follower.prints("in 1").await;
    daemon.run("run --chips 1 true").await.ok();
    follower.prints("in 3").await;
    assert_eq!(daemon.run("cancel 1").await.ok(), "Cancelled 1 job: 1.\n");
    follower.finish().await.ok();
    daemon.until_map("....").await;
    let history = daemon.run("history 1").await.ok();
    assert!(history.contains("preempted by") && history.contains("cancelled by"), "{history}");
}

#[tokio::test]
async fn a_requeued_job_keeps_its_input_and_output() {
    let daemon = Daemon::simulate("v4-8").await;
    let mut job = daemon.job("--chips 4 --preemptible --requeue", "echo in $TPUD_LEASE").await;
    daemon.run("run --chips 1 true").await.ok();
    job.prints("in 3").await;
    job.say("done").await;
    job.finish().await.ok();
}

#[tokio::test]
async fn a_job_runs_in_a_lease_that_outlives_it_and_ends_with_that_lease() {
    let mut daemon = Daemon::simulate("v4-8").await;
    let lease = daemon.acquire(chip_ids(&[2, 3])).await;
    assert_eq!(daemon.run("run --lease 1 -- sh -c 'echo $TPU_VISIBLE_CHIPS'").await.ok(), "2,3\n");
    let job = daemon.job("--lease 1", "trap 'echo saving; read -r line; exit 7' TERM").await;
    assert_says(&daemon.run("run --lease 1 true").await.failure(), "already has a job");
    daemon.restart(Signal::SIGKILL).await;
    daemon.release(&lease).await;
    job.prints("saving").await;
    assert_eq!(daemon.map().await, "..~~");
    drop(job.child);
    daemon.until_map("....").await;

    let schedulers = daemon.acquire(v1::AcquireRequest { until_released: true, ttl: None, ..chips(4) }).await;
    let mut job = daemon.job("--lease 2", "").await;
    daemon.run("revoke 2 --grace 0").await.ok();
    job.logs("revoked by").await;
    assert_eq!(job.finish().await.status.signal(), Some(15));
    assert_eq!(daemon.map().await, "~~~~");
    daemon.release(&schedulers).await;
    daemon.until_map("....").await;
}

#[tokio::test]
async fn a_job_cannot_wait_for_its_own_chips_or_leave_a_detached_one_behind() {
    let daemon = Daemon::simulate("v4-8").await;
    let inside =
        async |inner: &str| daemon.run(&format!("run --chips 2 -- {} run {inner} true", tools::binary())).await;
    assert_says(&inside("--chips 4").await.failure(), "would wait for ever");
    assert_says(&inside("--chip-ids 1").await.failure(), "would wait for ever");
    assert_says(&inside("--chips 1 --detach").await.failure(), "cannot be detached");
    inside("--chips 2").await.ok();
}

#[tokio::test]
async fn a_job_that_ends_or_is_requeued_while_the_daemon_is_away_is_not_lost() {
    let mut daemon = Daemon::simulate("v4-8").await;
    let until_go = "until [ -e $DIR/go ]; do sleep 0.02; done";
    daemon
        .run(&format!("run --chips 2 -d -- sh -c 'echo first; echo err > /dev/stderr; {until_go}; exit 7'"))
        .await
        .ok();
    let saves_slowly = format!("trap \"echo saving; {until_go}; exit 0\" TERM; echo in $TPUD_LEASE; sleep 600 & wait");
    daemon.run(&format!("run --chips 2 -d --preemptible --requeue -- sh -c '{saves_slowly}'")).await.ok();
    let logs = ["1", "2"].map(|id| Running::start(&mut daemon.command(&format!("logs {id} --follow"))));
    logs[1].prints("in 2").await;
    daemon.run("run --chips 2 -d true").await.ok();
    logs[1].prints("saving").await;
    daemon.stop(Signal::SIGKILL).await;
    daemon.launch.write("go", "");
    logs[0].prints("ended with exit status: 7").await;
    daemon.start_again().await;
    logs[1].prints("in 4").await;
    assert_eq!(daemon.past("1").await.exit_status, Some(7));
    assert_says(&daemon.run("logs 1").await.ok(), "first\nerr\n");
    daemon.run("cancel 2").await.ok();
}

#[tokio::test]
async fn a_job_that_starts_under_a_notice_gets_its_term_at_once() {
    let daemon = Daemon::simulate("v4-8").await;
    daemon.acquire(chips(1)).await;
    daemon.run("revoke 1 --grace 1h").await.ok();
    assert_eq!(daemon.run("run --lease 1 -- sleep 1000").await.status.signal(), Some(15));
}

const SAVES_UNTIL_TOLD: &str = "trap 'echo saving' TERM; echo started; until read line; do :; done; exit";

#[tokio::test]
async fn a_job_that_is_cancelled_as_it_is_requeued_never_starts_again() {
    let daemon = Daemon::simulate("v4-8").await;
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..30 {
        let mut job = daemon.job("--chips 4 --preemptible --requeue --label sweep=a", SAVES_UNTIL_TOLD).await;
        let id = daemon.leases().await.remove(0).id;
        let waiter = daemon.enqueue(chips(1)).await;
        job.prints("saving").await;
        let which = if round % 2 == 0 { &id } else { "--label sweep=a" };
        job.say("go").await;
        std::thread::sleep(Duration::from_micros(random.u64(..10_000)));
        assert_eq!(daemon.run(&format!("cancel {which}")).await.ok(), format!("Cancelled 1 job: {id}.\n"));
        waiter.release().await.unwrap();
        assert_eq!(job.finish().await.stdout.matches("started").count(), 1);
        daemon.until_map("....").await;
    }
}

#[tokio::test]
async fn a_job_that_is_cancelled_before_it_is_back_from_an_outage_never_starts_again() {
    let mut daemon = Daemon::simulate("v4-8").await;
    let mut job = daemon.job("--chips 4 --preemptible --requeue", SAVES_UNTIL_TOLD).await;
    let waiter = daemon.enqueue(chips(1)).await;
    job.prints("saving").await;
    daemon.stop(Signal::SIGKILL).await;
    // With its front stopped, the job cannot start another keeper.
    job.signal(Signal::SIGSTOP);
    job.say("go").await;
    job.logs("goes back into the queue").await;
    daemon.start_again().await;
    let mut cancel = Running::start(&mut daemon.command("cancel 1"));
    daemon.until_map("#...").await;
    job.signal(Signal::SIGCONT);
    cancel.finish().await.ok();
    waiter.release().await.unwrap();
    assert_eq!(job.finish().await.stdout.matches("started").count(), 1);
}

#[tokio::test]
async fn what_a_preempted_job_leaves_behind_has_only_a_notice_and_can_be_cancelled_meanwhile() {
    let daemon = Launch::new("--simulate v4-8 --notice 5s").start().await;
    let stubborn = "(trap \"\" TERM; echo in $TPUD_LEASE; exec sleep 600) & wait";
    daemon.run(&format!("run --chips 4 -d --preemptible --requeue --kill-after 1h -- sh -c '{stubborn}'")).await.ok();
    let mut log = Running::start(&mut daemon.command("logs 1 --follow"));
    log.prints("in 1").await;
    let mut waiter = Running::start(&mut daemon.command("run --chips 1 true"));
    daemon.until_map("~~~~").await;
    daemon.run("cancel 1").await.ok();
    waiter.finish().await.ok();
    assert!(!log.finish().await.ok().contains("in 3"));

    daemon
        .run("run --chips 4 --time 1s --kill-after 1h -- sh -c '(trap \"\" TERM; exec sleep 600) & sleep 0.2'")
        .await
        .ok();
}
