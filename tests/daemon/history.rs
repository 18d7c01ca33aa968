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
    let (before, after) =
        (total(usage(&daemon, None, Some(middle)).await), total(usage(&daemon, Some(middle), None).await));
    let recorded: f64 = history.iter().map(|it| it.chip_seconds).sum();
    assert!(
        (total(usage(&daemon, None, None).await) - recorded).abs() < 1e-6 && (before + after - recorded).abs() < 1e-6
    );
    let longs = usage(&daemon, Some(middle - Duration::from_millis(1)), Some(middle)).await.owners;
    assert!((longs[0].chip_seconds - 0.004).abs() < 1e-6, "{longs:?}");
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
