//! The file by which the container runtime learns a claim's nodes and variables.

use std::{fs, io::Write, path::PathBuf};

use anyhow::{Context, ensure};
use tpud_client::{ContainerEdits, api::v1};

use crate::{Driver, kubelet::dra::Claim};

/// "NAMESPACE/NAME/UID".
const CLAIM_VARIABLE: &str = "TPUD_CLAIM";

impl Driver {
    fn cdi_path(&self, claim_uid: &str) -> anyhow::Result<PathBuf> {
        ensure!(claim_uid.chars().all(|c| c.is_ascii_alphanumeric() || c == '-'), "{claim_uid:?} is not a claim's uid");
        Ok(self.settings.cdi_dir.join(format!("{}-{claim_uid}.json", self.settings.driver_name)))
    }

    /// Returns the device's id. Runtimes remember what they have read, so each grant's has a name of its own.
    pub fn write_cdi(&self, claim: &Claim, lease: &v1::Lease) -> anyhow::Result<String> {
        let claim_uid = &claim.uid;
        let mut variables = lease.env.clone();
        variables.insert(CLAIM_VARIABLE.to_owned(), format!("{}/{}/{claim_uid}", claim.namespace, claim.name));
        variables.insert("TPUD_LEASE".to_owned(), lease.id.clone());
        variables.insert("TPUD_FENCE".to_owned(), lease.fence.to_string());
        // A simulator has no nodes to withhold, so there the variables must say which chips.
        let edits = ContainerEdits::new(lease, variables, lease.simulated)?;
        let kind = format!("{}/tpu", self.settings.driver_name);
        let name = format!("{claim_uid}-{}", lease.fence);
        let folder = &self.settings.cdi_dir;
        let path = self.cdi_path(claim_uid)?;
        let write = || {
            fs::create_dir_all(folder)?;
            // By a rename, since the runtime may read it at any moment.
            let mut draft = tempfile::NamedTempFile::new_in(folder)?;
            draft.write_all(edits.cdi_specification(&kind, &name).as_bytes())?;
            anyhow::Ok(draft.persist(&path)?)
        };
        write().with_context(|| format!("cannot write {}", path.display()))?;
        Ok(format!("{kind}={name}"))
    }

    /// The claims that have a file, and so have been prepared and not unprepared.
    pub fn prepared_claims(&self) -> Vec<Claim> {
        let claim_in = |path: PathBuf| {
            let specification: serde_json::Value = serde_json::from_slice(&fs::read(&path).ok()?).ok()?;
            let mut variables = specification.pointer("/devices/0/containerEdits/env")?.as_array()?.iter();
            let named = variables.find_map(|it| it.as_str()?.strip_prefix(CLAIM_VARIABLE)?.strip_prefix('='))?;
            let [namespace, name, uid] =
                <[_; 3]>::try_from(named.split('/').map(str::to_owned).collect::<Vec<_>>()).ok()?;
            (self.cdi_path(&uid).ok()? == path).then_some(Claim { namespace, uid, name })
        };
        let Ok(files) = fs::read_dir(&self.settings.cdi_dir) else { return Vec::new() };
        files.flatten().filter_map(|file| claim_in(file.path())).collect()
    }

    pub fn remove_cdi(&self, claim_uid: &str) -> anyhow::Result<()> {
        let path = self.cdi_path(claim_uid)?;
        match fs::remove_file(&path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
            removed => removed.with_context(|| format!("cannot remove {}", path.display())),
        }
    }
}
