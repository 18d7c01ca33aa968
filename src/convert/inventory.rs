//! Every chip's standing at one revision, as the API spells it.

use std::{collections::BTreeMap, sync::Arc};

use itertools::Itertools;
use tpud_api::v1;
use tpud_core::{
    lease::{ChipSet, ChipState, Holder, Lease, Machine, Observation, SPOT_PREEMPTION, Scope},
    text,
    topology::{Chip, Slot, Topology},
};

use super::topology::number;
use crate::platform::Platform;

const MOST_SHAPES: usize = 5;

pub fn chip_state(state: ChipState) -> v1::ChipState {
    match state {
        ChipState::Free => v1::ChipState::Free,
        ChipState::Leased => v1::ChipState::Leased,
        ChipState::Draining => v1::ChipState::Draining,
        ChipState::Foreign => v1::ChipState::Foreign,
        ChipState::Cordoned => v1::ChipState::Cordoned,
        ChipState::Unavailable => v1::ChipState::Unavailable,
    }
}

/// What is attached to one chip.
#[derive(Clone, Copy, Default)]
struct Facts<'a> {
    lease: Option<&'a Lease>,
    cordon: Option<&'a Arc<str>>,
    observation: Option<&'a Observation>,
}

pub struct Inventory<'a> {
    topology: &'a Topology,
    machine: &'a Machine,
    grantable: ChipSet,
    /// By slot.
    facts: Vec<Facts<'a>>,
}

impl<'a> Inventory<'a> {
    pub fn new(topology: &'a Topology, machine: &'a Machine) -> Self {
        let mut facts = vec![Facts::default(); topology.chips().len()];
        for lease in machine.holders() {
            lease.chips.iter().for_each(|&slot| facts[slot].lease = Some(lease));
        }
        machine.cordons().for_each(|(slot, reason)| facts[slot].cordon = Some(reason));
        machine.observations().for_each(|(slot, observation)| facts[slot].observation = Some(observation));
        Self { topology, machine, grantable: machine.grantable(), facts }
    }

    pub fn summary(&self) -> v1::Summary {
        let shapes = self.machine.grid().largest_shapes(&self.grantable, MOST_SHAPES);
        v1::Summary {
            free_chips: self.machine.free().len() as i32,
            waiters: self.machine.waiter_count() as i32,
            warnings: self.warnings(),
            largest_free_shapes: shapes.iter().map(ToString::to_string).collect(),
        }
    }

    fn warnings(&self) -> Vec<String> {
        let id_of = |host| self.topology.chip_in(self.machine.grid().slot_range(Some(host)).start).host_id as i64;
        let each = self.machine.warnings().flat_map(|(host, warnings)| {
            let preemption = warnings.is_preempted.then_some(SPOT_PREEMPTION);
            preemption.into_iter().chain(warnings.maintenance.as_deref()).map(move |warning| (warning, id_of(host)))
        });
        let grouped = each.into_group_map().into_iter().sorted();
        grouped
            .map(|(warning, hosts)| format!("{warning} (host {})", text::ranges(hosts.into_iter().sorted())))
            .collect()
    }

    /// By id.
    pub fn all(&self) -> Vec<v1::ChipStatus> {
        self.topology.chips().iter().map(|chip| self.status(chip)).collect()
    }

    /// By id.
    pub fn changed_since(&self, earlier: &Self) -> Vec<v1::ChipStatus> {
        let changed =
            self.topology.chips().iter().filter(|chip| self.essentials(chip.slot) != earlier.essentials(chip.slot));
        changed.map(|chip| self.status(chip)).collect()
    }

    /// Those of these chips that a new request could not be given.
    pub fn blockers(&self, slots: &[Slot]) -> Vec<v1::ChipStatus> {
        let blocked = slots.iter().filter(|&&slot| !self.grantable.contains(slot));
        let mut statuses: Vec<_> = blocked.map(|&slot| self.status(self.topology.chip_in(slot))).collect();
        statuses.sort_unstable_by_key(|status| status.id);
        statuses
    }

    /// All that a chip's status is made from, in a form that is quick to compare.
    fn essentials(&self, slot: Slot) -> impl PartialEq + use<'a> {
        let Facts { lease, cordon, observation } = self.facts[slot];
        let lease = lease.map(|lease| (lease.id, lease.is_in_use()));
        (self.machine.chip_state(slot), self.grantable.contains(slot), lease, cordon, observation)
    }

    fn status(&self, chip: &Chip) -> v1::ChipStatus {
        let Facts { lease, cordon, observation } = self.facts[chip.slot];
        let state = self.machine.chip_state(chip.slot);
        let unverified = observation.and_then(|seen| seen.unverified.as_deref());
        let elsewhere = (!self.machine.reach().contains(&chip.slot)).then_some("leased by its own host's daemon");
        let unavailable = elsewhere.or(self.machine.why_unavailable(chip.slot));
        let occupied = lease.filter(|lease| lease.ending().is_some() && lease.is_in_use());
        let job = occupied.and_then(|lease| lease.job_on(self.machine.grid().host_of(chip.slot)));
        let job = job.map(|job| format!("its job, which began as pid {}, has not ended", job.pid));
        let scheduler = occupied
            .filter(|lease| lease.request.scope == Scope::UntilReleased)
            .map(|_| "its scheduler has not released it");
        v1::ChipStatus {
            id: number(chip.id),
            state: chip_state(state).into(),
            holders: observation
                .iter()
                .flat_map(|seen| &seen.holders)
                .map(|holder| self.holder(chip.slot, holder))
                .collect(),
            host_id: number(chip.host_id),
            index: number(chip.index),
            lease_id: lease.map(|lease| lease.id.to_string()).unwrap_or_default(),
            owner: lease.map(|lease| lease.request.owner.to_string()).unwrap_or_default(),
            reason: unavailable
                .or(cordon.map(|reason| &**reason))
                .or(job.as_deref())
                .or(scheduler)
                .or(unverified)
                .unwrap_or_default()
                .to_owned(),
            cordoned: cordon.is_some(),
            earmarked: state == ChipState::Free && !self.grantable.contains(chip.slot),
            unverified: unverified.is_some(),
        }
    }

    fn holder(&self, chip: Slot, seen: &Holder) -> v1::Holder {
        let lease_id = self.machine.lease_of(chip, seen).map(|lease| lease.id.to_string()).unwrap_or_default();
        v1::Holder { lease_id, ..holder(seen) }
    }
}

pub fn holder(seen: &Holder) -> v1::Holder {
    v1::Holder {
        pid: seen.pid as i32,
        user: seen.user.clone(),
        command: seen.command.clone(),
        started: Some(seen.started.into()),
        lease_id: String::new(),
    }
}

pub fn whole(platform: &Platform, machine: &Machine) -> v1::GetInventoryResponse {
    let inventory = Inventory::new(&platform.topology, machine);
    v1::GetInventoryResponse {
        revision: machine.revision(),
        chips: inventory.all(),
        summary: Some(inventory.summary()),
        labels: gke_labels(platform),
        simulated: platform.is_simulated(),
        ..Default::default()
    }
}

fn gke_labels(platform: &Platform) -> BTreeMap<String, String> {
    let topology = &platform.topology;
    let Some((generation, accelerator)) = topology.generation.and_then(|generation| {
        Some((generation, generation.gke_accelerator(topology.hosts().len(), platform.is_lite_device)?))
    }) else {
        return BTreeMap::new();
    };
    [
        ("gke-tpu-accelerator", accelerator.to_owned()),
        ("gke-tpu-topology", generation.spell(topology.chip_bounds)),
        ("gke-accelerator-count", topology.chips_per_host().to_string()),
    ]
    .map(|(name, value)| (format!("cloud.google.com/{name}"), value))
    .into()
}
