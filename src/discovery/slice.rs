//! The topology of a slice on etcd, which all its daemons must agree on.
//!
//! It is the published layout, with each worker put where a probe has found it. Until then, workers are taken to lie in
//! the order of their ids.

use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use tpud_core::topology::{CoreType, LAYOUT, Layout, LocalDevice, Shape, Slice};

use super::{Claimed, Discovery, TPU, assumed};
use crate::{
    backend::{self, Source, Survey},
    platform::{Members, Platform, Registry},
};

/// What one host's library has said.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct WorkerMeasurement {
    slice: Slice,
    worker_id: usize,
    place: Place,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Place {
    host_id: usize,
    /// The machine that was measured. A worker id can come to mean another.
    boot_id: String,
    /// By ordinal: each device's id and hardware id.
    devices: Vec<(i32, Option<i32>)>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct SliceMeasurement {
    slice: Slice,
    /// By worker id.
    places: Vec<Place>,
}

impl SliceMeasurement {
    /// From every worker's.
    pub fn new(workers: Vec<WorkerMeasurement>) -> Result<Self, String> {
        let slice =
            workers.iter().map(|it| it.slice).all_equal_value().map_err(|_| "the hosts see different slices")?;
        if !workers.iter().map(|it| it.place.host_id).sorted().eq(0..slice.host_bounds().volume()) {
            return Err("the hosts' positions do not make up the slice; are they all of the same one?".to_owned());
        }
        Ok(Self { slice, places: workers.into_iter().sorted_by_key(|it| it.worker_id).map(|it| it.place).collect() })
    }

    fn layout(&self, worker_id: usize) -> Layout {
        let devices = |place: &Place| {
            place.devices.iter().map(|&(id, hardware_id)| LocalDevice { id, hardware_id, unusable: None }).collect_vec()
        };
        let mut layout = self.slice.layout(self.places[worker_id].host_id);
        layout.cores.retain(|&core_type, _| core_type == CoreType::TensorCore);
        layout.other_hosts = self.places.iter().map(devices).collect();
        layout.local_devices = layout.other_hosts.remove(worker_id);
        layout
    }
}

impl Discovery {
    /// The slice as this host has been told of it, and its worker id.
    fn told_place(&self) -> anyhow::Result<(Slice, usize)> {
        match (&self.claimed, self.settings.simulate) {
            (Some(Claimed { board, told, .. }), _) => {
                let generation = board.generation.context("--etcd needs chips that this tpud knows; upgrade it")?;
                let (slice, worker_id) = assumed::described(generation, board.chip_count(), told)?;
                let is_placed = told.worker_id.is_some() || slice.host_bounds().volume() == 1;
                ensure!(is_placed, "--etcd needs this host's worker id; set TPU_WORKER_ID");
                Ok((slice, worker_id))
            }
            (None, Some(slice)) => {
                Ok((slice, self.settings.simulated_host.context("with --simulate, --etcd needs --host")?))
            }
            (None, None) => bail!("--etcd is for TPU slices, and there is no TPU on the PCI bus"),
        }
    }

    /// Whether this is the machine that was measured.
    pub fn is_still_as(&self, measured: &SliceMeasurement, boot_id: &str) -> bool {
        self.told_place().is_ok_and(|(_, worker)| measured.places.get(worker).is_some_and(|it| it.boot_id == boot_id))
    }

    pub fn member_platform(&self, measured: Option<&SliceMeasurement>) -> anyhow::Result<(Registry, Arc<Platform>)> {
        let (slice, worker_id) = self.told_place()?;
        let mut names = (0..slice.host_bounds().volume()).map(|id| format!("host-{id}")).collect_vec();
        let (source, survey) = if self.claimed.is_none() {
            let source = Source::Simulator { slice, host_id: worker_id };
            (source.clone(), backend::load(&source)?.survey()?)
        } else {
            let (library, own) = self.tpu_survey();
            let mut layout = measured.map_or_else(|| slice.layout(worker_id), |measured| measured.layout(worker_id));
            if measured.is_none() {
                layout.assumed.push(LAYOUT.to_owned());
            }
            for device in &mut layout.local_devices {
                device.unusable =
                    own.layout.local_devices.iter().find(|it| it.id == device.id).and_then(|it| it.unusable.clone());
            }
            for worker_id in 0..names.len() {
                names[measured.map_or(worker_id, |it| it.places[worker_id].host_id)] = format!("worker-{worker_id}");
            }
            (Source::Library(library), Survey { layout, ..own })
        };

        let platform = Platform::new(source, survey)?;
        let platform = Arc::new(Platform {
            members: Some(Members::new(names.into())),
            links: self.links(),
            is_lite_device: self.is_lite_device(),
            ..platform
        });
        let failures = self.measurement.lock().failures.clone();
        Ok((Registry { platforms: vec![platform.clone()], failures }, platform))
    }

    /// Returns only if every other host of the slice does the same meanwhile.
    pub async fn measure_worker(&self, boot_id: &str) -> Result<WorkerMeasurement, String> {
        let (told, worker_id) = self.told_place().map_err(|error| error.to_string())?;
        self.measure(TPU, self.settings.library_timeout).await?;
        let Layout { cores, host_shape, local_host, local_devices, .. } = self.tpu_survey().1.layout;
        let cores = cores.get(&CoreType::TensorCore).into_iter().flatten().sorted_by_key(|core| core.id).collect_vec();
        let slice = Slice { chip_bounds: Shape::enclosing(cores.iter().map(|core| core.chip)), ..told };

        // Only positions are shared, so the rest must be as everyone works it out.
        let is_as_published = (host_shape, slice.chip_bounds.volume()) == (told.host_shape, told.chip_bounds.volume())
            && slice.layout(0).cores[&CoreType::TensorCore].iter().eq(cores);
        if !is_as_published {
            return Err(format!(
                "the library shows {} chips, not numbered as in {}",
                slice.chip_bounds, told.chip_bounds
            ));
        }
        let devices = local_devices.iter().map(|device| (device.id, device.hardware_id)).collect();
        let place = Place { host_id: slice.host_bounds().rank(local_host), boot_id: boot_id.to_owned(), devices };
        Ok(WorkerMeasurement { slice, worker_id, place })
    }
}
