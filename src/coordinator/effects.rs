//! What the coordinator does about a change once it is durable.

use std::time::Duration;

use itertools::Itertools;
use tpud_core::{
    lease::{Effect, Event, Lease, Observation},
    text,
    topology::Slot,
};

use super::Task;
use crate::metrics;

fn lasted(lease: &Lease) -> Duration {
    lease.since.elapsed().unwrap_or_default()
}

impl Task {
    pub(super) fn run_effect(&mut self, effect: Effect) {
        match effect {
            Effect::Changed(id) => self.followers.changed(&self.machine, id),
            Effect::Granted { waited, .. } => {
                self.metrics.granted(waited);
                self.unlogged.push(effect);
            }
            Effect::Ended { ref lease, ref ending } => {
                self.followers.ended(lease, ending);
                self.metrics.ended(ending.cause, (lease.fence > 0).then(|| lasted(lease)));
                self.unlogged.push(effect);
            }
            Effect::JobEnded { .. } => self.unlogged.push(effect),
            // It has gone ahead of the assignments.
            Effect::Welcome { .. } => {}
            Effect::Adopted(lease) => {
                let (owner, chips) = (lease.request.owner.name(), self.chip_ids(&lease));
                tracing::warn!(
                    lease = lease.id,
                    owner,
                    chips,
                    "a host has a lease that etcd had lost; it is taken back"
                );
            }
        }
    }

    pub(super) fn log_grants_and_ends(&mut self) {
        for effect in std::mem::take(&mut self.unlogged) {
            match effect {
                Effect::Granted { lease, waited } => tracing::info!(
                    lease = lease.id,
                    fence = lease.fence,
                    owner = lease.request.owner.name(),
                    name = lease.request.name,
                    chips = self.chip_ids(&lease),
                    hosted = lease.request.hosted,
                    waited_s = waited.as_secs_f64(),
                    "lease granted"
                ),
                Effect::Ended { lease, ending } => tracing::info!(
                    lease = lease.id,
                    owner = lease.request.owner.name(),
                    name = lease.request.name,
                    chips = self.chip_ids(&lease),
                    lasted_s = lasted(&lease).as_secs_f64(),
                    cause = metrics::cause_name(ending.cause),
                    why = ending.in_full(),
                    exit_status = ending.exit_status,
                    "{}",
                    if lease.fence > 0 { "lease ended" } else { "request ended" }
                ),
                Effect::JobEnded { lease, exit_status } => tracing::info!(
                    lease = lease.id,
                    owner = lease.request.owner.name(),
                    name = lease.request.name,
                    why = lease.ending().map(|ending| &*ending.message),
                    exit_status,
                    "job ended"
                ),
                _ => {}
            }
        }
    }

    pub(super) fn log_strays(&self, fact: &Event) {
        if let Event::Viewed { host, view } = fact {
            let chips = self.machine.grid().slot_range(Some(*host));
            chips.zip(&view.chips).for_each(|(chip, observation)| self.log_strays_on(chip, observation));
        }
    }

    fn log_strays_on(&self, chip: Slot, observation: &Observation) {
        if observation.holders.is_empty() {
            return;
        }
        let known = self.machine.observations().find(|(seen, _)| *seen == chip).map(|(_, earlier)| &earlier.holders);
        for holder in observation.holders.iter().filter(|holder| !known.is_some_and(|known| known.contains(holder))) {
            if let Some(lease) = self.machine.lease_of(chip, holder).filter(|lease| !lease.chips.contains(&chip)) {
                let (owner, chip) = (lease.request.owner.name(), self.platform.topology.chip_in(chip).id);
                tracing::warn!(
                    lease = lease.id,
                    owner,
                    pid = holder.pid,
                    chip,
                    "a job has opened a chip outside its lease"
                );
            }
        }
    }

    fn chip_ids(&self, lease: &Lease) -> String {
        text::ranges(lease.chips.iter().map(|&slot| self.platform.topology.chip_in(slot).id as i64).sorted_unstable())
    }
}
