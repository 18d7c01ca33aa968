//! A platform: a library that has loaded and answered, or the simulator.

mod registry;
pub mod search;

use std::{
    collections::{BTreeMap, HashMap},
    ops::Range,
    sync::Arc,
};

use parking_lot::RwLock;
pub use registry::{Failure, Registry};
use tpud_api::error::Result;
use tpud_core::topology::{Generation, Host, Shape, Slot, Topology};

use crate::backend::{Abi, Source, Survey};

/// The entry in `assumed` for a topology whose chip indices were not measured.
pub const CHIP_INDICES: &str = "chip indices";

/// The hosts of a slice whose daemons share an etcd.
#[derive(Debug)]
pub struct Members {
    /// By host id. A host is named after its worker id, which no measurement changes.
    pub names: Arc<[String]>,
    /// By host id: where a job's other processes reach it. The leader learns these as hosts join.
    pub addresses: RwLock<Vec<Option<String>>>,
    pub ids_by_name: HashMap<String, usize>,
}

impl Members {
    pub fn new(names: Arc<[String]>) -> Self {
        Self {
            addresses: RwLock::new(vec![None; names.len()]),
            ids_by_name: names.iter().cloned().zip(0..).collect(),
            names,
        }
    }
}

#[derive(Debug)]
pub struct Platform {
    pub name: String,
    pub version: String,
    /// `None` for the simulator.
    pub abi: Option<Abi>,
    pub source: Source,
    pub topology: Topology,
    /// Whether this one daemon is every host of a simulated slice.
    pub plays_every_host: bool,
    /// What the host has been told of its whole slice's links.
    pub links: BTreeMap<String, String>,
    /// It was described as a `v5lite`, for which GKE has a label of its own.
    pub is_lite_device: bool,
    pub members: Option<Members>,
}

impl Platform {
    pub fn new(source: Source, survey: Survey) -> Result<Self> {
        let local_devices = &survey.layout.local_devices;
        let indices_measured =
            !local_devices.is_empty() && local_devices.iter().all(|device| device.hardware_id.is_some());
        let measured_hosts = 1 + survey.layout.other_hosts.len();
        let mut topology = Topology::new(survey.layout)?;
        if matches!(source, Source::Library(_)) && !topology.flat {
            if topology.wraparound().is_some() {
                topology.assumed.push("wraparound".to_owned());
            }
            if !indices_measured {
                topology.assumed.push(CHIP_INDICES.to_owned());
            } else if topology.hosts().len() > measured_hosts {
                topology.assumed.push("chip indices of other hosts".to_owned());
            }
        }
        Ok(Self {
            name: survey.name.to_lowercase(),
            version: survey.version,
            abi: survey.abi,
            source,
            topology,
            plays_every_host: false,
            links: BTreeMap::new(),
            is_lite_device: false,
            members: None,
        })
    }

    /// The box that a pair of chips forms, as users have found on hosts of this type.
    pub fn reported_pair_shape(&self) -> Shape {
        let is_v5e_4 = self.topology.generation == Some(Generation::V5e) && self.topology.chips().len() == 4;
        if is_v5e_4 { Shape([2, 1, 1]) } else { Shape([1, 2, 1]) }
    }

    pub fn is_simulated(&self) -> bool {
        matches!(self.source, Source::Simulator { .. })
    }

    /// A library that has not been heard from yet is most likely a current one.
    pub fn can_compute(&self) -> bool {
        matches!(&self.source, Source::Library(library) if self.abi.or(library.abi) != Some(Abi::Legacy))
    }

    /// The chips that this daemon may lease.
    pub fn reach(&self) -> Range<Slot> {
        if self.plays_every_host || self.members.is_some() {
            0..self.topology.chips().len()
        } else {
            self.topology.local_host().slots.clone()
        }
    }

    /// A host as leasing knows it: by its rank of position.
    pub fn rank_of(&self, host: &Host) -> usize {
        self.topology.host_bounds.rank(host.position)
    }

    /// [`Self::rank_of`] this host.
    pub fn local_rank(&self) -> usize {
        self.rank_of(self.topology.local_host())
    }

    /// A real host goes by a name that neither a new measurement nor a new container changes.
    pub fn host_name(&self, host: &Host) -> String {
        if let Some(members) = &self.members {
            return members.names[host.id].clone();
        }
        let is_this_machine = !self.is_simulated() && host.id == self.topology.local_host_id;
        if is_this_machine { "localhost".to_owned() } else { format!("host-{}", host.id) }
    }

    /// Where a job's other processes reach a host.
    pub fn host_address(&self, host: &Host) -> String {
        let known = self.members.as_ref().and_then(|members| members.addresses.read()[host.id].clone());
        known.unwrap_or_else(|| self.host_name(host))
    }

    pub fn host_named(&self, name: &str) -> Option<&Host> {
        if let Some(members) = &self.members {
            return members.ids_by_name.get(name).map(|&id| &self.topology.hosts()[id]);
        }
        let numbered = name.strip_prefix("host-").and_then(|id| self.topology.host(id.parse().ok()?).ok());
        Some(numbered.unwrap_or(self.topology.local_host())).filter(|host| self.host_name(host) == name)
    }

    /// What must stay the same for a stored lease to mean the same chips.
    pub fn hardware(&self) -> String {
        let topology = &self.topology;
        let generation = topology.generation.map_or("", |generation| generation.facts().name);
        match self.source {
            Source::Simulator { .. } if self.plays_every_host || self.members.is_some() => {
                format!("simulated {generation}:{}", topology.chip_bounds)
            }
            Source::Simulator { host_id, .. } => {
                format!("host {host_id} of simulated {generation}:{}", topology.chip_bounds)
            }
            Source::Library(_) if self.members.is_some() => {
                format!("{} of {} hosts", topology.accelerator_type().unwrap_or_default(), topology.hosts().len())
            }
            Source::Library(_) => format!("{} with {} chips on this host", self.name, topology.chips_per_host()),
        }
    }
}
