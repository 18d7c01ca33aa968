//! Nobody becomes someone else, or gets more by coming another way.

use std::process::Stdio;

use nix::sys::signal::Signal;
use tonic::Code;
use tpud::api::v1;

use crate::support::{slice::Pod, *};

const ALICE: u32 = 4242;
const BOB: u32 = 4243;

#[tokio::test]
#[ignore = "needs root"]
async fn a_user_who_cannot_be_looked_up_keeps_her_job_and_gets_no_second_allowance() {
    for (before, after) in [(None, Some("no-users")), (Some("no-users"), None), (None, Some("users"))] {
        let launch = Launch::new("--simulate v4-8 --chips-per-user 1").with_stalls();
        if let Some(fault) = before {
            launch.stall(fault, "");
        }
        let mut daemon = launch.start().await;
        let mut command =
            daemon.command_as(ALICE, "run --chips 1 -- sh -c 'echo started; read -r line; echo done'").await;
        let mut job = Running::start(command.stdin(Stdio::piped()));
        job.prints("started").await;

        daemon.stop(Signal::SIGKILL).await;
        if let Some(fault) = before {
            launch.end_stall(fault);
        }
        if let Some(fault) = after {
            launch.stall(fault, "");
        }
        daemon.start_again().await;
        job.logs("re-attached").await;
        assert_says(&daemon.run_as(ALICE, "acquire --chips 1").await.failure(), "over the cap");
        assert_says(&daemon.run_as(BOB, "release 1").await.failure(), "belongs to");
        assert_eq!(job.finish().await.ok(), "started\ndone\n");
        assert_eq!(daemon.map().await, "....");
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_loopback_caller_counts_as_its_user_and_has_none_of_her_rights() {
    let alone = Launch::new("--simulate v4-8 --chips-per-user 1").start().await;
    let over_ipv6 = Launch::new("--simulate v4-8 --chips-per-user 1 --listen [::1]:0").start().await;
    let pod = Pod::start(2, |etcd, host| etcd.member("v4-16", host).with("--chips-per-user 1")).await;
    pod.daemons[1].until_map("........").await;
    for daemon in [&alone, &over_ipv6, &pod.daemons[1]] {
        let on_tcp =
            async |uid, arguments: &str| daemon.run_as(uid, &format!("--address {} {arguments}", daemon.tcp)).await;
        let first = daemon.run_as(ALICE, "acquire --chips 1 --request-id 0123456789abcdef --json").await.json();
        assert_says(&on_tcp(ALICE, "run --chips 1 --no-wait -- true").await.failure(), "uid:4242 over the cap");
        let repeat = on_tcp(ALICE, "acquire --chips 1 --request-id 0123456789abcdef").await;
        assert!(!repeat.stdout.contains(first["secret"].as_str().unwrap()));
        assert_says(&on_tcp(ALICE, "release 1").await.failure(), "needs its secret");
        assert_says(&on_tcp(0, "revoke 1").await.failure(), "is for admins");

        assert_eq!(on_tcp(BOB, "acquire --chips 1 --json").await.json()["lease"]["owner"], "uid:4243");
        assert_says(&daemon.run_as(BOB, "acquire --chips 1").await.failure(), "over the cap");
        assert_says(&daemon.run_as(ALICE, "release 2").await.failure(), "needs its secret");
        daemon.run_as(BOB, "release 2").await.ok();
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_client_that_is_shut_out_of_the_socket_does_not_go_round_by_tcp() {
    let launch = Launch::new("");
    launch.public_binary().await;
    let script = "ip link set lo up; mount -t tmpfs -o mode=755 none /run; mkfifo $DIR/up
        tpud serve --simulate v4-8 --state-dir $DIR/state > $DIR/up &
        read -r first_line < $DIR/up
        chmod 600 /run/tpud/tpud.sock
        setpriv --reuid 4242 --regid 4242 --clear-groups $DIR/tpud run --chips 1 -- echo ran";
    assert_says(&finish(&mut launch.alone_in_namespaces(script)).await.failure(), "tpud.sock: Permission denied");
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_caller_on_tcp_can_name_only_its_own_process_as_its_job() {
    let daemon = Daemon::simulate("v4-8").await;
    let someone_elses = Running::start(shell("echo up; exec cat").stdin(Stdio::piped()).uid(BOB));
    someone_elses.prints("up").await;
    for pid in [1, someone_elses.pid] {
        let start_ticks = procfs::process::Process::new(pid as i32).unwrap().stat().unwrap().starttime;
        let request =
            v1::HoldRequest { local_job: true, process: Some(v1::Process { pid, start_ticks }), ..waiting(chips(1)) };
        let held = daemon.anonymous().await.leases().hold(request).await;
        assert_refused(held, Code::PermissionDenied, "not the caller's own process");
    }
    assert_eq!(daemon.map().await, "....");
}

#[tokio::test]
#[ignore = "needs root"]
async fn an_identity_is_used_or_refused_and_never_ignored() {
    let launch = with_credentials(Launch::new("")).await;
    let script = "ip link set lo up; mount -t tmpfs none /run; mkfifo $DIR/up
        tpud serve --simulate v4-8 --state-dir $DIR/state --credentials $DIR/credentials > $DIR/up &
        read -r first_line < $DIR/up
        export TPUD_IDENTITY=$DIR/credentials/users/ursula
        tpud run --chips 1 -- tpud leases
        TPUD_IDENTITY= TPUD_ADDRESS= tpud cordon 1 --reason test
        tpud --address unix:/run/tpud/tpud.sock cordon 0 --reason test";
    let finished = finish(&mut launch.alone_in_namespaces(script)).await;
    assert_says(&finished.stdout, "ursula");
    assert_says(&finished.stdout, "Cordoned chip 1");
    assert_says(&finished.failure(), "an identity is for TCP");
}

#[tokio::test]
async fn a_job_that_outlives_its_leases_costs_the_daemon_nothing() {
    let alone = Launch::new("--simulate v4-8 --metrics-listen 127.0.0.1:0").start().await;
    let pod = Pod::start(2, |etcd, host| etcd.member("v4-16", host).with("--metrics-listen 127.0.0.1:0")).await;
    pod.daemons[1].until_map("........").await;
    for daemon in [&alone, &pod.daemons[1]] {
        let before = footprint(daemon).await;
        for _ in 0..100 {
            let mut guard = daemon.client.hold(v1::HoldRequest { local_job: true, ..waiting(chips(1)) });
            let lease = soon(guard.granted()).await.unwrap();
            daemon.release(&lease).await;
            let last_word = v1::ReleaseRequest { lease_id: lease.id, job_ended: true, ..Default::default() };
            daemon.client.leases().release(last_word).await.unwrap();
        }
        until_footprint(daemon, before).await;
    }
}

#[tokio::test]
async fn a_term_as_leader_leaves_no_task_behind() {
    let mut pod = Pod::start(1, |etcd, host| etcd.member("v4-8", host).with("--metrics-listen 127.0.0.1:0")).await;
    pod.daemons[0].until_map("....").await;
    let before = footprint(&pod.daemons[0]).await;
    assert!(before.1 > 0);
    for _ in 0..2 {
        let mut inventory = pod.daemons[0].client.inventory();
        let mut watch = inventory.watch_inventory(v1::WatchInventoryRequest {}).await.unwrap().into_inner();
        pod.etcd_process.signal(Signal::SIGKILL);
        pod.etcd_process.finish().await;
        while soon(watch.message()).await.is_ok() {}
        pod.etcd_process = Running::start(&mut pod.etcd.command(0));
        pod.daemons[0].until_map("....").await;
    }
    until_footprint(&pod.daemons[0], before).await;
}
