//! What a request asks for, and whether a job could ever use it here.

use std::fmt;

use itertools::{Itertools, iproduct};
use tpud_api::error::{Error, Result, error, fail};

use super::{Grid, Place};
use crate::{
    text,
    topology::{Shape, Slot},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Size {
    Count(usize),
    /// In any orientation.
    Shape(Shape),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Demand {
    Exactly(Place),
    /// `host` is a rank by position.
    Any {
        size: Size,
        host: Option<usize>,
    },
}

impl Demand {
    pub fn chip_count(&self) -> usize {
        match self {
            Self::Exactly(place) => place.len(),
            Self::Any { size: Size::Count(count), .. } => *count,
            Self::Any { size: Size::Shape(shape), .. } => shape.volume(),
        }
    }
}

impl fmt::Display for Demand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exactly(place) => f.write_str(&text::count(place.len(), "named chip")),
            Self::Any { size: Size::Count(count), .. } => f.write_str(&text::count(*count, "chip")),
            Self::Any { size: Size::Shape(shape), .. } => write!(f, "{shape} chips"),
        }
    }
}

impl Grid {
    /// Refuses a demand that could not be met on an empty slice, naming what would work.
    pub fn check(&self, demand: &Demand) -> Result<()> {
        let chips = self.chip_count();
        if chips == 0 {
            fail!(NOT_FOUND, "this platform has no devices to lease");
        }
        match *demand {
            Demand::Exactly(_) | Demand::Any { host: None, .. } if self.lacks_positions_for(demand) => fail!(
                FAILED_PRECONDITION,
                "which hosts are neighbours has not been measured; ask for one host or all {chips} chips, or have an \
                 admin run `tpud probe` while the slice is idle"
            ),
            Demand::Exactly(ref place) => self.check_place(place),
            Demand::Any { size, .. } if self.flat => match size {
                Size::Shape(shape) if shape.sorted().0[1] > 1 => {
                    fail!(
                        INVALID_ARGUMENT,
                        "this platform has no coordinates, so no {shape}; ask for a number of chips"
                    )
                }
                _ if (1..=chips).contains(&demand.chip_count()) => Ok(()),
                _ => fail!(INVALID_ARGUMENT, "cannot lease {demand} here; ask for 1 to {chips}"),
            },
            Demand::Any { size, host } => {
                let on_one_host = |width: usize| match size {
                    Size::Count(count) => count == width,
                    Size::Shape(shape) => shape.sorted() == self.group_shape(width).sorted(),
                };
                let spans_hosts = || host.is_none() && demand.chip_count() > self.per_host();
                if self.group_widths().any(on_one_host) || (spans_hosts() && !self.host_boxes(size).is_empty()) {
                    return Ok(());
                }
                Err(self.refuse_size(demand, size, host.is_none() && self.hosts.volume() > 1))
            }
        }
    }

    fn refuse_size(&self, demand: &Demand, size: Size, may_span: bool) -> Error {
        let mut boxes =
            self.hosts.positions().skip(1).map(|far| Shape(far.map(|n| n + 1)).times(self.host_shape)).collect_vec();
        let wanted = demand.chip_count();
        boxes.sort_by_key(|shape| (shape.volume().abs_diff(wanted), shape.side_sum(), *shape));
        let nearest = boxes.into_iter().unique_by(|shape| shape.volume()).take(3).sorted_by_key(|shape| shape.volume());
        let (within, across) = match size {
            Size::Count(_) => (text::alternatives(self.group_widths()), text::alternatives(nearest.map(Shape::volume))),
            Size::Shape(_) => (
                text::alternatives(self.group_widths().map(|width| self.group_shape(width))),
                text::alternatives(nearest),
            ),
        };
        let whole = self.hosts.times(self.host_shape);
        if may_span {
            error!(
                INVALID_ARGUMENT,
                "a job cannot use {demand} of this {whole} slice; ask for {within} on one host, \
                 or a box of whole hosts such as {across}"
            )
        } else {
            error!(INVALID_ARGUMENT, "a job cannot use {demand} on one host here; ask for {within}")
        }
    }

    fn check_place(&self, place: &[Slot]) -> Result<()> {
        let per_host = self.per_host();
        let hosts = place.iter().map(|slot| slot / per_host).dedup().collect_vec();
        let usable = match hosts[..] {
            [] => false,
            _ if self.flat => true,
            [_] => {
                let width = place.len();
                width.is_power_of_two() && place[0].is_multiple_of(width) && place[width - 1] == place[0] + width - 1
            }
            _ => {
                let (_, around) = Shape::around(hosts.iter().map(|&rank| self.hosts.position(rank)));
                around.volume() * per_host == place.len()
            }
        };
        if usable {
            return Ok(());
        }
        let groups = (self.group_widths().skip(1))
            .flat_map(|width| (0..per_host).step_by(width).map(move |first| format!("{first}-{}", first + width - 1)));
        let indices = text::alternatives(["any one".to_owned()].into_iter().chain(groups));
        fail!(
            INVALID_ARGUMENT,
            "a job cannot use those chips together; on one host, name the chips with index {indices}; \
             across hosts, name every chip of a box of hosts"
        )
    }

    /// The numbers of chips that a job can use on one host.
    pub(super) fn group_widths(&self) -> impl DoubleEndedIterator<Item = usize> {
        [1, 2, 4, 8].into_iter().filter(|&width| width <= self.per_host())
    }

    pub(super) fn group_shape(&self, width: usize) -> Shape {
        match width {
            _ if width == self.per_host() => self.host_shape,
            4 => Shape([2, 2, 1]),
            _ => Shape([width, 1, 1]),
        }
    }

    /// The boxes of hosts that make up a size, in tiers of equally compact ones, most compact first.
    pub(super) fn host_boxes(&self, size: Size) -> Vec<Vec<Shape>> {
        let mut boxes = match size {
            Size::Shape(shape) => ([shape].into_iter().chain(shape.orientations()).unique())
                .filter_map(|turned| turned.divided_by(self.host_shape))
                .collect_vec(),
            Size::Count(count) if count.is_multiple_of(self.per_host()) => {
                let hosts = count / self.per_host();
                iproduct!(1..=hosts.min(self.hosts.0[0]), 1..=hosts.min(self.hosts.0[1]))
                    .filter(|(x, y)| hosts.is_multiple_of(x * y))
                    .map(|(x, y)| Shape([x, y, hosts / (x * y)]))
                    .collect()
            }
            Size::Count(_) => Vec::new(),
        };
        let spread = |hosts: &Shape| hosts.times(self.host_shape).side_sum();
        boxes.retain(|hosts| hosts.fits_in(self.hosts));
        boxes.sort_by_key(spread);
        boxes.chunk_by(|a, b| spread(a) == spread(b)).map(<[Shape]>::to_vec).collect()
    }
}
