//! Scopes, exclusion, and what a request may say.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use itertools::Itertools;
use nix::sys::signal::Signal;
use tonic::Code;
use tpud::api::v1;

use crate::support::*;

#[tokio::test]
async fn chips_are_asked_for_by_count_shape_ids_or_ordinals_and_granted_all_or_nothing() {
    let daemon = Daemon::simulate("v3-32").await;
    let none = v1::AcquireRequest::default;
    assert_eq!(ids_of(&daemon.acquire(v1::AcquireRequest { ordinals: vec![3], ..none() }).await), [1]);
    assert_eq!(ids_of(&daemon.acquire(v1::AcquireRequest { shape: " 2 X 4".into(), ..none() }).await).len(), 8);
    let before = daemon.map().await;
    assert_refused(daemon.try_acquire(chip_ids(&[0, 1])).await, Code::ResourceExhausted, "no room");
    assert_eq!(daemon.map().await, before);
    assert_eq!(ids_of(&daemon.acquire(chips(2)).await), [4, 5]);
    let fences = daemon.leases().await.iter().map(|lease| lease.fence).collect_vec();
    assert!(fences.len() == 3 && fences.is_sorted_by(|earlier, later| earlier < later));
}

#[tokio::test]
async fn what_can_never_work_is_refused_with_its_cause() {
    let daemon = Daemon::simulate("v4-16").await;
    type Request = v1::AcquireRequest;
    for (request, saying) in [
        (Request::default(), "exactly one of"),
        (Request { shape: "2x2".into(), ..chips(4) }, "exactly one of"),
        (chips(0), "ask for 1, 2 or 4"),
        (chips(-1), "negative"),
        (chips(3), "ask for 1, 2 or 4 on one host, or a box of whole hosts such as 8"),
        (chips(i32::MAX - 3), "such as 8"),
        (Request { shape: "65535x65535x65535".into(), ..Request::default() }, "such as 2x2x2"),
        (Request { shape: "big".into(), ..Request::default() }, "not a shape"),
        (chip_ids(&[8]), "ids run 0 to 7"),
        (chip_ids(&[1, 1]), "named twice"),
        (chip_ids(&[1, 2]), "index any one, 0-1, 2-3 or 0-3"),
        (Request { ordinals: vec![-1], ..Request::default() }, "run 0 to 3"),
        (Request { host_id: Some(2), ..chips(1) }, "no host 2"),
        (Request { ttl: seconds(0.0), ..chips(1) }, "ttl is 0"),
        (Request { ttl: seconds(1e9), ..chips(1) }, "the limit is 7d"),
        (Request { wait: Some(prost_types::Duration { seconds: -1, nanos: 0 }), ..chips(1) }, "wait is negative"),
        (Request { name: "n".repeat(129), ..chips(1) }, "the limit is 128"),
        (Request { name: "\x1b[2J".into(), ..chips(1) }, "control character"),
        (Request { labels: (0..33).map(|n| (n.to_string(), String::new())).collect(), ..chips(1) }, "the limit is 32"),
    ] {
        assert_refused(daemon.try_acquire(request).await, Code::InvalidArgument, saying);
    }
    assert_refused(daemon.lease("nonsense").await, Code::NotFound, "no lease \"nonsense\"");
    assert_eq!(daemon.leases().await, []);
}

#[tokio::test]
async fn sixty_four_clients_racing_for_four_chips_never_share_one() {
    let daemon = Daemon::simulate("v4-8").await;
    let in_use: Arc<[AtomicBool; 4]> = Arc::default();
    let mut racers = tokio::task::JoinSet::new();
    for racer in 0..64 {
        let client = daemon.anonymous().await;
        let in_use = in_use.clone();
        racers.spawn(async move {
            let mut fences = Vec::new();
            for round in 0..10 {
                // Every other request waits, so that all racers get some turns.
                let wait = seconds(3600.0 * f64::from(round % 2));
                let granted = match client.acquire(v1::AcquireRequest { wait, ..chips([1, 1, 2, 4][racer % 4]) }).await
                {
                    Err(status) if status.code() == Code::ResourceExhausted => continue,
                    outcome => outcome.unwrap(),
                };
                let lease = granted.lease.unwrap();
                assert!(ids_of(&lease).iter().all(|&id| !in_use[id as usize].swap(true, SeqCst)), "shared: {lease:?}");
                client
                    .leases()
                    .renew(v1::RenewRequest { lease_id: lease.id.clone(), secret: granted.secret.clone(), ttl: None })
                    .await
                    .unwrap();
                for id in ids_of(&lease) {
                    in_use[id as usize].store(false, SeqCst);
                }
                client.release(&lease.id, &granted.secret).await.unwrap();
                fences.push(lease.fence);
            }
            fences
        });
    }
    let fences = soon(racers.join_all()).await.concat();
    assert!(fences.len() >= 320 && fences.iter().all_unique());
    assert_eq!(daemon.map().await, "....");
}

#[tokio::test]
async fn a_lease_expires_unless_renewed_and_then_says_why() {
    let daemon = Daemon::simulate("v4-8").await;
    let lasting = daemon.acquire(v1::AcquireRequest { ttl: None, ..chips(1) }).await;
    assert_eq!(lasting.ttl, seconds(60.0));
    let brief = daemon.acquire(v1::AcquireRequest { ttl: seconds(0.1), ..chips(1) }).await;
    assert_says(&daemon.gone(&brief.id).await, "not renewed within its ttl of 100ms");
    let renew = async |id: &str| {
        daemon.client.leases().renew(v1::RenewRequest { lease_id: id.into(), ..Default::default() }).await
    };
    assert_refused(renew(&brief.id).await, Code::NotFound, "expired");
    assert!(renew(&lasting.id).await.unwrap().get_ref().expires_in.is_some());
    assert_eq!(daemon.map().await, "#...");
}

#[tokio::test]
async fn a_killed_holder_frees_its_chips_with_no_time_to_wait_out() {
    // No keepalive, linger or ttl could end the lease within this test.
    let daemon = Launch::new("--simulate v4-8 --keepalive 1h").start().await;
    for mut holder in [
        daemon.grpcurl("tpud.v1.LeaseService/Hold", r#"{"chips": 4}"#),
        daemon.command("acquire --chips 4 --hold --json"),
    ] {
        let holder = Running::start(&mut holder);
        holder.prints("LEASE_STATE_ACTIVE").await;
        let mut next = daemon.enqueue(chips(4)).await;
        assert_eq!(next.lease().queue_position, 1);
        holder.signal(Signal::SIGKILL);
        soon(next.granted()).await.unwrap();
        next.release().await.unwrap();
    }
}

#[tokio::test]
async fn a_silent_peer_loses_its_lease() {
    let daemon = Launch::new("--simulate v4-8 --keepalive 500ms").start().await;
    let holder = Running::start(&mut daemon.grpcurl("tpud.v1.LeaseService/Hold", r#"{"chips": 4}"#));
    holder.prints("LEASE_STATE_ACTIVE").await;
    holder.signal(Signal::SIGSTOP);
    assert_says(&daemon.gone("1").await, "hung up");
}

#[tokio::test]
async fn a_stream_can_re_attach_within_its_linger_and_not_after() {
    let daemon = Daemon::simulate("v4-8").await;
    let client = daemon.anonymous().await;
    let hold = async |request: v1::HoldRequest| {
        let mut stream = client.leases().hold(request).await?.into_inner();
        Ok::<_, tonic::Status>((stream.message().await?.unwrap(), stream))
    };
    let (first, stream) =
        hold(v1::HoldRequest { chips: Some(1), linger: seconds(3600.0), ..Default::default() }).await.unwrap();
    let id = first.lease.unwrap().id;
    drop(stream);
    eventually("it lingers", async || daemon.lease(&id).await.unwrap().expires_in).await;
    let attach = |secret: &str| v1::HoldRequest { lease_id: id.clone(), secret: secret.into(), ..Default::default() };
    assert_refused(hold(attach("wrong")).await, Code::PermissionDenied, "not the secret");
    let (again, _stream) = hold(attach(&first.secret)).await.unwrap();
    assert_eq!(again.lease.map(|lease| (lease.id, lease.expires_in)), Some(("1".to_owned(), None)));

    drop(hold(v1::HoldRequest { chips: Some(1), linger: seconds(0.05), ..Default::default() }).await.unwrap());
    assert_says(&daemon.gone("2").await, "did not come back in time");
}

#[tokio::test]
async fn dropping_the_guard_releases_at_once_despite_its_linger() {
    let daemon = Daemon::simulate("v4-8").await;
    let mut guard = daemon.anonymous().await.hold(v1::HoldRequest { chips: Some(4), ..Default::default() });
    assert_eq!(guard.granted().await.unwrap().linger, seconds(30.0));
    drop(guard);
    assert_says(&daemon.process.logs("lease ended").await, r#""why":"released""#);
    assert_eq!(daemon.map().await, "....");
}

#[tokio::test]
async fn listings_filter_and_page() {
    let daemon = Launch::new("--simulate v4-8 --fair-share-half-life 0").start().await;
    let mut guards = Vec::new();
    for n in 0..7 {
        let labels = [("parity".to_owned(), (n % 2).to_string())].into();
        guards.push(daemon.enqueue(v1::AcquireRequest { labels, owner: format!("user{}", n % 3), ..chips(1) }).await);
    }
    let list = async |request| {
        daemon.client.list_leases(request).await.unwrap().into_iter().map(|it| (it.id, it.queue_position)).collect_vec()
    };
    let odd =
        v1::ListLeasesRequest { labels: [("parity".into(), "1".into())].into(), page_size: 1, ..Default::default() };
    assert_eq!(list(odd).await, [("2".into(), 0), ("4".into(), 0), ("6".into(), 2)]);
    assert_eq!(
        list(v1::ListLeasesRequest { owner: "user0".into(), ..Default::default() }).await,
        [("1".into(), 0), ("4".into(), 0), ("7".into(), 3)]
    );
}

#[tokio::test]
async fn a_local_job_that_lives_on_can_give_up_the_chips_of_a_revoked_lease() {
    let daemon = Daemon::simulate("v4-8").await;
    let mut guard = daemon.client.hold(v1::HoldRequest { local_job: true, ..chips(1).into() });
    soon(guard.granted()).await.unwrap();
    daemon.run("revoke 1 --grace 0").await.ok();
    while !matches!(soon(guard.next()).await, tpud::client::Update::Ended(_)) {}
    assert_eq!(daemon.map().await, "~...");
    guard.finish(tpud::client::JobEnd { is_gone: true, failure: None }).await.unwrap();
    assert_eq!(daemon.map().await, "....");
}
