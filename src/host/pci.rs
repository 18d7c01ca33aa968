//! Finds TPU chips on the PCI bus, without opening one.

use std::{
    fs,
    path::{Path, PathBuf},
};

use itertools::Itertools;
use tpud_core::topology::Generation;

use super::node::{Driver, Node};

/// The VM's network card and disk have this vendor too.
const GOOGLE: u16 = 0x1ae0;

/// The TPU chips of this host.
#[derive(Debug)]
pub struct Board {
    /// `None` for chips newer than this program.
    pub generation: Option<Generation>,
    /// Those that are on the bus.
    chips: Vec<Chip>,
    /// The address of the chip that has each index. It is empty if the driver does not tie its nodes to addresses.
    numbering: Numbering,
    sysroot: PathBuf,
}

pub type Numbering = Vec<Option<String>>;

#[derive(Debug)]
struct Chip {
    /// Without the function's number.
    address: String,
    functions: Vec<Function>,
    driver_index: Option<usize>,
}

#[derive(Debug)]
struct Function {
    folder: PathBuf,
    generation: Option<Generation>,
    iommu_group: Option<u32>,
    /// N in `/dev/accelN`.
    accel: Option<usize>,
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
        let accel = folder.join("accel").read_dir().into_iter().flatten().flatten().next();
        let accel = accel.and_then(|entry| entry.file_name().to_str()?.strip_prefix("accel")?.parse().ok());
        Some(Self { folder, generation, iommu_group, accel })
    }

    /// A TPU7x chip has two functions, whose addresses differ only after the dot.
    fn chip_address(&self) -> String {
        self.folder.file_stem().unwrap_or_default().to_string_lossy().into_owned()
    }
}

impl Board {
    pub fn find(sysroot: &Path) -> Option<Self> {
        let entries = sysroot.join("sys/bus/pci/devices").read_dir().ok()?;
        let functions = entries.flatten().map(|entry| entry.path()).sorted().filter_map(Function::if_tpu);
        let by_address = functions.chunk_by(Function::chip_address);
        let chip = |(address, functions)| Chip { address, functions: Vec::from_iter(functions), driver_index: None };
        let mut chips = by_address.into_iter().map(chip).collect_vec();
        chips.sort_by_key(|chip| chip.functions[0].iommu_group.unwrap_or(u32::MAX));

        let generation = chips.first()?.functions[0].generation;
        let mut board = Self { generation, chips, numbering: Vec::new(), sysroot: sysroot.to_owned() };
        let is_vfio = board.driver() == Driver::Vfio;
        for (place, chip) in board.chips.iter_mut().enumerate() {
            chip.driver_index = if is_vfio { Some(place) } else { chip.functions[0].accel };
        }
        board.keep_numbering(Vec::new());
        Some(board)
    }

    /// Gives each chip the index that it had before. One that is new gets the driver's, or else the first that is free.
    pub fn keep_numbering(&mut self, mut numbering: Numbering) {
        let is_here = |address: &Option<String>| self.chips.iter().any(|chip| Some(&chip.address) == address.as_ref());
        for chip in &self.chips {
            let is_new = !numbering.iter().flatten().contains(&chip.address);
            let Some(driver_index) = chip.driver_index.filter(|_| is_new) else { continue };
            let mut choices = [driver_index].into_iter().chain(0..);
            let index = choices.find(|&index| !numbering.get(index).is_some_and(is_here)).expect("there is no last");
            numbering.resize(numbering.len().max(index + 1), None);
            numbering[index] = Some(chip.address.clone());
        }
        self.numbering = numbering;
    }

    pub fn numbering(&self) -> &Numbering {
        &self.numbering
    }

    /// Counts those that are known to be missing.
    pub fn chip_count(&self) -> usize {
        self.chips.len().max(self.numbering.len())
    }

    /// Their folders in sysfs.
    pub fn functions(&self) -> impl Iterator<Item = &Path> {
        self.chips.iter().flat_map(|chip| &chip.functions).map(|function| function.folder.as_path())
    }

    pub fn driver(&self) -> Driver {
        match self.generation {
            Some(Generation::V2 | Generation::V3 | Generation::V4) => Driver::Accel,
            _ => Driver::Vfio,
        }
    }

    fn chip(&self, index: usize) -> Result<&Chip, String> {
        let Some(Some(address)) = self.numbering.get(index) else {
            return Err(format!("missing: the PCI bus has {} chips", self.chips.len()));
        };
        let found = self.chips.iter().find(|chip| chip.address == *address);
        found.ok_or_else(|| format!("missing: {address} has left the PCI bus"))
    }

    /// The number by which the driver now knows the chip with this index.
    pub fn driver_index(&self, index: usize) -> Option<usize> {
        if self.numbering.is_empty() { Some(index) } else { self.chip(index).ok()?.driver_index }
    }

    /// A node's path as the host knows it.
    pub fn host_path(&self, node: &Node) -> PathBuf {
        Path::new("/").join(node.path.strip_prefix(&self.sysroot).unwrap_or(&node.path))
    }

    /// The device nodes of the chip with this index, or why it has none.
    pub fn nodes(&self, index: usize) -> Result<Vec<Node>, String> {
        let driver = self.driver();
        let dev = self.sysroot.join("dev");
        if driver == Driver::Accel {
            let Some(number) = self.driver_index(index) else {
                return Err(format!("missing: no driver has taken {}", self.chip(index)?.address));
            };
            let owned_flag = Some(self.sysroot.join(format!("sys/class/accel/accel{number}/is_device_owned")));
            return Ok(vec![Node { path: dev.join(format!("accel{number}")), driver, owned_flag }]);
        }
        let node = |function: &Function| match function.iommu_group {
            Some(group) => Ok(Node { path: dev.join(format!("vfio/{group}")), driver, owned_flag: None }),
            None => Err(format!("{} is in no IOMMU group", function.folder.display())),
        };
        self.chip(index)?.functions.iter().map(node).dedup().collect()
    }
}
