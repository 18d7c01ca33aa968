//! The part of leasing that happens on the chips' own host: watching them, and the processes that use them.

use std::sync::Arc;

use crate::{
    driver::HostedLeases,
    host::{process, watch::ChipWatch},
    lease::{Event, Lease},
    topology::Slot,
};

pub struct LocalHost {
    pub first_slot: Slot,
    pub watch: ChipWatch,
    pub hosted: Arc<HostedLeases>,
}

impl LocalHost {
    /// What has changed about the chips since this was last asked.
    pub fn look(&mut self, is_in_use: impl Fn(Slot) -> bool, before_grant: bool) -> Vec<Event> {
        let changes = self.watch.look(|index| is_in_use(self.first_slot + index), before_grant).into_iter();
        changes.map(|(index, observation)| Event::Observed { chip: self.first_slot + index, observation }).collect()
    }

    /// Stops a lease's driver process or awaits its job, and then reports `Vacated`.
    pub fn vacate(&self, lease: &Lease, report: impl FnOnce(Event) + Send + 'static) {
        let id = lease.id;
        match lease.request.job {
            Some(job) => drop(tokio::spawn(async move {
                process::exited(job).await;
                report(Event::Vacated { id, error: None });
            })),
            None => self.hosted.stop(id),
        }
    }
}
