//! The TaskProlog, which runs as the job's user before each task. If it fails, the task does not start.

use std::{env, io, process::ExitCode};

use anyhow::{bail, ensure};
use itertools::Itertools;
use tpud_api::v1;
use tpud_client::Client;
use tpud_core::{lease::RESTART_GRACE, text};

use super::{labels_of_job, leases, run_of};
use crate::{
    cli::{environment, output, session::Options},
    host::environment::{Changes, describing_variables, is_under_a_lease},
};

fn count(name: &str) -> i32 {
    env::var(name).ok().and_then(|count| count.parse().ok()).unwrap_or(0)
}

/// Slurm closes a TaskProlog's standard error, and passes this on to the task's output.
fn tell(message: &str) -> io::Result<()> {
    output::print(&format!("print tpud: {}", text::printable(message)))
}

pub async fn run(options: &Options) -> anyhow::Result<ExitCode> {
    match prepare(options).await {
        Ok(()) => Ok(ExitCode::SUCCESS),
        Err(error) => Ok(tell(&output::explain(&error)).map(|()| ExitCode::FAILURE)?),
    }
}

async fn prepare(options: &Options) -> anyhow::Result<()> {
    let counted = count("SLURM_GPUS_ON_NODE");
    if counted == 0 {
        // It may have been submitted from a job that has chips.
        let inherited = describing_variables()
            .map(str::to_owned)
            .chain(["TPUD_LEASE", "TPUD_FENCE"].map(str::to_owned))
            .filter(|_| is_under_a_lease());
        return Ok(output::print(&inherited.map(|name| format!("unset {name}")).join("\n"))?);
    }
    let lease = options.through_outages(RESTART_GRACE, granted_lease).await?;
    ensure!(
        lease.chips.len() == counted as usize,
        "the steps and tasks of a job share all its {} chips on a node, so none can have just {counted}; submit separate jobs",
        lease.chips.len()
    );
    let Changes { unset, set } = environment::of(&lease, lease.ranks.first())?;
    // Slurm takes the rest of a line as the value, quotes and all.
    let exports = set.iter().map(|(name, value)| format!("export {name}={}", text::printable(value)));
    Ok(output::print(&unset.iter().map(|name| format!("unset {name}")).chain(exports).join("\n"))?)
}

async fn granted_lease(client: &Client) -> anyhow::Result<v1::Lease> {
    let labels = labels_of_job()?;
    let Some(lease) = leases(client, labels.clone()).await?.into_iter().max_by_key(run_of) else {
        // If the daemon would never grant as many, it says why.
        client
            .inventory()
            .check_fit(v1::CheckFitRequest { chips: Some(count("SLURM_GPUS_ON_NODE")), ..Default::default() })
            .await?;
        bail!(
            "this job has no lease; an admin has released it, tpud was away when the job started, or `tpud slurm-hook` is not the node's Prolog"
        );
    };
    let mut request = v1::GetLeaseRequest { lease_id: lease.id.clone(), ..Default::default() };
    if lease.fence == 0 {
        let obstacle =
            client.leases().get_lease(request.clone()).await?.into_inner().lease.unwrap_or_default().obstacle;
        tell(&format!("waiting for {}, as lease {}: {obstacle}", lease.demand, lease.id))?;
        client.granted(&lease.id, &labels).await?;
    }
    if count("SLURM_JOB_NUM_NODES") > 1 {
        let topology = client.topology().get_topology(v1::GetTopologyRequest::default()).await?.into_inner();
        request.whole_slice = count("SLURM_JOB_NUM_NODES") == topology.host_count()
            && count("SLURM_GPUS_ON_NODE") == topology.chips_per_host();
    }
    let mut lease = client.leases().get_lease(request).await?.into_inner().lease.unwrap_or_default();
    if let Some(ending) = lease.ending {
        bail!("this job's lease has ended: {}", ending.message);
    }
    tpud_api::variables::keep_only_device_variables(&mut lease);
    Ok(lease)
}
