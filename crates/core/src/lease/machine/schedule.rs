//! The queue's discipline: in [order](crate::lease::queue::Key), with backfill and preemption.
//!
//! A waiter that fits outside what is kept for others is granted. One that does not may keep a place from those behind
//! it in one of two ways:
//!
//! - a *claim*, on a place that only leases which yield to it are in the way of. They are given notice.
//! - the *earmark*, which goes to the first waiter without a claim, and stays on one place until that place clears.
//!   Its free chips may be [lent](super::loans) meanwhile.
//!
//! Both are made only for places that can be had, and are worked out again whenever that may have changed.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap},
    sync::Arc,
};

use imbl::OrdMap;

use super::{Machine, Step};
use crate::{
    lease::{Cause, ChipSet, Demand, Effect, Lease, LeaseId, Place, Preemption, Request},
    text,
};

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Plan {
    pub earmark: Option<(LeaseId, Place)>,
    /// Disjoint from each other.
    pub claims: OrdMap<LeaseId, Place>,
    /// The first ordinary waiter that must do without the earmark, because a preemptible one has it.
    pub next_for_earmark: Option<LeaseId>,
    /// By the owner's name: the waiter for which room is kept under the cap, or their later jobs would keep filling it.
    pub first_under_cap: OrdMap<Arc<str>, LeaseId>,
}

impl Plan {
    pub fn involves(&self, id: LeaseId) -> bool {
        self.claims.contains_key(&id)
            || self.earmark.as_ref().is_some_and(|(waiter, _)| *waiter == id)
            || self.next_for_earmark == Some(id)
            || self.first_under_cap.values().any(|&waiter| waiter == id)
    }

    /// Takes out the chips that are kept for waiters.
    pub fn exclude_from(&self, mut chips: ChipSet) -> ChipSet {
        let earmarked = self.earmark.iter().map(|(_, place)| place);
        for place in self.claims.values().chain(earmarked) {
            chips.set_all(place, false);
        }
        chips
    }
}

/// What one pass over the queue has left to give. Both sets only shrink, so a demand that failed once stays failed.
struct Pass {
    /// Free, and kept for nobody.
    offer: ChipSet,
    /// What preemption could clear, and is kept for nobody who may keep it.
    claimable: ChipSet,
    attainable: ChipSet,
    earlier_earmark: Option<(LeaseId, Place)>,
    /// By demand, and whether the waiter is preemptible.
    failures: HashMap<(Demand, bool), Failures>,
    yielding: Yielding,
}

/// What a pass does with the waiters that are [sure to yield](Request::is_sure_to_yield).
#[derive(Clone, Copy, PartialEq)]
enum Yielding {
    MustWait,
    /// One has been found that could start. It and every later preemptible waiter are left for another pass.
    AreWaiting,
    MayStart,
}

#[derive(Clone, Copy, Default)]
struct Failures {
    to_fit: bool,
    to_claim: bool,
}

impl Pass {
    fn keep(&mut self, place: &Place) {
        self.offer.set_all(place, false);
        self.claimable.set_all(place, false);
    }
}

impl Machine {
    /// Whether its owner may have its chips too, counting those that are kept for their other waiters. `id` is 0 for a
    /// newcomer.
    pub(super) fn is_within_cap(&self, request: &Request, id: LeaseId) -> bool {
        let Some(cap) = self.policy.chips_per_user else { return true };
        if request.is_sure_to_yield() {
            return true;
        }
        let counts = |other: &Request| other.owner.is(&request.owner) && !other.is_sure_to_yield();
        let is_theirs = |other| other != id && self.ledger.get(other).is_some_and(|it| counts(&it.request));
        let claimed: usize = self.plan.claims.iter().filter(|(id, _)| is_theirs(**id)).map(|(_, it)| it.len()).sum();
        let first = self.plan.first_under_cap.get(request.owner.name());
        let ahead = first.and_then(|&first| self.waiter_if_ahead(first, request, id));
        let kept = claimed + ahead.map_or(0, |waiter| waiter.request.demand.chip_count());
        self.ledger.usage(&request.owner).chips + kept + request.demand.chip_count() <= cap
    }

    /// The waiter `other`, if it goes before this request. `id` is 0 for a newcomer.
    pub(super) fn waiter_if_ahead(&self, other: LeaseId, request: &Request, id: LeaseId) -> Option<&Lease> {
        let queue = self.ledger.queue();
        let other = queue.waiters().get(&other)?;
        let is_ahead = match queue.waiters().get(&id) {
            Some(waiter) => queue.key(other) < queue.key(waiter),
            None if other.request.owner.is(&request.owner) => other.request.priority >= request.priority,
            None => other.request.priority.overall >= request.priority.overall,
        };
        is_ahead.then_some(other)
    }

    pub(super) fn earmarked_waiter(&self) -> Option<&Lease> {
        self.ledger.get(self.plan.earmark.as_ref()?.0).map(|waiter| &**waiter)
    }

    /// The chips of the live leases that would yield to a waiter.
    fn yielding_to(&self, waiter: &Request) -> ChipSet {
        let leased = self.ledger.chips();
        if waiter.preemptible { leased.idle.clone() } else { leased.idle.clone().with(&leased.preemptible) }
    }

    /// The chips that can be had by giving notice, or by waiting for a lease that is over.
    fn clearable_for(&self, waiter: &Request) -> ChipSet {
        self.free().with(&self.ledger.chips().draining).with(&self.yielding_to(waiter))
    }

    /// The place that costs least to clear. `weigh` gives the cost of each chip of a lease.
    pub(super) fn cheapest(&self, demand: &Demand, offer: &ChipSet, weigh: impl Fn(&Lease) -> u64) -> Option<Place> {
        if !self.grid.fits(demand, offer) {
            return None;
        }
        // Chips that are neither leased nor grantable are the last resort.
        let mut costs = vec![u64::from(u32::MAX); self.grid.chip_count()];
        for chip in self.grantable().iter() {
            costs[chip] = 0;
        }
        for lease in self.ledger.holders().values() {
            let cost = weigh(lease);
            for &chip in lease.chips.iter() {
                costs[chip] = cost;
            }
        }
        self.grid.cheapest(demand, offer, |chip| costs[chip])
    }
}

impl Step<'_> {
    pub(super) fn schedule(&mut self) {
        let before = self.machine.plan.clone();
        if self.machine.ledger.queue().waiters().is_empty() && before == Plan::default() {
            return;
        }
        self.reorder_queue();
        // A job that yields is not started on chips from which a waiter behind it would preempt it at once.
        if self.pass_over_queue(&before, Yielding::MustWait) == Yielding::AreWaiting {
            self.pass_over_queue(&before, Yielding::MayStart);
        }
        if self.machine.plan != before {
            self.machine.revision += 1;
            self.give_and_withdraw_notices(&before);
        }
    }

    fn pass_over_queue(&mut self, before: &Plan, yielding: Yielding) -> Yielding {
        let mut pass = self.begin_pass(before, yielding);
        let queue = self.machine.ledger.queue();
        let claimants = self.machine.plan.claims.keys().map(|id| &queue.waiters()[id]);
        let firsts = queue.heads_of_lines().chain(claimants);
        let mut order: BinaryHeap<_> = firsts.map(|waiter| Reverse(queue.key(waiter))).collect();
        while let Some(Reverse(key)) = order.pop() {
            // A claimant is in the heap twice if it also leads its line.
            if order.peek() == Some(&Reverse(key)) {
                continue;
            }
            let Some(waiter) = self.machine.ledger.queue().waiters().get(&key.seniority.id).cloned() else { continue };
            if self.serve(&waiter, &mut pass) {
                let queue = self.machine.ledger.queue();
                if let Some(next) = queue.next_in_line(&waiter) {
                    order.push(Reverse(queue.key(next)));
                }
            } else {
                self.keep_room_under_cap(&waiter, &pass);
            }
        }
        pass.yielding
    }

    /// Drops the claims that no longer make sense, and sets the earmark aside to be earned again.
    fn begin_pass(&mut self, before: &Plan, yielding: Yielding) -> Pass {
        let machine = &mut *self.machine;
        let free = machine.free();
        let attainable = machine.attainable();
        let leased = machine.ledger.chips();
        let clearable =
            free.clone().with(&leased.preemptible).with(&leased.idle).with(&leased.draining).within(&attainable);
        let earlier_earmark = before.earmark.clone();
        machine.plan.earmark = None;
        machine.plan.next_for_earmark = None;
        machine.plan.first_under_cap.clear();
        for (id, place) in machine.plan.claims.clone() {
            let waiter = machine.ledger.queue().waiters().get(&id);
            let stands = waiter.is_some_and(|waiter| {
                machine.is_within_cap(&waiter.request, id)
                    && machine.clearable_for(&waiter.request).contains_all(&place)
            });
            if !(stands && clearable.contains_all(&place)) {
                machine.plan.claims.remove(&id);
            }
        }
        let offer = machine.plan.exclude_from(free);
        let claimable = machine.plan.exclude_from(clearable);
        Pass { offer, claimable, attainable, earlier_earmark, failures: HashMap::new(), yielding }
    }

    /// Returns false if those behind this waiter in its line need not be tried.
    fn serve(&mut self, waiter: &Arc<Lease>, pass: &mut Pass) -> bool {
        let request = &waiter.request;
        if let Some(claim) = self.machine.plan.claims.get(&waiter.id).cloned() {
            self.serve_claimant(waiter, &claim, pass);
            return true;
        }
        let is_put_off = request.preemptible && pass.yielding == Yielding::AreWaiting;
        if is_put_off || !self.machine.is_within_cap(request, waiter.id) {
            return false;
        }

        let machine = &*self.machine;
        let is_there = waiter.volatile.followers > 0;
        let failed = pass.failures.entry((request.demand.clone(), request.preemptible)).or_default();
        let mut place = if failed.to_fit { None } else { machine.grid.place(&request.demand, &pass.offer) };
        failed.to_fit = place.is_none();
        if place.is_none() && is_there {
            place = machine.place_on_loan(request, waiter.id, waiter.time_limit, &pass.offer, self.now.time);
        }
        if place.is_some() && request.is_sure_to_yield() && pass.yielding == Yielding::MustWait {
            pass.yielding = Yielding::AreWaiting;
            return false;
        }
        if let Some(place) = place {
            pass.keep(&place);
            if is_there {
                self.count_overtake(waiter);
                self.assign(Lease::clone(waiter), place);
            } else {
                // It may be dead, so it gets nothing yet; but it keeps its turn until its time to come back is up.
                self.machine.plan.claims.insert(waiter.id, place);
            }
            return true;
        }

        if is_there && !failed.to_claim {
            if let Some(place) = self.place_by_preemption(request, &pass.claimable) {
                pass.keep(&place);
                self.machine.plan.claims.insert(waiter.id, place);
                return true;
            }
            failed.to_claim = true;
        }
        let machine = &mut *self.machine;
        match machine.earmarked_waiter() {
            None => self.earmark(waiter, pass),
            Some(first) => {
                let is_next =
                    first.request.preemptible && !request.preemptible && machine.plan.next_for_earmark.is_none();
                if is_next && machine.grid.fits(&request.demand, &pass.attainable) {
                    machine.plan.next_for_earmark = Some(waiter.id);
                }
            }
        }
        false
    }

    /// For a waiter that has got nothing in this pass.
    fn keep_room_under_cap(&mut self, waiter: &Lease, pass: &Pass) {
        let (machine, request) = (&mut *self.machine, &waiter.request);
        let counts = machine.policy.chips_per_user.is_some_and(|cap| request.demand.chip_count() <= cap)
            && !request.is_sure_to_yield();
        if counts
            && !machine.plan.first_under_cap.contains_key(request.owner.name())
            && machine.grid.fits(&request.demand, &pass.attainable)
        {
            machine.plan.first_under_cap.insert(request.owner.name().into(), waiter.id);
        }
    }

    fn serve_claimant(&mut self, waiter: &Lease, claim: &Place, pass: &mut Pass) {
        if waiter.volatile.followers == 0 {
            return;
        }
        let free = self.machine.free();
        let mut offer = pass.offer.clone();
        for &chip in claim.iter() {
            offer.set(chip, free.contains(chip));
        }
        let place = if offer.contains_all(claim) {
            Some(claim.clone())
        } else {
            self.machine.grid.place(&waiter.request.demand, &offer)
        };
        if let Some(place) = place {
            // What it claimed and did not use may suit someone who has been passed over.
            self.reschedule |= place != *claim;
            pass.keep(&place);
            self.machine.plan.claims.remove(&waiter.id);
            self.assign(waiter.clone(), place);
        }
    }

    fn place_by_preemption(&self, waiter: &Request, claimable: &ChipSet) -> Option<Place> {
        let yielding = self.machine.yielding_to(waiter);
        if yielding.is_empty() {
            return None;
        }
        // A small victim loses less work than a large one, and a lease that is over loses none.
        let weigh = |lease: &Lease| if lease.ending().is_some() { 0 } else { lease.chips.len() as u64 };
        let place =
            self.machine.cheapest(&waiter.demand, &self.machine.clearable_for(waiter).within(claimable), weigh)?;
        // To take earmarked chips without preempting anyone would only be to jump the queue.
        if let Some((_, earmark)) = &self.machine.plan.earmark
            && !yielding.contains_any(&place)
            && place.iter().any(|chip| earmark.binary_search(chip).is_ok())
        {
            return None;
        }
        Some(place)
    }

    fn earmark(&mut self, waiter: &Lease, pass: &mut Pass) {
        let kept = match &pass.earlier_earmark {
            Some((id, place)) if *id == waiter.id && pass.attainable.contains_all(place) => Some(place.clone()),
            _ => None,
        };
        // Chips idle while they are gathered from smaller leases, and beside a job that splits a larger one's place.
        let demand = &waiter.request.demand;
        let misfit = |holder: &Lease| {
            let (wanted, held) = (demand.chip_count(), holder.chips.len());
            (wanted.max(held) / wanted.min(held)) as u64
        };
        let Some(place) = kept.or_else(|| self.machine.cheapest(demand, &pass.attainable, misfit)) else { return };
        pass.offer.set_all(&place, false);
        // A preemptible waiter cannot shield a preemptible lease: it would only be preempted in its turn.
        if !waiter.request.preemptible {
            pass.claimable.set_all(&place, false);
        }
        self.protect_earmark(waiter, &place);
        self.machine.plan.earmark = Some((waiter.id, place));
    }

    fn give_and_withdraw_notices(&mut self, before: &Plan) {
        if self.machine.plan.claims.is_empty() && before.claims.is_empty() {
            return;
        }
        let claims = self.machine.plan.claims.iter();
        let claimants: HashMap<_, _> =
            claims.flat_map(|(&id, place)| place.iter().map(move |&chip| (chip, id))).collect();
        let due = self.after(self.machine.policy.notice);
        for lease in self.machine.ledger.holders().clone().values() {
            let claimant = lease.chips.iter().find_map(|chip| self.machine.ledger.get(*claimants.get(chip)?));
            let claimant = claimant.filter(|_| lease.ending().is_none());
            let preemption = claimant.map(|waiter| {
                let due = lease.volatile.preemption.as_ref().map_or(due, |earlier| earlier.due);
                let (cause, message) = match self.machine.policy.idle_limit {
                    Some(limit) if waiter.request.preemptible || !lease.request.preemptible => {
                        (Cause::Idle, format!("idle for over {} while {} waits", text::span(limit), waiter.title()))
                    }
                    _ => (Cause::Preempted, format!("preempted by {}", waiter.title())),
                };
                Preemption { cause, message: message.into(), due }
            });
            if preemption != lease.volatile.preemption {
                let is_withdrawn = preemption.is_none() && lease.request.supervised;
                self.update(lease.with(|it| {
                    let earlier = std::mem::replace(&mut it.volatile.preemption, preemption);
                    it.volatile.withdrawn = if is_withdrawn { earlier } else { None };
                }));
                self.out.effects.push(Effect::Changed(lease.id));
            }
        }
    }
}
