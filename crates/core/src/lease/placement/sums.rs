//! Sums a value over any box of hosts in constant time.

use super::host_grid::Region;
use crate::topology::{Position, Shape};

/// A summed-volume table.
pub struct Sums {
    bounds: Shape,
    /// One larger than `bounds` on each axis: the sum over everything below a corner.
    corners: Shape,
    totals: Vec<u64>,
}

impl Sums {
    /// `value` is asked by rank.
    pub fn new(bounds: Shape, value: impl Fn(usize) -> u64) -> Self {
        let corners = Shape(bounds.0.map(|side| side + 1));
        let mut totals = vec![0; corners.volume()];
        let row = corners.0[0];
        let plane = row * corners.0[1];
        for z in 0..bounds.0[2] {
            for y in 0..bounds.0[1] {
                let first_rank = bounds.rank([0, y, z]);
                let first_corner = corners.rank([1, y + 1, z + 1]);
                let mut along_row = 0;
                for x in 0..bounds.0[0] {
                    let at = first_corner + x;
                    along_row += value(first_rank + x);
                    totals[at] = along_row + totals[at - row] + totals[at - plane] - totals[at - row - plane];
                }
            }
        }
        Self { bounds, corners, totals }
    }

    fn between(&self, [x0, y0, z0]: Position, [x1, y1, z1]: Position) -> u64 {
        let at = |x, y, z| self.totals[self.corners.rank([x, y, z])];
        let layer = |z| at(x1, y1, z) + at(x0, y0, z) - at(x0, y1, z) - at(x1, y0, z);
        layer(z1) - layer(z0)
    }

    pub fn inside(&self, region: Region) -> u64 {
        self.between(region.origin, far_corner(region))
    }

    /// The sum over the region, three times, and over the hosts that touch its faces. For regions of equal content
    /// this orders them by what touches them.
    pub fn inside_and_touching(&self, region: Region) -> u64 {
        let grown_along = |axis: usize| {
            let (mut low, mut high) = (region.origin, far_corner(region));
            low[axis] = low[axis].saturating_sub(1);
            high[axis] = self.bounds.0[axis].min(high[axis] + 1);
            self.between(low, high)
        };
        grown_along(0) + grown_along(1) + grown_along(2)
    }
}

fn far_corner(Region { origin: [x, y, z], shape: Shape([width, depth, height]) }: Region) -> Position {
    [x + width, y + depth, z + height]
}
