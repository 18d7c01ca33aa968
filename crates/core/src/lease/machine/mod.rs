//! The state machine: its state, and the dispatch of events.

mod accounts;
mod admit;
mod adopt;
mod chips;
mod end;
mod estimate;
mod gang;
mod guests;
mod hosts;
mod limits;
mod loans;
mod obstacle;
mod past_gangs;
mod prepare;
mod query;
mod ranks;
mod restore;
mod schedule;
#[cfg(test)]
mod tests;
mod turns;

use std::{
    ops::{Range, RangeInclusive},
    sync::{Arc, OnceLock},
    time::Duration,
};

pub use hosts::boot_of;
use imbl::{Vector, ordmap::DiffItem};
pub use limits::SPOT_PREEMPTION;
pub use query::{ChipState, Fit};
use tpud_api::error::Result;

use self::{accounts::Shares, chips::Conditions, estimate::Estimates, past_gangs::PastGangs, schedule::Plan};
use super::{Counters, Ending, Event, Grid, Lease, LeaseId, Now, Outbox, Record, ledger::Ledger};
use crate::topology::Slot;

/// The least time that anyone has to come back after the daemon was away, and the most that an absent waiter has.
pub const RESTART_GRACE: Duration = Duration::from_secs(30);

#[derive(Clone, Debug)]
pub struct Policy {
    /// How long a preempted holder has, and a revoked one by default.
    pub notice: Duration,
    pub chips_per_user: Option<usize>,
    /// Waiters count too.
    pub leases_per_user: usize,
    pub waiters: usize,
    /// How long a driver process has to start.
    pub prepare_within: Duration,
    /// How long a gang goes on when neither a rank's daemon nor its keeper can be reached.
    pub host_lost_after: Duration,
    /// The longest time limit, and that of a request which gives none.
    pub max_time: Option<Duration>,
    /// How long a lease may be idle before it yields to a waiter.
    pub idle_limit: Option<Duration>,
    /// After this long, an owner's use counts for half. Without it, waiters go by arrival.
    pub half_life: Option<Duration>,
}

/// Where the agents are.
#[derive(Clone, Debug)]
pub enum Hosts {
    /// On this host alone, where the coordinator has the chips looked at before each group of changes.
    Alone(usize),
    /// On each of these, which must confirm a grant.
    Slice(Arc<[String]>),
}

/// Cloning is cheap, so a clone serves both as a reader's snapshot and as the way back from a failed commit.
#[derive(Clone, Debug)]
pub struct Machine {
    grid: Grid,
    hosts: Hosts,
    policy: Policy,
    ledger: Ledger,
    conditions: Arc<Conditions>,
    plan: Plan,
    counters: Counters,
    stored_counters: Counters,
    /// Oldest first.
    skipped_fences: Vector<RangeInclusive<u64>>,
    /// Why the latest leases that were not released ended, oldest first.
    endings: Vector<(LeaseId, Ending)>,
    past_gangs: PastGangs,
    shares: Shares,
    /// How many grants in a row have gone past the oldest waiter.
    overtakes: usize,
    /// Worked out when first asked for at each revision.
    estimates: Arc<OnceLock<Estimates>>,
    revision: u64,
}

/// One event being applied.
struct Step<'a> {
    machine: &'a mut Machine,
    now: Now,
    out: &'a mut Outbox,
    /// Whether something happened that could let a waiter run, or change what it should wait for.
    reschedule: bool,
}

impl Machine {
    /// `reach` is the chips that this daemon may lease. The revision counts up from `first_revision`.
    pub fn new(grid: Grid, reach: Range<Slot>, hosts: Hosts, policy: Policy, first_revision: u64) -> Self {
        let only_agent = if let Hosts::Alone(host) = hosts { Some(host) } else { None };
        Self {
            ledger: Ledger::new(&grid, only_agent),
            conditions: Arc::new(Conditions::new(grid.chip_count(), grid.per_host(), reach)),
            plan: Plan::default(),
            counters: Counters::default(),
            endings: Vector::new(),
            stored_counters: Counters::default(),
            skipped_fences: Vector::new(),
            past_gangs: PastGangs::default(),
            shares: Shares::new(),
            overtakes: 0,
            estimates: Arc::default(),
            hosts,
            revision: first_revision,
            grid,
            policy,
        }
    }

    /// Returns the lease that a request was about, if it lives on. An error changes nothing.
    pub fn apply(&mut self, now: Now, event: &Event, out: &mut Outbox) -> Result<Option<Arc<Lease>>> {
        let subject = self.step(now, out, |step| step.dispatch(event))?;
        Ok(subject.and_then(|id| self.ledger.get(id).cloned()))
    }

    fn step<T>(&mut self, now: Now, out: &mut Outbox, change: impl FnOnce(&mut Step) -> T) -> T {
        let revision = self.revision;
        let mut step = Step { machine: self, now, out, reschedule: false };
        let outcome = change(&mut step);
        while std::mem::take(&mut step.reschedule) {
            step.schedule();
        }
        if self.revision != revision {
            self.estimates = Arc::default();
        }
        // An id that nobody has been told of, and that is in no record, may as well be given again.
        if self.counters != self.stored_counters && !out.records.is_empty() {
            self.stored_counters = self.counters;
            out.records.push(Record::Counters(self.counters));
        }
        outcome
    }
}

impl Step<'_> {
    fn dispatch(&mut self, event: &Event) -> Result<Option<LeaseId>> {
        let about = |id, outcome: Result<()>| outcome.map(|()| Some(id));
        match *event {
            Event::Acquire { ref request, wait, ref secret, ref boot_id } => {
                return self.acquire(request, wait, secret, boot_id).map(Some);
            }
            Event::Join { ref request, wait, ref secret, host, ref rank } => {
                return self.join(request, wait, secret, host, rank);
            }
            Event::Attach { id, wait, ref rank } => return about(id, self.attach(id, wait, rank.as_ref())),
            Event::RankEnded { id, host, ref report } => return about(id, self.rank_ended(id, host, report)),
            Event::Renew(id) => return about(id, self.renew(id)),
            Event::SetTtl { id, ttl } => return about(id, self.set_ttl(id, ttl)),
            Event::GuestCame { id, host, job } => return about(id, self.guest_came(id, host, job)),
            Event::GuestLeft { id, host, exit_status } => return about(id, self.guest_left(id, host, exit_status)),
            Event::Cancel { id, ref by } => return about(id, self.cancel(id, by)),
            Event::Revoke { id, ref message, grace } => return about(id, self.revoke(id, message, grace)),
            Event::RevokeByForce { id, ref message } => return about(id, self.revoke_by_force(id, message)),
            Event::Release { id, ref by, ref report } => return about(id, self.release(id, by.as_ref(), report)),
            Event::Detach(id, seat) => self.detach(id, seat),
            Event::Stranded(id, seat) => self.stranded(id, seat),
            Event::KeeperHeard { id, host } => self.keeper_heard(id, host),
            Event::Viewed { host, ref view } => self.viewed(host, view),
            Event::HostSilent(host) => self.host_silent(host),
            Event::HostJoined { host, ref greeting } => self.host_joined(host, greeting),
            Event::Cordon { ref chips, ref reason } => self.cordon(chips, reason),
            Event::Tick => self.tick(),
            Event::Resumed => self.resume(),
            Event::Stalled(span) => self.stalled(span),
        }
        Ok(None)
    }

    /// Changes a lease in a way that a restart may forget.
    fn update(&mut self, lease: Lease) -> Arc<Lease> {
        self.note_reassignments(&lease);
        self.machine.ledger.put(lease)
    }

    /// Notes which hosts' agents must hear of a change that is about to be made to a lease.
    fn note_reassignments(&mut self, new: &Lease) {
        let ledger = &self.machine.ledger;
        let reassigned = &mut self.out.reassigned;
        let Some(old) = ledger.get(new.id) else { return reassigned.extend(ledger.agents_of(new)) };
        let concerns_every_agent = old.phase != new.phase
            || old.volatile.round != new.volatile.round
            || !Arc::ptr_eq(&old.chips, &new.chips)
            || old.guests != new.guests;
        if concerns_every_agent {
            reassigned.extend(ledger.agents_of(old));
            reassigned.extend(ledger.agents_of(new));
        } else if !new.is_waiting() {
            reassigned.extend(old.ranks.diff(&new.ranks).map(|change| match change {
                DiffItem::Add(&host, _) | DiffItem::Remove(&host, _) | DiffItem::Update { new: (&host, _), .. } => host,
            }));
        }
    }

    fn remove(&mut self, id: LeaseId) {
        let ledger = &mut self.machine.ledger;
        if let Some(lease) = ledger.get(id) {
            self.out.reassigned.extend(ledger.agents_of(lease));
        }
        ledger.remove(id);
        self.record(Record::Gone(id));
    }

    /// Changes a lease durably.
    fn save(&mut self, lease: Lease) -> Arc<Lease> {
        let lease = self.update(lease);
        // The ranks of a large gang come and go together, and each would have the whole of it encoded.
        self.out.records.pop_if(|last| matches!(last, Record::Lease(last) if last.id == lease.id));
        self.record(Record::Lease(lease.clone()));
        lease
    }

    fn record(&mut self, record: Record) {
        self.out.records.push(record);
        self.machine.revision += 1;
    }

    fn after(&self, duration: Duration) -> Duration {
        self.now.time.saturating_add(duration)
    }
}
