//! Which way round each pair of chips lies. A library's own numbering does not say, so each way is tried.

use std::time::Duration;

use itertools::Itertools;
use tpud_core::{lease::Observation, topology::Shape};

use crate::{
    driver,
    host::{
        environment::{JobEnvironment, Peers, Split},
        pci::Board,
    },
    platform::Platform,
};

const SHAPES: [Shape; 2] = [Shape([1, 2, 1]), Shape([2, 1, 1])];

/// For chips 0 and 1, 2 and 3, and so on: the shape with which the library opens them, if any.
pub async fn measure(platform: &Platform, board: &Board, deadline: Duration) -> Vec<Option<Shape>> {
    let mut shapes = Vec::new();
    for (first, second) in platform.topology.local_host().slots.clone().tuples() {
        let mut found = None;
        // The pairs of a host mostly lie alike, and a failure may be slow.
        let likeliest = shapes.last().copied().flatten().unwrap_or(platform.reported_pair_shape());
        for shape in SHAPES.into_iter().sorted_by_key(|&shape| shape != likeliest) {
            let driver_index = |slot| board.driver_index(platform.topology.chip_in(slot).index);
            let seen =
                |slot| Observation { driver_index: driver_index(slot), pair_shape: Some(shape), ..Default::default() };
            let Ok(job) = JobEnvironment::new(platform, &[first, second], Split::PerHost, Peers::Untold, &seen) else {
                break;
            };
            if driver::survey(&platform.source, &job.shared, deadline).await.is_ok() {
                found = Some(shape);
                break;
            }
        }
        shapes.push(found);
    }
    shapes
}
