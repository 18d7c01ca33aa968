//! How leases end, and how their chips come free.

use std::{sync::Arc, time::Duration};

use tpud_api::error::Result;

use super::{Step, accounts::CHECKPOINT_EVERY};
use crate::{
    lease::{
        Cause, Effect, Ending, JobReport, Lease, LeaseId, Phase, Place, Principal, Record, Request, Revocation, Scope,
        Volatile,
    },
    text,
};

/// How long waiters count on a draining chip. After that a leftover process may keep it for ever.
const DRAIN_PATIENCE: Duration = Duration::from_secs(30);
/// How long the chips of a lease that is revoked by force wait for its job to be killed.
const KILL_PATIENCE: Duration = Duration::from_secs(1);
const REMEMBERED_ENDINGS: usize = 1024;

/// Whether its chips wait only briefly for its job. Even after a revocation by force, a driver process is waited for,
/// since the daemon is sure to end it. So is a scheduler, whose job the daemon cannot end at all.
fn is_being_killed(lease: &Lease) -> bool {
    let is_waited_for = lease.request.hosted || lease.request.scope == Scope::UntilReleased;
    lease.is_in_use() && !is_waited_for && lease.ending().is_some_and(|ending| ending.forced)
}

pub(super) fn patience_with(draining: &Lease) -> Duration {
    if is_being_killed(draining) { KILL_PATIENCE } else { DRAIN_PATIENCE }
}

impl Step<'_> {
    pub(super) fn end(&mut self, lease: &Arc<Lease>, ending: Ending) {
        let has_jobs = lease.ranks.values().any(|rank| !rank.is_gone) || !lease.guests.is_empty();
        self.end_with(lease, ending, (lease.is_occupied_as_a_whole() || has_jobs) && lease.is_in_use());
    }

    pub(super) fn release(&mut self, id: LeaseId, by: Option<&Principal>, report: &JobReport) -> Result<()> {
        let lease = self.machine.lease(id)?.clone();
        let ending = match &lease.volatile.withdrawn {
            // The job has had its TERM, so it is stopping for that preemption although it was withdrawn.
            Some(withdrawn) if self.now.time <= withdrawn.due => {
                ending_of_release(&lease.with(|it| it.volatile.preemption = Some(withdrawn.clone())), by, report)
            }
            _ => ending_of_release(&lease, by, report),
        };
        if report.is_gone && lease.request.job.is_some() {
            let mut lease = self.note_late_exit(&lease, report);
            // Its holder hung up only because it had given up waiting for the daemon.
            if let Phase::Draining { ending: earlier, .. } = &mut lease.phase
                && earlier.cause == Cause::HungUp
                && lease.volatile.is_out_of_touch
                && report.gone_at.is_some_and(|gone_at| Some(gone_at) <= lease.account.ended)
            {
                *earlier = ending.clone();
            }
            let lease = self.excuse_outage(lease, report.gone_at.or(Some(self.now.wall)));
            self.vacated(&lease, ending);
        } else if lease.request.scope == Scope::UntilReleased {
            // From here on it is like any other, and drains only for what still runs in it.
            let request =
                Arc::new(Request { scope: Scope::Renewed { ttl: Duration::ZERO }, ..Request::clone(&lease.request) });
            let lease = Arc::new(Lease { request, ..self.note_late_exit(&lease, report) });
            if lease.guests.is_empty() && !lease.request.hosted {
                self.vacated(&lease, ending);
            } else if lease.ending().is_some() {
                self.drain(Arc::unwrap_or_clone(lease));
            } else {
                self.end(&lease, ending);
            }
        } else {
            self.machine.live_lease(id)?;
            self.end(&lease, ending);
        }
        Ok(())
    }

    pub(super) fn cancel(&mut self, id: LeaseId, by: &Principal) -> Result<()> {
        let lease = self.machine.lease(id)?.clone();
        let message = format!("cancelled by {by}");
        match &lease.phase {
            // Its job may be about to ask again.
            &Phase::Draining { ref ending, occupied } if ending.cause == Cause::Preempted => {
                let ending = Ending {
                    cause: Cause::Cancelled,
                    message: format!("{}, and then {message}", ending.message).into(),
                    ..ending.clone()
                };
                self.remember(id, &ending);
                self.drain(lease.with(|it| it.phase = Phase::Draining { ending, occupied }));
            }
            _ => self.end(&self.machine.live_lease(id)?.clone(), Ending::new(Cause::Cancelled, message)),
        }
        Ok(())
    }

    /// For a job that has outlived its lease. Returns the lease with the job's exit status.
    pub(super) fn note_late_exit(&mut self, lease: &Arc<Lease>, report: &JobReport) -> Lease {
        let mut noted = Lease::clone(lease);
        if let Phase::Draining { ending, .. } = &mut noted.phase
            && ending.exit_status.is_none()
            && let Some(exit_status) = report.exit_status
        {
            ending.exit_status = Some(exit_status);
            self.out.effects.push(Effect::JobEnded { lease: lease.clone(), exit_status });
        }
        noted
    }

    /// `occupied` says whether a driver process or job has still to exit.
    fn end_with(&mut self, lease: &Arc<Lease>, ending: Ending, occupied: bool) {
        self.out.effects.push(Effect::Ended { lease: lease.clone(), ending: ending.clone() });
        self.remember_gang(lease, &ending);
        if ending.cause != Cause::Released {
            self.remember(lease.id, &ending);
        }
        // A waiter with no part in the plan leaves no trace, however long the queue.
        self.reschedule |= !lease.is_waiting() || self.machine.plan.involves(lease.id);
        self.begin_draining(lease, ending, occupied);
    }

    fn begin_draining(&mut self, lease: &Lease, ending: Ending, occupied: bool) {
        let phase = Phase::Draining { ending, occupied };
        let mut lease = lease.clone();
        lease.note_load(self.now.time);
        if lease.account.ended.is_none() {
            lease.account.ended = Some(if lease.account.is_closed { lease.charged_until() } else { self.now.wall });
            lease.account.chips = lease.chips.clone();
        }
        let volatile = Volatile { is_out_of_touch: lease.volatile.is_out_of_touch, ..Volatile::default() };
        let mut lease = Lease { phase, revocation: None, volatile, ..lease };
        lease.volatile.checkpoint_at = Some(self.after(CHECKPOINT_EVERY));
        lease.volatile.phase_until = Some(self.after(patience_with(&lease)));
        self.drain(lease);
    }

    fn remember(&mut self, id: LeaseId, ending: &Ending) {
        let endings = &mut self.machine.endings;
        endings.push_back((id, ending.clone()));
        if endings.len() > REMEMBERED_ENDINGS {
            endings.pop_front();
        }
    }

    /// Keeps a lease that is over on just the chips that are still in use.
    pub(super) fn drain(&mut self, mut lease: Lease) {
        let occupied = matches!(lease.phase, Phase::Draining { occupied: true, .. });
        let machine = &*self.machine;
        let is_occupied =
            |chip| occupied && (lease.is_occupied_as_a_whole() || lease.job_on(machine.grid.host_of(chip)).is_some());
        let chips: Place = lease
            .chips
            .iter()
            .copied()
            .filter(|&chip| is_occupied(chip) || machine.is_left_open_by(&lease, chip))
            .collect();
        let is_seen_open = chips.iter().any(|&chip| machine.is_seen_open(chip));
        let is_out_of_sight = chips.iter().all(|&chip| machine.is_out_of_sight(chip));
        // An outage is charged only once it is known how much of it the job, or what it has left, has outlived.
        if !lease.volatile.is_out_of_touch || (!occupied && is_seen_open) {
            self.charge(&mut lease);
            lease.volatile.is_out_of_touch = is_out_of_sight;
        }
        self.reschedule |= !lease.chips.is_empty();
        if chips.is_empty() {
            self.remove(lease.id);
            if lease.request.caller != Principal::Probe {
                self.out.records.push(Record::History(Arc::new(lease)));
            }
        } else if chips == lease.chips {
            self.save(lease);
        } else {
            self.save(Lease { chips, ..lease });
        }
    }

    /// Its driver process or job is gone. If it has not ended yet, it ends like this.
    pub(super) fn vacated(&mut self, lease: &Arc<Lease>, ending: Ending) {
        match lease.ending() {
            Some(ending) => {
                self.drain(lease.with(|it| it.phase = Phase::Draining { ending: ending.clone(), occupied: false }))
            }
            None => self.end_with(lease, ending, false),
        }
    }

    pub(super) fn revoke(&mut self, id: LeaseId, message: &Arc<str>, grace: Option<Duration>) -> Result<()> {
        let lease = self.machine.live_lease(id)?.clone();
        self.give_notice(&lease, Cause::Revoked, message, grace.unwrap_or(self.machine.policy.notice));
        Ok(())
    }

    /// Such a notice is never withdrawn, and only a sooner one replaces it.
    pub(super) fn give_notice(&mut self, lease: &Arc<Lease>, cause: Cause, message: &Arc<str>, grace: Duration) {
        let due = self.after(grace);
        if grace.is_zero() || lease.phase != Phase::Active {
            self.end(lease, Ending::new(cause, message.clone()));
        } else if lease.revocation.is_none() || due < lease.volatile.revoked_at {
            self.save(lease.with(|it| {
                it.revocation = Some(Revocation { cause, message: message.clone(), grace });
                it.volatile.revoked_at = due;
            }));
            self.out.effects.push(Effect::Changed(lease.id));
            // Chips that are earmarked beside its own may now be lent until then.
            self.reschedule = true;
        }
    }

    pub(super) fn revoke_by_force(&mut self, id: LeaseId, message: &Arc<str>) -> Result<()> {
        let lease = self.machine.lease(id)?.clone();
        let ending = Ending { forced: true, ..Ending::new(Cause::Revoked, message.clone()) };
        if lease.ending().is_some() {
            self.remember(id, &ending);
            self.begin_draining(&lease, ending, lease.is_in_use());
        } else {
            self.end(&lease, ending);
        }
        Ok(())
    }

    pub(super) fn tick(&mut self) {
        let now = self.now.time;
        while let Some((due, id)) = self.machine.past_gangs.next_deadline()
            && due <= now
        {
            self.forget_gang(id);
        }
        while let Some((due, id)) = self.machine.ledger.next_deadline()
            && due <= now
            && let Some(lease) = self.machine.ledger.get(id).cloned()
        {
            self.time_out(&lease);
        }
    }

    /// One of its deadlines has passed.
    fn time_out(&mut self, lease: &Arc<Lease>) {
        let now = self.now.time;
        let is_due = |due: Option<Duration>| due.is_some_and(|due| due <= now);
        let volatile = &lease.volatile;
        if is_due(volatile.checkpoint_at) {
            self.checkpoint(lease);
        } else if is_due(volatile.activity.overdue_at) {
            self.idle_for_too_long(lease);
        } else if lease.phase == Phase::Active && is_due(volatile.time_up_at) {
            self.time_is_up(lease);
        } else if let Some(ending) = lease.ending() {
            self.drained_for_too_long(lease, ending);
        } else if lease.is_waiting() && volatile.wait_until <= now {
            let message = format!("found no room for {} within {}", lease.request.demand, text::span(lease.wait));
            self.end(lease, Ending::new(Cause::WaitTimedOut, message));
        } else if let Some(notice) = lease.notice()
            && is_due(notice.due)
        {
            self.end(lease, notice.ending);
        } else if let Some(silence) = &volatile.silence
            && let Some((&host, _)) = silence.hosts.iter().find(|&(_, &due)| is_due(due))
        {
            self.host_lost(lease, host);
        } else if is_due(volatile.settled_until) {
            let lease = self.update(lease.with(|it| it.volatile.settled_until = None));
            self.regather(&lease);
        } else if is_due(volatile.phase_until) {
            self.unready(lease);
        } else {
            self.expire(lease);
        }
    }

    fn drained_for_too_long(&mut self, lease: &Lease, ending: &Ending) {
        if is_being_killed(lease) {
            self.begin_draining(lease, ending.clone(), false);
        } else {
            // From now on it counts as stuck.
            let mut lease = lease.with(|it| it.volatile.phase_until = None);
            self.reopen_account_if_overstaying(&mut lease);
            self.update(lease);
            self.reschedule = true;
        }
    }

    /// Its holder has not been heard in time.
    fn expire(&mut self, lease: &Arc<Lease>) {
        if self.machine.is_cut_off(lease) {
            return self.await_return(lease);
        }
        let ending = match lease.request.scope {
            Scope::Renewed { ttl } if lease.phase == Phase::Active => {
                Ending::new(Cause::Expired, format!("expired: not renewed within its ttl of {}", text::span(ttl)))
            }
            _ => Ending::new(Cause::HungUp, "its holder hung up and did not come back in time"),
        };
        self.end(lease, ending);
    }
}

/// A job that is stopped by a notice releases its own lease, which must not pass for its having finished.
pub(super) fn ending_of_release(lease: &Lease, by: Option<&Principal>, report: &JobReport) -> Ending {
    let by = by.map(|by| format!(" by {by}")).unwrap_or_default();
    let notice = lease.notice().filter(|notice| notice.due.is_some());
    let ending = match (notice, &report.failure) {
        (Some(notice), None) => notice.ending,
        (Some(notice), Some(failure)) => {
            Ending::new(notice.ending.cause, format!("{}; its job ended with {failure}", notice.ending.message))
        }
        _ if lease.fence == 0 => Ending::new(Cause::Cancelled, format!("cancelled{by} before it was granted")),
        _ if report.was_preempted && lease.request.preemptible => Ending::new(Cause::Preempted, "preempted"),
        (None, Some(failure)) => Ending::new(Cause::JobFailed, format!("its job failed: {failure}")),
        (None, None) => Ending::new(Cause::Released, format!("released{by}")),
    };
    Ending { exit_status: report.exit_status, ..ending }
}
