//! What becomes of a gang's ranks, and so of the gang. A rank has succeeded only if it has said so.

use std::sync::Arc;

use tpud_api::error::Result;

use super::{Step, end::ending_of_release};
use crate::lease::{Cause, Ending, JobReport, Lease, LeaseId, Phase, Rank, RankState};

impl Step<'_> {
    /// A rank says how it has fared. Only its first report counts, but a later one may say that its processes are gone.
    pub(super) fn rank_ended(&mut self, id: LeaseId, host: usize, report: &JobReport) -> Result<()> {
        let lease = self.machine.lease(id)?.clone();
        let is_needed = lease.is_waiting() || self.machine.is_chosen(&lease, host);
        match lease.ranks.get(&host).map(|rank| rank.state) {
            None | Some(RankState::NotNeeded) => {}
            Some(RankState::Joined) if lease.ending().is_some() || !is_needed => {}
            Some(RankState::Joined) => {
                let how = report.failure.as_deref().unwrap_or("it left before the start");
                let message = format!("the gang's rank on {} failed: {how}", self.machine.host_name(host));
                self.end(&lease, Ending::new(Cause::RankFailed, message));
            }
            Some(_) => {
                let state = if report.failure.is_some() { RankState::Failed } else { RankState::Succeeded };
                let report = JobReport { gone_at: report.gone_at.or(Some(self.now.wall)), ..report.clone() };
                self.settle(&lease, host, state, &report, Cause::RankFailed);
            }
        }
        Ok(())
    }

    /// Nothing is left of a rank's process. `cause` is for a gang that fails by it.
    pub(super) fn rank_gone(&mut self, lease: &Arc<Lease>, host: usize, cause: Cause, how: &str) {
        if lease.fence == 0 {
            if lease.ending().is_none() {
                self.leave(lease, host);
            }
        } else if lease.request.gang.as_ref().is_some_and(|gang| gang.reports_success) {
            let report = JobReport { is_gone: true, failure: Some(how.into()), ..JobReport::default() };
            self.settle(lease, host, RankState::Lost, &report, cause);
        } else {
            self.settle(lease, host, RankState::Succeeded, &JobReport { is_gone: true, ..JobReport::default() }, cause);
        }
    }

    /// Records a rank's end. The gang ends with the first rank that fails, as `cause`, or else with the last.
    pub(super) fn settle(
        &mut self,
        lease: &Arc<Lease>,
        host: usize,
        state: RankState,
        report: &JobReport,
        cause: Cause,
    ) {
        let was_running = lease.is_running_on(host);
        let mut rank = lease.ranks[&host].clone();
        rank.is_gone |= report.is_gone;
        if was_running {
            rank = Rank { state, exit_status: report.exit_status, ..rank };
        }
        if rank == lease.ranks[&host] {
            return;
        }
        let mut after = if was_running { self.note_late_exit(lease, report) } else { Lease::clone(lease) };
        after.ranks.insert(host, rank);
        self.charge_within_outage(&mut after, report.gone_at);
        if after.ranks.values().all(|rank| rank.is_gone) {
            after = Arc::unwrap_or_clone(self.excuse_outage(after, None));
        }
        if let Phase::Draining { occupied, .. } = &mut after.phase {
            *occupied &= after.ranks.values().any(|rank| !rank.is_gone);
            return self.drain(after);
        }

        let is_last = !after.ranks.values().any(|rank| rank.state == RankState::Running);
        if was_running && let Some(how) = &report.failure {
            let number = lease.started_ranks().take_while(|&(other, _)| other != host).count();
            let verb = if state == RankState::Lost { "was lost" } else { "failed" };
            let message = format!("the gang's rank {number} on {} {verb}: {how}", self.machine.host_name(host));
            let ending = match lease.notice().filter(|notice| notice.due.is_some()) {
                Some(notice) => Ending::new(notice.ending.cause, format!("{}; {message}", notice.ending.message)),
                None if report.was_preempted && lease.request.preemptible => {
                    Ending::new(Cause::Preempted, format!("preempted; {message}"))
                }
                None => Ending::new(cause, message),
            };
            self.end(&Arc::new(after), Ending { exit_status: report.exit_status, ..ending });
        } else if is_last {
            self.end(&Arc::new(after), ending_of_release(lease, None, report));
        } else {
            let after = self.save(after);
            self.set_silence(&after, host, false);
        }
    }
}
