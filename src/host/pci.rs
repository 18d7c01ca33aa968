//! Finds TPU chips on the PCI bus, without opening one.

use std::{
    fs,
    path::{Path, PathBuf},
};

use itertools::Itertools;

use super::node::{Driver, Node};
use crate::topology::Generation;

/// The VM's network card and disk have this vendor too.
const GOOGLE: u16 = 0x1ae0;

/// The TPU chips of this host.
#[derive(Debug)]
pub struct Board {
    /// `None` for chips newer than this program.
    pub generation: Option<Generation>,
    /// In the order of the driver's indices.
    chips: Vec<Vec<Function>>,
    dev: PathBuf,
}

#[derive(Debug)]
struct Function {
    folder: PathBuf,
    generation: Option<Generation>,
    iommu_group: Option<u32>,
}

impl Function {
    fn if_tpu(folder: PathBuf) -> Option<Self> {
        let id = |name: &str| {
            u16::from_str_radix(fs::read_to_string(folder.join(name)).ok()?.trim().trim_start_matches("0x"), 16).ok()
        };
        let generation = match (id("vendor")?, id("device")?) {
            (GOOGLE, 0x0027) if id("subsystem_device") == Some(0x004e) => Some(Generation::V2),
            (GOOGLE, 0x0027) => Some(Generation::V3),
            (GOOGLE, 0x005e) => Some(Generation::V4),
            (GOOGLE, 0x0063) => Some(Generation::V5e),
            (GOOGLE, 0x0062) => Some(Generation::V5p),
            (GOOGLE, 0x006f) => Some(Generation::V6e),
            (GOOGLE, 0x0076) => Some(Generation::Tpu7x),
            (GOOGLE, 0x0056 | 0x007c | 0x0083) => None,
            _ => return None,
        };
        let group = fs::read_link(folder.join("iommu_group")).ok();
        let iommu_group = group.and_then(|group| group.file_name()?.to_str()?.parse().ok());
        Some(Self { folder, generation, iommu_group })
    }
}

impl Board {
    pub fn find(sysroot: &Path) -> Option<Self> {
        let entries = sysroot.join("sys/bus/pci/devices").read_dir().ok()?;
        let functions = entries.flatten().map(|entry| entry.path()).sorted().filter_map(Function::if_tpu);
        // A TPU7x chip has two functions, whose addresses differ only after the dot.
        let by_address = functions.chunk_by(|function| function.folder.with_extension(""));
        let mut chips = by_address.into_iter().map(|(_, chip)| chip.collect_vec()).collect_vec();
        chips.sort_by_key(|chip| chip[0].iommu_group.unwrap_or(u32::MAX));
        Some(Self { generation: chips.first()?[0].generation, chips, dev: sysroot.join("dev") })
    }

    pub fn chip_count(&self) -> usize {
        self.chips.len()
    }

    /// Their folders in sysfs.
    pub fn functions(&self) -> impl Iterator<Item = &Path> {
        self.chips.iter().flatten().map(|function| function.folder.as_path())
    }

    pub fn driver(&self) -> Driver {
        match self.generation {
            Some(Generation::V2 | Generation::V3 | Generation::V4) => Driver::Accel,
            _ => Driver::Vfio,
        }
    }

    /// The device nodes of the chip with this index, or why it has none.
    pub fn nodes(&self, index: usize) -> Result<Vec<Node>, String> {
        let driver = self.driver();
        if driver == Driver::Accel {
            return Ok(vec![Node { path: self.dev.join(format!("accel{index}")), driver }]);
        }
        let chip =
            self.chips.get(index).ok_or_else(|| format!("missing: the PCI bus has {} chips", self.chips.len()))?;
        let node = |function: &Function| match function.iommu_group {
            Some(group) => Ok(Node { path: self.dev.join(format!("vfio/{group}")), driver }),
            None => Err(format!("{} is in no IOMMU group", function.folder.display())),
        };
        chip.iter().map(node).dedup().collect()
    }
}
