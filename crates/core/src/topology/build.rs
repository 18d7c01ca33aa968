//! Checks a [`Layout`] and indexes it. A library's report is not trusted to be consistent.

use std::collections::{BTreeMap, HashMap};

use itertools::Itertools;
use tpud_api::error::{Error, Result, error};

use super::{
    Chip, Core, CoreType, Device, Devices, Generation, Host, Layout, LocalDevice, Position, Shape, Topology, each_axis,
};

fn inconsistent(what: impl std::fmt::Display) -> Error {
    error!(INTERNAL, "the library reports an inconsistent topology: {what}")
}

impl Topology {
    pub fn new(mut layout: Layout) -> Result<Self> {
        let tensor_cores = layout.cores.entry(CoreType::TensorCore).or_default().clone();
        let (chip_bounds, host_bounds) = bounds(&layout, &tensor_cores)?;
        if !host_bounds.contains(layout.local_host) {
            return Err(inconsistent("this host lies outside the slice"));
        }
        let hosts = number_hosts(&mut layout, host_bounds)?;
        let local_host_id = layout.host_ids[host_bounds.rank(layout.local_host)];
        let generation = Generation::from_kind(&layout.kind).or(layout.version.and_then(Generation::from_version));

        let mut topology = Self {
            kind: layout.kind,
            generation,
            version: layout.version.or(generation.and_then(|generation| generation.facts().version)),
            flat: layout.flat,
            chip_bounds,
            host_shape: layout.host_shape,
            host_bounds,
            local_host_id,
            assumed: layout.assumed,
            unusable: (layout.local_devices.iter())
                .filter_map(|device| Some((device.id, device.unusable.clone()?)))
                .collect(),
            chips: Vec::new(),
            chip_ids_by_slot: vec![0; chip_bounds.volume()],
            hosts,
            host_ids_by_rank: layout.host_ids,
            devices: BTreeMap::new(),
        };
        topology.number_chips();
        let chips_by_device: HashMap<i32, Position> = tensor_cores.iter().map(|core| (core.id, core.chip)).collect();
        topology.follow_driver(&chips_by_device, &layout.local_devices, Some(local_host_id))?;
        for devices in &layout.other_hosts {
            topology.follow_driver(&chips_by_device, devices, None)?;
        }
        for chip in &topology.chips {
            topology.chip_ids_by_slot[chip.slot] = chip.id;
        }
        for (core_type, cores) in layout.cores {
            let mut ordinals = HashMap::new();
            if core_type == CoreType::TensorCore {
                for devices in layout.other_hosts.iter().chain([&layout.local_devices]) {
                    ordinals.extend(devices.iter().map(|device| device.id).zip(0..));
                }
            }
            let devices = topology.index_devices(cores, &ordinals)?;
            topology.devices.insert(core_type, devices);
        }
        Ok(topology)
    }

    fn number_chips(&mut self) {
        let tile = self.host_shape;
        for (id, position) in self.chip_bounds.positions().enumerate() {
            let host_rank = self.host_bounds.rank(each_axis(|axis| position[axis] / tile.0[axis]));
            let index = tile.rank(each_axis(|axis| position[axis] % tile.0[axis]));
            let slot = host_rank * tile.volume() + index;
            let host_id = self.host_ids_by_rank[host_rank];
            self.chips.push(Chip { id, slot, host_id, index, position });
        }
    }

    /// Only a host's own driver can say how it numbers its chips. `host_id` is the host, if that is known beforehand.
    fn follow_driver(
        &mut self,
        chips_by_device: &HashMap<i32, Position>,
        devices: &[LocalDevice],
        mut host_id: Option<usize>,
    ) -> Result<()> {
        let mut chip_ids = Vec::new();
        // The sort is stable, so ordinals break ties.
        for device in devices.iter().sorted_by_key(|device| device.hardware_id) {
            let misplaced = || inconsistent(format!("local device {} is not on this host", device.id));
            let chip = chips_by_device.get(&device.id).and_then(|&at| self.chip_at(at)).ok_or_else(misplaced)?;
            if chip.host_id != *host_id.get_or_insert(chip.host_id) {
                return Err(misplaced());
            }
            chip_ids.push(chip.id);
        }
        let expected = chips_by_device.len() / self.hosts.len();
        if !devices.is_empty() && devices.iter().unique_by(|device| device.id).count() != expected {
            return Err(inconsistent(format!("this host has {} devices, not {expected}", devices.len())));
        }
        for (index, id) in chip_ids.into_iter().unique().enumerate() {
            let chip = &mut self.chips[id];
            chip.index = index;
            chip.slot = self.hosts[chip.host_id].slots.start + index;
        }
        Ok(())
    }

    fn index_devices(&self, mut cores: Vec<Core>, ordinals: &HashMap<i32, usize>) -> Result<Devices> {
        let per_chip = cores.len().checked_div(self.chips.len()).unwrap_or(0);
        let per_host = per_chip * self.chips_per_host();
        cores.sort_unstable_by_key(|core| core.id);
        if let Some((twin, _)) = cores.iter().tuple_windows().find(|(a, b)| a.id == b.id) {
            return Err(inconsistent(format!("two devices have the id {}", twin.id)));
        }

        let mut taken = vec![false; per_chip * self.chips.len()];
        let mut next_ordinal = vec![0; self.hosts.len()];
        let mut devices = Devices { by_id: Vec::new(), by_host: vec![0; taken.len()], per_chip, per_host };
        for (core, place) in cores.iter().zip(0..) {
            let misplaced =
                || inconsistent(format!("device {} is core {} of chip {:?}", core.id, core.index, core.chip));
            let chip = self.chip_at(core.chip).ok_or_else(misplaced)?;
            if core.index >= per_chip || taken[chip.id * per_chip + core.index] {
                return Err(misplaced());
            }
            taken[chip.id * per_chip + core.index] = true;
            let ordinal = ordinals.get(&core.id).copied().unwrap_or(next_ordinal[chip.host_id]);
            next_ordinal[chip.host_id] += 1;
            devices.by_host[chip.host_id * per_host + ordinal] = place;
            devices.by_id.push(Device { id: core.id, chip_id: chip.id, core_index: core.index, ordinal });
        }
        Ok(devices)
    }
}

/// The slice's size in chips and in hosts.
fn bounds(layout: &Layout, tensor_cores: &[Core]) -> Result<(Shape, Shape)> {
    if layout.flat {
        return Ok((layout.host_shape, Shape::UNIT));
    }
    let chip_bounds = Shape::enclosing(tensor_cores.iter().map(|core| core.chip));
    let volume = chip_bounds.0.into_iter().try_fold(1, usize::checked_mul);
    if volume.is_none_or(|chips| chips == 0 || !tensor_cores.len().is_multiple_of(chips)) {
        return Err(inconsistent(format!("{} devices do not fill {chip_bounds} chips", tensor_cores.len())));
    }
    let host_bounds = (chip_bounds.divided_by(layout.host_shape))
        .ok_or_else(|| inconsistent(format!("hosts of {} do not tile {chip_bounds}", layout.host_shape)))?;
    if ![1, 2, 4, 8].contains(&layout.host_shape.volume()) {
        return Err(inconsistent(format!("a host has {} chips, not 1, 2, 4 or 8", layout.host_shape.volume())));
    }
    Ok((chip_bounds, host_bounds))
}

fn number_hosts(layout: &mut Layout, host_bounds: Shape) -> Result<Vec<Host>> {
    let count = host_bounds.volume();
    if layout.host_ids.is_empty() {
        layout.host_ids = (0..count).collect();
    }
    if !layout.host_ids.iter().copied().sorted().eq(0..count) {
        return Err(inconsistent(format!("its {count} hosts are not numbered 0 to {}", count - 1)));
    }
    let per_host = layout.host_shape.volume();
    let hosts = (host_bounds.positions().zip(&layout.host_ids).enumerate()).map(|(rank, (position, &id))| Host {
        id,
        position,
        slots: rank * per_host..(rank + 1) * per_host,
    });
    Ok(hosts.sorted_by_key(|host| host.id).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::topology::{Slice, simulated};

    fn ids_by_host(slice: &str) -> Vec<Vec<i32>> {
        let topology = simulated(slice);
        let on_host = |host: &Host| topology.tensor_cores().on_host(host.id).map(|device| device.id).collect();
        topology.hosts().iter().map(on_host).collect()
    }

    #[test]
    fn ids_match_listings_from_real_machines() {
        assert_eq!(ids_by_host("v3-8"), [[0, 1, 2, 3, 4, 5, 6, 7]]);
        assert_eq!(ids_by_host("v2-32")[1..3], [[4, 5, 6, 7, 12, 13, 14, 15], [16, 17, 18, 19, 24, 25, 26, 27]]);
        assert_eq!(ids_by_host("v4-32")[3], [12, 13, 14, 15]);
        assert_eq!(ids_by_host("v5e-8"), [[0, 1, 2, 3, 4, 5, 6, 7]]);
        assert_eq!(ids_by_host("v6e-16"), [[0, 1, 4, 5], [2, 3, 6, 7], [8, 9, 12, 13], [10, 11, 14, 15]]);
        assert_eq!(ids_by_host("v4-128")[15], [58, 59, 62, 63]);
        assert_eq!(ids_by_host("tpu7x-16")[1], [8, 9, 10, 11, 12, 13, 14, 15]);
    }

    fn v4_16() -> Layout {
        "v4-16".parse::<Slice>().unwrap().layout(1)
    }

    fn local(id: i32, hardware_id: i32) -> LocalDevice {
        LocalDevice { id, hardware_id: Some(hardware_id), unusable: None }
    }

    #[test]
    fn chip_index_follows_the_driver_and_not_the_position() {
        let local_devices = vec![local(4, 6), local(5, 0), local(6, 4), local(7, 2)];
        let topology = Topology::new(Layout { local_devices, ..v4_16() }).unwrap();
        assert_eq!(topology.chips()[4..].iter().map(|chip| chip.index).collect_vec(), [3, 0, 2, 1]);
        assert_eq!(topology.chip_in(4).id, 5);
    }

    #[test]
    fn an_inconsistent_report_is_refused() {
        let refusal = |spoil: fn(&mut Layout, &mut Vec<Core>)| {
            let mut layout = v4_16();
            let mut cores = layout.cores[&CoreType::TensorCore].clone();
            spoil(&mut layout, &mut cores);
            layout.cores.insert(CoreType::TensorCore, cores);
            Topology::new(layout).unwrap_err().message
        };
        assert!(refusal(|_, cores| _ = cores.remove(2)).contains("7 devices do not fill 2x2x2"));
        assert!(refusal(|_, cores| cores[1].id = 0).contains("two devices have the id 0"));
        assert!(refusal(|_, cores| cores[1].chip = [0; 3]).contains("device 1 is core 0 of chip [0, 0, 0]"));
        assert!(refusal(|_, cores| cores[1].chip = [1 << 30; 3]).contains("do not fill"));
        assert!(refusal(|layout, _| layout.host_ids = vec![1, 1]).contains("not numbered 0 to 1"));
        assert!(refusal(|layout, _| layout.local_devices = vec![local(0, 0)]).contains("not on this host"));
        assert!(refusal(|layout, _| layout.local_devices = vec![local(4, 0)]).contains("1 devices, not 4"));
    }
}
