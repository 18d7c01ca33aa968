//! Tells waiters when they should start, by playing the queue forward with every job running to its time limit.

use std::collections::HashMap;

use itertools::Itertools;

use super::Machine;
use crate::lease::{ChipSet, Lease, LeaseId, Time};

/// Further back, newcomers make an estimate worthless.
const MOST_ESTIMATED: usize = 64;

pub(super) type Estimates = HashMap<LeaseId, Time>;

impl Machine {
    /// `None` if something in its way has no limit.
    pub fn expected_start(&self, waiter: &Lease, now: Time) -> Option<Time> {
        self.estimates.get_or_init(|| self.estimate(now)).get(&waiter.id).copied()
    }

    fn estimate(&self, now: Time) -> Estimates {
        let mut estimates = Estimates::new();
        if self.holders().all(|holder| holder.ending().is_some() || holder.expected_end().is_none()) {
            return estimates;
        }
        // For each chip: when it comes free, and whether it can be had before then by preemption.
        let mut chips = vec![(None, false); self.grid.chip_count()];
        self.free().iter().for_each(|chip| chips[chip] = (Some(now), false));
        for holder in self.holders() {
            let standing = (holder.expected_end().map(|end| end.max(now)), holder.request.is_sure_to_yield());
            let serviceable = holder.chips.iter().filter(|&&chip| self.conditions.serviceable.contains(chip));
            serviceable.for_each(|&chip| chips[chip] = standing);
        }

        let waiters = self.waiters().take(MOST_ESTIMATED).filter(|it| self.is_within_cap(&it.request, it.id));
        for waiter in waiters {
            let request = &waiter.request;
            let free_at =
                |&(end, yields): &(Option<Time>, bool)| if yields && !request.preemptible { Some(now) } else { end };
            let free_by = |time: Time| {
                let mut free = ChipSet::empty(chips.len());
                chips
                    .iter()
                    .positions(|chip| free_at(chip).is_some_and(|it| it <= time))
                    .for_each(|chip| free.set(chip, true));
                free
            };
            let times = chips.iter().filter_map(free_at).sorted_unstable().dedup().collect_vec();
            let start = times.get(times.partition_point(|&time| !self.grid.fits(&request.demand, &free_by(time))));
            // One whose start is not known may yet take any chips, so nothing is known of those behind it either.
            let Some((&start, place)) =
                start.and_then(|it| Some((it, self.grid.place(&request.demand, &free_by(*it))?)))
            else {
                break;
            };
            let end = waiter.time_limit.map(|limit| start.saturating_add(limit));
            place.iter().for_each(|&chip| chips[chip] = (end, request.is_sure_to_yield()));
            estimates.insert(waiter.id, start);
        }
        estimates
    }
}
