//! Waiting, preemption, revocation and cordons, as clients see them.

use tonic::Code;
use tpud::api::v1;

use crate::support::*;

fn preemptible(request: v1::AcquireRequest) -> v1::AcquireRequest {
    v1::AcquireRequest { preemptible: true, ..request }
}

#[tokio::test]
async fn waiters_see_their_place_are_served_in_order_and_leave_no_trace() {
    let daemon = Daemon::simulate("v4-8").await;
    let holder = daemon.acquire(chips(4)).await;
    let mut first = daemon.enqueue(chips(4)).await;
    let second = daemon.enqueue(chips(4)).await;
    let mut third = daemon.enqueue(chips(1)).await;
    assert_eq!(
        [&first, &second, &third].map(|it| (it.lease().queue_position, it.lease().chips.len())),
        [(1, 0), (2, 0), (3, 0)]
    );

    drop(second);
    until(&mut third, |lease| lease.queue_position == 2).await;
    daemon.release(&holder).await;
    soon(first.granted()).await.unwrap();
    until(&mut third, |lease| lease.queue_position == 1).await;
    first.release().await.unwrap();
    soon(third.granted()).await.unwrap();
    assert_eq!(daemon.leases().await.len(), 1);
}

#[tokio::test]
async fn a_wait_ends_at_its_deadline_or_when_its_caller_hangs_up() {
    let daemon = Daemon::simulate("v4-8").await;
    daemon.acquire(chips(4)).await;
    let brief = v1::AcquireRequest { wait: seconds(0.05), ..chips(1) };
    assert_refused(daemon.try_acquire(brief.clone()).await, Code::DeadlineExceeded, "no room for 1 chip within 50ms");
    assert_refused(daemon.client.hold(brief.into()).granted().await, Code::DeadlineExceeded, "no room");

    tokio::select! {
        outcome = daemon.try_acquire(v1::AcquireRequest { wait: seconds(3600.0), ..chips(1) }) => panic!("{outcome:?}"),
        _ = eventually("it waits", async || daemon.lease("4").await.ok()) => {}
    }
    assert_says(&daemon.gone("4").await, "hung up");
}

#[tokio::test]
async fn the_oldest_waiter_earmarks_one_place_and_others_use_the_rest() {
    let daemon = Daemon::simulate("v4-16").await;
    let (small, _other) = (daemon.acquire(chip_ids(&[0])).await, daemon.acquire(chip_ids(&[4, 5])).await);
    let mut large = daemon.enqueue(chips(4)).await;
    assert_eq!(daemon.map().await, "#+++##..");
    assert_eq!(ids_of(&daemon.acquire(chips(2)).await), [6, 7]);
    assert_refused(daemon.try_acquire(chips(1)).await, Code::ResourceExhausted, "earmarked for an earlier waiter");
    daemon.release(&small).await;
    assert_eq!(ids_of(&soon(large.granted()).await.unwrap()), [0, 1, 2, 3]);
}

#[tokio::test]
async fn a_waiter_that_cannot_be_served_does_not_freeze_the_queue() {
    let daemon = Launch::new("--simulate v4-8 --chips-per-user 4").start().await;
    daemon.run("cordon 3 --reason 'bad link'").await.ok();
    let mut blocked = daemon.enqueue(chips(4)).await;
    let held = daemon.acquire(chips(2)).await;
    assert_eq!(daemon.map().await, "##.x");

    // Now it is the cap that stands in its way, and someone else may still run.
    daemon.run("uncordon 3").await.ok();
    assert_eq!(daemon.map().await, "##..");
    daemon.release(&daemon.acquire(v1::AcquireRequest { owner: "bob".into(), ..chips(2) }).await).await;
    daemon.release(&held).await;
    soon(blocked.granted()).await.unwrap();
}

#[tokio::test]
async fn the_cap_counts_each_owners_chips() {
    let daemon = Launch::new("--simulate v4-8 --chips-per-user 2").start().await;
    assert_refused(daemon.try_acquire(chips(4)).await, Code::InvalidArgument, "at most 2");
    daemon.acquire(chips(2)).await;
    assert_refused(daemon.try_acquire(chips(1)).await, Code::ResourceExhausted, "over the cap of 2 chips");
    assert_eq!(daemon.acquire(v1::AcquireRequest { owner: "bob".into(), ..chips(2) }).await.owner, "bob");
}

#[tokio::test]
async fn a_notice_is_given_only_if_it_helps_and_is_withdrawn_if_the_waiter_leaves() {
    let daemon = Launch::new("--simulate v4-8 --notice 1h").start().await;
    let mut victim = daemon.enqueue(preemptible(chips(2))).await;
    let ordinary = daemon.acquire(chips(2)).await;
    let id = victim.lease().id;

    let _also_preemptible = daemon.enqueue(preemptible(chips(2))).await;
    let needs_all = daemon.enqueue(chips(4)).await;
    assert_eq!(daemon.lease(&id).await.unwrap().notice, None);
    drop(_also_preemptible);
    daemon.gone("3").await;
    daemon.release(&ordinary).await;
    let notice = until(&mut victim, |lease| lease.notice.is_some()).await.notice.unwrap();
    assert!(notice.cause() == v1::EndCause::Preempted && notice.remaining.unwrap().seconds > 3000);

    drop(needs_all);
    until(&mut victim, |lease| lease.notice.is_none()).await;
    assert_eq!(daemon.map().await, "##..");
}

#[tokio::test]
async fn a_preemptible_lease_yields_when_its_notice_runs_out() {
    let daemon = Launch::new("--simulate v4-8 --notice 100ms").start().await;
    let mut victim = daemon.enqueue(preemptible(chips(1))).await;
    let spared = daemon.acquire(preemptible(chips(2))).await;
    daemon.acquire(chips(1)).await;
    let taken = daemon.acquire(v1::AcquireRequest { wait: seconds(3600.0), ..chips(1) }).await;
    let ended = until(&mut victim, |lease| lease.ending.is_some()).await;
    assert_eq!((ended.ending.clone().unwrap().cause(), ids_of(&ended)), (v1::EndCause::Preempted, ids_of(&taken)));
    assert_eq!(daemon.lease(&spared.id).await.unwrap().notice, None);
}

#[tokio::test]
async fn a_revocation_reaches_the_holder_and_can_be_hastened() {
    let daemon = Daemon::simulate("v4-8").await;
    let renewed = daemon.acquire(chips(2)).await;
    let mut held = daemon.enqueue(chips(2)).await;
    assert_says(&daemon.run("revoke 1 --reason maintenance --grace 1h").await.ok(), "ends in 1h");
    assert_says(&daemon.run("renew 1").await.ok(), ": maintenance; ends in");
    daemon.run("revoke 1 --grace 50ms").await.ok();
    assert_says(&daemon.gone(&renewed.id).await, "revoked by");

    assert_says(&daemon.run("revoke 2").await.ok(), "ends in 30s");
    until(&mut held, |lease| lease.notice.is_some()).await;
    assert_says(&daemon.run("revoke 2 --grace 0").await.ok(), "has ended");
    assert_eq!(until(&mut held, |lease| lease.ending.is_some()).await.state(), v1::LeaseState::Ended);
}

#[tokio::test]
async fn a_cordon_spares_the_lease_on_it_and_keeps_the_next_away() {
    let daemon = Daemon::simulate("v4-16").await;
    let lease = daemon.acquire(chip_ids(&[4])).await;
    assert_says(&daemon.run("cordon --host 1 --reason 'fan'").await.ok(), "chips 4-7");
    assert_eq!(daemon.map().await, "....#xxx");
    daemon.release(&lease).await;
    assert_eq!((daemon.map().await.as_str(), &*daemon.inventory().await.chips[4].reason), ("....xxxx", "fan"));
    let mut waiter = daemon.enqueue(chips(8)).await;
    daemon.run("uncordon 4-5 6,7").await.ok();
    soon(waiter.granted()).await.unwrap();
}
