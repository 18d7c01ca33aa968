//! Gangs that are over. Each is stored for a while, so that a host which comes late starts no second copy.

use std::{sync::Arc, time::Duration};

use imbl::{OrdMap, OrdSet};
use tpud_api::error::{Error, Reason, error};

use super::{Machine, RESTART_GRACE, Step};
use crate::lease::{Cause, Ending, Gang, Lease, LeaseId, Phase, Place, Record, Time, Volatile};

/// Past this, an owner's oldest is forgotten early.
const MOST_FOR_EACH_OWNER: usize = 1024;
/// A launch id leaves no doubt about a host that comes late, so it may come this much later.
const LAUNCH_MEMORY: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug)]
pub(super) struct PastGang {
    /// As it ended, without its chips.
    pub lease: Arc<Lease>,
    /// Until when a host that has not been in it counts as part of it.
    pub late_until: Time,
    /// Its own ranks may take longer than that to ask again.
    forget_at: Time,
}

#[derive(Clone, Debug, Default)]
pub(super) struct PastGangs {
    by_id: OrdMap<LeaseId, PastGang>,
    deadlines: OrdSet<(Time, LeaseId)>,
}

impl PastGangs {
    /// Oldest first.
    pub fn all(&self) -> impl Iterator<Item = &PastGang> {
        self.by_id.values()
    }

    pub fn next_deadline(&self) -> Option<(Time, LeaseId)> {
        self.deadlines.get_min().copied()
    }

    fn put(&mut self, past: PastGang) {
        self.remove(past.lease.id);
        self.deadlines.insert((past.forget_at, past.lease.id));
        self.by_id.insert(past.lease.id, past);
    }

    pub fn remove(&mut self, id: LeaseId) {
        if let Some(past) = self.by_id.remove(&id) {
            self.deadlines.remove(&(past.forget_at, id));
        }
    }

    /// A host may have been trying to join for as long as there was no daemon to answer it.
    pub fn restore(&mut self, lease: Arc<Lease>, now: Time) {
        let until = now.saturating_add(lateness_allowed(&lease).max(RESTART_GRACE));
        self.put(PastGang { lease, late_until: until, forget_at: until });
    }
}

/// For how long after its end a host counts as part of a gang.
fn lateness_allowed(lease: &Lease) -> Time {
    let allowed = |gang: &Gang| if gang.launch.is_empty() { gang.barrier } else { gang.barrier.max(LAUNCH_MEMORY) };
    lease.request.gang.as_ref().map(allowed).unwrap_or_default()
}

impl Machine {
    pub fn past_gang(&self, id: LeaseId) -> Option<&Arc<Lease>> {
        self.past_gangs.by_id.get(&id).map(|past| &past.lease)
    }

    /// What a host that asks after a gang that is over is told.
    pub(super) fn answer_from_the_past(&self, past: &Lease, host: usize) -> Error {
        let ending = past.ending().expect("it is over");
        if past.fence > 0 && !past.ranks.get(&host).is_some_and(|rank| rank.has_started()) {
            return error!(Reason::HostNotNeeded, "the gang has run on other hosts, so this one is not needed");
        }
        let reason = match ending.cause {
            _ if ending.forced => Reason::RevokedByForce,
            Cause::WaitTimedOut => Reason::WaitTimedOut,
            _ => Reason::LeaseLost,
        };
        Error::because(reason, &*ending.message)
    }
}

impl Step<'_> {
    pub(super) fn remember_gang(&mut self, lease: &Lease, ending: &Ending) {
        let Some(gang) = &lease.request.gang else { return };
        // On a single host nobody can be late.
        if !self.machine.spans_daemons() && gang.launch.is_empty() {
            return;
        }
        let past = self.machine.past_gangs.all().map(|past| &past.lease);
        let same_owner: Vec<_> = past.filter(|it| it.request.owner.is(&lease.request.owner)).map(|it| it.id).collect();
        if same_owner.len() >= MOST_FOR_EACH_OWNER {
            self.forget_gang(same_owner[0]);
        }
        let phase = Phase::Draining { ending: ending.clone(), occupied: false };
        let lease =
            Lease { phase, chips: Place::default(), revocation: None, volatile: Volatile::default(), ..lease.clone() };
        let allowed = lateness_allowed(&lease);
        let late_until = self.after(allowed);
        let forget_at = self.after(allowed.max(RESTART_GRACE));
        self.keep_past_gang(PastGang { lease: Arc::new(lease), late_until, forget_at });
    }

    pub(super) fn keep_past_gang(&mut self, past: PastGang) {
        self.out.records.push(Record::PastGang(past.lease.clone()));
        self.machine.past_gangs.put(past);
    }

    pub(super) fn forget_gang(&mut self, id: LeaseId) {
        self.out.records.push(Record::GangForgotten(id));
        self.machine.past_gangs.remove(id);
    }
}
