//! Hosted leases and their driver processes.

use itertools::Itertools;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::json;
use tonic::{Code, Status};
use tpud::api::v1;

use crate::support::*;

async fn memory(daemon: &Daemon, lease: &v1::Lease) -> Result<Vec<v1::MemoryStats>, Status> {
    let request = v1::GetMemoryStatsRequest { lease_id: lease.id.clone(), ..Default::default() };
    Ok(daemon.client.contexts().get_memory_stats(request).await?.into_inner().devices)
}

#[tokio::test]
async fn grpcurl_leases_a_device_of_the_real_cpu_plugin_by_reflection_alone() {
    let daemon = Launch::cpu_plugin(8).start().await;
    let call = async |method: &str, request: serde_json::Value| {
        finish(&mut daemon.grpcurl(&format!("tpud.v1.{method}"), &request.to_string())).await
    };

    let topology = call("TopologyService/GetTopology", json!({})).await.json();
    assert_eq!(
        (topology["devices"].as_array().unwrap().len(), &topology["flat"], &topology["devices"][0]["id"]),
        (8, &json!(true), &json!(0))
    );

    let granted = call("LeaseService/Acquire", json!({"ordinals": [3], "hosted": true})).await.json();
    assert_eq!(granted["lease"]["chips"][0]["id"], 3);
    let held = json!({"lease_id": granted["lease"]["id"], "secret": granted["secret"]});
    let resources = call("ContextService/ListResources", held.clone()).await.json();
    assert_eq!(
        resources["resources"],
        json!([{"container": "lease/1", "type": "node_context", "name": "0", "description": "device 3"}])
    );
    assert_says(&call("ContextService/GetMemoryStats", held.clone()).await.failure(), "Unimplemented");
    assert_eq!((daemon.map().await.as_str(), daemon.process.children().len()), ("...#....", 1));

    call("LeaseService/Release", held).await.ok();
    assert_eq!((daemon.map().await.as_str(), daemon.process.children().len()), ("........", 0));
    assert_eq!(ids_of(&daemon.acquire(chips(5)).await), [0, 1, 2, 3, 4], "any count will do without coordinates");
}

#[tokio::test]
async fn the_driver_sees_only_the_leased_chips_renumbered_from_zero() {
    for recipe in ["pjrt.c", "legacy.c", "legacy.c -DOLDER"] {
        // The daemon's own narrowing must not hide chips from it.
        let daemon = Launch::standin(recipe).env("STANDIN_CORES", "2").env("TPU_VISIBLE_CHIPS", "0").start().await;
        let lease = daemon.acquire(hosted(chip_ids(&[2, 3]))).await;
        let stats = memory(&daemon, &lease).await.unwrap();
        let seen = stats.iter().map(|it| (it.ordinal(), it.device_id(), it.bytes_in_use())).collect_vec();
        assert_eq!(seen, [(0, 4, 1020), (1, 5, 1021), (2, 6, 1030), (3, 7, 1031)], "{recipe}");
        assert_eq!(stats[0].bytes_limit, Some(32 << 30));
        assert_eq!(stats[0].num_allocs.is_some(), recipe == "legacy.c", "only what the library reports");
    }
}

#[tokio::test]
async fn everything_is_freed_exactly_once_however_the_lease_ends() {
    let freed = ["node 0 created", "node 1 created", "node 1 freed", "node 0 freed", "platform freed"];
    let launch = Launch::standin("legacy.c");
    let mut daemon = launch.start().await;
    launch.take_standin_log();

    daemon.release(&daemon.acquire(hosted(chips(2))).await).await;
    assert_eq!(launch.take_standin_log()[1..], freed);
    let expiring = daemon.acquire(v1::AcquireRequest { ttl: seconds(0.05), ..hosted(chips(2)) }).await;
    assert_says(&daemon.gone(&expiring.id).await, "expired");
    assert_eq!(launch.take_standin_log()[1..], freed);
    daemon.acquire(hosted(chips(2))).await;
    daemon.stop(Signal::SIGTERM).await.ok();
    assert_eq!(launch.take_standin_log()[1..], freed);
}

#[tokio::test]
async fn if_one_device_fails_the_rest_are_freed_and_the_caller_gets_the_librarys_error() {
    let legacy = ["node 0 created", "node 1 created", "node 1 freed", "node 0 freed", "platform freed"];
    for (recipe, done) in [("legacy.c", &legacy[..]), ("pjrt.c", &["client created with 4", "client destroyed"])] {
        let launch = Launch::standin(recipe).env("STANDIN_LEASE_FAULT", "second");
        let daemon = launch.start().await;
        launch.take_standin_log();
        assert_refused(daemon.try_acquire(hosted(chips(4))).await, Code::DataLoss, "HBM has failed");
        assert_eq!(launch.take_standin_log()[1..], *done);
        assert_eq!((daemon.map().await.as_str(), daemon.process.children().len()), ("....", 0));
    }
}

#[tokio::test]
async fn a_library_that_crashes_or_hangs_costs_only_the_request() {
    for (fault, code, saying) in [
        ("abort", Code::Aborted, "chip is on fire"),
        ("segfault", Code::Aborted, "SIGSEGV"),
        ("hang", Code::DeadlineExceeded, "did not answer"),
        ("error", Code::Unavailable, "resource busy"),
    ] {
        let daemon =
            Launch::standin("pjrt.c").env("STANDIN_LEASE_FAULT", fault).with("--library-timeout 3s").start().await;
        assert_refused(daemon.client.acquire(hosted(chips(4))).await, code, saying);
        assert!(daemon.process.children().is_empty());
        daemon.acquire(chips(4)).await;
    }
}

#[tokio::test]
async fn a_driver_that_dies_ends_its_own_lease_and_no_other() {
    let daemon = Launch::standin("pjrt.c").start().await;
    let mut doomed = daemon.enqueue(hosted(chips(1))).await;
    doomed.granted().await.unwrap();
    let driver = daemon.process.children()[0];
    let (other, direct) = (daemon.acquire(hosted(chips(1))).await, daemon.acquire(chips(1)).await);

    kill(Pid::from_raw(driver as i32), Signal::SIGKILL).unwrap();
    let ending = until(&mut doomed, |lease| lease.ending.is_some()).await.ending.unwrap();
    assert_eq!(
        (ending.cause(), &*ending.message),
        (v1::EndCause::DriverFailed, "the driver process was killed by SIGKILL")
    );
    assert_eq!(daemon.map().await, ".##.");
    assert_eq!(memory(&daemon, &other).await.unwrap()[0].bytes_in_use, Some(1010));
    assert_refused(memory(&daemon, &direct).await, Code::FailedPrecondition, "is direct");
}

#[tokio::test]
async fn hosted_leases_end_with_the_daemon_and_their_holders_are_told_why() {
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let mut daemon = Daemon::simulate("v4-8").await;
        let renewed = daemon.acquire(hosted(chips(1))).await;
        let mut held = daemon.enqueue(hosted(chips(1))).await;
        held.granted().await.unwrap();
        let drivers = daemon.process.children();
        assert_eq!(drivers.len(), 2);
        // Not even a driver that has stopped responding may outlive the daemon.
        kill(Pid::from_raw(drivers[0] as i32), Signal::SIGSTOP).unwrap();

        daemon.restart(signal).await;
        eventually("the drivers are gone", async || (!drivers.iter().copied().any(is_alive)).then_some(())).await;
        assert_says(&daemon.gone(&renewed.id).await, "the daemon stopped");
        let status = eventually("the holder is told", async || held.granted().await.err()).await;
        assert_says(status.message(), "the daemon stopped");
        assert_eq!(daemon.map().await, "....");
    }
}

#[tokio::test]
async fn a_hosted_lease_lies_on_one_host() {
    let daemon = Daemon::simulate("v4-16").await;
    assert_refused(daemon.try_acquire(hosted(chips(8))).await, Code::InvalidArgument, "at most 4 chips");
    let lease = daemon.acquire(hosted(chip_ids(&[6]))).await;
    assert_eq!(memory(&daemon, &lease).await.unwrap()[0].device_id, Some(6));
}
