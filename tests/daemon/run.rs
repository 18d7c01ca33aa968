//! `tpud run`, with real processes.

use std::{os::unix::process::ExitStatusExt, process::Stdio};

use itertools::Itertools;
use nix::{
    sys::signal::{Signal, kill, killpg},
    unistd::Pid,
};
use tokio::io::AsyncWriteExt;

use crate::support::*;

/// Leaves a process in a session of its own that has the chip open and ignores TERM, and prints its pid.
const ESCAPEE: &str = "mkfifo $DIR/ready
    (setsid sh -c 'trap \"\" TERM; exec 7<$DIR/state/dev/accel0; echo $$ >$DIR/ready; exec sleep 1000' &)
    echo escapee $(cat $DIR/ready)";

async fn escapee(job: &Running) -> u32 {
    job.prints("escapee").await.split(' ').nth(1).unwrap().parse().unwrap()
}

fn keeper_of(job: &Running) -> Pid {
    job.descendant("tpud-keeper")
}

#[tokio::test]
async fn four_jobs_run_side_by_side_while_a_fifth_waits() {
    let daemon = Daemon::simulate("v4-8").await;
    let script = "exec 7<$DIR/state/dev/accel$TPU_VISIBLE_CHIPS; echo chip $TPU_VISIBLE_CHIPS port $TPU_PROCESS_PORT";
    let mut jobs = Vec::new();
    for chip in 0..4 {
        jobs.push(daemon.job("--chips 1", script).await);
        assert_eq!(jobs[chip].prints("chip").await, format!("chip {chip} port 847{}", chip + 1));
    }
    assert_eq!(daemon.run("run --chips 1 --no-wait -- true").await.status.code(), Some(75));
    assert_eq!(daemon.run("run --chips 1 --wait 10ms -- true").await.status.code(), Some(75));

    let mut fifth = Running::start(&mut daemon.command("run --chips 1 -- printenv TPU_VISIBLE_CHIPS"));
    assert_says(&fifth.logs("number 1 in the queue").await, "0 of 4 are free. Holding: ");
    jobs[2].finish().await.ok();
    assert_eq!(fifth.finish().await.ok(), "2\n");
    assert_eq!(daemon.map().await, "##.#", "the chip is free by the time that `tpud run` exits");
}

#[tokio::test]
async fn it_behaves_like_the_command_itself() {
    let daemon = Daemon::simulate("v4-8").await;
    let mut cat = Running::start(daemon.command("run --chips 1 cat -").stdin(Stdio::piped()));
    cat.child.stdin.as_mut().unwrap().write_all(b"through\n").await.unwrap();
    let finished = cat.finish().await;
    assert_eq!((&*finished.stdout, &*finished.stderr), ("through\n", ""));

    for (command, code, signal) in [
        ("sh -c 'exit 42'", Some(42), None),
        ("sh -c 'kill -INT $$'", None, Some(2)),
        ("sh -c 'kill -SEGV $$'", None, Some(11)),
        ("sh -c 'kill -KILL $$'", None, Some(9)),
        ("no-such-program", Some(127), None),
        ("/etc/passwd", Some(126), None),
    ] {
        let status = daemon.run(&format!("run --chips 4 --no-wait -- {command}")).await.status;
        assert_eq!((status.code(), status.signal()), (code, signal), "{command}");
    }
    let masks = "grep -E 'Sig(Blk|Ign)' /proc/self/status";
    assert_eq!(daemon.run(&format!("run --chips 1 -- {masks}")).await.ok(), finish(&mut shell(masks)).await.ok());
    assert_eq!(daemon.run("run --chips 1 echo --json --help").await.ok(), "--json --help\n");
}

#[tokio::test]
async fn signals_reach_the_command_and_end_a_wait() {
    let daemon = Daemon::simulate("v5e-1").await;
    let script = "trap 'echo got USR1' USR1; trap 'exit 7' TERM; echo started; while :; do sleep 1000 & wait; done";
    let mut job = daemon.job("--chips 1", script).await;
    for signal in [Signal::SIGINT, Signal::SIGKILL] {
        let mut waiter = Running::start(&mut daemon.command("run --chips 1 -- echo ran"));
        waiter.logs("in the queue").await;
        waiter.signal(signal);
        let finished = waiter.finish().await;
        assert_eq!((finished.status.signal(), &*finished.stdout), (Some(signal as i32), ""));
        eventually("it has left the queue", async || (daemon.leases().await.len() == 1).then_some(())).await;
    }
    job.signal(Signal::SIGUSR1);
    job.prints("got USR1").await;
    job.signal(Signal::SIGTERM);
    assert_eq!(job.finish().await.status.code(), Some(7));
}

#[tokio::test]
async fn what_a_command_leaves_behind_is_ended() {
    let daemon = Daemon::simulate("v4-8").await;
    let mut job = daemon.job("--chips 1 --kill-after 0.1", ESCAPEE).await;
    let escapee = escapee(&job).await;
    job.finish().await.ok();
    assert!(!is_alive(escapee));
    daemon.until_map("....").await;
}

#[tokio::test]
async fn after_sigkill_the_chips_drain_until_the_whole_tree_has_gone() {
    for over_tcp in [false, true] {
        let mut daemon = Daemon::simulate("v4-8").await;
        let address = if over_tcp { daemon.tcp.clone() } else { daemon.socket.to_string() };
        let job = daemon.job(&format!("--address {address} --chips 2 --kill-after 1h"), ESCAPEE).await;
        let escapee = escapee(&job).await;
        job.signal(Signal::SIGKILL);
        // The job has not opened its second chip, but it still could.
        daemon.until_map("~~..").await;
        daemon.restart(Signal::SIGKILL).await;
        assert_eq!(daemon.map().await, "~~..");
        kill(Pid::from_raw(escapee as i32), Signal::SIGKILL).unwrap();
        daemon.until_map("....").await;
    }
}

#[tokio::test]
async fn the_command_does_not_outlive_the_killing_of_all_our_processes() {
    let daemon = Daemon::simulate("v4-8").await;
    let mut job = daemon.job("--chips 1", "echo started; exec sleep 1000").await;
    let ours = [job.pid].into_iter().chain(job.children()).join(" ");
    finish(&mut shell(&format!("kill -STOP {ours}; kill -KILL {ours}"))).await;
    // Its output closes only when the command has gone.
    assert_eq!(job.finish().await.status.signal(), Some(9));
}

#[tokio::test]
async fn a_signal_for_the_process_group_reaches_the_command_once() {
    let daemon = Daemon::simulate("v4-8").await;
    let script = "import signal
awaited = {signal.SIGINT, signal.SIGWINCH}
signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
print('started', flush=True)
while True: print('got', signal.sigwait(awaited).name, flush=True)";
    let mut command = daemon.command("run --chips 1 --");
    let mut job =
        Running::start(command.arg(tools::installed("venv/bin/python")).args(["-c", script]).process_group(0));
    job.prints("started").await;
    eventually("the keeper has left the group", async || {
        (nix::unistd::getpgid(Some(keeper_of(&job))) == Ok(keeper_of(&job))).then_some(())
    })
    .await;
    killpg(Pid::from_raw(job.pid as i32), Signal::SIGINT).unwrap();
    job.prints("got SIGINT").await;
    // Signals are passed on in the order of their numbers, so a second INT would come before this.
    job.signal(Signal::SIGWINCH);
    job.prints("got SIGWINCH").await;
    job.signal(Signal::SIGTERM);
    assert_eq!(job.finish().await.stdout, "started\ngot SIGINT\ngot SIGWINCH\n");
}

#[tokio::test]
async fn a_job_that_ends_while_the_daemon_is_away_does_not_keep_its_chips() {
    let mut daemon = Daemon::simulate("v4-8").await;
    let mut job = daemon.job("--chips 4", "").await;
    daemon.stop(Signal::SIGKILL).await;
    job.logs("the daemon is away").await;
    job.finish().await.ok();
    daemon.start_again().await;
    daemon.until_map("....").await;
}

#[tokio::test]
async fn the_tree_ends_whichever_of_our_processes_is_killed() {
    for victim in ["front", "keeper", "group"] {
        let daemon = Daemon::simulate("v4-8").await;
        let mut command = daemon.command("run --chips 1 --kill-after 0.1 -- sh -c");
        let mut job = Running::start(command.arg(daemon.launch.expand(ESCAPEE) + "\nsleep 1000").process_group(0));
        let escapee = escapee(&job).await;
        let pid = |pid: u32| Pid::from_raw(pid as i32);
        let keeper = keeper_of(&job);
        eventually("the keeper has left the group", async || {
            (nix::unistd::getpgid(Some(keeper)) == Ok(keeper)).then_some(())
        })
        .await;
        match victim {
            "front" => kill(pid(job.pid), Signal::SIGKILL),
            "keeper" => kill(keeper_of(&job), Signal::SIGKILL),
            _ => killpg(pid(job.pid), Signal::SIGKILL),
        }
        .unwrap();
        job.finish().await;
        daemon.until_map("....").await;
        assert!(!is_alive(escapee), "{victim}");
    }
}

#[tokio::test]
async fn a_job_and_a_waiter_ride_out_a_restart() {
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let mut daemon = Daemon::simulate("v4-8").await;
        let mut job = daemon.job("--chips 4", "").await;
        let mut waiter = Running::start(&mut daemon.command("run --chips 1 -- true"));
        waiter.logs("in the queue").await;
        daemon.restart(signal).await;
        job.logs("re-attached").await;
        assert_eq!(daemon.map().await, "####");
        job.finish().await.ok();
        waiter.finish().await.ok();
    }
}

#[tokio::test]
async fn a_revoked_job_gets_term_at_the_notice_and_kill_at_the_end() {
    let daemon = Daemon::simulate("v4-8").await;
    let stubborn = "trap 'echo saving' TERM; echo started; while :; do sleep 1000 & wait; done";
    for (lease, graces) in [(1, &["1h", "0.05"][..]), (2, &["0"])] {
        let mut job = daemon.job("--chips 1 --kill-after 0.5", stubborn).await;
        for grace in graces {
            daemon.run(&format!("revoke {lease} --reason maintenance --grace {grace}")).await.ok();
            job.prints("saving").await;
        }
        let finished = job.finish().await;
        assert_eq!(finished.status.signal(), Some(9));
        assert_says(&finished.stderr, "maintenance");
        daemon.until_map("....").await;
    }
}

#[tokio::test]
async fn a_job_whose_lease_is_lost_is_ended() {
    let mut daemon = Daemon::simulate("v4-8").await;
    let mut job = daemon.job("--chips 1", "echo started; exec sleep 1000").await;
    daemon.stop(Signal::SIGKILL).await;
    std::fs::remove_dir_all(daemon.launch.path("state")).unwrap();
    daemon.start_again().await;
    assert_eq!(job.finish().await.status.signal(), Some(15));
}

#[tokio::test]
async fn per_chip_starts_linked_processes_and_ends_them_when_one_fails() {
    let daemon = Daemon::simulate("v4-32").await;
    daemon.acquire(chip_ids(&[0])).await;
    let show = "echo $CLOUD_TPU_TASK_ID $LOCAL_RANK/$WORLD_SIZE $TPU_VISIBLE_CHIPS $TPU_PROCESS_PORT \
                $TPU_CHIPS_PER_PROCESS_BOUNDS $TPU_PROCESS_BOUNDS $TPU_PROCESS_ADDRESSES $MASTER_PORT";
    let shown = daemon.run(&format!("run --chips 2 --per-chip -- sh -c '{show}'")).await.ok();
    let shared = "1,1,1 2,1,1 localhost:8473,localhost:8474 8484";
    assert_eq!(
        shown.lines().sorted().collect_vec(),
        [format!("0 0/2 2 8473 {shared}"), format!("1 1/2 3 8474 {shared}")]
    );

    let failing = daemon.run("run --chips 2 --per-chip -- sh -c '[ $RANK = 1 ] && exit 3; sleep 1000'").await;
    assert_eq!(failing.status.code(), Some(3));
    assert_says(&daemon.run("run --chip-ids 4 -- true").await.failure(), "only the chips of this host");
    assert_eq!(daemon.run("run --chips 4 --no-wait -- true").await.status.code(), Some(75), "other hosts are no use");
}

#[tokio::test]
async fn acquire_env_is_safe_to_eval_and_says_when_it_expires() {
    let daemon = Daemon::simulate("v4-8").await;
    let tpud = format!("{} --address {}", tools::binary(), daemon.socket);
    let script = format!("eval $({tpud} acquire --chips 2 --ttl 2h --env); echo $TPU_VISIBLE_CHIPS; {tpud} release");
    let finished = finish(&mut shell(&script)).await;
    assert_says(&finished.stderr, "expires in 2h");
    assert_eq!(finished.ok(), "0,1\nReleased lease 1.\n");

    daemon.acquire(chips(4)).await;
    let script = format!("eval \"$({tpud} acquire --chips 1 --env)\" && echo went on");
    assert_says(&finish(&mut shell(&script)).await.failure(), "no room");
}
