//! The variables with which a job opens exactly its lease's chips.

use std::collections::BTreeMap;

use itertools::Itertools;

use crate::{
    platform::{CHIP_INDICES, Platform},
    topology::{Chip, Shape, Slot, each_axis},
};

pub type Variables = BTreeMap<String, String>;

/// A process uses these plus the lowest index among its chips, which no other live lease on the host has.
/// The usual base of 8476 would give chip 6 the port of JAX's coordinator.
const FIRST_PROCESS_PORT: usize = 8471;
const FIRST_METRICS_PORT: usize = 8431;

/// Variables that would hide some of the host's chips from the daemon, if its own environment had them.
pub const NARROWING_VARIABLES: [&str; 8] = [
    "TPU_VISIBLE_CHIPS",
    "TPU_VISIBLE_DEVICES",
    "TPU_CHIPS_PER_PROCESS_BOUNDS",
    "TPU_PROCESS_BOUNDS",
    "TPU_PROCESS_ADDRESSES",
    "TPU_PROCESS_PORT",
    "CLOUD_TPU_TASK_ID",
    "CUDA_VISIBLE_DEVICES",
];

pub struct JobEnvironment {
    /// What all processes have in common: for a single process, everything.
    pub shared: Variables,
    /// By task id: each process's host, and what it adds.
    pub ranks: Vec<(usize, Variables)>,
}

impl JobEnvironment {
    /// One process on each host. `slots` is ascending and not empty.
    pub fn new(platform: &Platform, slots: &[Slot]) -> Self {
        let chips = slots.iter().map(|&slot| platform.topology.chip_in(slot)).collect_vec();
        let processes = chips.chunk_by(|a, b| a.host_id == b.host_id).collect_vec();
        let mut shared = Variables::new();
        let mut set = |name: &str, value: String| shared.insert(name.to_owned(), value);

        // Either there is one process, or each has a whole host; so all have the same indices.
        let indices = processes[0].iter().map(|chip| chip.index).join(",");
        set("TPU_VISIBLE_CHIPS", indices.clone());
        if platform.topology.flat {
            if platform.name == "cuda" {
                set("CUDA_VISIBLE_DEVICES", indices);
            }
            return Self { shared, ranks: vec![(chips[0].host_id, Variables::new())] };
        }

        let topology = &platform.topology;
        let hosts = processes.iter().map(|chips| &topology.hosts()[chips[0].host_id]).collect_vec();
        let names = match hosts[..] {
            [_] => vec!["localhost".to_owned()],
            _ => hosts.iter().map(|host| platform.host_name(host)).collect(),
        };
        let (_, grid) = Shape::around(hosts.iter().map(|host| host.position));
        let tile = process_shape(platform, processes[0]);
        let port = FIRST_PROCESS_PORT + chips[0].index;
        // GKE presets the older names and torch_xla reads both, so both get the same value.
        set("TPU_VISIBLE_DEVICES", indices);
        set("TPU_CHIPS_PER_PROCESS_BOUNDS", commas(tile));
        set("TPU_CHIPS_PER_HOST_BOUNDS", commas(tile));
        set("TPU_PROCESS_BOUNDS", commas(grid));
        set("TPU_HOST_BOUNDS", commas(grid));
        set("TPU_PROCESS_PORT", port.to_string());
        set("TPU_PROCESS_ADDRESSES", names.iter().map(|name| format!("{name}:{port}")).join(","));
        set("TPU_WORKER_HOSTNAMES", names.join(","));
        set("TPU_RUNTIME_METRICS_PORTS", (FIRST_METRICS_PORT + chips[0].index).to_string());
        set("ALLOW_MULTIPLE_LIBTPU_LOAD", "1".to_owned());
        set("TPU_SKIP_MDS_QUERY", "1".to_owned());
        if let Some(generation) = topology.generation {
            // With metadata skipped, the job's hosts must look like a slice of their own.
            let slice = grid.times(topology.host_shape);
            let wraps = topology.wraparound().unwrap_or_default();
            let keeps_wrap = each_axis(|axis| wraps[axis] && slice.0[axis] == topology.chip_bounds.0[axis]);
            set("TPU_ACCELERATOR_TYPE", generation.type_name(slice.volume()));
            set("TPU_TOPOLOGY", generation.spell(slice));
            set("TPU_TOPOLOGY_WRAP", keeps_wrap.iter().join(","));
        }

        let own = |task: usize| {
            Variables::from(["CLOUD_TPU_TASK_ID", "TPU_WORKER_ID"].map(|name| (name.to_owned(), task.to_string())))
        };
        let mut ranks = hosts.iter().enumerate().map(|(task, host)| (host.id, own(task))).collect_vec();
        if let [(_, only)] = &mut ranks[..] {
            shared.append(only);
        }
        Self { shared, ranks }
    }
}

/// libtpu needs the bounds to follow the axis that really joins the chips.
fn process_shape(platform: &Platform, chips: &[&Chip]) -> Shape {
    let (_, measured) = Shape::around(chips.iter().map(|chip| chip.position));
    let trusted =
        measured.volume() == chips.len() && !platform.topology.assumed.iter().any(|what| what == CHIP_INDICES);
    match chips.len() {
        2 if !trusted => platform.pair_shape,
        4 if !trusted => Shape([2, 2, 1]),
        _ => measured,
    }
}

fn commas(shape: Shape) -> String {
    shape.0.iter().join(",")
}
