//! Published facts about each TPU generation.

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::Shape;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Generation {
    V2,
    V3,
    V4,
    V5e,
    V5p,
    V6e,
    Tpu7x,
}

pub struct Facts {
    pub name: &'static str,
    /// Spellings of an accelerator type's prefix; the first is Google's.
    pub prefixes: &'static [&'static str],
    /// What libtpu calls the hardware; the first is the usual one.
    pub kinds: &'static [&'static str],
    /// N in `prefix-N` counts tensor cores.
    pub tensor_cores_per_chip: usize,
    pub devices_per_chip: usize,
    /// `None` where we know of no published count.
    pub sparse_cores_per_chip: Option<usize>,
    pub memory_gib_per_chip: i64,
    /// TensorFlow's `TpuVersionEnum`, which stops at v5.
    pub version: Option<i32>,
}

impl Generation {
    pub const ALL: [Self; 7] = [Self::V2, Self::V3, Self::V4, Self::V5e, Self::V5p, Self::V6e, Self::Tpu7x];

    #[rustfmt::skip]
    pub fn facts(self) -> Facts {
        let (name, prefixes, kinds, cores, devices, sparse, gib, version): (_, &[_], &[_], _, _, _, _, _) = match self {
            Self::V2    => ("v2",    &["v2"],               &["TPU v2"],                 2, 2, None,    16,  Some(1)),
            Self::V3    => ("v3",    &["v3"],               &["TPU v3"],                 2, 2, None,    32,  Some(2)),
            Self::V4    => ("v4",    &["v4"],               &["TPU v4"],                 2, 1, Some(4), 32,  Some(3)),
            Self::V5e   => ("v5e",   &["v5litepod", "v5e", "v5lite"], &["TPU v5 lite", "TPU v5e"], 1, 1, Some(0), 16,  Some(4)),
            Self::V5p   => ("v5p",   &["v5p"],              &["TPU v5", "TPU v5p"],      2, 1, Some(4), 95,  Some(4)),
            Self::V6e   => ("v6e",   &["v6e"],              &["TPU v6 lite", "TPU v6e"], 1, 1, Some(2), 32,  None),
            Self::Tpu7x => ("tpu7x", &["tpu7x", "v7x"],     &["TPU7x"],                  2, 2, Some(4), 192, None),
        };
        Facts {
            name, prefixes, kinds, version,
            tensor_cores_per_chip: cores,
            devices_per_chip: devices,
            sparse_cores_per_chip: sparse,
            memory_gib_per_chip: gib,
        }
    }

    pub fn from_kind(kind: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|generation| generation.facts().kinds.contains(&kind))
    }

    /// `None` for version 4, which is both v5e and v5p.
    pub fn from_version(version: i32) -> Option<Self> {
        Self::ALL.into_iter().filter(|generation| generation.facts().version == Some(version)).exactly_one().ok()
    }

    pub fn dimensions(self) -> usize {
        if matches!(self, Self::V4 | Self::V5p | Self::Tpu7x) { 3 } else { 2 }
    }

    /// A slice's shape as Google writes it: without its last side, in a two-dimensional generation.
    pub fn spell(self, slice: Shape) -> String {
        slice.0[..self.dimensions()].iter().join("x")
    }

    pub fn type_name(self, chips: usize) -> String {
        let facts = self.facts();
        format!("{}-{}", facts.prefixes[0], chips * facts.tensor_cores_per_chip)
    }

    /// Which axes of a slice close into a ring; `None` where sources are silent or disagree.
    pub fn wraparound(self, slice: Shape) -> Option<[bool; 3]> {
        match self {
            Self::V4 | Self::V5p | Self::Tpu7x => Some([slice.0.iter().all(|&side| side >= 4); 3]),
            Self::V5e | Self::V6e => Some(slice.0.map(|side| side == 16)),
            Self::V3 if slice == Shape([32, 32, 1]) => Some([true, true, false]),
            Self::V2 | Self::V3 => None,
        }
    }

    /// The value of GKE's `gke-tpu-accelerator` node label. GKE has no v2.
    pub fn gke_accelerator(self, hosts: usize, is_lite_device: bool) -> Option<&'static str> {
        match self {
            Self::V2 => None,
            Self::V3 if hosts == 1 => Some("tpu-v3-device"),
            Self::V3 => Some("tpu-v3-slice"),
            Self::V4 => Some("tpu-v4-podslice"),
            Self::V5e if is_lite_device && hosts == 1 => Some("tpu-v5-lite-device"),
            Self::V5e => Some("tpu-v5-lite-podslice"),
            Self::V5p => Some("tpu-v5p-slice"),
            Self::V6e => Some("tpu-v6e-slice"),
            Self::Tpu7x => Some("tpu7x"),
        }
    }
}
