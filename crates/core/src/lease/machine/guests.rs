//! Jobs that run in a lease which someone else has taken for their owner. The lease outlives them, and its chips do not
//! go to another while they live.

use tpud_api::error::{Result, fail};

use super::Step;
use crate::lease::{JobReport, Lease, LeaseId, Phase, Process};

impl Step<'_> {
    pub(super) fn guest_came(&mut self, id: LeaseId, host: usize, job: Process) -> Result<()> {
        let lease = self.machine.live_lease(id)?;
        if lease.request.hosted {
            fail!(FAILED_PRECONDITION, "lease {id} is hosted, so the daemon has its chips open");
        }
        if lease.phase != Phase::Active {
            fail!(FAILED_PRECONDITION, "lease {id} has not been granted yet");
        }
        if !self.machine.is_chosen(lease, host) {
            let hosts = self.machine.host_names(self.machine.hosts_of(lease), "");
            fail!(FAILED_PRECONDITION, "lease {id} has no chips on this host; run the job on {hosts}");
        }
        if lease.request.gang.is_some() {
            fail!(FAILED_PRECONDITION, "lease {id} is a gang's, and has its own jobs");
        }
        match lease.job_on(host) {
            Some(other) if other != job => {
                fail!(
                    FAILED_PRECONDITION,
                    "lease {id} already has a job on this host, which began as pid {}",
                    other.pid
                )
            }
            Some(_) => {}
            None => {
                let mut lease = Lease::clone(lease);
                lease.guests.insert(host, job);
                self.save(lease);
            }
        }
        Ok(())
    }

    pub(super) fn guest_left(&mut self, id: LeaseId, host: usize, exit_status: Option<i32>) -> Result<()> {
        let lease = self.machine.lease(id)?.clone();
        if lease.guests.contains_key(&host) {
            let mut lease = self.note_late_exit(&lease, &JobReport { exit_status, ..JobReport::default() });
            lease.guests.remove(&host);
            let is_still_occupied = lease.is_occupied_as_a_whole() || !lease.guests.is_empty();
            if let Phase::Draining { occupied, .. } = &mut lease.phase {
                *occupied &= is_still_occupied;
                self.drain(lease);
            } else {
                self.save(lease);
            }
        }
        Ok(())
    }
}
