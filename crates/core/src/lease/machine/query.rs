//! Questions that change nothing. Readers ask them of a snapshot.

use std::{
    ops::{Bound, Range},
    sync::Arc,
    time::Duration,
};

use itertools::Itertools;
use tpud_api::error::{Error, Reason, Result, error, fail};

use super::{Hosts, Machine};
use crate::{
    lease::{
        ChipSet, Demand, Ending, Grid, Holder, Lease, LeaseId, Observation, Phase, Place, Principal, Request, Scope,
        Time, Warnings,
    },
    topology::Slot,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ChipState {
    Free,
    Leased,
    Draining,
    Foreign,
    Cordoned,
    Unavailable,
}

pub enum Fit {
    Now(Place),
    /// With the place that has the least in the way.
    Blocked {
        nearest: Place,
        reason: String,
    },
}

fn has_ended(id: LeaseId, ending: &Ending, way_out: &str) -> Error {
    let reason = if ending.forced { Reason::RevokedByForce } else { Reason::LeaseEnded };
    Error::because(reason, format!("lease {id} has ended: {}{way_out}", ending.message))
}

impl Machine {
    /// Rises with every change that an inventory could show.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    pub fn notice_period(&self) -> Duration {
        self.policy.notice
    }

    pub fn grid(&self) -> &Grid {
        &self.grid
    }

    /// The chips that this daemon may lease.
    pub fn reach(&self) -> Range<Slot> {
        self.conditions.reach.clone()
    }

    /// When to send the next `Tick`.
    pub fn next_deadline(&self) -> Option<Time> {
        self.ledger.next_deadline().into_iter().chain(self.past_gangs.next_deadline()).map(|(due, _)| due).min()
    }

    /// A lease in any phase, or why there is none.
    pub fn lease(&self, id: LeaseId) -> Result<&Arc<Lease>> {
        self.ledger.get(id).ok_or_else(|| match self.ending_of(id) {
            Some(ending) => has_ended(id, ending, ""),
            None if (1..=self.counters.last_lease_id).contains(&id) => {
                error!(Reason::LeaseEnded, "lease {id} has ended")
            }
            None => error!(NOT_FOUND, "there is no lease {id}"),
        })
    }

    /// Why a lease has ended, if it still drains, or has ended lately and was not simply released.
    pub fn ending_of(&self, id: LeaseId) -> Option<&Ending> {
        let recent = || self.endings.iter().rev().find(|(ended, _)| *ended == id).map(|(_, ending)| ending);
        match self.ledger.get(id) {
            Some(lease) => lease.ending(),
            None => recent().or_else(|| self.past_gang(id)?.ending()),
        }
    }

    /// A lease that has not ended, or why there is none.
    pub fn live_lease(&self, id: LeaseId) -> Result<&Arc<Lease>> {
        let lease = self.lease(id)?;
        let Phase::Draining { ending, occupied, .. } = &lease.phase else { return Ok(lease) };
        let way_out = if lease.request.hosted {
            String::new()
        } else if !occupied {
            ". Its chips drain until they are closed; `tpud status` shows who has them open".to_owned()
        } else if lease.request.scope == Scope::UntilReleased {
            ". Its chips drain until it is released".to_owned()
        } else {
            format!(". Its chips drain until its job exits; an admin can `tpud revoke {id} --force`")
        };
        Err(has_ended(id, ending, &way_out))
    }

    /// Leases and waiters, oldest first.
    pub fn leases_after(&self, id: LeaseId) -> impl Iterator<Item = &Arc<Lease>> {
        let later = (Bound::Excluded(id), Bound::Unbounded);
        let waiters = self.ledger.queue().waiters().range(later);
        self.ledger.holders().range(later).merge_by(waiters, |a, b| a.0 < b.0).map(|(_, lease)| lease)
    }

    /// The leases that have chips, oldest first.
    pub fn holders(&self) -> impl ExactSizeIterator<Item = &Arc<Lease>> + DoubleEndedIterator {
        self.ledger.holders().values()
    }

    /// In the order in which they are served.
    pub fn waiters(&self) -> impl Iterator<Item = &Arc<Lease>> {
        self.ledger.queue().in_order()
    }

    pub fn waiter_count(&self) -> usize {
        self.ledger.queue().waiters().len()
    }

    /// 1 for the first waiter, and 0 for a lease that is not waiting.
    pub fn queue_position(&self, lease: &Lease) -> usize {
        if lease.is_waiting() { self.ledger.queue().position(lease) } else { 0 }
    }

    /// By host.
    pub fn warnings(&self) -> impl Iterator<Item = (usize, &Warnings)> {
        self.conditions.warnings.iter().map(|(&host, warnings)| (host, warnings))
    }

    pub fn why_unavailable(&self, chip: Slot) -> Option<&str> {
        self.conditions.unavailable(chip)
    }

    pub fn chip_state(&self, chip: Slot) -> ChipState {
        let conditions = &self.conditions;
        let leased = self.ledger.chips();
        let serviceable = conditions.serviceable.contains(chip);
        if !serviceable && (!conditions.reach.contains(&chip) || conditions.unavailable(chip).is_some()) {
            ChipState::Unavailable
        } else if leased.draining.contains(chip) {
            ChipState::Draining
        } else if leased.all.contains(chip) {
            ChipState::Leased
        } else if conditions.open.contains(chip) {
            ChipState::Foreign
        } else if serviceable {
            ChipState::Free
        } else {
            ChipState::Cordoned
        }
    }

    /// Whether each host has a daemon of its own.
    pub fn spans_daemons(&self) -> bool {
        matches!(self.hosts, Hosts::Slice(_))
    }

    /// Whether a lease that is over is about to let go of some chips without anyone having to do anything.
    pub fn is_letting_go(&self, id: LeaseId) -> bool {
        let is_being_checked = |chip| self.conditions.observations.get(chip).is_some_and(|seen| seen.checking);
        let Some(lease) = self.ledger.get(id).filter(|lease| lease.ending().is_some()) else { return false };
        if lease.is_in_use() { lease.request.hosted } else { lease.chips.iter().any(is_being_checked) }
    }

    /// The lease whose job a chip's holder belongs to: the innermost, if one job has started another.
    pub fn lease_of(&self, chip: Slot, holder: &Holder) -> Option<&Arc<Lease>> {
        let host = self.grid.host_of(chip);
        let here = self.holders().filter(|lease| self.is_chosen(lease, host)).collect_vec();
        let is_job_of = |lease: &Lease, process| lease.job_on(host) == Some(process);
        holder.lineage.iter().find_map(|&process| here.iter().copied().find(|lease| is_job_of(lease, process)))
    }

    /// The chips outside a lease that its job has open.
    pub fn strays_of(&self, lease: &Lease) -> impl Iterator<Item = Slot> {
        // Only a lease of part of a host has other chips within its job's reach.
        let around = match lease.chips.first() {
            Some(&chip) if lease.chips.len() < self.grid.per_host() => {
                self.grid.slot_range(Some(self.grid.host_of(chip)))
            }
            _ => 0..0,
        };
        around.filter(|chip| !lease.chips.contains(chip)).filter(|&chip| {
            let holders = self.conditions.observations.get(&chip).into_iter().flat_map(|seen| &seen.holders);
            holders.filter_map(|holder| self.lease_of(chip, holder)).any(|theirs| theirs.id == lease.id)
        })
    }

    pub fn observed_of(&self, chip: Slot) -> Observation {
        self.conditions.observations.get(&chip).cloned().unwrap_or_default()
    }

    pub fn cordons(&self) -> impl Iterator<Item = (Slot, &Arc<str>)> {
        self.conditions.cordons.iter().map(|(&chip, reason)| (chip, reason))
    }

    pub fn observations(&self) -> impl Iterator<Item = (Slot, &Observation)> {
        self.conditions.observations.iter().map(|(&chip, observation)| (chip, observation))
    }

    /// The chips that a new request could be given: free, and not kept for a waiter.
    pub fn grantable(&self) -> ChipSet {
        self.plan.exclude_from(self.free())
    }

    /// What `Acquire` would do now.
    pub fn fit(&self, owner: &Principal, demand: &Demand) -> Result<Fit> {
        let request = Request::new(owner.clone(), demand.clone());
        self.check_possible(&request)?;
        if let Some(place) = self.place_now(&request, None, Time::ZERO) {
            return Ok(Fit::Now(place));
        }
        let reach = ChipSet::of_range(self.grid.chip_count(), self.reach());
        let nearest = self.cheapest(demand, &self.attainable(), |_| 1).or_else(|| self.cheapest(demand, &reach, |_| 1));
        Ok(Fit::Blocked { nearest: nearest.unwrap_or_default(), reason: self.obstacle(&request).message })
    }

    pub(super) fn check_possible(&self, request: &Request) -> Result<()> {
        let demand = &request.demand;
        self.grid.check(demand)?;
        match self.policy.chips_per_user {
            Some(cap) if demand.chip_count() > cap && !request.is_sure_to_yield() => {
                fail!(INVALID_ARGUMENT, "{demand} is more than one user may hold here; ask for at most {cap}")
            }
            _ => Ok(()),
        }
    }

    pub(super) fn place_now(&self, request: &Request, time_limit: Option<Duration>, now: Time) -> Option<Place> {
        if !self.is_within_cap(request, 0) {
            return None;
        }
        let offer = self.grantable();
        self.grid.place(&request.demand, &offer).or_else(|| self.place_on_loan(request, 0, time_limit, &offer, now))
    }
}
