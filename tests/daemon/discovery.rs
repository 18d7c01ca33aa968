//! Finding a host's chips and slice without opening them, and then measuring them.

use std::fs;

use itertools::Itertools;
use nix::sys::signal::Signal;
use tonic::Code;
use tpud::api::v1;

use crate::support::*;

fn is_assumed(topology: &v1::GetTopologyResponse) -> bool {
    topology.assumed.contains(&"layout".to_owned())
}

/// A measurement opens the host, and then each of its two pairs.
fn probes(launch: &Launch) -> usize {
    launch.take_standin_log().iter().filter(|line| line.starts_with("client created")).count().div_ceil(3)
}

#[tokio::test]
async fn every_generation_is_served_from_pci_and_metadata_with_no_library() {
    for (generation, chips, accelerator, shape, hosts, first_node) in [
        ("v2", 4, "v2-8", "", 1, "accel0"),
        ("v3", 4, "v3-32", "", 4, "accel0"),
        ("v4", 4, "v4-256", "4x8x4", 32, "accel0"),
        ("v5e", 1, "v5litepod-1", "1x1", 1, "vfio/8"),
        ("v5e", 8, "v5litepod-8", "2x4", 1, "vfio/8"),
        ("v5e", 4, "v5litepod-8", "2x4", 2, "vfio/8"),
        ("v5p", 4, "v5p-16", "2x2x2", 2, "vfio/8"),
        ("v6e", 4, "v6e-16", "4x4", 4, "vfio/8"),
        ("tpu7x", 4, "tpu7x-8", "2x2x1", 1, "vfio/9"),
    ] {
        let tpu_env = format!("ZONE: 'us-central2-b'\nTOPOLOGY: '{shape}'\n");
        let worker = (hosts - 1).to_string();
        let attributes = [("accelerator-type", accelerator), ("tpu-env", &tpu_env), ("agent-worker-number", &worker)];
        let launch =
            Launch::new("").with_board(generation, chips).on_gce(&MetadataMock::start(&attributes).await.address);
        let _holder = fs::File::open(launch.path(&format!("root/dev/{first_node}"))).unwrap();
        let daemon = launch.start().await;

        let topology = daemon.topology().await;
        assert_eq!((&*topology.accelerator_type, &*topology.version_name), (accelerator, generation));
        assert_eq!((topology.host_count(), topology.chips_per_host()), (hosts, chips as i32), "{accelerator}");
        assert!(xyz(topology.chip_bounds).iter().join("x").starts_with(shape));
        assert!(is_assumed(&topology) && !topology.simulated());
        assert_eq!(daemon.map().await.replace('?', ""), format!("!{}", ".".repeat(chips - 1)), "{accelerator}");
    }
}

#[tokio::test]
async fn the_environment_comes_before_the_file_and_the_file_before_metadata() {
    let metadata = MetadataMock::start(&[("accelerator-type", "v4-64")]).await;
    let launch = Launch::new("").with_board("v4", 4);
    let served = async |launch: &Launch| {
        let mut daemon = launch.start().await;
        let accelerator = daemon.topology().await.accelerator_type;
        daemon.stop(Signal::SIGTERM).await.ok();
        (accelerator, !std::mem::take(&mut *metadata.asked.lock()).is_empty())
    };
    assert_eq!(served(&launch.clone().env("GCE_METADATA_IP", &metadata.address)).await, ("v4-8".into(), false));
    let launch = launch.on_gce(&metadata.address);
    assert_eq!(served(&launch).await, ("v4-64".into(), true));
    assert_eq!(served(&launch.clone().env("TPU_SKIP_MDS_QUERY", "1")).await, ("v4-8".into(), false));

    launch.write("root/etc/tpu/tpu-env", "ACCELERATOR_TYPE: 'v4-32'\r\nTOPOLOGY: \"2x2x4\"\r\nWORKER_ID: '1'\r\n");
    assert_eq!(served(&launch).await, ("v4-32".into(), false));
    assert_eq!(served(&launch.clone().env("TPU_ACCELERATOR_TYPE", "v4-16")).await, ("v4-16".into(), true));
    let under_a_lease = launch.clone().env("TPU_ACCELERATOR_TYPE", "v4-8").env("TPUD_LEASE", "1");
    assert_eq!(served(&under_a_lease).await, ("v4-32".into(), false));
    assert_eq!(served(&launch.clone().env("TPU_ACCELERATOR_TYPE", "V4_32")).await, ("v4-32".into(), false));
    assert_eq!(served(&launch.env("TPU_ACCELERATOR_TYPE", "v6e-16")).await, ("v4-8".into(), true), "PCI is believed");
}

#[tokio::test]
async fn a_metadata_server_that_never_answers_does_not_stop_the_daemon() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let daemon = Launch::new("").with_board("v6e", 8).on_gce(&silent.local_addr().unwrap().to_string()).start().await;
    assert_eq!(daemon.topology().await.accelerator_type, "v6e-8");
}

#[tokio::test]
async fn a_host_that_lacks_a_chip_leases_the_others() {
    let accel = Launch::new("").with_board("v4", 4);
    fs::remove_file(accel.path("root/dev/accel1")).unwrap();
    for (launch, map, pair) in [(accel, ".?..", [2, 3]), (Launch::new("").with_board("v5p", 3), "...?", [0, 1])] {
        let daemon = launch.start().await;
        assert_eq!(daemon.map().await, map);
        assert_says(&daemon.run("status").await.ok(), "unavailable  missing: ");
        assert_eq!(ids_of(&daemon.acquire(chips(2)).await), pair);
    }
}

#[tokio::test]
async fn chips_newer_than_tpud_are_still_shared() {
    let daemon = Launch::new("").with_board("tpu8i", 4).start().await;
    assert_eq!(daemon.topology().await.accelerator_type, "");
    let env = daemon.acquire(chips(2)).await.env;
    assert_eq!((&*env["TPU_VISIBLE_CHIPS"], &*env["TPU_CHIPS_PER_HOST_BOUNDS"]), ("0,1", "1,2,1"));
}

/// Worker 0 of a v4-16, which is at z = 1 and whose chips are not numbered by position.
fn worker_zero_away_from_the_origin() -> Launch {
    let launch = Launch::standin("pjrt.c").with_board("v4", 4).env("STANDIN_NODES", "$DIR/root/dev");
    launch.write("root/etc/tpu/tpu-env", "ACCELERATOR_TYPE: 'v4-16'\nWORKER_ID: '0'\n");
    launch.env("STANDIN_SLICE", "2,2,2").env("STANDIN_HOST", "1").env("STANDIN_WIRING", "2,0,3,1")
}

#[tokio::test]
async fn the_library_measures_once_and_the_answer_is_kept() {
    let launch = worker_zero_away_from_the_origin();
    let mut daemon = launch.start().await;
    let topology = daemon.topology().await;
    assert_eq!((topology.local_host_id, is_assumed(&topology), probes(&launch)), (Some(1), false, 1));
    assert_says(&daemon.process.logs("lease granted").await, "tpud probe");
    assert_eq!((daemon.map().await.as_str(), daemon.process.children().len()), ("????....", 0));

    // Chip index, device id, worker id and position are four things.
    let lease = daemon.acquire(chips(1)).await;
    let chip = &lease.chips[0];
    assert_eq!((chip.index(), chip.id(), chip.host_id(), xyz(chip.coordinates)), (0, 6, 1, [0, 1, 1]));
    for (name, value) in [("TPU_VISIBLE_CHIPS", "0"), ("TPU_WORKER_ID", "0"), ("TPU_WORKER_HOSTNAMES", "localhost")] {
        assert_eq!(lease.env[name], value);
    }

    daemon.restart(Signal::SIGKILL).await;
    assert_eq!((daemon.topology().await, probes(&launch)), (topology, 0));
    assert_says(&daemon.run("probe").await.failure(), "measuring needs every chip");
    daemon.release(&lease).await;
    assert_says(&daemon.run("probe").await.ok(), "the same topology");
    assert_eq!((daemon.map().await.as_str(), probes(&launch)), ("????....", 1));
    let anonymous = daemon.anonymous().await.topology().probe(v1::ProbeRequest::default()).await;
    assert_refused(anonymous, Code::PermissionDenied, "for admins");
}

#[tokio::test]
async fn busy_chips_are_left_alone_until_an_admin_probes() {
    let launch = worker_zero_away_from_the_origin();
    let holder = fs::File::open(launch.path("root/dev/accel2")).unwrap();
    let daemon = launch.start().await;
    assert_eq!((is_assumed(&daemon.topology().await), probes(&launch)), (true, 0));
    assert_says(&daemon.run("status").await.ok(), "(layout assumed)");
    assert_eq!(daemon.map().await, "..!.????");
    drop(holder);
    daemon.until_map("....????").await;

    let lease = daemon.acquire(chips(4)).await;
    let mut probe = Running::start(&mut daemon.command("probe --wait"));
    eventually("the probe is queued", async || (daemon.leases().await.len() == 2).then_some(())).await;
    let mut next = daemon.enqueue(chips(2)).await;
    daemon.release(&lease).await;
    assert_says(&probe.finish().await.ok(), "a new topology");

    // The waiter rode it out, and has the bounds that were measured.
    let lease = soon(next.granted()).await.unwrap();
    assert_eq!((ids_of(&lease), &*lease.env["TPU_CHIPS_PER_HOST_BOUNDS"]), (vec![4, 6], "1,2,1"));
    assert!(!is_assumed(&daemon.topology().await));
}

#[tokio::test]
async fn absent_peers_cost_only_the_deadline() {
    let daemon =
        worker_zero_away_from_the_origin().env("STANDIN_FAULT", "hang").with("--library-timeout 0.5").start().await;
    assert!(is_assumed(&daemon.topology().await));
    assert_says(&daemon.run("platforms").await.ok(), "did not answer within 500ms");
    assert_says(&daemon.run("probe").await.failure(), "nothing was measured");
    assert_eq!((ids_of(&daemon.acquire(chips(4)).await).len(), daemon.process.children().len()), (4, 0));
}

#[tokio::test]
async fn a_daemon_killed_while_it_probes_does_not_keep_the_chips_from_anyone() {
    let launch = worker_zero_away_from_the_origin();
    let mut hung = Running::start(&mut launch.clone().env("STANDIN_FAULT", "hang").command());
    hung.logs("lease granted").await;
    hung.signal(Signal::SIGKILL);
    hung.finish().await;
    assert_eq!(launch.start().await.map().await, "????....");
}
