//! Commands and jobs that are stopped at a bad moment.

use std::{os::unix::process::ExitStatusExt, process::Stdio, time::Duration};

use nix::{
    sys::signal::{Signal, kill, killpg},
    unistd::Pid,
};

use crate::support::{slice::Pod, *};

#[tokio::test]
async fn a_preempted_trainer_has_its_workers_until_it_has_saved() {
    let daemon = Daemon::simulate("v4-8").await;
    let script = "import concurrent.futures, signal
with concurrent.futures.ProcessPoolExecutor(2) as pool:
    pool.submit(abs, 0).result()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    stopping = []
    signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
    print('training')
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    while not stopping: pool.submit(abs, 0).result()
    print('saved', sum(pool.map(abs, range(1000))), len(stopping))";
    daemon.launch.write("train.py", script);
    let python = tools::installed("venv/bin/python");
    // The shell dies of its TERM, and leaves the trainer to the keeper.
    for wrapper in ["exec {}", "{}; echo unreached"] {
        let train = wrapper.replace("{}", &format!("{} -u $DIR/train.py", python.display()));
        let mut command = daemon.command("run --chips 4 --preemptible -- sh -c");
        let mut job = Running::start(command.arg(daemon.launch.expand(&train)));
        job.prints("training").await;
        daemon.run("run --chips 4 -- true").await.ok();
        assert_says(&job.finish().await.stdout, "saved 499500 1\n");
    }
}

#[tokio::test]
async fn a_signal_for_the_group_reaches_a_command_that_has_left_it() {
    let daemon = Daemon::simulate("v4-8").await;
    for wrapper in ["timeout 1000", "setsid"] {
        let mut command = daemon.command(&format!("run --chips 1 -- {wrapper} sh -c 'echo started; exec sleep 1000'"));
        let mut job = Running::start(command.process_group(0));
        job.prints("started").await;
        killpg(Pid::from_raw(job.pid as i32), Signal::SIGHUP).unwrap();
        assert_eq!(job.finish().await.status.signal(), Some(Signal::SIGHUP as i32), "{wrapper}");
    }
}

#[tokio::test]
async fn a_signal_for_the_group_just_as_a_job_starts_reaches_it_once() {
    let daemon = Daemon::simulate("v4-8").await;
    let script =
        "trap 'n=$((n+1))' INT; trap 'echo got $n; exit' USR1; kill -INT 0; echo started; until read x; do :; done";
    daemon.launch.write("count.sh", script);
    // On one core and with this policy, the job runs on while the process that has started it waits.
    let on_one_core = "taskset -c $(taskset -cp $$ | grep -o '[0-9]*$') chrt --batch 0";
    let run =
        format!("exec {on_one_core} {} --address {} run --chips 1 -- sh $DIR/count.sh", tools::binary(), daemon.socket);
    for _ in 0..20 {
        let mut job = Running::start(shell(&daemon.launch.expand(&run)).stdin(Stdio::piped()).process_group(0));
        job.prints("started").await;
        job.signal(Signal::SIGUSR1);
        assert_eq!(job.prints("got").await, "got 1");
        job.finish().await;
    }
}

#[tokio::test]
async fn a_signal_at_any_moment_of_the_start_is_obeyed_and_leaves_no_lease() {
    let daemon = Daemon::simulate("v4-8").await;
    let mut random = fastrand::Rng::with_seed(1);
    for arguments in ["run --chips 1 -- sleep 1000", "acquire --chips 1 --ttl 1h --wait --env"] {
        for address in [daemon.socket.to_string(), daemon.tcp.clone()].iter().cycle().take(150) {
            let mut command =
                Running::start(daemon.command(&format!("--address {address} {arguments}")).process_group(0));
            std::thread::sleep(Duration::from_micros(random.u64(..25_000)));
            let _it_may_have_finished = killpg(Pid::from_raw(command.pid as i32), Signal::SIGTERM);
            let is_told_of_a_lease = command.finish().await.stdout.contains("TPUD_LEASE");
            let leases = daemon.leases().await;
            assert_eq!(leases.len(), usize::from(is_told_of_a_lease), "{address} {arguments}: {leases:?}");
            for lease in leases {
                daemon.release(&lease).await;
            }
        }
    }
}

#[tokio::test]
async fn a_lease_that_cannot_be_printed_is_given_back() {
    let daemon = Daemon::simulate("v4-8").await;
    let script = format!("{} --address {} acquire --chips 1 --ttl 1h >/dev/full", tools::binary(), daemon.socket);
    assert_says(&finish(&mut shell(&script)).await.failure(), "there is no lease");
    assert_eq!(daemon.map().await, "....");
}

#[tokio::test]
async fn a_local_job_that_is_killed_does_not_linger() {
    let daemon = Daemon::simulate("v4-8").await;
    let job = daemon.job(&format!("--address {} --chips 4", daemon.tcp), "").await;
    kill(job.descendant("tpud-keeper"), Signal::SIGKILL).unwrap();
    assert_eq!(daemon.logged("lease ended").await["why"], "its job has exited");
}

#[tokio::test]
async fn force_kills_a_job_whose_keeper_cannot() {
    let alone = Daemon::simulate("v4-8").await;
    let pod = Pod::start(1, |etcd, host| etcd.member("v4-8", host)).await;
    for daemon in pod.daemons.iter().chain([&alone]) {
        let mut job = daemon.job("--chips 2", "sleep 1000 & echo child $!").await;
        let child = job.prints("child").await.split(' ').nth(1).unwrap().parse().unwrap();
        let keeper = job.descendant("tpud-keeper");
        kill(keeper, Signal::SIGSTOP).unwrap();
        daemon.run("revoke 1 --force").await.ok();
        eventually("the job has been killed", async || (!is_alive(child)).then_some(())).await;
        kill(keeper, Signal::SIGCONT).unwrap();
        assert_eq!(job.finish().await.status.signal(), Some(Signal::SIGKILL as i32));
    }
}

#[tokio::test]
async fn a_pipe_that_the_command_closes_is_seen_to_close() {
    let daemon = Daemon::simulate("v4-8").await;
    let mut command = daemon.command("run --chips 1 -- sh -c 'echo all; exec sleep 1000 >&-'");
    let mut job = command.stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let mut output = Vec::new();
    soon(tokio::io::copy(&mut job.stdout.take().unwrap(), &mut output)).await.unwrap();
    assert_eq!((&output[..], daemon.map().await), (&b"all\n"[..], "#...".to_owned()));
}
