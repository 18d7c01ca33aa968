//! Tells waiters when they should start, by playing the queue forward with every job running to its time limit.

use std::collections::HashMap;

use itertools::Itertools;

use super::Machine;
use crate::lease::{ChipSet, Lease, LeaseId, Time};

/// Further back, newcomers make an estimate worthless.
const MOST_ESTIMATED: usize = 64;

pub(super) type Estimates = HashMap<LeaseId, Time>;

/// When a chip can be had.
#[derive(Clone, Copy, Default)]
struct Outlook {
    /// `None` if that is not known.
    free_at: Option<Time>,
    /// It can be had before then, by preemption.
    yields: bool,
}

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
        let mut chips = vec![Outlook::default(); self.grid.chip_count()];
        for chip in self.free().iter() {
            chips[chip].free_at = Some(now);
        }
        for holder in self.holders() {
            let free_at = holder.expected_end().map(|end| end.max(now));
            for &chip in holder.chips.iter().filter(|&&chip| self.conditions.serviceable.contains(chip)) {
                chips[chip] = Outlook { free_at, yields: holder.request.is_sure_to_yield() };
            }
        }

        let waiters = self.waiters().take(MOST_ESTIMATED).filter(|it| self.is_within_cap(&it.request, it.id));
        for waiter in waiters {
            let request = &waiter.request;
            let free_at = |chip: &Outlook| if chip.yields && !request.preemptible { Some(now) } else { chip.free_at };
            let free_by = |time: Time| {
                let mut free = ChipSet::empty(chips.len());
                for chip in chips.iter().positions(|chip| free_at(chip).is_some_and(|it| it <= time)) {
                    free.set(chip, true);
                }
                free
            };
            let times = chips.iter().filter_map(free_at).sorted_unstable().dedup().collect_vec();
            let first_fit = times.partition_point(|&time| !self.grid.fits(&request.demand, &free_by(time)));
            // One whose start is not known may yet take any chips, so nothing is known of those behind it either.
            let Some(&start) = times.get(first_fit) else { break };
            let Some(place) = self.grid.place(&request.demand, &free_by(start)) else { break };
            let end = waiter.time_limit.map(|limit| start.saturating_add(limit));
            for &chip in place.iter() {
                chips[chip] = Outlook { free_at: end, yields: request.is_sure_to_yield() };
            }
            estimates.insert(waiter.id, start);
        }
        estimates
    }
}
