//! Says what keeps a request from being granted.

use std::ops::Range;

use itertools::Itertools;
use tpud_api::error::{Error, error};

use super::{ChipState, Machine};
use crate::{
    lease::{ChipSet, Demand, Lease, LeaseId, Request},
    text,
    topology::Slot,
};

impl Machine {
    /// Why a waiter is still waiting.
    pub fn obstacle_of(&self, waiter: &Lease) -> String {
        let demand = &waiter.request.demand;
        match self.over_cap(&waiter.request, waiter.id) {
            Some(over) => over,
            None if self.grid.lacks_positions_for(demand) => {
                "the slice must first measure which hosts are neighbours, once it is idle".to_owned()
            }
            None if self.plan.claims.contains_key(&waiter.id) => "its chips are being taken back for it".to_owned(),
            None => self.in_the_way(demand, waiter.id),
        }
    }

    /// Why there is no place now for a new request.
    pub(super) fn obstacle(&self, request: &Request) -> Error {
        let demand = &request.demand;
        match self.over_cap(request, 0) {
            Some(over) => error!(Reason::UserCapReached, "{over}"),
            None => error!(Reason::NoRoom, "no room for {demand} now: {}", self.in_the_way(demand, 0)),
        }
    }

    fn over_cap(&self, request: &Request, waiter: LeaseId) -> Option<String> {
        let Request { owner, demand, .. } = request;
        if self.is_within_cap(request, waiter) {
            return None;
        }
        let cap = self.policy.chips_per_user?;
        let is_for_waiters = self.ledger.usage(owner).chips + demand.chip_count() <= cap;
        let reason = if is_for_waiters { ", with the chips that are kept for a job of theirs that waits" } else { "" };
        Some(format!("{demand} would take {owner} over the cap of {} for each user{reason}", text::count(cap, "chip")))
    }

    fn in_the_way(&self, demand: &Demand, waiter: LeaseId) -> String {
        let (candidates, scope) = match *demand {
            Demand::Exactly(ref place) => {
                let mut named = ChipSet::empty(self.grid.chip_count());
                named.set_all(place, true);
                (named, " of the named chips".to_owned())
            }
            Demand::Any { host: Some(host), .. } if self.reach().len() > self.grid.per_host() => {
                (self.chips_in(self.grid.slot_range(Some(host))), format!(" on {}", self.host_name(host)))
            }
            Demand::Any { .. } => (self.chips_in(self.reach()), String::new()),
        };
        let free = self.free().within(&candidates);
        let room = match self.kept_for_another(&free, waiter) {
            Some(other) if self.grid.fits(demand, &free) => {
                format!("the free chips that would do are earmarked for an earlier waiter, {}", other.title())
            }
            _ if free.len() >= demand.chip_count() => {
                format!("{} of {}{scope} are free, but not in a place that would do", free.len(), candidates.len())
            }
            _ => format!("{} of {}{scope} are free", free.len(), candidates.len()),
        };
        // What no lease will give back by itself.
        let stuck = candidates.without(&self.attainable());
        let one_of_each_kind = stuck.iter().unique_by(|&chip| self.chip_state(chip));
        let hindrances = one_of_each_kind.map(|chip| self.hindrance(chip));
        [room].into_iter().chain(hindrances).chain(self.room_elsewhere(demand)).join("; ")
    }

    fn chips_in(&self, slots: Range<Slot>) -> ChipSet {
        ChipSet::of_range(self.grid.chip_count(), slots)
    }

    fn kept_for_another(&self, chips: &ChipSet, waiter: LeaseId) -> Option<&Lease> {
        let mut kept = self.plan.claims.iter().chain(self.plan.earmark.as_ref().map(|(id, place)| (id, place)));
        let (&other, _) = kept.find(|&(&id, place)| id != waiter && chips.contains_any(place))?;
        self.ledger.get(other).map(|lease| &**lease)
    }

    fn hindrance(&self, chip: Slot) -> String {
        let seen = self.conditions.observations.get(&chip);
        let holder = seen.and_then(|seen| seen.holders.first());
        let holder =
            holder.map(|it| format!(", in pid {} of {} ({})", it.pid, it.user, it.command)).unwrap_or_default();
        match (self.chip_state(chip), self.conditions.cordons.get(&chip)) {
            (ChipState::Foreign, _) => format!("a chip is open without a lease{holder}"),
            (ChipState::Unavailable, _) => {
                format!("a chip is unavailable ({})", self.conditions.unavailable(chip).unwrap_or("not here"))
            }
            (_, Some(reason)) => format!("a chip is cordoned ({reason})"),
            (_, None) => format!("a chip is still in use by a lease that has ended{holder}"),
        }
    }

    fn room_elsewhere(&self, demand: &Demand) -> Option<String> {
        let &Demand::Any { size, host: Some(here) } = demand else { return None };
        let place = self.grid.place(&Demand::Any { size, host: None }, &self.grantable())?;
        let (there, here) = (self.host_name(self.grid.host_of(place[0])), self.host_name(here));
        Some(format!("it fits on {there}, but it is confined to {here}, as `tpud run` is to the host where it starts"))
    }
}
