//! What schedulers and monitoring see.

use itertools::Itertools;
use nix::sys::signal::Signal;
use tonic::Code;
use tpud::api::v1;

use crate::support::*;

#[tokio::test]
async fn the_inventory_has_states_shapes_labels_and_a_revision() {
    let mut daemon = Daemon::simulate("v6e-16").await;
    let lease = daemon.acquire(chip_ids(&[0])).await;
    let inventory = daemon.inventory().await;
    assert_eq!((inventory.chips[0].state(), &inventory.chips[0].lease_id), (v1::ChipState::Leased, &lease.id));
    let summary = inventory.summary.unwrap();
    assert_eq!((summary.free_chips, summary.largest_free_shapes), (15, vec!["2x4x1".to_owned()]));
    assert_eq!(
        inventory.labels.iter().map(|(name, value)| format!("{name}={value}")).collect_vec(),
        ["gke-accelerator-count=4", "gke-tpu-accelerator=tpu-v6e-slice", "gke-tpu-topology=4x4"]
            .map(|it| format!("cloud.google.com/{it}"))
    );

    let poll = async |daemon: &Daemon| {
        let request = v1::GetInventoryRequest { known_revision: inventory.revision };
        daemon.client.inventory().get_inventory(request).await.unwrap().into_inner()
    };
    daemon.run("renew 1").await.ok();
    assert_eq!(
        poll(&daemon).await,
        v1::GetInventoryResponse { revision: inventory.revision, unchanged: true, ..Default::default() }
    );
    daemon.release(&lease).await;
    assert!(poll(&daemon).await.revision > inventory.revision);
    daemon.restart(Signal::SIGKILL).await;
    assert!(poll(&daemon).await.revision > inventory.revision);
}

#[tokio::test]
async fn a_watch_gives_a_snapshot_then_each_change_and_ends_at_shutdown() {
    let mut daemon = Daemon::simulate("v4-8").await;
    let mut watch = daemon.client.inventory().watch_inventory(v1::WatchInventoryRequest {}).await.unwrap().into_inner();
    let first = watch.message().await.unwrap().unwrap();
    assert!(first.snapshot && first.chips.len() == 4);

    daemon.release(&daemon.acquire(chips(2)).await).await;
    daemon.run("cordon 3 --reason why").await.ok();
    let mut revision = first.revision;
    use v1::ChipState::*;
    for expected in [&[(0, Leased), (1, Leased)][..], &[(0, Free), (1, Free)], &[(3, Cordoned)]] {
        let change = soon(watch.message()).await.unwrap().unwrap();
        assert_eq!(change.chips.iter().map(|chip| (chip.id(), chip.state())).collect_vec(), expected);
        assert!(!change.snapshot && change.revision > revision);
        revision = change.revision;
    }
    daemon.stop(Signal::SIGTERM).await.ok();
    assert_refused(watch.message().await, Code::Unavailable, "stopping");
}

#[tokio::test]
async fn a_watcher_that_does_not_read_is_resynchronised() {
    let daemon = Daemon::simulate("v4-128").await;
    let endpoint =
        tonic::transport::Endpoint::new(format!("http://{}", daemon.tcp)).unwrap().initial_stream_window_size(4096);
    let mut client = v1::inventory_service_client::InventoryServiceClient::new(endpoint.connect().await.unwrap());
    let mut watch = client.watch_inventory(v1::WatchInventoryRequest {}).await.unwrap().into_inner();
    for _ in 0..1000 {
        daemon.release(&daemon.acquire(chips(64)).await).await;
    }
    daemon.acquire(chips(2)).await;

    let truth = daemon.inventory().await;
    let mut view = Vec::new();
    let mut snapshots = 0;
    let mut messages = 0;
    loop {
        let message = soon(watch.message()).await.unwrap().unwrap();
        snapshots += usize::from(message.snapshot);
        messages += 1;
        view.resize(64, v1::ChipStatus::default());
        for chip in &message.chips {
            view[chip.id.unwrap() as usize] = chip.clone();
        }
        if message.revision == truth.revision {
            break;
        }
    }
    assert_eq!(view, truth.chips);
    assert!(snapshots >= 2 && messages < 1000, "{snapshots} snapshots in {messages} messages");
}

#[tokio::test]
async fn check_fit_says_where_or_what_blocks_and_changes_nothing() {
    let daemon = Daemon::simulate("v4-16").await;
    let fit = async |count| {
        daemon.client.inventory().check_fit(v1::CheckFitRequest { chips: Some(count), ..Default::default() }).await
    };
    daemon.acquire(chip_ids(&[0, 1])).await;
    let pinned = daemon.acquire(chip_ids(&[5])).await;

    let blocked = fit(4).await.unwrap().into_inner();
    assert_eq!((blocked.fits, blocked.chips[0].id()), (Some(false), 4));
    assert_eq!(blocked.blockers.iter().map(|chip| (chip.id(), &chip.lease_id)).collect_vec(), [(5, &pinned.id)]);
    assert_says(&blocked.reason, "5 of 8 are free, but not in a place that would do");
    assert_refused(fit(3).await, Code::InvalidArgument, "ask for");

    let fits = fit(2).await.unwrap().into_inner();
    assert_eq!((fits.fits, fits.revision), (Some(true), daemon.inventory().await.revision));
    assert_eq!(ids_of(&daemon.acquire(chips(2)).await), fits.chips.iter().map(v1::Chip::id).collect_vec());
}

#[tokio::test]
async fn metrics_and_logs_tell_the_story_without_the_secrets() {
    let daemon =
        Launch::new("--simulate v4-8 --metrics-listen 127.0.0.1:0").env("RUST_LOG", "tpud=trace").start().await;
    let request =
        v1::AcquireRequest { name: "a \"quoted\" job".into(), request_id: "the-request-id-0123".into(), ..chips(2) };
    let granted = daemon.client.acquire(request).await.unwrap();
    let listed = format!("{:?}{:?}", daemon.leases().await, daemon.inventory().await);
    daemon.try_acquire(chips(4)).await.unwrap_err();
    daemon.release(granted.lease.as_ref().unwrap()).await;
    daemon.acquire(chips(1)).await;

    let metrics = scrape(&daemon).await;
    for line in [
        r#"tpud_chips{state="free"} 3"#,
        "tpud_grants_total 2",
        r#"tpud_ends_total{cause="released"} 1"#,
        r#"{code="ResourceExhausted"} 1"#,
    ] {
        assert_says(&metrics, line);
    }
    let ended = daemon.logged("lease ended").await;
    assert_eq!([&ended["name"], &ended["chips"], &ended["why"]], ["a \"quoted\" job", "0-1", "released"]);
    assert!(ended["owner"].is_string() && ended["lasted_s"].is_number());
    for place in [listed, metrics, daemon.process.log()] {
        assert!(!place.contains(&granted.secret) && !place.contains("the-request-id"), "{place}");
    }
}
