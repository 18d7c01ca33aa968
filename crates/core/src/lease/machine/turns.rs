//! Keeps fair shares from starving anyone.
//!
//! A waiter that has a *turn* goes before all that have none or a later one, whatever their owners have used. Only an
//! admin's priority goes before that.

use super::Step;
use crate::lease::{Lease, Place};

/// After this many grants have gone past the oldest waiter, it gets a turn.
pub(super) const MOST_OVERTAKES: usize = 8;

impl Step<'_> {
    /// Gives the waiter a turn if its chips must be gathered from several leases, or lighter users would take each.
    pub(super) fn protect_earmark(&mut self, waiter: &Lease, place: &Place) {
        let machine = &*self.machine;
        let has = |holder: &Lease, chip| holder.chips.binary_search(chip).is_ok();
        if waiter.turn.is_some() || machine.holders().any(|holder| place.iter().all(|chip| has(holder, chip))) {
            return;
        }
        // After a change of leader, those ahead of it may only be waiting for their hosts to join.
        if machine.observations().any(|(_, seen)| seen.silent) && machine.queue_position(waiter) > 1 {
            return;
        }
        self.give_turn(waiter);
    }

    /// For a waiter that is about to be given chips.
    pub(super) fn count_overtake(&mut self, by: &Lease) {
        let machine = &*self.machine;
        let queue = machine.ledger.queue();
        if queue.waiters().get_min().is_some_and(|(oldest, _)| *oldest == by.id) {
            self.machine.overtakes = 0;
        } else if machine.overtakes + 1 < MOST_OVERTAKES {
            self.machine.overtakes += 1;
        } else {
            let attainable = machine.attainable();
            let could_run = queue.heads_of_lines().filter(|it| {
                machine.is_within_cap(&it.request, it.id) && machine.grid.fits(&it.request.demand, &attainable)
            });
            let oldest = could_run.min_by_key(|it| queue.key(it).seniority).cloned();
            self.machine.overtakes = 0;
            if let Some(oldest) = oldest
                && oldest.id != by.id
            {
                self.give_turn(&oldest);
            }
        }
    }

    fn give_turn(&mut self, waiter: &Lease) {
        if waiter.turn.is_none() && self.machine.policy.half_life.is_some() {
            let turn = Some(self.machine.ledger.queue().next_turn());
            self.save(waiter.with(|it| it.turn = turn));
            self.reschedule = true;
        }
    }
}
