//! Keeps each chip's index tied to its PCI address, so that leases and cordons stay with their chips.
//!
//! The driver numbers the chips that it finds, and so gives a chip another number once an earlier one has gone.

use anyhow::{Context, ensure};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use tpud_core::topology::LocalDevice;

use super::assumed::host_shape;
use crate::{
    host::pci::{Board, Numbering},
    store::Folder,
};

const FORMAT_VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored {
    format: u32,
    addresses: Numbering,
}

/// `is_in_slice` because then a lease or cordon that is stored elsewhere may name a chip.
pub fn keep(board: &mut Board, folder: &mut Folder, is_in_slice: bool) -> anyhow::Result<()> {
    let earlier = read(folder).context("cannot use the stored addresses of the chips")?;
    let is_relied_on = is_in_slice || folder.may_name_chips();
    let found = board.numbering().iter().flatten().count();
    let expected = host_shape(board.chip_count()).volume();
    let is_same_kind_of_host = host_shape(earlier.len()).volume() == expected;
    if found > 0 && is_same_kind_of_host && (is_relied_on || found < expected) {
        board.keep_numbering(earlier.clone());
    }
    if *board.numbering() != earlier && found > 0 {
        let stored = Stored { format: FORMAT_VERSION, addresses: board.numbering().clone() };
        // A full disk must not keep the daemon from serving the leases that it has.
        if let Err(error) = folder.keep_chip_addresses(&serde_json::to_vec(&stored)?) {
            tracing::error!(%error, "cannot keep the chips' addresses");
        }
    }
    Ok(())
}

fn read(folder: &Folder) -> anyhow::Result<Numbering> {
    let Some(bytes) = folder.chip_addresses()? else { return Ok(Vec::new()) };
    let stored: Stored = serde_json::from_slice(&bytes)?;
    ensure!(stored.format <= FORMAT_VERSION, "it has format {}, from a newer tpud. Upgrade tpud", stored.format);
    Ok(stored.addresses)
}

/// A library orders devices as the driver does. This puts them in the order of their chips' indices.
pub fn reorder(board: &Board, devices: &mut [LocalDevice]) {
    let by_driver = (0..board.chip_count()).sorted_by_key(|&index| board.driver_index(index)).collect_vec();
    let is_whole = by_driver.iter().all(|&index| board.driver_index(index).is_some());
    let per_chip = devices.len() / by_driver.len();
    if by_driver.is_sorted() || !is_whole || per_chip * by_driver.len() != devices.len() {
        return;
    }
    for (place, device) in devices.iter_mut().sorted_by_key(|device| device.hardware_id).enumerate() {
        let renumbered = by_driver[place / per_chip] * per_chip + place % per_chip;
        if let Some(hardware_id) = &mut device.hardware_id {
            *hardware_id = renumbered as i32;
        }
    }
}
