//! How leases end, and how their chips come free.

use std::{sync::Arc, time::Duration};

use super::{RESTART_GRACE, Step, restore::time_to_come_back};
use crate::{
    error::{Error, Result},
    lease::{Cause, Effect, Ending, Lease, LeaseId, Phase, Place, Record, Revocation, Scope},
    text,
};

/// How long waiters count on a draining chip. After that a leftover process may keep it for ever.
const DRAIN_PATIENCE: Duration = Duration::from_secs(30);
const REMEMBERED_ENDINGS: usize = 1024;

impl Step<'_> {
    pub(super) fn end(&mut self, lease: &Arc<Lease>, ending: Ending) {
        // A gang's ranks start nothing before the grant.
        let has_ranks = lease.phase == Phase::Active && !lease.ranks.is_empty();
        let occupied = !lease.is_waiting() && (lease.request.hosted || lease.request.job.is_some() || has_ranks);
        self.remember_gang(lease);
        self.end_with(lease, ending, occupied);
    }

    pub(super) fn release(&mut self, id: LeaseId, job_ended: bool) -> Result<()> {
        let ending = Ending::new(Cause::Released, "released");
        match self.machine.ledger.get(id).filter(|lease| job_ended && lease.request.job.is_some()).cloned() {
            Some(lease) if lease.ending().is_some() => self.vacated(id, None),
            Some(lease) => self.end_with(&lease, ending, false),
            None => self.end(&self.machine.live_lease(id)?.clone(), ending),
        }
        Ok(())
    }

    /// `occupied` says whether a driver process or job has still to exit.
    pub(super) fn end_with(&mut self, lease: &Arc<Lease>, ending: Ending, occupied: bool) {
        self.out.effects.push(Effect::Ended { lease: lease.clone(), ending: ending.clone() });
        if occupied {
            self.out.effects.push(Effect::Vacate(lease.clone()));
        }
        if ending.cause != Cause::Released {
            let endings = &mut self.machine.endings;
            endings.push_back((lease.id, ending.clone()));
            if endings.len() > REMEMBERED_ENDINGS {
                endings.pop_front();
            }
        }
        // A waiter with no part in the plan leaves no trace, however long the queue.
        self.reschedule |= !lease.is_waiting() || self.machine.plan.involves(lease.id);
        self.drain(Lease {
            phase: Phase::Draining { ending, occupied, hopeful_until: Some(self.after(DRAIN_PATIENCE)) },
            revocation: None,
            expires: None,
            preempted_at: None,
            lost_chip: None,
            ..Lease::clone(lease)
        });
    }

    /// Keeps a lease that is over on just the chips that are still in use.
    pub(super) fn drain(&mut self, lease: Lease) {
        let occupied = matches!(lease.phase, Phase::Draining { occupied: true, .. });
        let (machine, grid) = (&*self.machine, &self.machine.grid);
        let is_occupied =
            |chip| occupied && (lease.request.gang.is_none() || lease.ranks.contains_key(&grid.host_of(chip)));
        let chips: Place = lease
            .chips
            .iter()
            .copied()
            .filter(|&chip| is_occupied(chip) || machine.is_left_open_by(&lease, chip))
            .collect();
        self.reschedule |= !lease.chips.is_empty();
        if chips.is_empty() {
            self.machine.ledger.remove(lease.id);
            self.record(Record::Gone(lease.id));
        } else {
            self.save(Lease { chips, ..lease });
        }
    }

    pub(super) fn vacated(&mut self, id: LeaseId, error: Option<&Error>) {
        let Some(lease) = self.machine.ledger.get(id).cloned() else { return };
        match (lease.phase.clone(), error) {
            (Phase::Draining { ending, hopeful_until, .. }, _) => {
                let phase = Phase::Draining { ending, occupied: false, hopeful_until };
                self.drain(Lease { phase, ..Lease::clone(&lease) });
            }
            (_, Some(error)) => {
                self.end_with(&lease, Ending::new(Cause::DriverFailed(error.code), &*error.message), false)
            }
            (_, None) if lease.request.job.is_some() => {
                self.end_with(&lease, Ending::new(Cause::HungUp, "its job has exited"), false);
            }
            (_, None) => {}
        }
    }

    pub(super) fn detach(&mut self, id: LeaseId) {
        let Ok(lease) = self.machine.live_lease(id) else { return };
        let lease = self.update(Lease { followers: lease.followers.saturating_sub(1), ..Lease::clone(lease) });
        let linger = match lease.request.scope {
            _ if lease.followers > 0 => return,
            Scope::Stream { linger } if lease.is_waiting() => linger.min(RESTART_GRACE),
            Scope::Stream { linger } => linger,
            // The caller never saw the grant. Only a repeat of its request could still learn the secret.
            Scope::Renewed { .. } if lease.phase == Phase::Active && lease.request.request_id.is_some() => return,
            Scope::Renewed { .. } => Duration::ZERO,
        };
        if linger.is_zero() {
            self.end(&lease, Ending::new(Cause::HungUp, "its holder hung up"));
        } else {
            self.update(Lease { expires: Some(self.after(linger)), ..Lease::clone(&lease) });
        }
    }

    pub(super) fn stranded(&mut self, id: LeaseId) {
        let Ok(lease) = self.machine.live_lease(id) else { return };
        let lease = self.update(Lease { followers: lease.followers.saturating_sub(1), ..Lease::clone(lease) });
        if lease.followers == 0 {
            self.await_return(&lease);
        }
    }

    pub(super) fn await_return(&mut self, lease: &Lease) {
        self.update(Lease { expires: Some(self.after(time_to_come_back(lease))), ..lease.clone() });
    }

    pub(super) fn revoke(&mut self, id: LeaseId, message: &Arc<str>, grace: Option<Duration>) -> Result<()> {
        let lease = self.machine.live_lease(id)?.clone();
        let grace = grace.unwrap_or(self.machine.policy.notice);
        let due = self.after(grace);
        if grace.is_zero() || lease.phase != Phase::Active {
            self.end(&lease, Ending::new(Cause::Revoked, message.clone()));
        } else if lease.revocation.as_ref().is_none_or(|earlier| due < earlier.due) {
            let revocation = Some(Revocation { message: message.clone(), grace, due });
            self.save(Lease { revocation, ..Lease::clone(&lease) });
            self.out.effects.push(Effect::Changed(id));
        }
        Ok(())
    }

    pub(super) fn tick(&mut self) {
        let now = self.now.time;
        while let Some((_, id)) = self.machine.ledger.next_deadline().filter(|&(due, _)| due <= now)
            && let Some(lease) = self.machine.ledger.get(id).cloned()
        {
            let due_notice = lease.notice().filter(|notice| notice.due.is_some_and(|due| due <= now));
            let ending = match (&lease.phase, due_notice, lease.request.scope) {
                (&Phase::Draining { ref ending, occupied, .. }, ..) => {
                    let phase = Phase::Draining { ending: ending.clone(), occupied, hopeful_until: None };
                    self.update(Lease { phase, ..Lease::clone(&lease) });
                    self.reschedule = true;
                    continue;
                }
                (&Phase::Waiting { wait, until }, ..) if until <= now => {
                    let message = format!("found no room for {} within {}", lease.request.demand, text::span(wait));
                    Ending::new(Cause::WaitTimedOut, message)
                }
                (_, Some(notice), _) => notice.ending,
                (Phase::Reserved, ..) if lease.ready_by().is_some_and(|due| due <= now) => self.unready(&lease),
                _ if self.machine.is_cut_off(&lease) => {
                    self.await_return(&lease);
                    continue;
                }
                (Phase::Active, _, Scope::Renewed { ttl }) => {
                    Ending::new(Cause::Expired, format!("expired: not renewed within its ttl of {}", text::span(ttl)))
                }
                _ => Ending::new(Cause::HungUp, "its holder hung up and did not come back in time"),
            };
            self.end(&lease, ending);
        }
    }
}
