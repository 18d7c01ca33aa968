//! Fair turns, loans and limits, one rule at a time.

use super::{bench::Bench, *};
use crate::lease::{Cause, ChipState, Demand, JobReport, Priority, Process, machine::turns::MOST_OVERTAKES};

const MINUTE: Duration = Duration::from_secs(60);

fn job(owner: &str, chips: usize, minutes: Option<u32>) -> Request {
    Request { supervised: true, time_limit: minutes.map(|minutes| MINUTE * minutes), ..request(owner, chips) }
}

fn order(bench: &Bench) -> Vec<LeaseId> {
    bench.machine.waiters().map(|waiter| waiter.id).collect()
}

#[test]
fn a_light_user_goes_before_a_sweep_unless_waiters_go_by_arrival() {
    for (half_life, place) in [(Some(WEEK), 0), (None, 6)] {
        let mut bench = Bench::new("v4-8", None);
        bench.machine.policy.half_life = half_life;
        for _ in 0..10 {
            bench.ask(request("sweep", 1));
        }
        bench.pass(MINUTE);
        let light = bench.ask(request("light", 1));
        assert_eq!(order(&bench)[place], light);
    }
}

#[test]
fn a_users_priority_passes_nobody_elses_job_and_an_admins_passes_all() {
    let mut bench = Bench::new("v4-8", None);
    bench.machine.policy.half_life = None;
    bench.ask(request("holder", 4));
    let (low, other) = (bench.ask(request("a", 4)), bench.ask(request("b", 4)));
    let high = bench.ask(Request { priority: Priority { overall: 0, own: 9 }, ..request("a", 4) });
    let urgent = bench.ask(Request { priority: Priority { overall: 1, own: 0 }, ..request("c", 4) });
    assert_eq!(order(&bench), [urgent, other, high, low]);
}

#[test]
fn lighter_users_starve_neither_a_large_job_nor_a_small_one() {
    for (chips, most_rounds) in [(4, 4), (1, MOST_OVERTAKES + 1)] {
        let mut bench = Bench::new("v4-8", None);
        for _ in 0..4 {
            bench.ask(request("heavy", 1));
        }
        bench.pass(MINUTE);
        let heavy = bench.ask(request("heavy", chips));
        let round = |number: usize| {
            bench.ask(request(&format!("newcomer {number}"), 1));
            let oldest = bench.machine.holders().next().unwrap().id;
            bench.send(Event::release(oldest));
            bench.is_active(heavy)
        };
        assert!((0..most_rounds).any(round), "{chips} chips");
    }
}

#[test]
fn earmarked_chips_are_lent_only_to_jobs_that_will_be_out_of_the_way() {
    let mut bench = Bench::new("v4-8", None);
    let holder = bench.ask(job("a", 1, Some(60)));
    let large = bench.ask(job("b", 4, None));
    let refused = [
        job("c", 1, None),
        job("c", 1, Some(61)),
        Request { supervised: false, ..job("c", 1, Some(5)) },
        Request { preemptible: true, ..request("c", 1) },
    ];
    let refused = refused.map(|request| bench.ask(request));
    let short = bench.ask(job("c", 1, Some(60)));
    let yielding = bench.ask(Request { preemptible: true, ..job("c", 1, None) });
    assert!(bench.is_active(short) && bench.is_active(yielding) && !refused.iter().any(|&id| bench.is_active(id)));
    let waiter = bench.machine.lease(large).unwrap();
    assert_eq!(bench.machine.expected_start(waiter, bench.now.time), Some(MINUTE * 60));

    bench.pass(MINUTE * 60);
    assert_eq!(bench.noticed(), [holder, short]);
    bench.pass(NOTICE);
    assert_eq!(bench.machine.ending_of(holder).unwrap().cause, Cause::TimeLimit);
    bench.pass(NOTICE);
    assert!(bench.is_active(large));
}

#[test]
fn only_jobs_that_can_be_taken_back_are_outside_the_cap() {
    let mut bench = Bench::new("v4-8", Some(1));
    bench.ask(request("a", 1));
    let claimed = bench.ask(Request { preemptible: true, ..request("a", 1) });
    let real = bench.ask(Request { preemptible: true, ..job("a", 2, None) });
    assert!(!bench.is_active(claimed) && bench.is_active(real));
}

#[test]
fn an_owners_later_jobs_leave_room_under_the_cap_for_the_one_with_the_earmark() {
    let mut bench = Bench::new("v4-8", Some(2));
    let other = bench.ask(request("b", 1));
    let first = bench.ask(request("a", 2));
    let exact = bench.ask(Request { demand: Demand::Exactly([0].into()), ..request("a", 1) });
    let later = bench.ask(request("a", 2));
    bench.send(Event::release(first));
    let newcomer = bench.ask(request("a", 2));
    assert!(!bench.is_active(later) && !bench.is_active(newcomer));
    assert!(bench.machine.obstacle_of(bench.machine.lease(later).unwrap()).contains("a job of theirs that waits"));
    bench.send(Event::release(other));
    assert!(bench.is_active(exact));
}

#[test]
fn an_owners_small_jobs_do_not_keep_their_earlier_large_one_over_the_cap() {
    let mut bench = Bench::new("v4-8", Some(2));
    let running = [bench.ask(request("a", 1)), bench.ask(request("a", 1))];
    let (large, small) = (bench.ask(request("a", 2)), bench.ask(request("a", 1)));
    bench.send(Event::release(running[0]));
    assert!(!bench.is_active(small));
    let urgent = bench.ask(Request { priority: Priority { overall: 0, own: 1 }, ..request("a", 1) });
    assert!(bench.is_active(urgent));
    bench.send(Event::release(urgent));
    bench.send(Event::release(running[1]));
    assert!(bench.is_active(large));
}

#[test]
fn a_preemptible_waiter_keeps_no_chips_from_ordinary_jobs_and_those_starve_no_larger_one() {
    let mut bench = Bench::new("v4-8", None);
    bench.machine.policy.half_life = None;
    bench.ask(request("a", 1));
    bench.ask(Request { preemptible: true, ..job("b", 4, None) });
    let ordinary = bench.ask(request("c", 1));
    assert!(bench.is_active(ordinary));
    let (large, later) = (bench.ask(request("d", 4)), bench.ask(request("c", 1)));
    assert!(!bench.is_active(later));
    bench.send(Event::release(large));
    assert!(bench.is_active(later));
}

#[test]
fn a_preemptible_job_is_not_started_only_to_be_preempted() {
    let mut bench = Bench::new("v4-8", None);
    let holder = bench.ask(request("a", 2));
    let yielding = bench.ask(Request { preemptible: true, ..job("b", 4, None) });
    let ordinary = bench.ask(request("c", 4));
    bench.send(Event::release(holder));
    assert!(bench.is_active(ordinary) && !bench.is_active(yielding));
    bench.send(Event::release(ordinary));
    assert!(bench.is_active(yielding));
}

#[test]
fn what_keeps_a_chip_open_is_charged_although_its_job_went_in_an_outage() {
    let mut bench = Bench::new("v4-8", None);
    let id = bench.ask(Request { job: Some(Process { pid: 7, start_ticks: 1 }), ..request("a", 1) });
    bench.open(0, true);
    let gone_at = Some(bench.now.wall + MINUTE);
    bench.pass(MINUTE * 2);
    bench.send(Event::Resumed);
    bench.send(Event::Release { id, by: None, report: JobReport { is_gone: true, gone_at, ..JobReport::default() } });
    let charge = |bench: &Bench| {
        let lease = bench.machine.lease(id).unwrap();
        lease.account.chip_seconds + lease.uncharged(bench.now.wall)
    };
    assert_eq!(charge(&bench), 60.0);
    bench.pass(MINUTE);
    assert_eq!(charge(&bench), 180.0);
}

#[test]
fn an_idle_lease_ends_only_for_a_waiter_and_unknown_load_is_not_idle() {
    let mut bench = Bench::new("v4-8", None);
    let (idle, unknown) = (bench.ask(request("a", 2)), bench.ask(request("a", 2)));
    bench.say(idle, load(true));
    bench.pass(IDLE_LIMIT * 100);
    assert!(bench.noticed().is_empty());
    let (first, second) = (bench.ask(request("b", 2)), bench.ask(request("b", 2)));
    assert_eq!(bench.noticed(), [idle]);
    bench.say(idle, load(false));
    assert!(bench.noticed().is_empty());
    bench.say(idle, load(true));
    bench.pass(IDLE_LIMIT);
    bench.pass(NOTICE);
    assert_eq!(bench.machine.ending_of(idle).unwrap().cause, Cause::Idle);
    assert!(bench.is_active(first) && bench.is_active(unknown) && !bench.is_active(second));
}

#[test]
fn a_schedulers_lease_knows_no_limit_and_drains_until_it_is_released() {
    let mut bench = Bench::new("v4-8", None);
    bench.machine.policy.max_time = Some(MINUTE);
    let id = bench.ask(Request { scope: Scope::UntilReleased, ..request("a", 4) });
    let waiter = bench.ask(request("b", 4));
    bench.say(id, load(true));
    bench.pass(WEEK);
    assert!(bench.is_active(id) && bench.noticed().is_empty());
    bench.send(Event::Revoke { id, message: "why".into(), grace: Some(Duration::ZERO) });
    bench.send(Event::RevokeByForce { id, message: "why".into() });
    bench.pass(WEEK);
    assert_eq!(bench.machine.chip_state(0), ChipState::Draining);
    bench.send(Event::release(id));
    assert!(bench.is_active(waiter));
}
