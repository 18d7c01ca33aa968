//! `tpud run` with jobs that behave as real ones do, on chips that are character devices.

use std::{
    os::{fd::OwnedFd, unix::process::ExitStatusExt},
    process::Stdio,
};

use futures_util::{StreamExt, stream};
use itertools::Itertools;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tokio::process::Command;
use tpud::api::v1;

use crate::support::{slice::Pod, *};

fn host() -> (Launch, [OwnedFd; 4]) {
    let launch = Launch::new("--metrics-listen 127.0.0.1:0").with_board("v4", 4);
    let devices = [0, 1, 2, 3].map(|index| launch.character_device(&format!("root/dev/accel{index}")));
    (launch, devices)
}

/// `open_chip()` opens the job's first chip.
fn python_job(daemon: &Daemon, arguments: &str, script: &str) -> Command {
    let prelude = "import multiprocessing, os, signal, subprocess, sys, threading, time
def open_chip(): return os.open('$DIR/root/dev/accel' + os.environ['TPU_VISIBLE_CHIPS'][0], os.O_RDWR | os.O_NOCTTY)\n";
    daemon.launch.write("train.py", &daemon.launch.expand(&format!("{prelude}{script}")));
    let mut command = daemon.command(&format!("run {arguments} --"));
    command
        .arg(tools::installed("venv/bin/python"))
        .arg("-u")
        .arg(daemon.launch.path("train.py"))
        .stdin(Stdio::piped());
    command
}

async fn printed_pid(job: &Running, word: &str) -> u32 {
    job.prints(word).await.split(' ').nth(1).unwrap().parse().unwrap()
}

#[tokio::test]
async fn threads_pools_and_helpers_end_with_the_job_and_its_chip_is_free_at_once() {
    let (launch, _devices) = host();
    let daemon = launch.start().await;
    let script = "if __name__ == '__main__':
    chip = open_chip()
    threading.Thread(target=time.sleep, args=[1000], daemon=True).start()
    for method in ['fork', 'spawn', 'forkserver']:
        with multiprocessing.get_context(method).Pool(2) as pool: print(sum(pool.map(abs, [-1, -2])))
    print('helper', subprocess.Popen(['sleep', '1000'], pass_fds=[chip], start_new_session=True).pid)
    sys.exit(3)";
    let mut job = Running::start(&mut python_job(&daemon, "--chips 1", script));
    let helper = printed_pid(&job, "helper").await;
    let finished = job.finish().await;
    assert_eq!((finished.status.code(), &finished.stdout[..6], is_alive(helper)), (Some(3), "3\n3\n3\n", false));
    assert_eq!(daemon.map().await, "....");
    let ended = daemon.logged("job_failed").await;
    assert_eq!((ended["name"].as_str(), ended["exit_status"].as_i64()), (Some("python train.py"), Some(3)));
}

#[tokio::test]
async fn a_job_that_starts_slowly_has_its_chip_to_itself_through_a_restart() {
    let (launch, _devices) = host();
    let mut daemon = launch.start().await;
    let script = "print('importing'); input(); open_chip(); print('open'); sys.stdin.read()";
    let mut job = Running::start(&mut python_job(&daemon, "--chip-ids 2", script));
    job.prints("importing").await;
    let mut next = Running::start(&mut daemon.command("run --chip-ids 2 -- echo ran"));
    next.logs("in the queue").await;
    daemon.restart(Signal::SIGKILL).await;
    job.say("go").await;
    job.prints("open").await;
    assert_eq!(daemon.map().await, "..#.");
    job.finish().await.ok();
    assert_eq!(next.finish().await.ok(), "ran\n");
}

/// `TPUD_RUNS` says how many for each way.
#[tokio::test]
async fn runs_by_every_way_of_addressing_never_hang_and_leave_nothing_behind() {
    let runs = std::env::var("TPUD_RUNS").map_or(40, |runs| runs.parse().unwrap());
    let (plain, _devices) = host();
    let (secured, _devices) = host();
    let (over_ipv6, _devices) = host();
    let plain = plain.start().await;
    let secured = with_credentials(secured).await.start().await;
    let abstract_name = format!("@tpud-test-{}", fastrand::u64(..));
    let over_ipv6 = over_ipv6.with("--listen [::1]:0 --socket").argument(&abstract_name).start().await;
    let by_name = |daemon: &Daemon| daemon.tcp.replace("127.0.0.1", "localhost");
    let identity = "--identity $DIR/credentials/users/ursula";

    for (daemon, way) in [
        (&plain, plain.socket.to_string()),
        (&plain, plain.tcp.clone()),
        (&plain, by_name(&plain)),
        (&over_ipv6, abstract_name),
        (&over_ipv6, over_ipv6.tcp.clone()),
        (&secured, format!("{} {identity}", secured.tcp)),
        (&secured, format!("{} {identity}", by_name(&secured))),
    ] {
        let before = footprint(daemon).await;
        let jobs = ["true", "sh -c 'exec 7<$DIR/root/dev/accel$TPU_VISIBLE_CHIPS'", "sh -c 'sleep 1000 &'"];
        let run = async |job| _ = daemon.run(&format!("--address {way} run --chips 1 -- {job}")).await.ok();
        stream::iter(jobs.into_iter().cycle().take(runs)).for_each_concurrent(6, run).await;
        assert_eq!((daemon.leases().await, daemon.map().await), (Vec::new(), "....".to_owned()), "{way}");
        until_footprint(daemon, before).await;
    }
}

#[tokio::test]
async fn it_exits_whatever_threads_a_preloaded_library_has() {
    let launch = Launch::new("--simulate v4-8").with_stalls();
    let daemon = launch.start().await;
    launch.stall("thread", "");
    for _ in 0..20 {
        let mut run = daemon.command("run --chips 1 -- sh -c 'exit 3'");
        run.env("LD_PRELOAD", tools::standin("stall.c")).env("STANDIN_STALLS", launch.path("stalls"));
        assert_eq!(finish(&mut run).await.status.code(), Some(3));
    }
}

#[tokio::test]
async fn a_killed_keeper_takes_its_job_with_it_and_spares_what_the_shell_had_started() {
    let (launch, _devices) = host();
    let daemon = launch.start().await;
    let job = "env -i sleep 1000 & echo child $!; wait";
    let script = format!(
        "(sleep 1000 >/dev/null 2>&1 & echo bystander $!; wait) 2>/dev/null | head -n 1 &
         exec {} --address {} run --chips 1 -- sh -c '{job}' > >(tee $DIR/log)",
        tools::binary(),
        daemon.socket
    );
    let run = Running::start(Command::new("bash").args(["-c", &launch.expand(&script)]));
    let (child, bystander) = (printed_pid(&run, "child").await, printed_pid(&run, "bystander").await);
    kill(run.descendant("tpud-keeper"), Signal::SIGKILL).unwrap();
    eventually("`tpud run` has ended", async || (!is_alive(run.pid)).then_some(())).await;
    let alive = [child, bystander].map(is_alive);
    for (pid, _) in [child, bystander].into_iter().zip(alive).filter(|(_, is_alive)| *is_alive) {
        kill(Pid::from_raw(pid as i32), Signal::SIGKILL).unwrap();
    }
    assert_eq!(alive, [false, true]);
    daemon.until_map("....").await;
}

#[tokio::test]
async fn behind_a_process_substitution_signals_and_the_exit_status_still_pass() {
    let daemon = Daemon::simulate("v4-8").await;
    let job = "trap \"exit 7\" TERM; echo started; sleep 1000 & wait";
    let script =
        format!("exec {} --address {} run --chips 1 -- sh -c '{job}' > >(cat)", tools::binary(), daemon.socket);
    let mut run = Running::start(Command::new("bash").args(["-c", &script]));
    run.prints("started").await;
    run.signal(Signal::SIGTERM);
    assert_eq!((run.finish().await.status.code(), daemon.map().await), (Some(7), "....".to_owned()));
}

#[tokio::test]
async fn children_that_survive_the_killing_of_all_our_processes_keep_the_chips_draining() {
    let (launch, _devices) = host();
    let mut daemon = launch.start().await;
    let job = daemon.job("--chips 2", "sleep 1000 & echo child $!").await;
    let child = printed_pid(&job, "child").await;
    let ours = [job.pid].into_iter().chain(job.children()).join(" ");
    finish(&mut shell(&format!("kill -STOP {ours}; kill -KILL {ours}"))).await;
    daemon.logged("lease ended").await;
    daemon.restart(Signal::SIGKILL).await;
    let waited = daemon.run("run --chips 4 --wait 1s -- true").await;
    kill(Pid::from_raw(child as i32), Signal::SIGKILL).unwrap();
    assert_eq!(waited.status.code(), Some(75));
    daemon.until_map("....").await;
}

#[tokio::test]
async fn a_signal_for_the_witness_alone_does_not_swallow_the_next() {
    let daemon = Daemon::simulate("v4-8").await;
    let script = "trap 'echo got USR1' USR1; trap 'exit 7' TERM; echo started; while :; do sleep 1000 & wait; done";
    for stray in [Signal::SIGTERM, Signal::SIGSTOP, Signal::SIGKILL] {
        let mut job = daemon.job("--chips 1", script).await;
        kill(job.descendant("tpud-witness"), stray).unwrap();
        // Once this has come through, the stray signal is in the past.
        job.signal(Signal::SIGUSR1);
        job.prints("got USR1").await;
        job.signal(Signal::SIGTERM);
        assert_eq!(job.finish().await.status.code(), Some(7), "{stray}");
    }
}

#[tokio::test]
async fn a_waiter_under_nohup_ignores_a_hang_up() {
    let daemon = Daemon::simulate("v4-8").await;
    let lease = daemon.acquire(chips(4)).await;
    let script = format!("trap '' HUP; exec {} --address {} run --chips 1 -- echo ran", tools::binary(), daemon.socket);
    let mut waiter = Running::start(&mut shell(&script));
    waiter.logs("in the queue").await;
    kill(waiter.descendant("tpud-keeper"), Signal::SIGHUP).unwrap();
    daemon.release(&lease).await;
    assert_eq!(waiter.finish().await.ok(), "ran\n");
}

#[tokio::test]
async fn a_job_that_has_filled_its_pipe_can_still_be_revoked() {
    let daemon = Daemon::simulate("v4-8").await;
    let mut command = daemon.command("run --chips 1 --kill-after 0.1 -- sh -c 'trap \"\" TERM; exec yes >&2'");
    let mut job = command.stderr(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let unread = job.stderr.take().unwrap();
    let is_full = || rustix::io::ioctl_fionread(&unread).unwrap() >= 1 << 16;
    eventually("the pipe is full", async || is_full().then_some(())).await;
    daemon.run("revoke 1 --grace 0.1").await.ok();
    assert_eq!(soon(job.wait()).await.unwrap().signal(), Some(9));
}

#[tokio::test]
async fn force_kills_a_job_at_any_stage_of_its_end() {
    let (launch, _devices) = host();
    let daemon = launch.start().await;
    let stubborn =
        "signal.signal(signal.SIGTERM, signal.SIG_IGN); open_chip(); print('pid', os.getpid()); time.sleep(1000)";
    for before in ["nothing", "a notice", "its end", "the front's death"] {
        let mut job = Running::start(&mut python_job(&daemon, "--chips 2 --kill-after 1h", stubborn));
        let pid = printed_pid(&job, "pid").await;
        let lease = daemon.leases().await.remove(0).id;
        match before {
            "a notice" => _ = daemon.run(&format!("revoke {lease} --grace 1h")).await.ok(),
            "its end" => assert_says(&daemon.run(&format!("revoke {lease} --grace 0")).await.ok(), "--force"),
            "the front's death" => {
                job.signal(Signal::SIGKILL);
                daemon.until_map("~~..").await;
            }
            _ => {}
        }
        daemon.run(&format!("revoke {lease} --force")).await.ok();
        assert_eq!((job.finish().await.status.signal(), is_alive(pid)), (Some(9), false), "{before}");
        daemon.until_map("....").await;
    }
}

#[tokio::test]
async fn force_frees_what_a_living_job_has_not_opened_and_names_what_it_has() {
    let alone = Daemon::simulate("v4-8").await;
    let pod = Pod::start(1, |etcd, host| etcd.member("v4-8", host)).await;
    for mut daemon in pod.daemons.into_iter().chain([alone]) {
        let mut guard = daemon.client.hold(v1::HoldRequest { local_job: true, ..waiting(chips(2)) });
        soon(guard.granted()).await.unwrap();
        let mut leftover = holding(&daemon.launch, "state/dev/accel1").await;
        daemon.run("revoke 1 --grace 0").await.ok();
        assert_says(&daemon.run("status").await.ok(), &format!("pid {}, has not ended", std::process::id()));
        for command in ["revoke 1", "release 1"] {
            assert_says(&daemon.run(command).await.failure(), "`tpud revoke 1 --force`");
        }

        until_chip(&daemon, 1, |chip| !chip.holders.is_empty()).await;
        assert_says(&daemon.run("revoke 1 --force").await.ok(), &format!("open in pid {}", leftover.pid));
        daemon.restart(Signal::SIGKILL).await;
        daemon.until_map(".~..").await;
        leftover.finish().await.ok();
        daemon.until_map("....").await;
    }
}

#[tokio::test]
async fn a_shell_gets_chips_of_its_own_host_or_stops() {
    let Pod { daemons, .. } = &Pod::v4_32().await;
    let tpud = format!("{} --address {}", tools::binary(), daemons[2].socket);
    let eval = async |before: &str, arguments: &str| {
        let script = format!("set -e; eval \"$({before} {tpud} {arguments})\"; echo $TPU_VISIBLE_CHIPS");
        finish(&mut shell(&script)).await
    };
    // The tightest gap is on another host.
    daemons[0].acquire(chip_ids(&[0])).await;
    assert_eq!(eval("", "acquire --chips 2 --env").await.ok(), "0,1\n");
    assert_eq!(daemons[0].map().await, "#.......##......");

    for (before, arguments, saying) in [
        ("", "acquire --chips 4 --env", "it fits on host-"),
        ("", "acquire --chip-ids 1 --env", "only the chips of this host"),
        ("", "acquire --chips 8 --env", "--gang"),
        ("", "acquire --chip 1 --env", "unexpected argument"),
        ("", "acquire --chips 1 --evn", "unexpected argument"),
        ("", "aquire --chips 1 --env", "unrecognized subcommand"),
        ("", "acquire --chips 1 --json --env", "cannot be used with"),
        ("", "acquire --chips 1 --name run --ttl x --env", "invalid value"),
        ("timeout -s HUP 1", "acquire --chips 4 --wait --env", ""),
        ("timeout 1", "acquire --chips 4 --wait --env", ""),
    ] {
        assert_says(&eval(before, arguments).await.failure(), saying);
    }
}
