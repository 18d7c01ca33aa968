//! Fair turns, priorities, loans of earmarked chips and time limits, with real jobs.

use std::os::unix::process::ExitStatusExt;

use itertools::Itertools;
use nix::sys::signal::Signal;
use tonic::Code;
use tpud::api::v1::{self, EndCause};

use crate::support::{slice::Pod, *};

fn of(owner: &str, count: i32) -> v1::AcquireRequest {
    v1::AcquireRequest { owner: owner.to_owned(), ..chips(count) }
}

async fn queue_of(daemon: &Daemon) -> Vec<String> {
    let waiters = daemon.leases().await.into_iter().filter(|lease| lease.queue_position > 0);
    waiters.sorted_by_key(|lease| lease.queue_position).map(|lease| lease.owner).collect()
}

#[tokio::test]
async fn a_light_user_goes_before_a_sweep_also_after_a_crash_unless_that_is_turned_off() {
    for (flags, order) in [("", ["light", "sweep", "sweep"]), ("--fair-share-half-life 0", ["sweep", "sweep", "light"])]
    {
        let mut daemon = Launch::new(&format!("--simulate v4-8 {flags}")).start().await;
        daemon.release(&daemon.acquire(of("sweep", 4)).await).await;
        daemon.acquire(of("third", 4)).await;
        let mut guards = Vec::new();
        for owner in ["sweep", "sweep", "light"] {
            guards.push(daemon.enqueue(of(owner, 1)).await);
        }
        assert_eq!(queue_of(&daemon).await, order);
        daemon.restart(Signal::SIGKILL).await;
        assert_eq!(queue_of(&daemon).await, order);
    }
}

#[tokio::test]
async fn only_an_admins_priority_passes_other_users() {
    let daemon = Launch::new("--simulate v4-8 --fair-share-half-life 0").start().await;
    daemon.acquire(chips(4)).await;
    let _first = daemon.enqueue(of("first", 4)).await;
    let mut pushy = daemon.anonymous().await.hold(waiting(v1::AcquireRequest { priority: 100, ..chips(4) }));
    assert_eq!(until(&mut pushy, |_| true).await.queue_position, 2);
    assert_eq!(daemon.enqueue(v1::AcquireRequest { priority: 1, ..of("urgent", 4) }).await.lease().queue_position, 1);
}

#[tokio::test]
async fn earmarked_chips_are_lent_to_jobs_that_will_be_out_of_the_way() {
    let daemon = Daemon::simulate("v4-8").await;
    let mut holder = daemon.job("--chips 2 --time 1h", "").await;
    let large = Running::start(&mut daemon.job_command("--chips 4", ""));
    assert_says(&large.logs("waiting for 4 chips").await, "It should start within");
    for refused in
        ["run --chips 1 --no-wait true", "run --chips 1 --time 2h --no-wait true", "acquire --chips 1 --time 1m"]
    {
        assert_says(&daemon.run(refused).await.failure(), "earmarked");
    }
    daemon.run("run --chips 2 --time 10m --no-wait true").await.ok();
    let mut borrower = daemon.job("--chips 2 --preemptible", "").await;
    holder.finish().await.ok();
    borrower.logs("preempted by").await;
    large.prints("started").await;
    assert_eq!(borrower.finish().await.status.signal(), Some(15));
}

#[tokio::test]
async fn a_job_gets_its_notice_at_its_time_limit_whatever_happens_to_the_daemon() {
    let mut daemon = Launch::new("--simulate v4-8 --max-time 1s --notice 1s").start().await;
    let too_long = daemon.try_acquire(v1::AcquireRequest { time_limit: seconds(2.0), ..chips(1) }).await;
    assert_refused(too_long, Code::InvalidArgument, "max_time");
    let job = daemon.job("--chips 1", "trap 'echo saving' TERM; echo started; while :; do sleep 0.05; done").await;
    daemon.restart(Signal::SIGKILL).await;
    job.prints("saving").await;
    let past = daemon.past("1").await;
    assert_eq!((past.ending.unwrap().cause(), past.exit_status), (EndCause::TimeLimit, Some(137)));
}

#[tokio::test]
async fn a_holder_that_overstays_is_shown_and_charged() {
    let daemon = Launch::new("--simulate v4-8 --notice 0").start().await;
    let lease = daemon.acquire(v1::AcquireRequest { time_limit: seconds(0.5), ..chip_ids(&[0]) }).await;
    let open = std::fs::File::open(daemon.launch.path("state/dev/accel0")).unwrap();
    eventually("it is shown", async || daemon.run("status").await.ok().contains("overstayed by").then_some(())).await;
    drop(open);
    let past = daemon.past(&lease.id).await;
    assert!(past.overstayed.unwrap().seconds >= 1 && past.chip_seconds >= 1.5, "{past:?}");
}

#[tokio::test]
async fn shares_and_the_history_outlive_a_slices_leader() {
    let mut pod = Pod::v4_32().await;
    let member = pod.daemons.pop().unwrap();
    member.run("run --chips 4 --name first -- sh -c 'exit 3'").await.failure();
    member.release(&member.acquire(of("sweep", 16)).await).await;
    member.until_map(&".".repeat(16)).await;
    pod.daemons[0].restart(Signal::SIGKILL).await;
    member.until_map(&".".repeat(16)).await;

    let history = member.history().await;
    assert_eq!(history.iter().map(|it| (it.chips.len(), it.exit_status)).collect_vec(), [(16, None), (4, Some(3))]);
    member.acquire(of("third", 16)).await;
    let _guards = [member.enqueue(of("sweep", 16)).await, member.enqueue(of("light", 16)).await];
    assert_eq!(queue_of(&member).await, ["light", "sweep"]);
}
