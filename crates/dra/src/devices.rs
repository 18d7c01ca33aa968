//! A host's chips, as devices for Kubernetes's scheduler.

use std::collections::BTreeMap;

use k8s_openapi::api::resource::v1::{Device, DeviceAttribute};
use tpud_client::api::v1::{self, ChipState};

use crate::claims::OWNER_PREFIX;

/// By its index, which follows its PCI address. Its id may change when the slice is measured.
pub fn name_of(index: i32) -> String {
    format!("chip-{index}")
}

/// Whether Kubernetes may count on it: it is free for the taking, or is Kubernetes's already.
pub fn is_on_offer(chip: &v1::ChipStatus) -> bool {
    match chip.state() {
        ChipState::Free => !chip.earmarked,
        ChipState::Leased => chip.owner.starts_with(OWNER_PREFIX) && !chip.cordoned,
        _ => false,
    }
}

/// By chip id. A host that is in no slice on etcd counts as a slice of its own, named after its node.
pub fn describe(topology: &v1::GetTopologyResponse, host: &v1::GetHostResponse, node: &str) -> BTreeMap<i32, Device> {
    let number = |value: i32| DeviceAttribute { int: Some(value.into()), ..Default::default() };
    // Kubernetes's limit.
    let text = |value: &str| DeviceAttribute { string: Some(value.chars().take(64).collect()), ..Default::default() };
    let device = |chip: &v1::Chip| {
        let index = chip.index();
        let at = chip.coordinates.unwrap_or_default();
        let attributes = [
            ("generation", text(&topology.version_name)),
            ("acceleratorType", text(&topology.accelerator_type)),
            ("slice", text(if host.slice.is_empty() { node } else { &host.slice })),
            ("host", number(host.host_id())),
            ("id", number(chip.id())),
            ("index", number(index)),
            ("x", number(at.x())),
            ("y", number(at.y())),
            ("z", number(at.z())),
            // libtpu opens only aligned groups, and a claim can ask that its devices agree in one of these.
            ("pair", number(index / 2)),
            ("quad", number(index / 4)),
        ];
        let attributes = attributes.into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
        (chip.id(), Device { name: name_of(index), attributes: Some(attributes), ..Default::default() })
    };
    host.chips.iter().map(device).collect()
}
