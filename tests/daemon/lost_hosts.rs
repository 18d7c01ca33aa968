//! Gangs whose hosts, daemons or etcd go away.

use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use nix::sys::signal::Signal;
use tpud::api::v1;

use crate::support::{slice::*, *};

/// A line of input ends it with that status.
const UNTIL_TOLD: &str = "echo started; read -r status; exit ${status:-0}";

async fn pod_with_ranks(host_silence: &str) -> (Pod, Vec<Running>) {
    let config = format!("[limits]\nhost_silence = '{host_silence}'");
    let pod = Pod::start(4, |etcd, host| etcd.member("v4-32", host).config(&config)).await;
    pod.daemons[0].until_map("................").await;
    let ranks = join_all(pod.daemons.iter().map(|daemon| daemon.job("--gang a --chips 16", UNTIL_TOLD))).await;
    (pod, ranks)
}

/// Returns once every daemon has noticed.
async fn kill_etcd(pod: &mut Pod) {
    pod.etcd_process.signal(Signal::SIGKILL);
    pod.etcd_process.finish().await;
    join_all(pod.daemons.iter().map(|daemon| daemon.process.logs("no quorum"))).await;
}

async fn assert_all_end_saying(ranks: &mut [Running], why: &str) {
    for rank in ranks {
        rank.logs(why).await;
        assert!(!rank.finish().await.status.success());
    }
}

#[tokio::test]
async fn a_host_that_vanishes_fails_the_gang_and_frees_the_others() {
    let (mut pod, mut ranks) = pod_with_ranks("4s").await;
    pod.daemons[3].stop(Signal::SIGKILL).await;
    wipe_out(ranks[3].pid);
    ranks[1].logs("host-3 cannot be heard").await;
    assert_all_end_saying(&mut ranks[..3], "rank 3 on host-3 was lost: neither its daemon nor its keeper").await;
    pod.daemons[0].until_map("............????").await;
    pod.daemons[0].acquire(chips(8)).await;
    pod.daemons[3].start_again().await;
    pod.daemons[0].until_map("########........").await;
}

#[tokio::test]
async fn a_host_that_comes_back_without_its_rank_fails_the_gang_at_once() {
    let (mut pod, mut ranks) = pod_with_ranks("1h").await;
    pod.daemons[0].stop(Signal::SIGKILL).await;
    wipe_out(ranks[0].pid);
    pod.daemons[0].start_again().await;
    assert_all_end_saying(&mut ranks[1..], "rank 0 on host-0 was lost").await;
    pod.daemons[0].until_map("................").await;
}

#[tokio::test]
async fn a_daemon_that_is_down_ends_nothing_and_its_ranks_outcome_still_counts() {
    let (mut pod, mut ranks) = pod_with_ranks("4s").await;
    for host in [2, 3] {
        pod.daemons[host].stop(Signal::SIGKILL).await;
    }
    ranks[0].logs("host-2, host-3 cannot be heard").await;
    // A wait that runs out shows that the time of silence is over.
    assert_eq!(pod.daemons[1].run("run --chips 1 --wait 6s -- true").await.status.code(), Some(75));
    ranks[2].finish().await.ok();
    assert_says(&pod.daemons[0].run("leases 1").await.ok(), "host-2: rank 2, succeeded\nhost-3: rank 3, running");

    ranks[3].say("5").await;
    assert_all_end_saying(&mut ranks[..2], "rank 3 on host-3 failed: exit status: 5").await;
    assert_eq!(ranks[3].finish().await.status.code(), Some(5));
}

#[tokio::test]
async fn outcomes_are_kept_through_an_outage_of_etcd_and_a_restart() {
    let (mut pod, mut ranks) = pod_with_ranks("1h").await;
    kill_etcd(&mut pod).await;
    ranks[0].finish().await.ok();
    ranks[1].say("5").await;
    assert_eq!(ranks[1].finish().await.status.code(), Some(5));
    for host in [0, 1] {
        pod.daemons[host].stop(Signal::SIGKILL).await;
    }

    pod.etcd_process = Running::start(&mut pod.etcd.command(0));
    pod.daemons[0].start_again().await;
    assert_says(&pod.daemons[0].run("leases 1").await.ok(), "host-0: rank 0, succeeded");
    pod.daemons[1].start_again().await;
    assert_all_end_saying(&mut ranks[2..], "rank 1 on host-1 failed: exit status: 5").await;
    pod.daemons[0].until_map("................").await;
}

#[tokio::test]
async fn a_gang_that_ends_in_an_outage_is_charged_until_its_last_rank_has_ended() {
    let (mut pod, mut ranks) = pod_with_ranks("1h").await;
    kill_etcd(&mut pod).await;
    for host in [0, 2, 3] {
        ranks[host].finish().await.ok();
    }
    let one_still_ran = SystemTime::now();
    ranks[1].finish().await.ok();
    let all_gone = SystemTime::now();

    pod.etcd_process = Running::start(&mut pod.etcd.command(0));
    pod.daemons[0].until_map("................").await;
    let past = pod.daemons[0].past("1").await;
    let [granted, ended] = [past.granted, past.ended].map(|time| SystemTime::try_from(time.unwrap()).unwrap());
    assert!((one_still_ran..all_gone).contains(&ended), "{past:?}");
    assert!((past.chip_seconds - 16.0 * ended.duration_since(granted).unwrap().as_secs_f64()).abs() < 1e-3, "{past:?}");
}

fn assert_charged_no_later_than(past: &v1::PastLease, time: SystemTime) {
    let longest = time.duration_since(past.granted.unwrap().try_into().unwrap()).unwrap();
    assert!(past.chip_seconds <= 16.0 * longest.as_secs_f64(), "{past:?}");
    let held = [past.ran, past.overstayed].map(|span| Duration::try_from(span.unwrap()).unwrap());
    assert!(held[0] + held[1] <= longest, "{past:?}");
}

#[tokio::test]
async fn chips_that_drain_only_because_their_daemon_is_down_cost_nothing() {
    let (mut pod, mut ranks) = pod_with_ranks("1h").await;
    pod.daemons[3].stop(Signal::SIGKILL).await;
    for rank in &mut ranks {
        rank.finish().await.ok();
    }
    pod.daemons[0].until_map("............????").await;
    let all_gone = SystemTime::now();
    pod.daemons[0].restart(Signal::SIGKILL).await;
    pod.daemons[0].until_map("............????").await;
    assert_charged_no_later_than(&pod.daemons[0].history().await[0], all_gone);
    pod.daemons[3].start_again().await;
    pod.daemons[0].until_map("................").await;
    assert_charged_no_later_than(&pod.daemons[0].past("1").await, all_gone);
}

#[tokio::test]
async fn ranks_that_are_being_ended_as_their_daemons_go_down_keep_their_status_and_their_charge() {
    let mut pod = Pod::v4_32().await;
    let script = "trap 'echo warned' TERM; echo started; until read line; do :; done; exit 7";
    let arguments = "--gang a --chips 16 --kill-after 5m";
    let mut ranks = join_all(pod.daemons.iter().map(|daemon| daemon.job(arguments, script))).await;
    pod.daemons[0].run("cancel 1").await.ok();
    join_all(ranks.iter().map(|rank| rank.prints("warned"))).await;
    join_all(pod.daemons.iter_mut().map(|daemon| daemon.stop(Signal::SIGKILL))).await;
    let still_ran = SystemTime::now();
    join_all(ranks.iter_mut().map(async |rank| {
        rank.say("go").await;
        rank.finish().await
    }))
    .await;
    let all_gone = SystemTime::now();

    for daemon in &mut pod.daemons {
        daemon.start_again().await;
    }
    pod.daemons[0].until_map("................").await;
    let past = pod.daemons[0].past("1").await;
    let least = still_ran.duration_since(past.granted.unwrap().try_into().unwrap()).unwrap();
    assert!(past.exit_status == Some(7) && past.chip_seconds >= 16.0 * least.as_secs_f64(), "{past:?}");
    assert_charged_no_later_than(&past, all_gone);
}

#[tokio::test]
async fn a_gang_that_is_preempted_and_then_cancelled_while_a_daemon_is_down_does_not_queue_again() {
    let mut pod = Pod::v4_32().await;
    let script = "trap 'echo saving' TERM; echo started; until read line; do :; done; exit 7";
    let arguments = "--gang a --chips 16 --preemptible --requeue";
    let mut ranks = join_all(pod.daemons.iter().map(|daemon| daemon.job(arguments, script))).await;
    let waiter = pod.daemons[0].enqueue(chips(16)).await;
    join_all(ranks.iter().map(|rank| rank.prints("saving"))).await;
    pod.daemons[3].stop(Signal::SIGKILL).await;
    ranks[0].logs("host-3 cannot be heard").await;
    for rank in &mut ranks[..3] {
        rank.say("go").await;
        rank.logs("goes back into the queue").await;
    }
    ranks[3].say("go").await;
    waiter.release().await.unwrap();
    assert_eq!(pod.daemons[0].run("cancel 1").await.ok(), "Cancelled 1 job: 1.\n");

    pod.daemons[3].start_again().await;
    for rank in &mut ranks {
        assert_eq!(rank.finish().await.stdout.matches("started").count(), 1);
    }
    pod.daemons[0].until_map("................").await;
    assert_says(&pod.daemons[0].past("1").await.ending.unwrap().message, "preempted");
}

#[tokio::test]
async fn a_job_that_vanishes_with_its_daemon_is_charged_until_then() {
    let mut pod = Pod::v4_32().await;
    let job = pod.daemons[3].job("--chips 4", "").await;
    let still_ran = SystemTime::now();
    pod.daemons[3].stop(Signal::SIGKILL).await;
    pod.daemons[0].until_map("............????").await;
    wipe_out(job.pid);
    pod.daemons[3].start_again().await;
    let past = pod.daemons[0].past("1").await;
    assert!(SystemTime::try_from(past.ended.unwrap()).unwrap() >= still_ran && past.chip_seconds > 0.0, "{past:?}");
}
