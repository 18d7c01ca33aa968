//! From a lease getting its place to its grant: its gang gathers, its hosts confirm, its driver starts.

use std::{sync::Arc, time::Duration};

use itertools::Itertools;
use tpud_api::error::Code;

use super::{Machine, Step, accounts::CHECKPOINT_EVERY, gang::not_needed};
use crate::{
    lease::{Cause, ChipSet, Confirmation, Effect, Ending, Lease, Phase, Place, Rank, RankState, Scope},
    text,
};

/// Long enough for a host's daemon to restart.
const CONFIRM_WITHIN: Duration = Duration::from_secs(3);
/// Long enough for most hosts to have joined, where a gang has been started on all of them.
pub(super) const SETTLED_FOR: Duration = Duration::from_secs(2);

impl Machine {
    /// The hosts that a lease has chips on, ascending.
    pub fn hosts_of(&self, lease: &Lease) -> impl Iterator<Item = usize> {
        lease.chips.iter().map(|&chip| self.grid.host_of(chip)).dedup()
    }

    pub(super) fn is_chosen(&self, lease: &Lease, host: usize) -> bool {
        lease.has_chip_among(&self.grid.slot_range(Some(host)))
    }

    /// A rank that is not attached may be dead.
    fn absent_ranks(&self, lease: &Lease) -> impl Iterator<Item = usize> {
        self.hosts_of(lease).filter(|host| lease.request.gang.is_some() && !lease.volatile.attached.contains_key(host))
    }
}

impl Step<'_> {
    /// Takes a lease that has chips to the first phase that applies to it.
    pub(super) fn prepare(&mut self, mut lease: Lease) {
        lease.volatile.settled_until = None;
        if let Some(barrier) = lease.request.gang.as_ref().map(|gang| gang.barrier)
            && self.machine.absent_ranks(&lease).next().is_some()
        {
            lease.volatile.settled_until = Some(self.after(SETTLED_FOR));
            self.enter(lease, Phase::Gathering, barrier);
        } else if self.machine.spans_daemons() {
            // It is not stored: a new leader would have to ask again in any case.
            self.machine.revision += 1;
            lease.phase = Phase::Confirming;
            lease.volatile.round = self.machine.revision;
            lease.volatile.unconfirmed = self.machine.hosts_of(&lease).collect();
            lease.volatile.phase_until = Some(self.after(CONFIRM_WITHIN));
            self.update(lease);
        } else {
            self.start(lease);
        }
    }

    fn enter(&mut self, mut lease: Lease, phase: Phase, within: Duration) {
        lease.phase = phase;
        lease.volatile.phase_until = Some(self.after(within));
        self.out.effects.push(Effect::Changed(lease.id));
        self.save(lease);
    }

    /// A rank has come or gone.
    pub(super) fn regather(&mut self, lease: &Lease) {
        let is_gathered = self.machine.absent_ranks(lease).next().is_none();
        match lease.phase {
            Phase::Gathering if is_gathered => self.prepare(lease.clone()),
            Phase::Gathering if lease.volatile.settled_until.is_none() => {
                self.move_to_its_ranks(lease);
            }
            // It goes back to gathering.
            Phase::Confirming if !is_gathered => self.prepare(lease.clone()),
            _ => {}
        }
    }

    /// For a gang that has been started on only some hosts. Returns whether those have room for it.
    fn move_to_its_ranks(&mut self, lease: &Lease) -> bool {
        let machine = &*self.machine;
        let grid = &machine.grid;
        let mut offer = machine.grantable();
        for &chip in lease.chips.iter() {
            offer.set(chip, machine.conditions.serviceable.contains(chip));
        }
        let mut attached = ChipSet::empty(grid.chip_count());
        for chip in lease.volatile.attached.keys().flat_map(|&host| grid.slot_range(Some(host))) {
            attached.set(chip, true);
        }
        let Some(chips) = grid.place(&lease.request.demand, &offer.within(&attached)) else { return false };
        let lease = self.save(Lease { chips, ..lease.clone() });
        self.prepare(Lease::clone(&lease));
        self.reschedule = true;
        true
    }

    pub(super) fn confirmed(&mut self, lease: &Lease, host: usize, Confirmation { round, refusal }: &Confirmation) {
        let mut lease = lease.clone();
        let is_awaited = lease.phase == Phase::Confirming && lease.volatile.round == *round;
        if !is_awaited || lease.volatile.unconfirmed.remove(&host).is_none() {
            return;
        }
        if let Some(why) = refusal {
            self.unconfirmed(&lease, &format!("{} ({why})", self.machine.host_name(host)));
        } else if !lease.volatile.unconfirmed.is_empty() {
            self.update(lease);
        } else if self.machine.absent_ranks(&lease).next().is_some() {
            self.prepare(lease);
        } else {
            self.start(lease);
        }
    }

    /// It has done nothing wrong, so it keeps its place if it may still wait.
    fn unconfirmed(&mut self, lease: &Lease, by: &str) {
        if lease.wait.is_zero() || lease.volatile.wait_until <= self.now.time {
            let message = format!("nothing was granted, since the chips were not confirmed free by {by}");
            return self.end(&Arc::new(lease.clone()), Ending::new(Cause::NotConfirmed, message));
        }
        let mut lease = Lease { phase: Phase::Waiting, chips: Place::default(), revocation: None, ..lease.clone() };
        lease.volatile.phase_until = None;
        lease.volatile.preemption = None;
        lease.volatile.lost_chip = None;
        self.out.effects.push(Effect::Changed(lease.id));
        self.reschedule = true;
        self.save(lease);
    }

    fn start(&mut self, lease: Lease) {
        if lease.request.hosted {
            self.enter(lease, Phase::Preparing, self.machine.policy.prepare_within);
        } else {
            self.grant(lease);
        }
    }

    pub(super) fn grant(&mut self, mut lease: Lease) {
        self.machine.counters.last_fence += 1;
        let waited = self.now.wall.duration_since(lease.since).unwrap_or_default();
        let at_the_start = |(&host, rank): (&usize, &Rank)| {
            if self.machine.is_chosen(&lease, host) {
                (host, Rank { state: RankState::Running, ..rank.clone() })
            } else {
                (host, not_needed(rank))
            }
        };
        lease.ranks = lease.ranks.iter().map(at_the_start).collect();
        lease.phase = Phase::Active;
        lease.fence = self.machine.counters.last_fence;
        lease.since = self.now.wall;
        lease.turn = None;
        lease.account.waited = waited;
        lease.volatile.phase_until = None;
        lease.volatile.time_up_at = lease.time_limit.map(|limit| self.after(limit));
        lease.volatile.checkpoint_at = Some(self.after(CHECKPOINT_EVERY));
        match lease.request.scope {
            Scope::Renewed { ttl } => lease.volatile.expires = Some(self.after(ttl)),
            Scope::UntilReleased => lease.volatile.expires = None,
            Scope::Stream { .. } => {}
        }
        let lease = self.save(lease);
        self.out.effects.extend([Effect::Changed(lease.id), Effect::Granted { lease, waited }]);
    }

    /// Its time for gathering, confirming or preparing is up.
    pub(super) fn unready(&mut self, lease: &Arc<Lease>) {
        if lease.phase == Phase::Gathering && self.move_to_its_ranks(lease) {
            return;
        }
        let machine = &*self.machine;
        let ending = match (&lease.phase, &lease.request.gang) {
            (Phase::Gathering, Some(gang)) => {
                let name = &gang.name;
                let barrier = text::span(gang.barrier);
                let missing = machine.host_names(machine.absent_ranks(lease), "");
                let silent = machine.absent_ranks(lease).filter(|&host| machine.is_silent(host));
                let why = match machine.host_names(silent, "") {
                    silent if silent.is_empty() => "each host must give the same command".to_owned(),
                    silent => format!("{silent} cannot be heard"),
                };
                let message = format!("the gang {name} was not joined within {barrier} by {missing}; {why}");
                Ending::new(Cause::BarrierTimedOut, message)
            }
            (Phase::Confirming, _) => {
                let silent = machine.host_names(lease.volatile.unconfirmed.iter().copied(), " (no answer)");
                return self.unconfirmed(lease, &silent);
            }
            _ => {
                let message =
                    format!("its driver process did not start within {}", text::span(machine.policy.prepare_within));
                Ending::new(Cause::DriverFailed(Code::DEADLINE_EXCEEDED), message)
            }
        };
        self.end(lease, ending);
    }
}
