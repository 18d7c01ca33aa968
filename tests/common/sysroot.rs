//! What a TPU VM's `/sys` and `/dev` show of its chips, made up.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

const GOOGLE: u16 = 0x1ae0;

/// Puts chips below `root`, beside a network card and a disk. IOMMU groups run against the PCI addresses.
pub fn add_board(root: &Path, generation: &str, chips: usize) {
    let (device, subsystem, functions) = match generation {
        "v2" => (0x27, 0x4e, 1),
        "v3" => (0x27, 0x4f, 1),
        "v4" => (0x5e, 0, 1),
        "v5e" => (0x63, 0, 1),
        "v5p" => (0x62, 0, 1),
        "v6e" => (0x6f, 0, 1),
        "tpu7x" => (0x76, 0, 2),
        _ => (0x83, 0, 1),
    };
    add_pci_function(root, "0000:00:01.0", 0x42, 0);
    add_pci_function(root, "0000:00:02.0", 0x1f, 0);
    for (index, function) in itertools::iproduct!(0..chips, 0..functions) {
        let folder = add_pci_function(root, &format!("0000:00:{:02x}.{function}", 20 - index), device, subsystem);
        if ["v2", "v3", "v4"].contains(&generation) {
            write(&root.join(format!("dev/accel{index}")), "");
        } else {
            let group = 8 + index * functions + function;
            symlink(format!("../../../kernel/iommu_groups/{group}"), folder.join("iommu_group")).unwrap();
            write(&root.join(format!("dev/vfio/{group}")), "");
            write(&root.join("dev/vfio/vfio"), "");
        }
    }
}

/// Returns its folder.
fn add_pci_function(root: &Path, address: &str, device: u16, subsystem: u16) -> PathBuf {
    let folder = root.join("sys/bus/pci/devices").join(address);
    for (name, id) in [("vendor", GOOGLE), ("device", device), ("subsystem_device", subsystem)] {
        write(&folder.join(name), &format!("{id:#06x}\n"));
    }
    folder
}

/// Makes the folders above it too.
pub fn write(path: &Path, text: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}
