//! Lends earmarked chips to jobs that will be out of the waiter's way, so that the chips do not idle meanwhile.

use std::time::Duration;

use super::Machine;
use crate::lease::{ChipSet, Lease, LeaseId, Place, Request, Time};

impl Machine {
    /// A place for a request that has none outside the earmark. `offer` is the free chips that are kept for nobody,
    /// and `id` is 0 for a newcomer.
    pub(super) fn place_on_loan(
        &self,
        request: &Request,
        id: LeaseId,
        limit: Option<Duration>,
        offer: &ChipSet,
        now: Time,
    ) -> Option<Place> {
        let (waiter, earmark) = self.plan.earmark.as_ref()?;
        let waiter = self.ledger.get(*waiter)?;
        let is_in_time = || {
            let Some(limit) = limit else { return false };
            let ends = now.saturating_add(self.longest_start(request)).saturating_add(limit);
            self.clear_by(earmark, waiter).is_some_and(|clear| ends <= clear)
        };
        // It would preempt that waiter's job at once. But it must not starve a larger job that has no earmark.
        let outranks = || {
            let next = self.plan.next_for_earmark.and_then(|next| self.waiter_if_ahead(next, request, id));
            waiter.request.preemptible && !request.preemptible && next.is_none()
        };
        let may_borrow = request.priority.overall > waiter.request.priority.overall
            || (request.is_sure_to_yield() && !waiter.request.preemptible)
            || outranks()
            || (request.can_be_taken_back() && is_in_time());
        if !may_borrow {
            return None;
        }
        let mut unclaimed = self.free();
        for claim in self.plan.claims.values() {
            unclaimed.set_all(claim, false);
        }
        let mut offer = offer.clone();
        for &chip in earmark.iter() {
            offer.set(chip, unclaimed.contains(chip));
        }
        self.grid.place(&request.demand, &offer)
    }

    /// From being given a place to the grant, from which a time limit counts.
    pub(super) fn longest_start(&self, request: &Request) -> Duration {
        match &request.gang {
            Some(gang) => gang.barrier,
            None if request.hosted => self.policy.prepare_within,
            None => Duration::ZERO,
        }
    }

    /// When time limits will have cleared a place of the leases that this waiter cannot preempt.
    fn clear_by(&self, place: &Place, waiter: &Lease) -> Option<Time> {
        let is_there = |holder: &Lease| holder.chips.iter().any(|chip| place.binary_search(chip).is_ok());
        let mut in_the_way = self.holders().filter(|holder| is_there(holder) && !holder.yields_to(&waiter.request));
        in_the_way.try_fold(Time::ZERO, |latest, holder| Some(latest.max(holder.expected_end()?)))
    }
}

impl Lease {
    fn yields_to(&self, waiter: &Request) -> bool {
        self.ending().is_none()
            && (self.volatile.activity.is_overdue || (self.request.preemptible && !waiter.preemptible))
    }
}
