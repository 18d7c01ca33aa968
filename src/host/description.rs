//! What this host has been told about its slice: by the environment, then `/etc/tpu/tpu-env`, then GCE's metadata.

use std::{collections::HashMap, env, fs, path::Path};

use serde::{Deserialize, Serialize};
use tpud_core::topology::Slice;

use super::{
    environment::{Variables, is_under_a_lease},
    metadata::Metadata,
};

/// The keys in `tpu-env` that tell of the slice's links, with the variables that say the same.
const LINKS: [(&str, &str); 3] =
    [("WRAP", "TPU_TOPOLOGY_WRAP"), ("ALT", "TPU_TOPOLOGY_ALT"), ("ENABLE_ICI_RESILIENCY", "ENABLE_ICI_RESILIENCY")];

/// Each part is as it was written, from the first source that has it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Description {
    pub accelerator_type: Option<String>,
    pub shape: Option<String>,
    pub host_shape: Option<String>,
    /// Given out by the platform, with no tie to the host's position.
    pub worker_id: Option<String>,
    /// Which links wrap round, twist or route around faults, by the names of GKE's variables.
    pub links: Variables,
}

impl Description {
    /// May block for as long as the metadata server is given.
    pub fn read(sysroot: &Path) -> Self {
        let file = fs::read(sysroot.join("etc/tpu/tpu-env")).unwrap_or_default();
        let known = Self::from_environment().or(Self::from_tpu_env(&String::from_utf8_lossy(&file)));
        let is_complete = known.accelerator_type.is_some() && known.shape.is_some() && known.worker_id.is_some();
        if is_complete {
            return known;
        }
        let Some(metadata) = Metadata::if_allowed(sysroot) else { return known };
        let known = known.or(Self::from_tpu_env(&metadata.attribute("tpu-env").unwrap_or_default()));
        known.or(Self::from_attributes(&metadata))
    }

    fn from_environment() -> Self {
        if is_under_a_lease() {
            return Self::default();
        }
        Self::from_keys(|key| match LINKS.iter().find(|&&(link, _)| link == key) {
            Some((_, variable)) => env::var(variable).ok(),
            None => env::var(format!("TPU_{key}")).ok(),
        })
    }

    fn from_attributes(metadata: &Metadata) -> Self {
        Self::from_keys(|key| match key {
            "ACCELERATOR_TYPE" => metadata.attribute("accelerator-type"),
            "WORKER_ID" => metadata.attribute("agent-worker-number"),
            "TOPOLOGY" => node_label(&metadata.attribute("kube-labels")?, "cloud.google.com/gke-tpu-topology"),
            _ => None,
        })
    }

    /// The keys are those of `tpu-env`.
    fn from_keys(value_of: impl Fn(&str) -> Option<String>) -> Self {
        let get = |key| {
            let value = value_of(key)?;
            Some(value.trim().trim_matches(['\'', '"']).trim().to_owned()).filter(|value| !value.is_empty())
        };
        Self {
            accelerator_type: get("ACCELERATOR_TYPE"),
            shape: get("TOPOLOGY"),
            host_shape: get("CHIPS_PER_HOST_BOUNDS"),
            worker_id: get("WORKER_ID"),
            links: LINKS.iter().filter_map(|&(key, name)| Some((name.to_owned(), get(key)?))).collect(),
        }
    }

    /// Lines of `KEY: 'value'  # comment`, or as a shell would have them.
    fn from_tpu_env(text: &str) -> Self {
        let lines = text.trim_start_matches('\u{feff}').split(['\n', '\r']);
        let pairs = lines.filter_map(|line| line.split_once([':', '='])).map(|(key, value)| {
            let key = key.trim().to_uppercase();
            let key = key.trim_start_matches("EXPORT ").trim_matches(['\'', '"']).trim_start_matches("TPU_");
            // No value that we read has a `#` in it.
            let value = value.split('#').next().unwrap_or_default();
            (key.to_owned(), shlex::split(value).map_or_else(|| value.to_owned(), |words| words.join(" ")))
        });
        let values: HashMap<_, _> = pairs.collect();
        Self::from_keys(|key| values.get(key).cloned())
    }

    fn or(self, mut other: Self) -> Self {
        // A shape belongs to the type that it was given with.
        let named = |it: &Self| it.accelerator_type.as_ref()?.parse::<Slice>().ok();
        if named(&self).zip(named(&other)).is_some_and(|(ours, theirs)| ours != theirs) {
            other = Self::default();
        }
        Self {
            accelerator_type: self.accelerator_type.or(other.accelerator_type),
            shape: self.shape.or(other.shape),
            host_shape: self.host_shape.or(other.host_shape),
            worker_id: self.worker_id.or(other.worker_id),
            links: other.links.into_iter().chain(self.links).collect(),
        }
    }
}

/// `labels` is a GKE node's, as `KEY=VALUE,KEY=VALUE`.
fn node_label(labels: &str, key: &str) -> Option<String> {
    labels.split(',').find_map(|label| Some(label.trim().strip_prefix(key)?.strip_prefix('=')?.to_owned()))
}
