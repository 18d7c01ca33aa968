//! Charges owners for the time that they have chips.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use imbl::OrdMap;

use super::Step;
use crate::lease::{Lease, Principal, Record, Share};

/// A long lease's account is stored this often, so a crash of its host forgets no more of it.
pub(super) const CHECKPOINT_EVERY: Duration = Duration::from_secs(300);
/// A share is stored again once this part of it is new.
const WORTH_STORING: f64 = 0.01;
/// After this many half-lives, a millionth is left.
const FADED_AFTER: u32 = 20;

/// By the owner's name: their share, and how much of it is not stored.
pub(super) type Shares = OrdMap<Arc<str>, (Share, f64)>;

impl Step<'_> {
    pub(super) fn charge(&mut self, lease: &mut Lease) {
        self.charge_until(lease, self.now.wall);
    }

    /// For a lease whose job has gone. If that was while the daemon was away, its owner does not pay for the rest of the
    /// outage. At any other time the daemon knows better than `gone_at`.
    pub(super) fn excuse_outage(&mut self, mut lease: Lease, gone_at: Option<SystemTime>) -> Arc<Lease> {
        if lease.volatile.is_out_of_touch {
            self.charge_within_outage(&mut lease, gone_at);
            lease.account.is_closed = true;
            lease.account.ended = lease.account.ended.map(|ended| ended.min(lease.charged_until()));
        }
        Arc::new(lease)
    }

    /// Charges for as much of an outage as the job, or one of its ranks, is known to have run for.
    pub(super) fn charge_within_outage(&mut self, lease: &mut Lease, ran_until: Option<SystemTime>) {
        if lease.volatile.is_out_of_touch {
            let until = ran_until.unwrap_or(SystemTime::UNIX_EPOCH).min(self.now.wall).max(lease.charged_until());
            self.charge_until(lease, until);
        }
    }

    /// For a lease that has drained for a good while. Its account was closed on the belief that nothing of it was left.
    pub(super) fn reopen_account_if_overstaying(&self, lease: &mut Lease) {
        if lease.account.is_closed && lease.chips.iter().any(|&chip| self.machine.is_seen_open(chip)) {
            lease.account.is_closed = false;
            lease.volatile.is_out_of_touch = false;
        }
    }

    fn charge_until(&mut self, lease: &mut Lease, until: SystemTime) {
        if lease.fence == 0 || lease.account.is_closed {
            return;
        }
        let now = self.now.wall;
        let due = lease.chip_seconds_until(until);
        lease.account.chip_seconds += due;
        lease.account.charged_until = Some(until);
        let Some(half_life) = self.machine.policy.half_life else { return };
        if lease.request.owner == Principal::Probe {
            return;
        }
        let owner: Arc<str> = lease.request.owner.name().into();
        let (earlier, mut unstored) = match self.machine.shares.get(&owner) {
            Some(&(share, unstored)) => (share.at(now, half_life), unstored),
            None => (0.0, 0.0),
        };
        let share = Share { chip_seconds: earlier + due, as_of: now };
        unstored += due;
        if unstored > share.chip_seconds * WORTH_STORING {
            self.out.records.push(Record::Share(owner.clone(), Some(share)));
            unstored = 0.0;
        }
        self.machine.shares.insert(owner, (share, unstored));
    }

    pub(super) fn checkpoint(&mut self, lease: &Lease) {
        let mut lease = lease.clone();
        lease.note_load(self.now.time);
        self.reopen_account_if_overstaying(&mut lease);
        if !(lease.volatile.is_out_of_touch && self.machine.is_cut_off(&lease)) {
            self.charge(&mut lease);
            // Only a holder that is still expected back can have news of the outage after this long.
            lease.volatile.is_out_of_touch &= lease.volatile.expires.is_some();
        }
        lease.volatile.checkpoint_at = Some(self.after(CHECKPOINT_EVERY));
        self.save(lease);
    }

    pub(super) fn forget_faded_shares(&mut self) {
        let Some(half_life) = self.machine.policy.half_life else { return };
        let age = |then: SystemTime| self.now.wall.duration_since(then).unwrap_or_default();
        for (owner, (share, _)) in self.machine.shares.clone() {
            if age(share.as_of) > half_life.saturating_mul(FADED_AFTER) {
                self.machine.shares.remove(&owner);
                self.out.records.push(Record::Share(owner, None));
            }
        }
    }

    /// Puts the waiters in order of their owners' use, which includes that of the leases that they have now.
    pub(super) fn reorder_queue(&mut self) {
        let machine = &mut *self.machine;
        let now = self.now.wall;
        let half_life = match machine.policy.half_life {
            Some(half_life) if machine.ledger.queue().has_several_owners() => half_life,
            _ => return machine.ledger.reorder_queue(|_| 0.0),
        };
        let holders = machine.ledger.holders().clone();
        let mut running = HashMap::<&str, f64>::new();
        for lease in holders.values() {
            *running.entry(lease.request.owner.name()).or_default() += lease.uncharged(now);
        }
        let past = |owner: &str| machine.shares.get(owner).map_or(0.0, |(share, _)| share.at(now, half_life));
        machine.ledger.reorder_queue(|owner| past(owner) + running.get(owner).unwrap_or(&0.0));
    }
}
