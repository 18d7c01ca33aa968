//! Keeps torch_xla's launchers within a lease, by a folder on Python's path. `sitecustomize.py` has the rest.

use std::{env, ffi::OsString, fs, iter, process::Command};

use itertools::Itertools;
use serde_json::json;
use tempfile::TempDir;
use tpud_api::{v1, variables::keep_only_device_variables};
use tpud_client::Client;

use super::{Arguments, container};

pub struct TorchAdapter {
    folder: TempDir,
    /// Set if `tpud run` itself starts a process for each chip.
    run_id: Option<String>,
}

fn may_start_python(command: &[OsString]) -> bool {
    let has = |part| command.iter().any(|word| word.to_string_lossy().contains(part));
    container::place_of_run(command).is_none() && ["python", ".py", ".sh"].into_iter().any(has)
}

impl TorchAdapter {
    /// `None` where torch_xla needs no help: on whole hosts, on one chip, and on anything but a TPU.
    pub async fn prepare(
        client: &Client,
        arguments: &Arguments,
        lease: &v1::Lease,
        secret: String,
    ) -> anyhow::Result<Option<Self>> {
        if arguments.per_chip {
            if !lease.env.contains_key("TPU_PROCESS_BOUNDS") {
                return Ok(None);
            }
            return Self::write(Some(format!("tpud-{}", lease.fence))).map(Some);
        }
        let is_part_of_a_host = lease.chips.len() > 1 && lease.env.contains_key("TPU_MULTIPROCESS_DP");
        if !is_part_of_a_host || !may_start_python(&arguments.command) {
            return Ok(None);
        }
        let divide = async {
            let request =
                v1::GetLeaseRequest { lease_id: lease.id.clone(), secret, per_chip: true, whole_slice: false };
            let mut divided = client.leases().get_lease(request).await?.into_inner().lease.unwrap_or_default();
            keep_only_device_variables(&mut divided);
            let ranks = divided.ranks.iter().map(|rank| &rank.env).collect_vec();
            let this = Self::write(None)?;
            let described = json!({ "unset": divided.unset_env, "shared": divided.env, "ranks": ranks });
            fs::write(this.folder.path().join("processes.json"), described.to_string())?;
            anyhow::Ok((!ranks.is_empty()).then_some(this))
        };
        // Most jobs never need it, and must not fail for want of it.
        Ok(divide.await.ok().flatten())
    }

    fn write(run_id: Option<String>) -> anyhow::Result<Self> {
        let folder = TempDir::with_prefix("tpud-torch-")?;
        fs::write(folder.path().join("sitecustomize.py"), include_str!("sitecustomize.py"))?;
        Ok(Self { folder, run_id })
    }

    pub fn apply(&self, command: &mut Command) {
        let others = env::var_os("PYTHONPATH").filter(|path| !path.is_empty());
        let path = iter::once(self.folder.path().as_os_str()).chain(others.as_deref()).collect_vec().join(":".as_ref());
        command.env("PYTHONPATH", path);
        if let Some(run_id) = &self.run_id {
            // By this a script knows that its processes have been started for it.
            command.env("TORCHELASTIC_RUN_ID", run_id);
        }
    }
}
