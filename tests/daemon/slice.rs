//! Daemons that lease one slice together, through a real etcd.

use std::{fs, time::Duration};

use itertools::Itertools;
use nix::sys::signal::Signal;
use tonic::Code;
use tpud::api::v1::{self, get_device_request::Selector};

use crate::support::{slice::*, *};

#[tokio::test]
async fn any_daemon_serves_the_whole_slice() {
    let Pod { daemons, .. } = &Pod::v4_32().await;
    let mut watch =
        daemons[3].client.inventory().watch_inventory(v1::WatchInventoryRequest {}).await.unwrap().into_inner();
    assert!(watch.message().await.unwrap().unwrap().snapshot);
    daemons[2].run("cordon --host 0 --reason repair").await.ok();
    assert_eq!(watch.message().await.unwrap().unwrap().chips.len(), 4);

    let lease = daemons[1].acquire(chips(8)).await;
    let ranks = lease.ranks.iter().map(|rank| &*rank.env["TPU_WORKER_ID"]).collect_vec();
    assert_eq!((ranks, &*lease.env["TPU_HOST_BOUNDS"]), (vec!["0", "1"], "1,1,2"));
    assert_eq!(lease.env["TPU_WORKER_HOSTNAMES"], "127.0.0.1,127.0.0.1");
    assert_eq!(daemons[3].map().await, "xxxx########....");
    assert_refused(daemons[2].try_acquire(chips(8)).await, Code::ResourceExhausted, "no room");
    assert_says(&daemons[3].run("status").await.ok(), "# 8 leased");

    // What is local is local to the daemon that was asked.
    assert_eq!(daemons[3].run("run --chips 1 -- printenv TPU_VISIBLE_CHIPS").await.ok(), "0\n");
    assert_eq!(daemons[1].run("run --chips 1 --no-wait -- true").await.status.code(), Some(75));
    assert_eq!(ids_of(&daemons[3].acquire(v1::AcquireRequest { ordinals: vec![1], ..Default::default() }).await), [13]);
    let in_lease =
        v1::GetDeviceRequest { selector: Some(Selector::Ordinal(0)), lease_id: lease.id.clone(), ..Default::default() };
    assert_eq!(daemons[2].client.topology().get_device(in_lease).await.unwrap().into_inner().device.unwrap().id(), 8);

    let mut waiter = daemons[2].enqueue(chips(8)).await;
    daemons[0].release(&lease).await;
    assert!(soon(waiter.granted()).await.unwrap().fence > lease.fence);
}

#[tokio::test]
async fn a_lease_is_granted_only_when_every_host_confirms() {
    let Pod { daemons, .. } = &Pod::v4_32().await;
    let node = fs::File::open(daemons[2].launch.path("state/dev/accel1")).unwrap();
    assert!(daemons[1].try_acquire(chips(16)).await.is_err());
    daemons[0].until_map(".........!......").await;
    drop(node);
    daemons[0].until_map("................").await;

    daemons[2].process.signal(Signal::SIGSTOP);
    daemons[3].process.signal(Signal::SIGSTOP);
    assert_refused(
        daemons[1].try_acquire(chips(16)).await,
        Code::Unavailable,
        "by host-2 (no answer), host-3 (no answer)",
    );
    daemons[0].until_map("........????????").await;
    daemons[2].process.signal(Signal::SIGCONT);
    daemons[0].until_map("............????").await;
}

#[tokio::test]
async fn a_silent_hosts_chips_wait_until_it_is_back_and_finds_them_closed() {
    let Pod { daemons, .. } = &mut Pod::v4_32().await;
    let lease = daemons[0].acquire(chip_ids(&[12, 13])).await;
    let node = fs::File::open(daemons[3].launch.path("state/dev/accel0")).unwrap();
    daemons[3].stop(Signal::SIGKILL).await;
    daemons[0].until_map("............????").await;
    daemons[0].release(&lease).await;
    assert_refused(daemons[0].try_acquire(chip_ids(&[13])).await, Code::ResourceExhausted, "unavailable");
    daemons[3].start_again().await;
    daemons[0].until_map("............~...").await;
    drop(node);
    daemons[0].until_map("................").await;
}

#[tokio::test]
async fn restarts_end_no_job_but_a_hang_up_still_does() {
    let Pod { daemons, .. } = &mut Pod::v4_32().await;
    let mut job = daemons[1].job("--chips 4", "").await;
    let mut fence = 0;
    let doomed = daemons[2].job("--chips 4", "").await;
    for (victim, signal) in [(1, Signal::SIGKILL), (1, Signal::SIGTERM), (0, Signal::SIGKILL), (0, Signal::SIGTERM)] {
        daemons[victim].restart(signal).await;
        daemons[3].until_map("....########....").await;
        let attached = async || daemons[3].leases().await.iter().all(|lease| lease.expires_in.is_none()).then_some(());
        eventually("both have re-attached", attached).await;
        let lease = daemons[3].acquire(chips(1)).await;
        assert!(std::mem::replace(&mut fence, lease.fence) < fence);
        daemons[3].release(&lease).await;
    }
    finish(&mut shell(&format!("kill -KILL {}", doomed.children().iter().join(" ")))).await.ok();
    assert!(!daemons[3].gone("2").await.contains("in time"), "it must not have had to wait");
    job.finish().await.ok();
    daemons[3].until_map("................").await;
}

#[tokio::test]
async fn without_a_quorum_jobs_run_on_grants_fail_and_the_inventory_is_stale() {
    let mut pod = Pod::v4_32().await;
    let mut job = pod.daemons[1].job("--chips 4", "").await;
    let hosted = pod.daemons[2].acquire(hosted(chip_ids(&[8]))).await;
    let short = pod.daemons[2].acquire(v1::AcquireRequest { ttl: seconds(2.0), ..chip_ids(&[9]) }).await;
    pod.etcd_process.signal(Signal::SIGKILL);
    pod.etcd_process.finish().await;

    let daemon = &pod.daemons[2];
    daemon.process.logs("no quorum").await;
    assert_says(&daemon.run("acquire --chips 1").await.failure(), "the slice has no leader");
    assert_eq!((daemon.inventory().await.stale, daemon.map().await.as_str()), (true, "....######......"));
    assert_says(&daemon.run("status").await.ok(), "STALE");
    let topology = daemon.topology().await;
    assert_eq!((topology.host_count, topology.stale), (Some(4), true));
    assert_says(&daemon.run("doctor").await.stdout, "no quorum");
    let list = v1::ListResourcesRequest { lease_id: hosted.id.clone(), ..Default::default() };
    daemon.client.contexts().list_resources(list.clone()).await.unwrap();

    pod.etcd_process = Running::start(&mut pod.etcd.command(0));
    daemon.until_map("....######......").await;
    daemon.release(&short).await;
    assert!(!daemon.topology().await.stale);
    pod.daemons[3].client.contexts().list_resources(list).await.unwrap();
    job.finish().await.ok();
}

#[tokio::test]
async fn a_write_that_timed_out_is_resolved() {
    let pod = Pod::v4_32().await;
    // The first attempt waits in etcd's socket, and is carried out once etcd runs again.
    pod.etcd_process.signal(Signal::SIGSTOP);
    let client = pod.daemons[1].client.clone();
    let acquiring = tokio::spawn(async move { client.acquire(chips(8)).await });
    pod.daemons[0].process.logs("outcome is not known").await;
    pod.etcd_process.signal(Signal::SIGCONT);
    let lease = soon(acquiring).await.unwrap().unwrap().lease.unwrap();
    assert_eq!(pod.daemons[2].leases().await.iter().map(|it| &it.id).collect_vec(), [&lease.id]);
}

#[tokio::test]
async fn a_hosted_lease_is_reached_through_any_daemon_and_ends_with_its_own() {
    let Pod { daemons, .. } = &mut Pod::v4_32().await;
    let lease = daemons[1].acquire(hosted(chip_ids(&[14]))).await;
    assert_eq!(daemons.iter().map(|daemon| daemon.process.children().len()).collect_vec(), [0, 0, 0, 1]);
    let stats = async |daemon: &Daemon, lease_id: &str| {
        let request = v1::GetMemoryStatsRequest { lease_id: lease_id.to_owned(), ..Default::default() };
        daemon.client.contexts().get_memory_stats(request).await.map(|reply| reply.get_ref().devices[0].device_id())
    };
    for daemon in &*daemons {
        assert_eq!(stats(daemon, &lease.id).await.unwrap(), 14);
    }
    let stranger = v1::GetMemoryStatsRequest { lease_id: lease.id.clone(), ..Default::default() };
    assert_refused(
        daemons[2].anonymous().await.contexts().get_memory_stats(stranger).await,
        Code::PermissionDenied,
        "secret",
    );
    assert_refused(
        stats(&daemons[2], &daemons[2].acquire(chip_ids(&[15])).await.id).await,
        Code::FailedPrecondition,
        "is direct",
    );

    daemons[0].restart(Signal::SIGKILL).await;
    daemons[2].until_map("..............##").await;
    assert_eq!(stats(&daemons[0], &lease.id).await.unwrap(), 14);
    daemons[3].stop(Signal::SIGTERM).await.ok();
    daemons[3].start_again().await;
    assert_says(&daemons[0].gone(&lease.id).await, "the daemon stopped");
}

#[tokio::test]
async fn a_misfit_or_a_duplicate_is_refused_and_slices_do_not_touch() {
    let Pod { daemons, etcd, .. } = &Pod::v4_32().await;
    assert_says(&etcd.member("v4-16", 1).refusal().await, "host-1 is refused: it is part of simulated v4:2x2x2");
    assert_says(&etcd.member("v4-32", 2).refusal().await, "is host-2 already");
    let other = Launch::new(&format!("--simulate v4-8 --host 0 --etcd {} --slice pod-2", etcd.urls())).start().await;
    assert_eq!([other.acquire(chips(4)).await.id, daemons[2].acquire(chips(16)).await.id], ["1", "1"]);
}

#[tokio::test]
async fn no_lease_is_forgotten_by_joining_or_leaving_a_slice() {
    let pod = Pod::start(0, |etcd, host| etcd.member("v4-8", host)).await;
    let member = pod.etcd.member("v4-8", 0);
    let mut fence = 0;
    let alone = member.instead("--simulate v4-8 --host 0");
    for (from, to, saying) in [
        (&alone, &member, "it has live leases"),
        (&member, &alone, "live leases in the slice pod"),
        (&alone, &member, "it has live leases"),
    ] {
        let mut daemon = from.start().await;
        let lease = daemon.acquire(chips(1)).await;
        assert!(std::mem::replace(&mut fence, lease.fence) < fence);
        daemon.stop(Signal::SIGTERM).await.ok();
        assert_says(&to.refusal().await, saying);
        daemon.start_again().await;
        daemon.release(&lease).await;
        // Once this is answered, the daemon has heard that its chips are out of use.
        daemon.until_map("....").await;
        daemon.stop(Signal::SIGTERM).await.ok();
    }
}

#[tokio::test]
async fn the_largest_changes_fit_etcds_limits() {
    let Pod { daemons, etcd, .. } = &mut Pod::start(1, |etcd, host| etcd.member("tpu7x-18432", host)).await;
    daemons[0].run("cordon 0-9215 --reason repair").await.ok();
    let whole = chip_ids(&(0..9216).collect_vec());
    let _waiter = daemons[0].enqueue(whole).await;
    assert_eq!(etcd.client().list("/tpud/pod/state/lease/").await.unwrap().len(), 1, "a lease is one record");
    daemons[0].restart(Signal::SIGKILL).await;
    assert!(daemons[0].inventory().await.chips.iter().all(|chip| chip.cordoned));
}

#[tokio::test]
async fn etcd_can_demand_tls_and_no_caller_can_pose_as_a_daemon() {
    let etcd = EtcdCluster::at(vec![EtcdCluster::on_loopback().address().to_owned()]).await;
    let _etcd_process = Running::start(&mut etcd.command(0));
    let daemons = [etcd.member("v4-16", 0).start().await, etcd.member("v4-16", 1).start().await];
    let lease = daemons[1].acquire(chips(8)).await;

    // A header that daemons believe of each other means nothing from a client.
    let admin = b"\x0a\x04root\x2a\x05admin";
    let header = format!("tpud-caller: {}", base16ct::lower::encode_string(admin));
    let revoke = async |flag: &str, address: &str| {
        let request = format!(r#"{{"lease_id": "{}", "grace": "0s"}}"#, lease.id);
        finish(tools::grpcurl().args([
            flag,
            "-connect-timeout=2",
            "-H",
            &header,
            "-d",
            &request,
            address,
            "tpud.v1.LeaseService/Revoke",
        ]))
        .await
        .failure()
    };
    assert_says(&revoke("-plaintext", &daemons[1].tcp).await, "is for admins");
    let joined: serde_json::Value = serde_json::from_str(&daemons[0].process.logs("host joined").await).unwrap();
    for flag in ["-plaintext", "-insecure"] {
        assert_says(&revoke(flag, joined["address"].as_str().unwrap()).await, "Failed to dial");
    }
    assert_eq!(daemons[0].map().await, "########");
}

/// Workers 0 to 3 are at z = 2, 0, 3 and 1, and each has its chips wired in another order.
const PLACES: [(&str, &str); 4] = [("2", "0,1,2,3"), ("0", "2,0,3,1"), ("3", "3,2,1,0"), ("1", "1,0,3,2")];

fn worker_of_a_real_slice(etcd: &EtcdCluster, worker: usize) -> Launch {
    let launch = Launch::standin("pjrt.c").with_board("v4", 4).with(&format!("--etcd {} --slice pod", etcd.urls()));
    let launch = launch.env("TPU_ACCELERATOR_TYPE", "v4-32").env("TPU_WORKER_ID", &worker.to_string());
    launch.env("STANDIN_SLICE", "2,2,4").env("STANDIN_HOST", PLACES[worker].0).env("STANDIN_WIRING", PLACES[worker].1)
}

#[tokio::test]
async fn part_of_a_real_slice_needs_the_positions_that_one_probe_gives() {
    let mut pod = Pod::start(3, worker_of_a_real_slice).await;
    let early = pod.daemons[1].acquire(chip_ids(&[4])).await;
    pod.daemons.push(worker_of_a_real_slice(&pod.etcd, 3).start().await);
    let daemons = &pod.daemons;
    daemons[0].until_map("....#...........").await;
    assert_refused(daemons[1].try_acquire(chips(8)).await, Code::FailedPrecondition, "tpud probe");

    // It measures by itself once it is idle.
    daemons[0].release(&early).await;
    for (daemon, (z, _)) in daemons.iter().zip(PLACES) {
        daemon.process.logs("newly measured").await;
        daemon.until_map("................").await;
        let topology = daemon.topology().await;
        assert_eq!(
            (topology.local_host_id().to_string(), topology.assumed),
            (z.to_owned(), vec!["wraparound".to_owned()])
        );
    }
    assert_says(&daemons[2].run("probe").await.ok(), "same");
    let mut lowest = daemons[0].acquire(chip_ids(&[0, 1, 2, 3, 4, 5, 6, 7])).await;
    assert_eq!(lowest.chips.drain(..).map(|chip| chip.index()).collect_vec(), [1, 3, 0, 2, 1, 0, 3, 2]);
    let codes =
        futures_util::future::join_all(daemons.iter().map(|daemon| daemon.run("run --chips 4 --no-wait -- true")))
            .await;
    assert_eq!(codes.iter().map(|it| it.status.code().unwrap()).collect_vec(), [0, 75, 0, 75]);
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_waiter_for_neighbours_waits_out_a_withdrawn_measurement() {
    let Pod { daemons, .. } = &mut Pod::start(4, worker_of_a_real_slice).await;
    let is_measured = async |daemon: &Daemon| daemon.topology().await.assumed == ["wraparound"];
    for daemon in &*daemons {
        daemon.process.logs("newly measured").await;
    }
    daemons[0].until_map("................").await;
    let held = daemons[0].acquire(chips(16)).await;
    let mut waiter = daemons[0].enqueue(chips(8)).await;
    daemons[3].stop(Signal::SIGKILL).await;
    daemons[3].start_after_a_reboot().await;
    until(&mut waiter, |lease| lease.obstacle.contains("must first measure")).await;

    daemons[0].release(&held).await;
    let granted = soon(waiter.granted()).await.unwrap();
    assert!(is_measured(&daemons[0]).await);
    assert_eq!(granted.env["TPU_HOST_BOUNDS"], "1,1,2");
}

#[tokio::test]
async fn a_waiter_outlasts_a_host_that_misses_its_confirmation() {
    let Pod { daemons, .. } = &Pod::v4_32().await;
    let held = daemons[0].acquire(chip_ids(&[0])).await;
    let (mut first, _second) = (daemons[1].enqueue(chips(16)).await, daemons[1].enqueue(chips(16)).await);
    daemons[3].process.signal(Signal::SIGSTOP);
    daemons[0].release(&held).await;
    daemons[0].until_map("............????").await;
    assert_eq!(daemons[0].leases().await.iter().map(|lease| lease.queue_position).collect_vec(), [1, 2]);
    daemons[3].process.signal(Signal::SIGCONT);
    soon(first.granted()).await.unwrap();
}

#[tokio::test]
async fn one_users_waiters_hold_up_nobody_else() {
    let limited = |etcd: &EtcdCluster, host| etcd.member("v4-16", host).config("[limits]\nstreams_per_connection = 16");
    let Pod { daemons, .. } = &Pod::start(2, limited).await;
    daemons[0].until_map("........").await;
    let other = daemons[1].anonymous().await;
    let theirs = other.acquire(chips(8)).await.unwrap();
    let mut waiters = Vec::new();
    for _ in 0..40 {
        let mut waiter =
            tpud::client::Client::connect(daemons[1].socket.clone(), None).await.unwrap().hold(waiting(chips(1)));
        until(&mut waiter, |lease| lease.queue_position > 0).await;
        waiters.push(waiter);
    }
    // A watcher that does not read is the other way of filling a connection.
    let _unread = daemons[1].client.inventory().watch_inventory(v1::WatchInventoryRequest {}).await.unwrap();
    let renewal = v1::RenewRequest { lease_id: theirs.lease.unwrap().id, secret: theirs.secret, ttl: None };
    other.leases().renew(renewal).await.unwrap();
}

#[tokio::test]
async fn the_watchdog_is_not_fed_while_the_leaders_coordinator_is_stuck() {
    let mut pod = Pod::start(0, |etcd, host| etcd.member("v4-8", host)).await;
    let launch = pod.etcd.member("v4-8", 0).env("NOTIFY_SOCKET", "$DIR/notify").env("WATCHDOG_USEC", "30000");
    let systemd = tokio::net::UnixDatagram::bind(launch.path("notify")).unwrap();
    let (fed, mut last_fed) = tokio::sync::watch::channel(());
    tokio::spawn(async move { while systemd.recv(&mut [0; 64]).await.is_ok() && fed.send(()).is_ok() {} });
    pod.daemons.push(launch.start_as(launch.command_in("--", "export WATCHDOG_PID=$$")).await);
    pod.daemons[0].until_map("....").await;

    pod.etcd_process.signal(Signal::SIGSTOP);
    let went_hungry = async { while tokio::time::timeout(Duration::from_secs(1), last_fed.changed()).await.is_ok() {} };
    let commit = async {
        let _it_cannot_be_stored = pod.daemons[0].run("cordon 0 --reason test").await;
        std::future::pending::<()>().await;
    };
    soon(futures_util::future::select(Box::pin(went_hungry), Box::pin(commit))).await;
    pod.etcd_process.signal(Signal::SIGCONT);
    soon(last_fed.changed()).await.unwrap();
}
