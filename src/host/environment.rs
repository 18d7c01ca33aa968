//! The variables with which a job opens exactly its lease's chips.
//!
//! A lease is described as a TPU VM of its size would be, and how its chips are divided among processes is left to
//! whoever starts those. The whole slice needs no description, since its hosts have one already.

use std::{collections::BTreeMap, mem, process::Command};

use itertools::Itertools;
use tpud_api::{
    error::{Result, fail},
    variables::{DESCRIBING_VARIABLES, NARROWING_VARIABLES},
};
use tpud_core::{
    lease::Observation,
    topology::{Chip, Generation, LAYOUT, Shape, Slot, each_axis},
};

use crate::platform::Platform;

pub type Variables = BTreeMap<String, String>;

/// A process adds its seat, which no process of another live lease on the host has.
const FIRST_PROCESS_PORT: usize = 8471;
const FIRST_METRICS_PORT: usize = 8431;
const FIRST_COORDINATOR_PORT: usize = 8482;
/// TPU Nodes have had a service here.
const TAKEN_PORT: usize = 8475;
const SPARE_PORT: usize = 8479;

/// Whether this process's own device variables are a lease's, and so describe that and not the host.
pub fn is_under_a_lease() -> bool {
    std::env::var_os("TPUD_LEASE").is_some()
}

/// All that tell a job which chips to open, and what is around them.
pub fn describing_variables() -> impl Iterator<Item = &'static str> {
    // A TPU job may use a GPU too.
    NARROWING_VARIABLES.into_iter().chain(DESCRIBING_VARIABLES).filter(|name| !name.starts_with("CUDA"))
}

/// How many processes a chip can have.
fn seats_per_chip(platform: &Platform) -> usize {
    if platform.topology.generation == Some(Generation::Tpu7x) { 2 } else { 1 }
}

/// Where a job that has the chip with this index may serve its metrics.
pub fn metrics_ports(platform: &Platform, index: usize) -> impl Iterator<Item = u16> + use<> {
    let seats = seats_per_chip(platform);
    (index * seats..(index + 1) * seats).map(|seat| (FIRST_METRICS_PORT + seat) as u16)
}

/// To an environment.
#[derive(Clone, Debug, Default)]
pub struct Changes {
    pub unset: Vec<String>,
    pub set: Variables,
}

impl Changes {
    pub fn apply(&self, command: &mut Command) {
        for name in &self.unset {
            command.env_remove(name);
        }
        command.envs(&self.set);
    }
}

/// How a job divides its chips among its processes.
#[derive(Clone, Copy, PartialEq)]
pub enum Split {
    LeftToLauncher,
    PerHost,
    PerChip,
}

pub struct JobEnvironment {
    /// What all processes have in common: for a single process, everything.
    pub shared: Changes,
    /// In order: each process's host, and what it adds.
    pub ranks: Vec<(usize, Variables)>,
}

fn variables<const N: usize>(pairs: [(&str, String); N]) -> impl Iterator<Item = (String, String)> {
    pairs.into_iter().map(|(name, value)| (name.to_owned(), value))
}

fn commas(shape: Shape) -> String {
    shape.0.iter().join(",")
}

/// One of the processes on each host.
struct Process<'a> {
    chips: &'a [&'a Chip],
    /// If it has only one of its chip's devices.
    device: Option<usize>,
}

struct Job<'a> {
    platform: &'a Platform,
    seen: &'a dyn Fn(Slot) -> Observation,
    split: Split,
    /// Either there is one host, or the lease has all of each; so all have the same indices.
    hosts: Vec<&'a [&'a Chip]>,
    /// Where the others reach each host.
    addresses: Vec<String>,
    on_each: Vec<Process<'a>>,
    is_always_described: bool,
}

/// Whether each rank gets what `torchrun` would add, by which a job's processes find each other.
#[derive(Clone, Copy, PartialEq)]
pub enum Peers {
    Told,
    Untold,
}

impl JobEnvironment {
    /// `slots` is ascending and not empty. It fails if libtpu cannot safely be told to open just these.
    pub fn new(
        platform: &Platform,
        slots: &[Slot],
        split: Split,
        peers: Peers,
        seen: &dyn Fn(Slot) -> Observation,
    ) -> Result<Self> {
        let chips = slots.iter().map(|&slot| platform.topology.chip_in(slot)).collect_vec();
        let job = Job::new(platform, &chips, split, seen);
        let mut shared = job.shared();
        let mut of_process: Vec<_> = job.on_each.iter().map(|process| job.of_process(process)).try_collect()?;
        if let [only] = &mut of_process[..] {
            shared.set.extend(mem::take(only));
        }
        let processes = job.hosts.iter().cartesian_product(of_process).enumerate();
        let ranks =
            processes.map(|(task, (chips, own))| (chips[0].host_id, own.into_iter().chain(job.ids(task)).collect()));
        let mut ranks: Vec<(usize, Variables)> = ranks.collect();
        if let [(_, only)] = &mut ranks[..] {
            shared.set.extend(mem::take(only));
        }
        if peers == Peers::Told {
            for (task, (_, own)) in ranks.iter_mut().enumerate() {
                own.extend(job.peers(task));
            }
        }
        Ok(Self { shared, ranks })
    }

    /// For the host that has these chips. It is described in full, since a container may not reach the VM's metadata.
    pub fn in_whole_slice(platform: &Platform, slots: &[Slot], seen: &dyn Fn(Slot) -> Observation) -> Result<Changes> {
        let topology = &platform.topology;
        if slots.len() != topology.chips_per_host() || topology.flat {
            fail!(
                FAILED_PRECONDITION,
                "a job on the whole slice needs a lease of all {} chips of each host",
                topology.chips_per_host()
            );
        }
        if topology.hosts().len() > 1 && platform.members.is_none() && !platform.is_simulated() {
            fail!(
                FAILED_PRECONDITION,
                "the slice's other hosts are not known; give their daemons a shared etcd (--etcd)"
            );
        }
        let chips = (0..topology.chips().len()).map(|slot| topology.chip_in(slot)).collect_vec();
        let job = Job { is_always_described: true, ..Job::new(platform, &chips, Split::LeftToLauncher, seen) };
        let mut changes = job.shared();
        changes.set.extend(job.ids(slots[0] / slots.len()));
        changes.unset.retain(|name| !changes.set.contains_key(name));
        Ok(changes)
    }
}

impl<'a> Job<'a> {
    fn new(platform: &'a Platform, chips: &'a [&'a Chip], split: Split, seen: &'a dyn Fn(Slot) -> Observation) -> Self {
        let topology = &platform.topology;
        let hosts = chips.chunk_by(|a, b| a.host_id == b.host_id).collect_vec();
        let addresses = match hosts[..] {
            [_] => vec!["localhost".to_owned()],
            _ => hosts.iter().map(|chips| platform.host_address(&topology.hosts()[chips[0].host_id])).collect(),
        };
        // There is only one way to divide one chip, so it can have ports of its own.
        let is_lone_chip = chips.len() == 1 && topology.chips().len() > 1;
        let split = if split == Split::LeftToLauncher && is_lone_chip { Split::PerHost } else { split };
        let mut this =
            Self { platform, seen, split, hosts, addresses, on_each: Vec::new(), is_always_described: false };
        let devices = (0..this.seats_per_chip()).map(|device| (this.seats_per_chip() > 1).then_some(device));
        this.on_each = match split {
            Split::PerChip => this.hosts[0]
                .chunks(1)
                .cartesian_product(devices)
                .map(|(chips, device)| Process { chips, device })
                .collect(),
            _ => vec![Process { chips: this.hosts[0], device: None }],
        };
        this
    }

    fn seats_per_chip(&self) -> usize {
        seats_per_chip(self.platform)
    }

    fn seat(&self, process: &Process) -> usize {
        process.chips[0].index * self.seats_per_chip() + process.device.unwrap_or(0)
    }

    fn port(&self, process: &Process) -> usize {
        let port = FIRST_PROCESS_PORT + self.seat(process);
        if port == TAKEN_PORT { SPARE_PORT } else { port }
    }

    fn coordinator_port(&self) -> usize {
        FIRST_COORDINATOR_PORT + self.hosts[0][0].index
    }

    fn has_whole_hosts(&self) -> bool {
        self.hosts[0].len() == self.platform.topology.chips_per_host()
    }

    fn has_whole_slice(&self) -> bool {
        self.hosts.len() * self.hosts[0].len() == self.platform.topology.chips().len()
    }

    fn is_described(&self) -> bool {
        !self.platform.topology.flat
            && (self.split != Split::LeftToLauncher || !self.has_whole_slice() || self.is_always_described)
    }

    fn shared(&self) -> Changes {
        let mut changes = Changes::default();
        if self.platform.topology.flat {
            return changes;
        }
        let first_seat = self.seat(&self.on_each[0]);
        let seats = if self.split == Split::PerHost { 1 } else { self.hosts[0].len() * self.seats_per_chip() };
        changes.set.extend(variables([
            ("ALLOW_MULTIPLE_LIBTPU_LOAD", "1".to_owned()),
            (
                "TPU_RUNTIME_METRICS_PORTS",
                (first_seat..first_seat + seats).map(|seat| FIRST_METRICS_PORT + seat).join(","),
            ),
        ]));
        if self.is_described() {
            self.describe_as_a_slice(&mut changes.set);
            self.describe_bounds(&mut changes.set);
            // Those of the whole slice's links hold for a job that has all of it.
            let is_kept =
                |name: &str| self.has_whole_slice() && ["TPU_TOPOLOGY_ALT", "ENABLE_ICI_RESILIENCY"].contains(&name);
            let unset = describing_variables().filter(|&name| !changes.set.contains_key(name) && !is_kept(name));
            changes.unset = unset.map(str::to_owned).collect();
        }
        if !self.has_whole_hosts() {
            // Or vLLM's data-parallel workers would take the host's first chips, whoever has them.
            changes.set.insert("TPU_MULTIPROCESS_DP".into(), "0".into());
        }
        changes
    }

    fn host_grid(&self) -> Shape {
        let hosts = self.platform.topology.hosts();
        Shape::around(self.hosts.iter().map(|chips| hosts[chips[0].host_id].position)).1
    }

    /// With metadata skipped, the job's hosts must look like a slice of their own.
    fn describe_as_a_slice(&self, described: &mut Variables) {
        let topology = &self.platform.topology;
        // JAX takes a worker for each process.
        let workers =
            self.addresses.iter().flat_map(|address| std::iter::repeat_n(address, self.on_each.len())).join(",");
        described.extend(variables([
            ("TPU_SKIP_MDS_QUERY", "1".to_owned()),
            ("TPU_WORKER_HOSTNAMES", workers),
            ("JAX_COORDINATOR_ADDRESS", format!("{}:{}", self.addresses[0], self.coordinator_port())),
            // JAX would ask the metadata server for these all the same.
            ("MEGASCALE_NUM_SLICES", "1".to_owned()),
            ("MEGASCALE_SLICE_ID", "0".to_owned()),
        ]));
        if let Some(generation) = topology.generation {
            let slice = self.host_grid().times(topology.host_shape);
            let wraps = topology.wraparound().unwrap_or_default();
            let keeps_wrap = each_axis(|axis| wraps[axis] && slice.0[axis] == topology.chip_bounds.0[axis]);
            described.extend(variables([
                ("TPU_ACCELERATOR_TYPE", generation.type_name(slice.volume())),
                ("TPU_TOPOLOGY", generation.spell(slice)),
                ("TPU_TOPOLOGY_WRAP", keeps_wrap.iter().join(",")),
            ]));
        }
        if self.has_whole_slice() {
            described.extend(self.platform.links.clone());
        }
    }

    /// The names with PROCESS win over those with HOST, so they are left for a launcher to set.
    fn describe_bounds(&self, bounds: &mut Variables) {
        let (tile, grid) = match self.split {
            Split::PerChip => {
                let devices = if self.seats_per_chip() > 1 { ",2" } else { "" };
                (commas(Shape::UNIT), commas(self.host_grid().times(self.box_on_host())) + devices)
            }
            _ => (commas(self.box_on_host()), commas(self.host_grid())),
        };
        bounds.extend(variables([("TPU_CHIPS_PER_HOST_BOUNDS", tile.clone()), ("TPU_HOST_BOUNDS", grid.clone())]));
        if self.split != Split::LeftToLauncher {
            let processes = self.addresses.iter().cartesian_product(&self.on_each);
            bounds.extend(variables([
                ("TPU_CHIPS_PER_PROCESS_BOUNDS", tile),
                ("TPU_PROCESS_BOUNDS", grid),
                (
                    "TPU_PROCESS_ADDRESSES",
                    processes.map(|(host, process)| format!("{host}:{}", self.port(process))).join(","),
                ),
            ]));
        }
    }

    /// libtpu needs the bounds to follow the axis that really joins the chips.
    fn box_on_host(&self) -> Shape {
        let platform = self.platform;
        let chips = self.hosts[0];
        let laid_out = Shape::around(chips.iter().map(|chip| chip.position)).1;
        let unmeasured = if platform.is_simulated() { laid_out } else { platform.reported_pair_shape() };
        match chips.len() {
            2 => (self.seen)(chips[0].slot).pair_shape.unwrap_or(unmeasured),
            4 => Shape([2, 2, 1]),
            _ => laid_out,
        }
    }

    fn of_process(&self, process: &Process) -> Result<Variables> {
        let platform = self.platform;
        let driver_index = |chip: &&Chip| (self.seen)(chip.slot).driver_index.unwrap_or(chip.index);
        let indices = process.chips.iter().map(driver_index).sorted_unstable().collect_vec();
        let chips = indices.iter().join(",");
        if platform.topology.flat {
            let names =
                ["TPU_VISIBLE_CHIPS"].into_iter().chain((platform.name == "cuda").then_some("CUDA_VISIBLE_DEVICES"));
            return Ok(names.map(|name| (name.to_owned(), chips.clone())).collect());
        }

        let mut own = Variables::new();
        if self.split != Split::LeftToLauncher {
            own.insert("TPU_PROCESS_PORT".into(), self.port(process).to_string());
        }
        if self.needs_mask(process, &indices)? {
            let seats = indices.iter().cartesian_product(0..self.seats_per_chip());
            let own_seats = seats.filter(|&(_, device)| process.device.is_none_or(|only| only == device));
            let devices = own_seats.map(|(index, device)| index * self.seats_per_chip() + device).join(",");
            own.insert("TPU_VISIBLE_DEVICES".into(), devices);
            // For one device of a chip, torch_xla would put its number here, and Ray its chip's.
            if process.device.is_none() {
                own.insert("TPU_VISIBLE_CHIPS".into(), chips);
            }
        }
        Ok(own)
    }

    /// Where some VFIO nodes are out of sight, sources differ on whether libtpu counts their chips.
    fn needs_mask(&self, process: &Process, indices: &[usize]) -> Result<bool> {
        if self.split == Split::LeftToLauncher && self.has_whole_hosts() {
            return Ok(false);
        }
        let slots = self.platform.topology.hosts()[process.chips[0].host_id].slots.clone();
        let hidden = slots.clone().map(self.seen).enumerate().filter(|(_, seen)| seen.is_hidden);
        let hidden = hidden.map(|(index, seen)| seen.driver_index.unwrap_or(index)).collect_vec();
        if !hidden.iter().any(|hidden| indices.iter().any(|index| hidden < index)) {
            return Ok(true);
        }
        let in_sight = slots.len() - hidden.len();
        if process.chips.len() < in_sight || process.device.is_some() {
            fail!(
                FAILED_PRECONDITION,
                "only {in_sight} of this host's {} chips have their nodes in /dev/vfio, and it is not known how libtpu \
                 numbers them then; give one process all {in_sight}, or give the daemon every node",
                slots.len()
            );
        }
        Ok(false)
    }

    fn ids(&self, task: usize) -> Variables {
        let mut ids = Variables::new();
        if self.is_described() {
            ids.insert("TPU_WORKER_ID".into(), task.to_string());
            if self.split != Split::LeftToLauncher {
                ids.insert("CLOUD_TPU_TASK_ID".into(), task.to_string());
            }
        }
        ids
    }

    fn peers(&self, task: usize) -> Variables {
        let topology = &self.platform.topology;
        let on_each = self.on_each.len();
        let counts = [
            ("RANK", task),
            ("WORLD_SIZE", self.hosts.len() * on_each),
            ("LOCAL_RANK", task % on_each),
            ("LOCAL_WORLD_SIZE", on_each),
        ];
        let mut peers: Variables = variables(counts.map(|(name, count)| (name, count.to_string()))).collect();
        if !topology.flat {
            let host = &self.addresses[0];
            let port = self.coordinator_port();
            peers.extend(variables([("TPUD_RENDEZVOUS", format!("{host}:{port}")), ("MASTER_PORT", port.to_string())]));
            // torch_xla's store is with the process that libtpu calls 0. Without this variable, it finds that by itself.
            let is_first_known = self.hosts.len() == 1 || !topology.assumed.iter().any(|what| what == LAYOUT);
            if is_first_known {
                peers.insert("MASTER_ADDR".into(), host.clone());
            }
        }
        peers
    }
}
