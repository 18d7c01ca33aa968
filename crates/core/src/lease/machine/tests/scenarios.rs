use super::{bench::Bench, *};
use crate::lease::{Cause, ChipState, Confirmation, Driver};

fn preemptible(chips: usize) -> Request {
    Request { preemptible: true, ..request("p", chips) }
}

#[test]
fn a_process_that_foils_a_grant_is_foreign_and_not_that_leases_leftover() {
    let mut bench = Bench::of_one_host_slice();
    let id = bench.send(acquire(request("a", 4), Duration::ZERO, None)).unwrap();
    bench.send(seeing(&bench.machine, 1, Observation { open: true, checking: true, ..Default::default() }));
    bench.confirm(id, Some("open"));
    bench.open(1, true);
    assert_eq!(bench.machine.chip_state(1), ChipState::Foreign);
    assert!(bench.machine.lease(id).is_err());
}

#[test]
fn a_waiter_whose_host_does_not_confirm_keeps_its_place() {
    let mut bench = Bench::of_one_host_slice();
    let (first, second) = (bench.ask(request("a", 4)), bench.ask(request("b", 4)));
    bench.open(1, true);
    bench.confirm(first, Some("open"));
    assert!(bench.machine.waiters().map(|waiter| waiter.id).eq([first, second]));

    bench.open(1, false);
    let round = bench.machine.lease(first).unwrap().volatile.round;
    bench.pass(Duration::from_secs(3));
    bench.say(first, Status { confirmation: Some(Confirmation { round, refusal: None }), ..Status::default() });
    assert!(!bench.is_active(first), "that answer was to an earlier round");
    bench.confirm(first, None);
    assert!(bench.is_active(first));
}

#[test]
fn a_driver_that_is_never_heard_of_does_not_keep_its_chips() {
    let mut bench = Bench::new("v4-8", None);
    let id = bench.ask(Request { hosted: true, ..request("a", 4) });
    bench.pass(bench.machine.policy.prepare_within);
    assert!(matches!(bench.machine.lease(id).unwrap().ending().unwrap().cause, Cause::DriverFailed(_)));
    bench.say(id, Status { driver: Some(Driver::Gone(None)), ..Status::default() });
    assert_eq!(bench.machine.free().len(), 4);
}

#[test]
fn a_stream_of_small_jobs_cannot_starve_a_large_one() {
    let mut bench = Bench::new("v4-16", None);
    let mut small: Vec<_> = (0..8).map(|_| bench.ask(request("a", 1))).collect();
    let large = bench.ask(request("b", 8));
    for _ in 0..8 {
        assert!(!bench.is_active(large));
        bench.send(Event::release(small.remove(0)));
        small.push(bench.ask(request("a", 1)));
    }
    assert!(bench.is_active(large));
}

#[test]
fn a_leftover_process_keeps_only_its_own_chip_and_soon_stops_holding_up_the_queue() {
    let mut bench = Bench::new("v4-8", None);
    let job = bench.ask(Request { job: Some(JOB), ..request("a", 4) });
    let (large, small) = (bench.ask(request("b", 4)), bench.ask(request("c", 1)));
    bench.open(2, true);
    bench.send(Event::release(job));
    assert_eq!(bench.machine.chip_state(0), ChipState::Draining);
    bench.say(job, Status { ended_job: Some(JOB), ..Status::default() });
    assert_eq!([0, 2].map(|chip| bench.machine.chip_state(chip)), [ChipState::Free, ChipState::Draining]);
    assert!(!bench.is_active(small));
    bench.pass(Duration::from_secs(30));
    assert!(bench.is_active(small));
    bench.open(2, false);
    bench.send(Event::release(small));
    assert!(bench.is_active(large));
}

#[test]
fn nobody_is_preempted_for_a_place_with_a_foreign_chip_in_it() {
    let mut bench = Bench::new("v4-8", None);
    let victim = bench.ask(preemptible(2));
    bench.open(3, true);
    bench.ask(request("a", 4));
    assert_eq!((bench.noticed(), bench.machine.grantable().len()), (vec![], 1));
    bench.open(3, false);
    assert_eq!(bench.noticed(), [victim]);
    bench.open(3, true);
    assert!(bench.noticed().is_empty());
}

#[test]
fn nobody_is_preempted_for_chips_that_the_cap_would_refuse() {
    let mut bench = Bench::new("v4-8", Some(2));
    for owner in ["p", "q"] {
        bench.ask(Request { preemptible: true, ..request(owner, 2) });
    }
    bench.ask(request("a", 2));
    bench.ask(request("a", 2));
    assert_eq!(bench.noticed().len(), 1);
}

#[test]
fn a_preemptible_waiter_does_not_shield_a_preemptible_lease() {
    let mut bench = Bench::new("v4-8", None);
    let victim = bench.ask(preemptible(2));
    let (older, ordinary) = (bench.ask(preemptible(4)), bench.ask(request("a", 4)));
    assert_eq!(bench.noticed(), [victim]);
    bench.pass(NOTICE - Duration::from_nanos(1));
    assert!(bench.is_active(victim));
    bench.pass(Duration::from_nanos(1));
    assert!(bench.is_active(ordinary) && !bench.is_active(older));
}

#[test]
fn a_notice_is_withdrawn_when_the_waiter_finds_room_elsewhere() {
    let mut bench = Bench::new("v4-8", None);
    let (victim, other) = (bench.ask(preemptible(2)), bench.ask(request("a", 2)));
    let waiter = bench.ask(request("b", 2));
    assert_eq!(bench.noticed(), [victim]);
    bench.send(Event::release(other));
    bench.pass(NOTICE);
    assert!(bench.is_active(waiter) && bench.is_active(victim));
}
