//! What is true of chips apart from their leases: cordons, and what the host shows.

use std::{ops::Range, sync::Arc};

use imbl::OrdMap;

use super::{Machine, SPOT_PREEMPTION, Step};
use crate::{
    lease::{ChipSet, Effect, Lease, Observation, Record, Warnings},
    topology::Slot,
};

#[derive(Clone, Debug)]
pub(super) struct Conditions {
    pub reach: Range<Slot>,
    pub cordons: OrdMap<Slot, Arc<str>>,
    pub observations: OrdMap<Slot, Observation>,
    per_host: usize,
    /// By host.
    pub warnings: OrdMap<usize, Warnings>,
    pub is_preempted: bool,
    /// In reach, not cordoned and not unavailable.
    pub serviceable: ChipSet,
    pub open: ChipSet,
}

impl Conditions {
    pub fn new(chip_count: usize, per_host: usize, reach: Range<Slot>) -> Self {
        Self {
            serviceable: ChipSet::of_range(chip_count, reach.clone()),
            open: ChipSet::empty(chip_count),
            cordons: OrdMap::new(),
            observations: OrdMap::new(),
            warnings: OrdMap::new(),
            is_preempted: false,
            per_host,
            reach,
        }
    }

    pub fn unavailable(&self, chip: Slot) -> Option<&str> {
        if let Some(seen) = self.observations.get(&chip)
            && let Some(reason) = &seen.unavailable
        {
            return Some(reason);
        }
        if self.is_preempted {
            return Some(SPOT_PREEMPTION);
        }
        let warnings = self.warnings.get(&(chip / self.per_host))?;
        if warnings.is_maintenance_due { warnings.maintenance.as_deref() } else { None }
    }

    pub fn set_warnings(&mut self, host: usize, warnings: &Warnings) {
        self.warnings.insert(host, warnings.clone());
        self.is_preempted = self.warnings.values().any(|it| it.is_preempted);
        for chip in self.reach.clone() {
            self.refresh(chip);
        }
    }

    pub fn set_cordon(&mut self, chip: Slot, reason: Option<Arc<str>>) {
        match reason {
            Some(reason) => self.cordons.insert(chip, reason),
            None => self.cordons.remove(&chip),
        };
        self.refresh(chip);
    }

    fn refresh(&mut self, chip: Slot) {
        let serviceable =
            self.reach.contains(&chip) && !self.cordons.contains_key(&chip) && self.unavailable(chip).is_none();
        self.serviceable.set(chip, serviceable);
    }
}

impl Machine {
    pub fn free(&self) -> ChipSet {
        self.conditions.serviceable.clone().without(&self.conditions.open).without(&self.ledger.chips().all)
    }

    /// Free, or held by a lease that will end. Not what a foreign or leftover process may keep for ever.
    pub(super) fn attainable(&self) -> ChipSet {
        let leased = self.ledger.chips();
        self.free().with(&leased.all).without(&leased.stuck).within(&self.conditions.serviceable)
    }

    /// Whoever has a chip open that a lease was never granted is foreign, and must not be taken for its leftover.
    pub(super) fn is_left_open_by(&self, lease: &Lease, chip: Slot) -> bool {
        let may_have_opened = lease.fence > 0 || lease.request.hosted;
        self.conditions.observations.get(&chip).is_some_and(|seen| seen.open && (may_have_opened || seen.checking))
    }

    pub(super) fn is_out_of_sight(&self, chip: Slot) -> bool {
        self.conditions.observations.get(&chip).is_some_and(|seen| seen.silent)
    }

    /// And not only taken for open, for want of knowing better.
    pub(super) fn is_seen_open(&self, chip: Slot) -> bool {
        self.conditions.observations.get(&chip).is_some_and(|seen| seen.open && !seen.silent && !seen.checking)
    }

    pub(super) fn lost_chip(&self, lease: &Lease) -> Option<Arc<str>> {
        let seen = lease.chips.iter().filter_map(|chip| self.conditions.observations.get(chip));
        let reason = seen.filter(|seen| !seen.silent).find_map(|seen| seen.unavailable.as_ref())?;
        Some(format!("one of its chips is unavailable: {reason}").into())
    }
}

impl Step<'_> {
    pub(super) fn cordon(&mut self, chips: &[Slot], reason: &Option<Arc<str>>) {
        for &chip in chips {
            if self.machine.conditions.cordons.get(&chip) != reason.as_ref() {
                Arc::make_mut(&mut self.machine.conditions).set_cordon(chip, reason.clone());
                self.record(Record::Cordon { chip, reason: reason.clone() });
                self.reschedule = true;
            }
        }
    }

    pub(super) fn observed(&mut self, chip: Slot, observation: &Observation) {
        if self.machine.conditions.observations.get(&chip).unwrap_or(&Observation::default()) == observation {
            return;
        }
        let conditions = Arc::make_mut(&mut self.machine.conditions);
        let earlier = conditions.observations.insert(chip, observation.clone()).unwrap_or_default();
        conditions.open.set(chip, observation.open);
        conditions.refresh(chip);
        self.machine.revision += 1;
        self.reschedule = true;

        for holder in observation.holders.iter().filter(|holder| !earlier.holders.contains(holder)) {
            // Its job has opened a chip that is not its own.
            if let Some(lease) = self.machine.lease_of(chip, holder)
                && !lease.chips.contains(&chip)
            {
                self.out.effects.push(Effect::Changed(lease.id));
            }
        }

        let fault = |seen: &Observation| if seen.silent { None } else { seen.unavailable.clone() };
        if !self.machine.ledger.chips().draining.contains(chip) && fault(&earlier) == fault(observation) {
            return;
        }
        let mut holders = self.machine.ledger.holders().values();
        let Some(lease) = holders.find(|lease| lease.chips.binary_search(&chip).is_ok()) else { return };
        let lease = Lease::clone(lease);
        let lost_chip = self.machine.lost_chip(&lease);
        if lease.ending().is_some() {
            let ends_doubt = lease.volatile.is_out_of_touch && self.machine.is_seen_open(chip);
            if ends_doubt || !self.machine.is_left_open_by(&lease, chip) {
                self.drain(lease);
            }
        } else if lost_chip != lease.volatile.lost_chip {
            self.out.effects.push(Effect::Changed(lease.id));
            self.update(lease.with(|it| it.volatile.lost_chip = lost_chip));
        }
    }
}
