//! Finds boxes of whole hosts, with one machine word for each column of the grid.

use itertools::iproduct;

use crate::{
    lease::chip_set::ones,
    topology::{Position, Shape, each_axis},
};

#[derive(Clone, Copy, Debug)]
pub struct Region {
    pub origin: Position,
    pub shape: Shape,
}

/// A set of hosts.
pub struct HostGrid {
    /// The grid's axes, rotated so that the last, which runs along a word, is short enough for one.
    axes: [usize; 3],
    sides: [usize; 3],
    columns: Vec<u64>,
}

impl HostGrid {
    /// `is_member` is asked by rank.
    pub fn new(bounds: Shape, is_member: impl Fn(usize) -> bool) -> Self {
        // The top bit stays clear to take the carry in `ends_of_runs_leaving`. No slice has 64 hosts on every side.
        let along = (0..3).filter(|&axis| bounds.0[axis] < 64).max_by_key(|&axis| bounds.0[axis]).unwrap_or(0);
        let axes = [(along + 1) % 3, (along + 2) % 3, along];
        let sides = axes.map(|axis| bounds.0[axis]);
        let strides = axes.map(|axis| bounds.0[..axis].iter().product::<usize>());
        let column = |(u, v): (usize, usize)| {
            let first = u * strides[0] + v * strides[1];
            (0..sides[2]).fold(0, |bits, w| bits | u64::from(is_member(first + w * strides[2])) << w)
        };
        Self { axes, sides, columns: iproduct!(0..sides[0], 0..sides[1]).map(column).collect() }
    }

    fn in_grid_axes(&self, [u, v, w]: [usize; 3]) -> [usize; 3] {
        match self.axes {
            [0, ..] => [u, v, w],
            [1, ..] => [w, u, v],
            _ => [v, w, u],
        }
    }

    fn row(&self, u: usize) -> Option<&[u64]> {
        self.columns.get(u.checked_mul(self.sides[1])?..)?.get(..self.sides[1])
    }

    /// Every place where a box of this shape lies wholly within the set.
    pub fn origins(&self, shape: Shape) -> impl Iterator<Item = Position> {
        let [across, down, along] = self.axes.map(|axis| shape.0[axis]);
        let [width, depth, _] = self.sides;
        let mut fits = self.columns.clone();
        // Each round doubles the extent that a set bit stands for.
        for step in doubling_steps(along) {
            for bits in &mut fits {
                *bits &= bits.checked_shr(step as u32).unwrap_or(0);
            }
        }
        for step in doubling_steps(down) {
            for (u, v) in iproduct!(0..width, 0..depth) {
                fits[u * depth + v] &= if v + step < depth { fits[u * depth + v + step] } else { 0 };
            }
        }
        for step in doubling_steps(across) {
            for place in 0..fits.len() {
                fits[place] &= fits.get(place + step * depth).copied().unwrap_or(0);
            }
        }
        (iproduct!(0..width, 0..depth).zip(fits))
            .flat_map(move |((u, v), bits)| ones(bits).map(move |w| self.in_grid_axes([u, v, w])))
    }

    /// Visits every box within the set that cannot grow in any direction.
    pub fn for_each_maximal(&self, mut visit: impl FnMut(Region)) {
        let [width, depth, _] = self.sides;
        let outside = vec![0; depth];
        let mut strip = vec![0; depth];
        for u0 in 0..width {
            strip.fill(u64::MAX);
            let west_row = self.row(u0.wrapping_sub(1)).unwrap_or(&outside);
            for u1 in u0..width {
                for (strip, column) in strip.iter_mut().zip(&self.columns[u1 * depth..]) {
                    *strip &= column;
                }
                if strip.iter().zip(west_row).all(|(strip, west)| strip & !west == 0) {
                    break;
                }
                let east_row = self.row(u1 + 1).unwrap_or(&outside);
                for v0 in 0..depth {
                    let north = strip.get(v0.wrapping_sub(1)).copied().unwrap_or(0);
                    let (mut bits, mut west, mut east) = (u64::MAX, u64::MAX, u64::MAX);
                    for v1 in v0..depth {
                        bits &= strip[v1];
                        if bits & !north == 0 {
                            break;
                        }
                        west &= west_row[v1];
                        east &= east_row[v1];
                        let south = strip.get(v1 + 1).copied().unwrap_or(0);
                        let sides = [north, south, west, east].map(|side| ends_of_runs_leaving(bits, side));
                        for end in ones(sides[0] & sides[1] & sides[2] & sides[3]) {
                            let length = (bits << (64 - end)).leading_ones() as usize;
                            visit(Region {
                                origin: self.in_grid_axes([u0, v0, end - length]),
                                shape: Shape(self.in_grid_axes([u1 + 1 - u0, v1 + 1 - v0, length])),
                            });
                        }
                    }
                }
            }
        }
    }
}

/// Shifts that take an extent of 1 to `extent`, at most doubling it each time.
fn doubling_steps(extent: usize) -> impl Iterator<Item = usize> {
    let mut reached = 1;
    std::iter::from_fn(move || {
        let step = reached.min(extent - reached);
        reached += step;
        (step > 0).then_some(step)
    })
}

/// Marks the bit just above each run of ones that `neighbour` does not cover. Adding any of a run's own bits to
/// it carries out of its top.
fn ends_of_runs_leaving(bits: u64, neighbour: u64) -> u64 {
    (bits + (bits & !neighbour)) & !bits
}

/// The size of the largest free box that would be left, for any box that is taken.
///
/// Two boxes are disjoint exactly when a plane across some axis parts them, so what is left is the largest box
/// on the far side of one of the taken box's six faces.
pub struct Leftovers {
    /// By axis and plane: the most hosts in a free box wholly below the plane, and wholly above it.
    below: [Vec<usize>; 3],
    above: [Vec<usize>; 3],
}

impl Leftovers {
    pub fn new(bounds: Shape, free: &HostGrid) -> Self {
        let planes = || each_axis(|axis| vec![0; bounds.0[axis] + 1]);
        let (mut below, mut above) = (planes(), planes());
        free.for_each_maximal(|Region { origin, shape }| {
            for axis in 0..3 {
                let (start, length) = (origin[axis], shape.0[axis]);
                let area = shape.0[(axis + 1) % 3] * shape.0[(axis + 2) % 3];
                let lower_parts = below[axis][start + 1..=start + length].iter_mut();
                let upper_parts = above[axis][start..start + length].iter_mut().rev();
                for ((lower, upper), layers) in lower_parts.zip(upper_parts).zip(1..) {
                    *lower = (*lower).max(area * layers);
                    *upper = (*upper).max(area * layers);
                }
            }
        });
        for axis in 0..3 {
            carry_maximum(below[axis].iter_mut());
            carry_maximum(above[axis].iter_mut().rev());
        }
        Self { below, above }
    }

    pub fn largest_without(&self, Region { origin, shape }: Region) -> usize {
        let beyond = |axis: usize| self.below[axis][origin[axis]].max(self.above[axis][origin[axis] + shape.0[axis]]);
        beyond(0).max(beyond(1)).max(beyond(2))
    }
}

/// Raises each value to the largest of those before it.
fn carry_maximum<'a>(values: impl Iterator<Item = &'a mut usize>) {
    let mut most = 0;
    for value in values {
        most = most.max(*value);
        *value = most;
    }
}
