//! What became of each lease, and who has used how much.

use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use itertools::Itertools;
use nix::sys::signal::Signal;
use tpud::api::v1::{self, EndCause};

use crate::support::{slice::Pod, *};

async fn usage(daemon: &Daemon, since: Option<SystemTime>, until: Option<SystemTime>) -> v1::GetUsageResponse {
    let request = v1::GetUsageRequest { since: since.map(Into::into), until: until.map(Into::into) };
    daemon.client.leases().get_usage(request).await.unwrap().into_inner()
}

/// Each takes some 8 KiB of the history.
async fn pass_bulky_leases(daemon: &Daemon, count: usize) {
    let labels: std::collections::BTreeMap<_, _> = (0..32).map(|key| (key.to_string(), "x".repeat(256))).collect();
    let one = async |owner: usize| {
        let request = v1::AcquireRequest { labels: labels.clone(), owner: format!("user {owner}"), ..chips(1) };
        daemon.release(&daemon.acquire(request).await).await;
    };
    for _ in 0..count / 4 {
        join_all((0..4).map(one)).await;
    }
}

#[tokio::test]
async fn the_history_finds_the_chip_on_which_jobs_keep_failing() {
    let mut daemon = Daemon::simulate("v4-8").await;
    for chip in [0, 3, 1, 3] {
        daemon.run(&format!("run --chip-ids {chip} -- sh -c 'test $TPU_VISIBLE_CHIPS != 3'")).await;
    }
    daemon.until_map("....").await;
    daemon.restart(Signal::SIGKILL).await;
    let ids = async |flags: &str| {
        let reply = daemon.run(&format!("history --json {flags}")).await.json();
        reply["leases"].as_array().into_iter().flatten().map(|it| it["id"].as_str().unwrap()).join(",")
    };
    for (flags, expected) in [
        ("", "4,3,2,1"),
        ("--failed", "4,2"),
        ("--chip 3", "4,2"),
        ("3", "3"),
        ("-n 1", "4"),
        ("--since 2100-01-01", ""),
    ] {
        assert_eq!(ids(flags).await, expected, "{flags}");
    }
    assert_says(&daemon.run("history 2").await.ok(), "its job failed: exit status: 1");
    assert_says(&daemon.run("usage").await.ok(), "100%");
}

#[tokio::test]
async fn usage_over_any_period_is_the_sum_of_the_history() {
    let mut daemon = Daemon::simulate("v6e-8").await;
    let long = daemon.acquire(v1::AcquireRequest { owner: "long".into(), ..chips(4) }).await;
    pass_bulky_leases(&daemon, 80).await;
    daemon.restart(Signal::SIGKILL).await;
    let middle = SystemTime::now();
    pass_bulky_leases(&daemon, 80).await;
    assert_eq!(usage(&daemon, None, None).await.owners[0].owner, "long");
    daemon.release(&long).await;

    let history = daemon.history().await;
    assert_eq!(history.iter().map(|it| &it.id).unique().count(), 161);
    let total = |reply: v1::GetUsageResponse| reply.owners.iter().map(|it| it.chip_seconds).sum::<f64>();
    let before = total(usage(&daemon, None, Some(middle)).await);
    let after = total(usage(&daemon, Some(middle), None).await);
    let recorded: f64 = history.iter().map(|it| it.chip_seconds).sum();
    assert!(
        (total(usage(&daemon, None, None).await) - recorded).abs() < 1e-6 && (before + after - recorded).abs() < 1e-6
    );
    let longs = usage(&daemon, Some(middle - Duration::from_millis(1)), Some(middle)).await.owners;
    assert!((longs[0].chip_seconds - 0.004).abs() < 1e-6, "{longs:?}");
}

#[tokio::test]
async fn a_job_is_found_by_its_name_or_label_in_a_block_that_has_since_filled_up() {
    let mut daemon = Daemon::simulate("v4-8").await;
    daemon.run("run --chips 1 --name early --label sweep=lr -- true").await.ok();
    daemon.restart(Signal::SIGKILL).await;
    pass_bulky_leases(&daemon, 80).await;
    for flags in ["--name early", "--label sweep=lr", "--name early --label sweep=lr"] {
        assert_eq!(daemon.run(&format!("history --json {flags}")).await.json()["leases"][0]["id"], "1", "{flags}");
    }
    assert_says(&daemon.run("history --name late").await.ok(), "Nothing in the history matches");
}

#[tokio::test]
async fn the_oldest_of_the_history_is_dropped_at_its_bound_alone_and_on_a_slice() {
    let bounded = |launch: Launch| launch.config("[limits]\nhistory_mib = 1");
    let alone = bounded(Launch::new("--simulate v4-8")).start().await;
    let pod = Pod::start(1, |etcd, host| bounded(etcd.member("v4-8", host))).await;
    for daemon in [&alone, &pod.daemons[0]] {
        daemon.until_map("....").await;
        pass_bulky_leases(daemon, 240).await;
        let history = daemon.history().await;
        assert!((120..160).contains(&history.len()), "{}", history.len());
        assert!(history.iter().any(|it| it.id == "240") && history.iter().all(|it| it.id != "1"));
        assert!(usage(daemon, None, None).await.complete_since.is_some());
    }
}

#[tokio::test]
async fn a_job_that_ends_while_the_daemon_is_down_has_its_status_kept_and_is_not_charged_for_the_outage() {
    let mut daemon = Daemon::simulate("v4-8").await;
    let mut job = daemon.job("--chips 2 --requeue", "echo started; read line; exit 3").await;
    let killed = daemon.job("--chips 2", "").await;
    daemon.stop(Signal::SIGKILL).await;
    let outage_began = SystemTime::now();
    job.say("go").await;
    assert_eq!(job.finish().await.status.code(), Some(3));
    wipe_out(killed.pid);
    let both_gone = SystemTime::now();

    daemon.start_again().await;
    let time = |time: Option<prost_types::Timestamp>| SystemTime::try_from(time.unwrap()).unwrap();
    let (told, untold) = (daemon.past("1").await, daemon.past("2").await);
    assert_eq!(told.exit_status, Some(3));
    assert!((outage_began..both_gone).contains(&time(told.ended)), "{told:?}");
    let ran_for = time(told.ended).duration_since(time(told.granted)).unwrap();
    assert!((told.chip_seconds - 2.0 * ran_for.as_secs_f64()).abs() < 1e-3, "{told:?}");
    assert!(untold.exit_status.is_none() && time(untold.ended) < both_gone, "{untold:?}");
}

fn ended_at(lease: &v1::PastLease) -> SystemTime {
    lease.ended.unwrap().try_into().unwrap()
}

#[tokio::test]
async fn a_job_that_ends_while_the_daemon_is_paused_is_recorded_as_it_ended() {
    let daemon = Daemon::simulate("v4-8").await;
    let mut job = daemon.job("--chips 1", "echo started; read line; exit 3").await;
    daemon.process.signal(Signal::SIGSTOP);
    job.say("go").await;
    job.finish().await;
    let paused_until = SystemTime::now();
    daemon.process.signal(Signal::SIGCONT);
    let past = daemon.past("1").await;
    assert_eq!((past.ending.as_ref().unwrap().cause(), past.exit_status), (EndCause::JobFailed, Some(3)));
    assert!(ended_at(&past) < paused_until, "{past:?}");
}

#[tokio::test]
async fn a_job_that_is_being_ended_as_the_daemon_goes_down_keeps_its_cause_and_status() {
    let mut daemon = Daemon::simulate("v4-8").await;
    let script = "trap 'echo warned' TERM; sleep 1000 & echo started; until read line; do :; done; exit 7";
    let mut cancelled = daemon.job("--chips 2 --kill-after 5m", script).await;
    let mut preempted = daemon.job("--chips 2 --preemptible", script).await;
    daemon.run("cancel 1").await.ok();
    let waiter = daemon.enqueue(chips(4)).await;
    for job in [&cancelled, &preempted] {
        job.prints("warned").await;
    }
    daemon.stop(Signal::SIGKILL).await;
    drop(waiter);
    for job in [&mut cancelled, &mut preempted] {
        job.say("go").await;
        job.finish().await;
    }
    let both_gone = SystemTime::now();

    daemon.start_again().await;
    for (id, cause) in [("1", EndCause::Cancelled), ("2", EndCause::Preempted)] {
        let past = daemon.past(id).await;
        assert_eq!((past.ending.as_ref().unwrap().cause(), past.exit_status), (cause, Some(7)));
        assert!(ended_at(&past) + Duration::try_from(past.overstayed.unwrap()).unwrap() < both_gone, "{past:?}");
    }
}

#[tokio::test]
async fn a_holder_cannot_shorten_its_charge_by_saying_that_its_job_ended_long_ago() {
    let daemon = Daemon::simulate("v4-8").await;
    let _job = daemon.job("--chips 4", "").await;
    let before = SystemTime::now();
    let long_ago = Some(SystemTime::UNIX_EPOCH.into());
    let release =
        v1::ReleaseRequest { lease_id: "1".into(), job_ended: true, job_end_time: long_ago, ..Default::default() };
    daemon.client.leases().release(release).await.unwrap();
    assert!(SystemTime::try_from(daemon.past("1").await.ended.unwrap()).unwrap() >= before);
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_job_that_a_reboot_takes_is_in_the_history_as_lost() {
    let mut daemon = Daemon::simulate("v4-8").await;
    let job = daemon.job("--chips 4", "").await;
    daemon.stop(Signal::SIGKILL).await;
    wipe_out(job.pid);
    daemon.start_after_a_reboot().await;
    assert_eq!(daemon.past("1").await.ending.unwrap().cause(), EndCause::Rebooted);
    assert_says(&daemon.run("history --failed").await.ok(), "lost when");
}
