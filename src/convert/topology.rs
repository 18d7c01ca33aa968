//! Topology, as the API and TensorFlow spell it.

use prost::Message;
use tpud_api::{
    error::{Result, fail},
    v1,
};
use tpud_core::topology::{Chip, CoreType, Device, Position, Slot, Topology};

use crate::{
    backend::{Abi, Source},
    platform::Platform,
};

/// For counts and ids, which a checked topology keeps far below the limit.
pub fn number(value: usize) -> Option<i32> {
    i32::try_from(value).ok()
}

pub fn coordinates([x, y, z]: Position) -> Option<v1::Coordinates> {
    Some(v1::Coordinates { x: number(x), y: number(y), z: number(z) })
}

/// `None` if an axis is negative.
pub fn position(at: &v1::Coordinates) -> Option<Position> {
    Some([at.x().try_into().ok()?, at.y().try_into().ok()?, at.z().try_into().ok()?])
}

pub fn core_type(number: i32) -> Result<CoreType> {
    Ok(match v1::CoreType::try_from(number) {
        Ok(v1::CoreType::Unspecified | v1::CoreType::TensorCore) => CoreType::TensorCore,
        Ok(v1::CoreType::EmbeddingV1) => CoreType::EmbeddingV1,
        Ok(v1::CoreType::EmbeddingV2) => CoreType::EmbeddingV2,
        Err(_) => fail!(INVALID_ARGUMENT, "{number} is not a core type; see tpud.v1.CoreType"),
    })
}

pub fn chip(chip: &Chip) -> v1::Chip {
    v1::Chip {
        id: number(chip.id),
        host_id: number(chip.host_id),
        index: number(chip.index),
        coordinates: coordinates(chip.position),
        device_nodes: Vec::new(),
    }
}

/// By id.
pub fn chips(topology: &Topology, slots: &[Slot]) -> Vec<v1::Chip> {
    let mut chips: Vec<_> = slots.iter().map(|&slot| chip(topology.chip_in(slot))).collect();
    chips.sort_unstable_by_key(|chip| chip.id);
    chips
}

pub fn device(topology: &Topology, core_type: CoreType, device: &Device) -> v1::Device {
    let chip = topology.chip_of(device);
    let unusable = topology.unusable.get(&device.id).filter(|_| core_type == CoreType::TensorCore);
    v1::Device {
        id: Some(device.id),
        host_id: number(chip.host_id),
        chip: coordinates(chip.position),
        core_index: number(device.core_index),
        ordinal: number(device.ordinal),
        chip_id: number(chip.id),
        unusable_reason: unusable.cloned().unwrap_or_default(),
    }
}

pub fn platform(platform: &Platform, leased: bool) -> v1::Platform {
    let abi = match platform.abi {
        Some(Abi::Pjrt) => v1::Abi::Pjrt,
        Some(Abi::Legacy) => v1::Abi::Legacy,
        None if platform.is_simulated() => v1::Abi::Simulator,
        None => v1::Abi::Unspecified,
    };
    v1::Platform {
        unconfined: String::new(),
        name: platform.name.clone(),
        abi: abi.into(),
        library: match &platform.source {
            Source::Library(library) => library.to_string(),
            Source::Simulator { .. } => String::new(),
        },
        version: platform.version.clone(),
        simulated: Some(platform.is_simulated()),
        device_count: number(platform.topology.tensor_cores().per_host),
        leased,
    }
}

pub fn whole(platform: &Platform, core_type: CoreType) -> Result<v1::GetTopologyResponse> {
    let topology = &platform.topology;
    let devices = topology.devices(core_type)?;
    let by_version_only = (topology.version == Some(4)).then_some("v5");
    Ok(v1::GetTopologyResponse {
        stale: false,
        platform: platform.name.clone(),
        accelerator_type: topology.accelerator_type().unwrap_or_default(),
        simulated: Some(platform.is_simulated()),
        chip_bounds: coordinates(topology.chip_bounds.0),
        host_count: number(topology.hosts().len()),
        chips_per_host: number(topology.chips_per_host()),
        local_host_id: number(topology.local_host_id),
        devices: devices.all().iter().map(|it| device(topology, core_type, it)).collect(),
        version: topology.version,
        version_name: topology.generation.map(|it| it.facts().name).or(by_version_only).unwrap_or_default().to_owned(),
        device_kind: topology.kind.clone(),
        wraparound: (topology.wraparound()).map(|[x, y, z]| v1::get_topology_response::Wraparound {
            x: Some(x),
            y: Some(y),
            z: Some(z),
        }),
        devices_per_host: number(devices.per_host),
        devices_per_chip: number(devices.per_chip),
        host_bounds: coordinates(topology.host_bounds.0),
        flat: topology.flat,
        assumed: topology.assumed.clone(),
    })
}

/// `tensorflow.tpu.TopologyProto`.
#[derive(Message)]
struct TopologyProto {
    #[prost(int32, repeated, tag = "1")]
    mesh_shape: Vec<i32>,
    #[prost(int32, tag = "2")]
    num_tasks: i32,
    #[prost(int32, tag = "3")]
    num_tpu_devices_per_task: i32,
    #[prost(int32, repeated, tag = "4")]
    device_coordinates: Vec<i32>,
    #[prost(message, optional, tag = "5")]
    tpu_hardware_feature: Option<HardwareFeature>,
}

#[derive(Message)]
struct HardwareFeature {
    #[prost(int32, tag = "1")]
    embedding_feature: i32,
    #[prost(int32, tag = "2")]
    num_embedding_devices_per_chip: i32,
}

pub fn for_tensorflow(topology: &Topology) -> Result<Vec<u8>> {
    let cores = topology.tensor_cores();
    if cores.all().is_empty() {
        fail!(NOT_FOUND, "this platform has no devices, and TensorFlow cannot read an empty topology");
    }
    let four = |[x, y, z]: Position, last: usize| [x, y, z, last].map(|value| value as i32);
    let devices = topology.hosts().iter().flat_map(|host| cores.on_host(host.id));
    let embedding = [CoreType::EmbeddingV2, CoreType::EmbeddingV1].into_iter().find_map(|core_type| {
        let per_chip = topology.devices(core_type).ok()?.per_chip as i32;
        (per_chip > 0).then_some(HardwareFeature {
            embedding_feature: core_type as i32,
            num_embedding_devices_per_chip: per_chip,
        })
    });
    let proto = TopologyProto {
        mesh_shape: four(topology.chip_bounds.0, cores.per_chip).into(),
        num_tasks: topology.hosts().len() as i32,
        num_tpu_devices_per_task: cores.per_host as i32,
        device_coordinates: devices
            .flat_map(|device| four(topology.chip_of(device).position, device.core_index))
            .collect(),
        tpu_hardware_feature: embedding,
    };
    Ok(proto.encode_to_vec())
}
