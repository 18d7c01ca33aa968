//! Coming back after the daemon was away, at no cost to those who held or awaited chips.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use itertools::Itertools;

use super::{Hosts, Machine, RESTART_GRACE, Step, accounts::CHECKPOINT_EVERY};
use crate::lease::{Cause, Ending, Lease, Now, Outbox, Phase, Principal, Record, Scope, Volatile};

impl Machine {
    /// Takes up stored state. A machine that runs alone must first be told which chips are open, so that it knows what
    /// still drains. The hosts of a slice are silent until they join.
    pub fn restore(&mut self, now: Now, records: Vec<Record>, boot_id: &str, out: &mut Outbox) {
        self.step(now, out, |step| {
            match step.machine.hosts.clone() {
                Hosts::Alone(host) => {
                    step.out.reassigned.insert(host);
                }
                Hosts::Slice(names) => {
                    for host in 0..names.len() {
                        step.host_silent(host);
                    }
                }
            }
            for record in records {
                step.machine.load(record, now);
            }
            // The state may be an old copy, or new after a loss. Fences rise more slowly than the clock's microseconds,
            // so this is past any that it does not know of.
            step.skip_fences_to(now.wall.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_micros() as u64);

            let is_alone = !step.machine.spans_daemons();
            let is_earlier = |then: &Option<Arc<str>>| is_alone && then.as_ref().is_some_and(|then| **then != *boot_id);
            for lease in step.machine.clone().leases_after(0) {
                let closed = || Arc::new(lease.with(|it| it.account.is_closed = true));
                let has_rebooted = is_earlier(&lease.boot_id) || lease.ranks.values().any(|it| is_earlier(&it.boot_id));
                if lease.request.caller == Principal::Probe {
                    step.vacated(lease, Ending::new(Cause::Released, "the probe is over"));
                } else if has_rebooted && !lease.outlives_reboots() {
                    step.vacated(&closed(), Ending::rebooted());
                } else if is_alone && lease.request.hosted && lease.fence > 0 {
                    // Its driver process went with the last daemon.
                    step.take_up(&closed());
                } else {
                    step.take_up(lease);
                }
            }
            step.warn_of_spot_preemption();
            step.forget_faded_shares();
            step.reschedule = true;
        });
    }

    fn load(&mut self, record: Record, now: Now) {
        match record {
            Record::Counters(counters) => {
                self.counters = counters;
                self.stored_counters = counters;
            }
            Record::SkippedFences(skipped) => self.skipped_fences = skipped.into(),
            Record::Cordon { chip, reason } => Arc::make_mut(&mut self.conditions).set_cordon(chip, reason),
            Record::Lease(lease) => {
                self.ledger.put(Lease { volatile: Volatile::default(), ..Arc::unwrap_or_clone(lease) });
            }
            Record::Gone(id) => self.ledger.remove(id),
            Record::PastGang(lease) => self.past_gangs.restore(lease, now.time),
            Record::GangForgotten(id) => self.past_gangs.remove(id),
            Record::Share(owner, Some(share)) => {
                self.shares.insert(owner, (share, 0.0));
            }
            Record::Share(_, None) | Record::History(_) => {}
        }
    }
}

impl Step<'_> {
    /// Gives a stored lease all its time to come back. What has become of its job or driver process is for its agents to say.
    pub(super) fn take_up(&mut self, stored: &Lease) {
        let mut lease = stored.clone();
        let drains_unseen = lease.ending().is_some() && self.machine.is_cut_off(&lease);
        lease.volatile.is_out_of_touch = lease.has_a_job_that_runs() || drains_unseen;
        lease.volatile.checkpoint_at = (lease.fence > 0).then(|| self.after(CHECKPOINT_EVERY));
        if lease.ending().is_some() {
            lease.volatile.phase_until = Some(self.after(super::end::patience_with(&lease)));
            return self.drain(lease);
        }
        let volatile = &mut lease.volatile;
        // Only the wall clock can say how long it has run. Whatever that says, the holder gets its notice.
        let age = self.now.wall.duration_since(stored.since).unwrap_or_default();
        let used = if stored.fence > 0 { age } else { Duration::ZERO };
        volatile.time_up_at = stored.time_limit.map(|limit| self.after(limit.saturating_sub(used)));
        volatile.followers = volatile.followers.max(stored.request.unattended.into());
        volatile.lost_chip = self.machine.lost_chip(stored);
        volatile.wait_until = self.after(RESTART_GRACE.max(stored.wait));
        volatile.revoked_at = self.after(stored.revocation.as_ref().map(|it| it.grace).unwrap_or_default());
        volatile.expires =
            if volatile.followers == 0 { time_to_come_back(stored).map(|time| self.after(time)) } else { None };
        volatile.settled_until = (stored.phase == Phase::Gathering).then(|| self.after(super::prepare::SETTLED_FOR));
        volatile.phase_until = match (&stored.phase, &stored.request.gang) {
            (Phase::Gathering, Some(gang)) => Some(self.after(gang.barrier)),
            (Phase::Preparing, _) => Some(self.after(self.machine.policy.prepare_within)),
            _ => None,
        };
        let lease = self.update(lease);
        match lease.phase {
            Phase::Confirming => self.prepare(Lease::clone(&lease)),
            _ => self.restart_silences(&lease),
        }
    }

    fn restart_silences(&mut self, lease: &Lease) {
        for host in lease.ranks.keys().filter(|&&host| self.machine.is_silent(host)).collect_vec() {
            self.keeper_heard(lease.id, *host);
        }
    }

    pub(super) fn stalled(&mut self, span: Duration) {
        for lease in self.machine.clone().leases_after(0) {
            if let Some(expires) = lease.volatile.expires {
                self.update(lease.with(|it| it.volatile.expires = Some(expires.saturating_add(span))));
            }
        }
    }

    pub(super) fn resume(&mut self) {
        for lease in self.machine.clone().leases_after(0) {
            let mut lease = lease.clone();
            if lease.has_a_job_that_runs() {
                lease = self.update(lease.with(|it| it.volatile.is_out_of_touch = true));
            }
            if lease.volatile.expires.is_some() {
                self.await_return(&lease);
            }
            self.restart_silences(&lease);
        }
    }
}

impl Lease {
    pub(super) fn has_a_job_that_runs(&self) -> bool {
        (self.request.job.is_some() || self.request.gang.is_some()) && self.fence > 0 && self.is_in_use()
    }
}

/// A gang that runs needs no follower, since its ranks are watched.
pub(super) fn time_to_come_back(lease: &Lease) -> Option<Duration> {
    if lease.is_waiting() {
        return Some(RESTART_GRACE);
    }
    if lease.request.gang.is_some() && lease.fence > 0 {
        return None;
    }
    match lease.request.scope {
        Scope::UntilReleased => (lease.fence == 0).then_some(RESTART_GRACE),
        Scope::Renewed { ttl: own } | Scope::Stream { linger: own } => Some(own.max(RESTART_GRACE)),
    }
}
