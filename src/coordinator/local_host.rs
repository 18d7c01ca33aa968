//! The chips of a daemon that runs alone.

use std::sync::Arc;

use super::{Coordinator, Hosts};
use crate::{
    driver::HostedLeases,
    host::{process, watch::ChipWatch},
    lease::{Effect, Event, Machine},
    platform::Platform,
};

pub struct LocalHost {
    pub platform: Arc<Platform>,
    pub watch: ChipWatch,
    pub hosted: Arc<HostedLeases>,
}

#[tonic::async_trait]
impl Hosts for LocalHost {
    fn look(&mut self, machine: &Machine, before_grant: bool) -> Vec<Event> {
        let first = self.platform.topology.local_host().slots.start;
        // Before the stored state is known any chip may be leased, so none is opened to see whether it is busy.
        let changes = match machine.is_restored() {
            true => self.watch.look(|index| machine.is_in_use(first + index), before_grant),
            false => self.watch.changes(),
        };
        changes.into_iter().map(|(index, observation)| Event::Observed { chip: first + index, observation }).collect()
    }

    async fn stirred(&mut self) {
        self.watch.stirred().await;
    }

    fn act(&mut self, effect: Effect, machine: &Machine, coordinator: &Coordinator) {
        let coordinator = coordinator.clone();
        match effect {
            Effect::Open(lease) => {
                self.hosted.start(self.platform.clone(), lease, move |event| coordinator.report(event))
            }
            Effect::Vacate(lease) => {
                self.hosted.stop(lease.id);
                for (_, job, exited) in machine.jobs_of(&lease) {
                    let coordinator = coordinator.clone();
                    tokio::spawn(async move {
                        process::exited(job).await;
                        coordinator.report(exited);
                    });
                }
            }
            _ => {}
        }
    }
}
