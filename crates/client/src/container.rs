//! What a container needs in order to open just one lease's chips.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tpud_api::v1;

/// VFIO's nodes are of no use without it.
const VFIO_CONTAINER: &str = "/dev/vfio/vfio";

#[derive(Debug, thiserror::Error)]
#[error("the daemon names a device node that is no chip: {0:?}")]
pub struct NotAChip(String);

pub struct ContainerEdits {
    pub nodes: Vec<String>,
    pub variables: BTreeMap<String, String>,
}

impl ContainerEdits {
    /// `variables` are those that the job would have outside a container.
    pub fn new(
        lease: &v1::Lease,
        mut variables: BTreeMap<String, String>,
        sees_every_node: bool,
    ) -> Result<Self, NotAChip> {
        let mut nodes = Vec::new();
        // A simulator's are plain files.
        if !lease.simulated {
            nodes.extend(lease.chips.iter().flat_map(|chip| &chip.device_nodes).cloned());
        }
        // Any user can start a daemon, which must not have us hand a container the disk.
        let is_chip = |node: &str| {
            let number = node.strip_prefix("/dev/accel").or(node.strip_prefix("/dev/vfio/"));
            number.is_some_and(|number| number.parse::<u32>().is_ok())
        };
        if let Some(other) = nodes.iter().find(|node| !is_chip(node)) {
            return Err(NotAChip(other.clone()));
        }
        if nodes.iter().any(|node| node.starts_with("/dev/vfio/")) {
            nodes.push(VFIO_CONTAINER.to_owned());
        }
        // Sources differ on how libtpu numbers chips when it sees only some, and then it needs no mask.
        variables.retain(|name, _| name != "TPU_LOG_DIR" && (sees_every_node || !name.starts_with("TPU_VISIBLE_")));
        Ok(Self { nodes, variables })
    }

    /// libtpu pins memory for VFIO.
    pub fn needs_locked_memory(&self) -> bool {
        self.nodes.iter().any(|node| node == VFIO_CONTAINER)
    }

    /// The text of a CDI file with the one device `KIND=NAME`.
    pub fn cdi_specification(&self, kind: &str, name: &str) -> String {
        let nodes: Value = self.nodes.iter().map(|path| json!({ "path": path })).collect();
        let variables: Value = self.variables.iter().map(|(name, value)| format!("{name}={value}")).collect();
        let device = json!({ "name": name, "containerEdits": { "deviceNodes": nodes, "env": variables } });
        json!({ "cdiVersion": "0.5.0", "kind": kind, "devices": [device] }).to_string()
    }
}
