//! The note in a state folder that its host may have leases in a slice's etcd.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};
use serde::{Deserialize, Serialize};

use super::json;
use crate::durable_file;

#[derive(Serialize, Deserialize)]
pub struct SliceMarker {
    format: u32,
    slice: String,
    pub instance: String,
}

fn path(state_dir: &Path) -> PathBuf {
    state_dir.join("slice.json")
}

impl SliceMarker {
    /// For a daemon that is to be in `slice`, or in none. Refuses to leave another slice's leases behind.
    pub fn check(state_dir: &Path, slice: Option<&str>) -> anyhow::Result<Self> {
        let path = path(state_dir);
        let found: Self = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Ok(Self {
                    format: 1,
                    slice: slice.unwrap_or_default().to_owned(),
                    instance: tpud_api::secret::generate(),
                });
            }
            read => serde_json::from_slice(&read?).with_context(|| format!("{} is damaged", path.display()))?,
        };
        if Some(found.slice.as_str()) != slice {
            bail!(
                "this host may have live leases in the slice {0}. Start tpud with --etcd and --slice {0}, release them \
                 and stop it; or, once no job runs on these chips, remove {1}",
                found.slice,
                path.display()
            );
        }
        Ok(found)
    }

    pub fn write(&self, state_dir: &Path) -> io::Result<()> {
        let path = path(state_dir);
        if path.try_exists()? { Ok(()) } else { durable_file::replace(&path, &json::encode(self)) }
    }

    pub fn withdraw(state_dir: &Path) -> io::Result<()> {
        fs::remove_file(path(state_dir))
    }
}
