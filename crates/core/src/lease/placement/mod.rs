//! Where a demand goes: pure functions of the chips on offer.
//!
//! A job can use an aligned group of 1, 2, 4 or 8 chip indices on one host, or a box of whole hosts.

mod demand;
mod host_grid;
mod sums;
#[cfg(test)]
mod tests;

use std::{cmp::Reverse, ops::Range, sync::Arc};

pub use demand::{Demand, Size};
use host_grid::{HostGrid, Leftovers, Region};
use itertools::Itertools;
use sums::Sums;

use super::ChipSet;
use crate::topology::{Shape, Slot, Topology, each_axis};

/// The chips of one lease, ascending.
pub type Place = Arc<[Slot]>;

/// The geometry that placement needs.
#[derive(Clone, Debug)]
pub struct Grid {
    hosts: Shape,
    host_shape: Shape,
    flat: bool,
    /// Without them it is not known which hosts are neighbours.
    has_positions: bool,
}

impl Grid {
    pub fn new(topology: &Topology) -> Self {
        Self {
            hosts: topology.host_bounds,
            host_shape: topology.host_shape,
            flat: topology.flat,
            has_positions: !topology.is_assumed(),
        }
    }

    pub fn chip_count(&self) -> usize {
        self.hosts.volume() * self.per_host()
    }

    pub fn host_of(&self, chip: Slot) -> usize {
        chip / self.per_host()
    }

    pub fn per_host(&self) -> usize {
        self.host_shape.volume()
    }

    /// Whether it needs hosts that are neighbours, and which those are is not known.
    pub fn lacks_positions_for(&self, demand: &Demand) -> bool {
        !self.has_positions && (self.per_host() + 1..self.chip_count()).contains(&demand.chip_count())
    }

    /// Whether a checked demand has any place among the chips on offer.
    pub fn fits(&self, demand: &Demand, offer: &ChipSet) -> bool {
        let count = demand.chip_count();
        match *demand {
            _ if self.lacks_positions_for(demand) => false,
            Demand::Exactly(ref place) => offer.contains_all(place),
            _ if offer.len() < count => false,
            _ if self.flat => true,
            Demand::Any { host, .. } if count <= self.per_host() => self.groups(count, host, offer).next().is_some(),
            Demand::Any { size, .. } => self.regions(size, &self.whole_hosts(offer)).next().is_some(),
        }
    }

    /// The place for a checked demand that keeps the largest boxes free.
    ///
    /// Part of a host goes into the smallest gap that holds it, on a host that is already in use if there is one.
    /// Whole hosts go where the largest free box left is largest and, among such places, the fewest free hosts
    /// touch them.
    pub fn place(&self, demand: &Demand, free: &ChipSet) -> Option<Place> {
        let count = demand.chip_count();
        let (size, host) = match *demand {
            _ if self.lacks_positions_for(demand) => return None,
            Demand::Exactly(ref place) => return free.contains_all(place).then(|| place.clone()),
            _ if free.len() < count => return None,
            _ if self.flat => return Some(free.iter().take(count).collect()),
            Demand::Any { size, host } => (size, host),
        };
        if count > self.per_host() {
            return self.best_region(size, free).map(|region| self.slots_of(region));
        }
        let first = match self.tightest_group(count, host, free) {
            Some(first) => first,
            None if host.is_some() || self.hosts.volume() == 1 => self.groups(count, host, free).next()?,
            None => self.hosts.rank(self.best_region(Size::Count(self.per_host()), free)?.origin) * self.per_host(),
        };
        Some((first..first + count).collect())
    }

    /// The place for a checked demand, among the chips on offer, whose chips cost least in all.
    pub fn cheapest(&self, demand: &Demand, offer: &ChipSet, cost: impl Fn(Slot) -> u64) -> Option<Place> {
        let count = demand.chip_count();
        let per_host = self.per_host();
        let cost_of = |first: Slot, width: usize| (first..first + width).map(&cost).sum::<u64>();
        match *demand {
            Demand::Any { host, .. } if !self.flat && count <= per_host => {
                let first = self.groups(count, host, offer).min_by_key(|&first| cost_of(first, count))?;
                Some((first..first + count).collect())
            }
            Demand::Any { size, .. } if !self.flat => {
                let costs = Sums::new(self.hosts, |rank| cost_of(rank * per_host, per_host));
                let hosts = self.whole_hosts(offer);
                self.regions(size, &hosts)
                    .min_by_key(|&region| costs.inside(region))
                    .map(|region| self.slots_of(region))
            }
            Demand::Any { .. } if offer.len() >= count => {
                Some(offer.iter().sorted_by_key(|&slot| cost(slot)).take(count).sorted().collect())
            }
            _ => self.place(demand, offer),
        }
    }

    /// Up to `most` shapes that are free, most chips first. None fits inside another, however it is turned.
    pub fn largest_shapes(&self, free: &ChipSet, most: usize) -> Vec<Shape> {
        if self.flat {
            return if free.is_empty() { Vec::new() } else { vec![Shape([free.len(), 1, 1])] };
        }
        let mut shapes = Vec::new();
        self.whole_hosts(free).for_each_maximal(|region| shapes.push(region.shape.times(self.host_shape)));
        if shapes.is_empty() {
            let widest = self.group_widths().rfind(|&width| self.groups(width, None, free).next().is_some());
            shapes.extend(widest.map(|width| self.group_shape(width)));
        }
        shapes.sort_unstable_by_key(|&shape| (Reverse(shape.volume()), shape.side_sum(), shape));
        let mut largest: Vec<Shape> = Vec::new();
        for shape in shapes.into_iter().dedup() {
            if largest.len() < most && !largest.iter().any(|larger| shape.sorted().fits_in(larger.sorted())) {
                largest.push(shape);
            }
        }
        largest
    }

    /// The chips of one host, or of all.
    pub fn slot_range(&self, host: Option<usize>) -> Range<Slot> {
        host.map_or(0..self.chip_count(), |rank| rank * self.per_host()..(rank + 1) * self.per_host())
    }

    /// The first slot of each aligned group of `width` chips that is wholly on offer.
    fn groups(&self, width: usize, host: Option<usize>, offer: &ChipSet) -> impl Iterator<Item = Slot> {
        self.slot_range(host).step_by(width).filter(move |&first| is_whole(offer, first, width))
    }

    /// The best group on a host that is partly in use: the one in the smallest gap, then on the fullest host.
    fn tightest_group(&self, width: usize, host: Option<usize>, free: &ChipSet) -> Option<Slot> {
        let per_host = self.per_host();
        let partly_used = |&first: &Slot| free.group(first, per_host) != 0 && !is_whole(free, first, per_host);
        let gap = |first: Slot| self.group_widths().rfind(|&wide| is_whole(free, first / wide * wide, wide));
        (free.mixed_parts(self.slot_range(host)).flat_map(|part| part.step_by(per_host)).filter(partly_used))
            .flat_map(|first| self.groups(width, Some(first / per_host), free))
            .min_by_key(|&first| (gap(first), free.group(first / per_host * per_host, per_host).count_ones()))
    }

    fn whole_hosts(&self, offer: &ChipSet) -> HostGrid {
        let per_host = self.per_host();
        HostGrid::new(self.hosts, |rank| is_whole(offer, rank * per_host, per_host))
    }

    /// Every place for the most compact boxes of this size that have one.
    fn regions(&self, size: Size, hosts: &HostGrid) -> impl Iterator<Item = Region> {
        let has_a_place = |tier: &Vec<Shape>| tier.iter().any(|&shape| hosts.origins(shape).next().is_some());
        let shapes = self.host_boxes(size).into_iter().find(has_a_place).unwrap_or_default();
        shapes.into_iter().flat_map(|shape| hosts.origins(shape).map(move |origin| Region { origin, shape }))
    }

    fn best_region(&self, size: Size, free: &ChipSet) -> Option<Region> {
        let hosts = self.whole_hosts(free);
        let mut regions = self.regions(size, &hosts);
        let first = regions.next()?;
        let per_host = self.per_host();
        let leftovers = Leftovers::new(self.hosts, &hosts);
        let free_hosts = Sums::new(self.hosts, |rank| is_whole(free, rank * per_host, per_host).into());
        let openness = |region| free_hosts.inside_and_touching(region);
        let (mut best, mut most_left, mut least_open) = (first, leftovers.largest_without(first), openness(first));
        regions.for_each(|region| {
            // This test is the quicker, and rules out most.
            let left = leftovers.largest_without(region);
            if left >= most_left {
                let open = openness(region);
                if left > most_left || open < least_open {
                    (best, most_left, least_open) = (region, left, open);
                }
            }
        });
        Some(best)
    }

    fn slots_of(&self, Region { origin, shape }: Region) -> Place {
        let rank = |offset: [usize; 3]| self.hosts.rank(each_axis(|axis| origin[axis] + offset[axis]));
        shape.positions().flat_map(|offset| self.slot_range(Some(rank(offset)))).collect()
    }
}

fn is_whole(set: &ChipSet, first: Slot, width: usize) -> bool {
    set.group(first, width) == u8::MAX >> (8 - width)
}
