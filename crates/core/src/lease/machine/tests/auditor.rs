//! Judges the machine by what went in and what came out, with books of its own.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use super::{IDLE_LIMIT, NOTICE};
use crate::{
    lease::{
        Cause, ChipState, Demand, Driver, Effect, Event, Lease, LeaseId, Machine, Phase, Place, RESTART_GRACE, Scope,
        Time,
    },
    topology::Slot,
};

#[derive(Default)]
pub struct Auditor {
    pub open: BTreeSet<Slot>,
    pub missing: BTreeSet<Slot>,
    cordoned: BTreeSet<Slot>,
    /// Granted, and not yet ended.
    held: BTreeMap<LeaseId, Arc<Lease>>,
    /// Whose driver process or job has not yet exited.
    pub occupied: BTreeMap<LeaseId, Arc<Lease>>,
    pub followers: BTreeMap<LeaseId, u32>,
    /// The time that each holder has been promised.
    safe_until: BTreeMap<LeaseId, Time>,
    noticed_at: BTreeMap<LeaseId, Time>,
    /// When each holder was granted, unless the daemon has restarted since.
    granted_at: BTreeMap<LeaseId, Time>,
    idle_since: BTreeMap<LeaseId, Time>,
    is_spot_preempted: bool,
    ended: BTreeSet<LeaseId>,
    pub history: BTreeSet<LeaseId>,
    /// The lease that the latest release was of.
    released: Option<LeaseId>,
    last_fence: u64,
    /// How often each kind of thing has happened, so that a run can show that it reached them all.
    pub tally: BTreeMap<String, usize>,
}

fn is_a_schedulers(lease: &Lease) -> bool {
    lease.request.scope == Scope::UntilReleased && !lease.request.hosted
}

fn own_time(lease: &Lease) -> Duration {
    match lease.request.scope {
        Scope::Renewed { ttl: own } | Scope::Stream { linger: own } => own,
        Scope::UntilReleased => Duration::ZERO,
    }
}

fn set(chips: &mut BTreeSet<Slot>, chip: Slot, member: bool) {
    if member {
        chips.insert(chip);
    } else {
        chips.remove(&chip);
    }
}

impl Auditor {
    pub fn count(&mut self, what: &str) {
        *self.tally.entry(what.to_owned()).or_default() += 1;
    }

    /// An event that the machine accepted, and the lease that it answered with.
    pub fn saw(&mut self, now: Time, event: &Event, answer: Option<&Arc<Lease>>) {
        match (event, answer) {
            (Event::Acquire { .. } | Event::Attach { .. }, Some(lease)) => {
                *self.followers.entry(lease.id).or_default() += 1;
                self.safe_until.insert(lease.id, now + own_time(lease));
            }
            (Event::Renew(id), Some(lease)) => {
                self.safe_until.insert(*id, now + own_time(lease));
            }
            (Event::Detach(id, _), _) => {
                self.followers.entry(*id).and_modify(|count| *count -= 1);
                self.followers.retain(|_, count| *count > 0);
                if let Some(lease) = self.held.get(id)
                    && matches!(lease.request.scope, Scope::Stream { .. })
                {
                    self.safe_until.insert(*id, now + own_time(lease));
                }
            }
            (Event::Cordon { chips, reason }, _) => {
                for &chip in chips {
                    set(&mut self.cordoned, chip, reason.is_some());
                }
            }
            (Event::Viewed { host, view }, _) => {
                for (chip, seen) in (host * view.chips.len()..).zip(&view.chips) {
                    set(&mut self.open, chip, seen.open);
                    set(&mut self.missing, chip, seen.unavailable.is_some());
                }
                if *host == 0 {
                    self.is_spot_preempted = view.warnings.is_preempted;
                }
                for ((id, _), status) in &view.leases {
                    if matches!(status.driver, Some(Driver::Gone(_))) || status.ended_job.is_some() {
                        self.occupied.retain(|other, lease| other != id || is_a_schedulers(lease));
                    }
                    let Some(load) = status.load else { continue };
                    if load.is_idle {
                        self.idle_since.entry(*id).or_insert(now);
                    } else {
                        self.idle_since.remove(id);
                    }
                }
            }
            (Event::Release { id, report, .. }, _) => {
                self.released = Some(*id);
                if let Some(lease) = self.occupied.get(id)
                    && !lease.request.hosted
                    && (report.is_gone || is_a_schedulers(lease))
                {
                    self.occupied.remove(id);
                }
            }
            (Event::RevokeByForce { id, .. }, _) => {
                self.occupied.retain(|other, lease| other != id || lease.request.hosted || is_a_schedulers(lease))
            }
            (Event::Resumed, _) => self.excuse_everyone(now),
            _ => {}
        }
    }

    pub fn crashed(&mut self, now: Time, rebooted: bool) {
        self.followers.clear();
        self.noticed_at.clear();
        self.safe_until.clear();
        self.granted_at.clear();
        self.idle_since.clear();
        self.is_spot_preempted = false;
        self.occupied.retain(|_, lease| !(rebooted && lease.boot_id.is_some()) || is_a_schedulers(lease));
        self.excuse_everyone(now);
    }

    fn excuse_everyone(&mut self, now: Time) {
        for lease in self.held.values() {
            self.safe_until.insert(lease.id, now + own_time(lease).max(RESTART_GRACE));
        }
    }

    pub fn judge(&mut self, now: Time, before: &Machine, after: &Machine, effects: &[Effect]) {
        let was_preparing = |id| before.lease(id).is_ok_and(|lease| lease.phase == Phase::Preparing);
        for effect in effects {
            match effect {
                Effect::Granted { lease, .. } => {
                    if !lease.request.hosted {
                        self.assigned(now, before, after, lease);
                    }
                    self.granted_at.insert(lease.id, now);
                    assert!(lease.fence > self.last_fence, "fences must rise");
                    self.last_fence = lease.fence;
                    if let Scope::Renewed { ttl } = lease.request.scope {
                        self.safe_until.insert(lease.id, now + ttl);
                    }
                    self.held.insert(lease.id, lease.clone());
                }
                Effect::Ended { lease, ending } => self.ended(now, lease, ending.cause),
                _ => {}
            }
        }
        for lease in after.holders().filter(|lease| lease.phase == Phase::Preparing && !was_preparing(lease.id)) {
            self.assigned(now, before, after, lease);
        }
    }

    /// It may have chips of an earmark that stands only if it will not delay that waiter by more than a notice.
    fn check_loan(&mut self, now: Time, before: &Machine, after: &Machine, lease: &Lease) {
        let Some((id, place)) = &before.plan.earmark else { return };
        if before.plan.earmark != after.plan.earmark {
            return;
        }
        let waiter = after.lease(*id).unwrap();
        let is_there = |it: &Lease| it.chips.iter().any(|chip| place.contains(chip));
        let was_idle_for_it = lease.chips.iter().any(|chip| place.contains(chip) && before.free().contains(*chip));
        // Its owner's more urgent job takes its place in line, which leaves it behind others for that one step.
        let was_displaced = waiter.turn.is_none()
            && after.holders().any(|it| {
                before.lease(it.id).ok().is_none_or(|earlier| earlier.is_waiting())
                    && it.request.owner == waiter.request.owner
                    && it.request.priority > waiter.request.priority
            });
        // A waiter that has just moved ahead of it, or come under its cap there, has the earmark instead. That lasts
        // until the other finds a claim or meets its cap.
        let was_overtaken = after.waiters().any(|it| {
            let is_ahead = |at: &Machine| at.ledger.queue().key(it) < at.ledger.queue().key(waiter);
            let has_moved_ahead = before.lease(it.id).is_err() || !is_ahead(before);
            let is_uncapped = !before.is_within_cap(&it.request, it.id) && after.is_within_cap(&it.request, it.id);
            is_ahead(after) && (has_moved_ahead || is_uncapped)
        });
        let may_go_first = lease.request.priority.overall > waiter.request.priority.overall
            || (waiter.request.preemptible && !lease.request.preemptible)
            || was_displaced
            || was_overtaken
            || before.plan.claims.contains_key(&lease.id)
            || before.lease(lease.id).is_ok_and(|it| {
                [before, after].iter().any(|at| at.ledger.queue().key(it) < at.ledger.queue().key(waiter))
            });
        if !was_idle_for_it || may_go_first {
            return;
        }
        assert!(lease.request.supervised || lease.request.hosted, "lent to a holder that cannot be made to stop");
        if !lease.request.preemptible || waiter.request.preemptible {
            let others = after.holders().filter(|it| is_there(it) && it.id != lease.id);
            let clear_by = others.filter_map(|it| it.expected_end()).max().expect("lent with no limit in sight");
            assert!(now + lease.time_limit.unwrap() <= clear_by, "the loan delays the waiter");
        }
        self.count("lent");
    }

    /// After a tick, nobody is past their limit without a notice.
    pub fn check_time_limits(&self, now: Time, machine: &Machine) {
        for lease in self.held.keys().map(|id| machine.lease(*id).unwrap()) {
            let due = self.granted_at.get(&lease.id).zip(lease.time_limit).map(|(granted, limit)| *granted + limit);
            let notice = lease.notice().and_then(|notice| notice.due);
            assert!(due.is_none_or(|due| due > now || notice.is_some_and(|it| it <= now + NOTICE)), "it runs on");
        }
    }

    fn assigned(&mut self, now: Time, before: &Machine, after: &Machine, lease: &Arc<Lease>) {
        assert!(!self.is_spot_preempted, "granted on a VM that is being taken back");
        self.check_loan(now, before, after, lease);
        assert_eq!(lease.chips.len(), lease.request.demand.chip_count(), "all or nothing");
        before.grid().check(&Demand::Exactly(lease.chips.clone())).expect("a place that a job can use");
        assert!(self.followers.contains_key(&lease.id), "granted to a waiter that may be dead");
        for chip in lease.chips.iter() {
            assert!(
                ![&self.open, &self.missing, &self.cordoned].iter().any(|set| set.contains(chip)),
                "chip {chip} was not free"
            );
            assert!(
                !self.held.values().chain(self.occupied.values()).any(|other| other.chips.contains(chip)),
                "chip {chip} is in two leases"
            );
        }
        if lease.request.hosted || lease.request.job.is_some() || is_a_schedulers(lease) {
            self.occupied.insert(lease.id, lease.clone());
        }
        self.count(if before.lease(lease.id).is_ok() { "granted from the queue" } else { "granted at once" });
    }

    fn ended(&mut self, now: Time, lease: &Lease, cause: Cause) {
        let was_held = self.held.remove(&lease.id).is_some();
        let safe_until = self.safe_until.remove(&lease.id);
        let followers = self.followers.remove(&lease.id);
        let noticed_at = self.noticed_at.remove(&lease.id);
        let is_stream = matches!(lease.request.scope, Scope::Stream { .. });
        self.ended.insert(lease.id);
        let was_withdrawn = lease.volatile.withdrawn.is_some() && self.released == Some(lease.id);
        match cause {
            Cause::Preempted | Cause::Idle if was_withdrawn => assert!(lease.request.supervised),
            Cause::TimeLimit => {
                let least =
                    lease.time_limit.unwrap() + if self.released == Some(lease.id) { Duration::ZERO } else { NOTICE };
                assert!(self.granted_at.get(&lease.id).is_none_or(|granted| *granted + least <= now), "cut short");
            }
            Cause::Idle => {
                assert!(
                    self.idle_since.get(&lease.id).is_some_and(|since| *since + IDLE_LIMIT <= now),
                    "it was not idle"
                );
                assert!(
                    noticed_at.is_some_and(|at| at + NOTICE <= now || self.released == Some(lease.id)),
                    "no full notice"
                );
                assert_ne!(lease.request.scope, Scope::UntilReleased);
            }
            // Its caller never learnt of it.
            Cause::HungUp if is_a_schedulers(lease) => {
                self.occupied.remove(&lease.id);
            }
            Cause::Expired => assert!(safe_until.is_some_and(|until| until <= now), "expired early"),
            Cause::HungUp => {
                assert_eq!(followers, None, "someone was still attached");
                assert!(
                    !(was_held && is_stream) || safe_until.is_none_or(|until| until <= now),
                    "its linger was cut short"
                );
            }
            Cause::Preempted => {
                let has_had_its_time = |at| at + NOTICE <= now || self.released == Some(lease.id);
                assert!(lease.request.preemptible && noticed_at.is_some_and(has_had_its_time), "no full notice");
            }
            Cause::Rebooted => assert!(lease.boot_id.is_some()),
            _ => {}
        }
        self.count(format!("{cause:?}").split('(').next().unwrap());
    }

    /// What must be true between any two events.
    pub fn inspect(&mut self, now: Time, machine: &Machine) {
        let active = machine.holders().filter(|lease| lease.phase == Phase::Active);
        let identity = |lease: &Arc<Lease>| (lease.id, lease.fence, lease.chips.clone());
        assert!(active.map(identity).eq(self.held.values().map(identity)), "an acknowledged change was lost");
        assert!(machine.cordons().map(|(chip, _)| chip).eq(self.cordoned.iter().copied()), "a cordon was lost");
        self.ended.retain(|id| !self.history.contains(id));
        assert!(self.ended.iter().all(|id| machine.lease(*id).is_ok()), "a lease has gone and is not in the history");
        let leased = |chip: &Slot| matches!(machine.chip_state(*chip), ChipState::Leased | ChipState::Draining);
        let chips_held: usize =
            machine.holders().map(|lease| lease.chips.iter().filter(|chip| !self.missing.contains(chip)).count()).sum();
        let chips_held = if self.is_spot_preempted { 0 } else { chips_held };
        assert_eq!(machine.reach().filter(leased).count(), chips_held, "the chip states disagree with the leases");
        assert!(machine.waiters().zip(1..).all(|(waiter, place)| machine.queue_position(waiter) == place));

        let (grantable, attainable) = (machine.grantable(), machine.attainable());
        let mut is_first = true;
        for waiter in machine.waiters() {
            let request = &waiter.request;
            if machine.plan.claims.contains_key(&waiter.id) || !machine.is_within_cap(request, waiter.id) {
                continue;
            }
            assert!(!machine.grid.fits(&request.demand, &grantable), "waiter {} could run", waiter.id);
            if is_first && machine.grid.fits(&request.demand, &attainable) {
                is_first = false;
                let is_its_own = |(id, place): &(LeaseId, Place)| *id == waiter.id && attainable.contains_all(place);
                let has_earmark = machine.plan.earmark.as_ref().is_some_and(is_its_own);
                assert!(has_earmark, "the first waiter, {}, has no earmark: {:?}", waiter.id, machine.plan);
            }
        }
        assert!(!is_first || machine.plan.earmark.is_none(), "an earmark for nobody: {:?}", machine.plan);

        for lease in machine.holders() {
            let counts = |it: &&Arc<Lease>| it.request.owner == lease.request.owner && !it.request.is_sure_to_yield();
            let held: usize = machine.holders().filter(counts).map(|it| it.chips.len()).sum();
            assert!(machine.policy.chips_per_user.is_none_or(|cap| held <= cap));
            if lease.volatile.preemption.is_none() {
                self.noticed_at.remove(&lease.id);
                continue;
            }
            self.noticed_at.entry(lease.id).or_insert(now);
            let (waiter, place) = machine
                .plan
                .claims
                .iter()
                .find(|(_, place)| place.iter().any(|chip| lease.chips.contains(chip)))
                .expect("a notice for nobody");
            let may_preempt = !machine.lease(*waiter).unwrap().request.preemptible && lease.request.preemptible;
            assert!((may_preempt || self.idle_since.contains_key(&lease.id)) && attainable.contains_all(place));
            let mut in_the_way = machine.holders().filter(|other| other.chips.iter().any(|chip| place.contains(chip)));
            assert!(
                in_the_way.all(|other| other.volatile.preemption.is_some() || other.ending().is_some()),
                "preempting would not help"
            );
        }
    }
}
