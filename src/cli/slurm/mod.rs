//! `tpud slurm-hook`. Slurm counts chips, and tpud places them.
//!
//! The Prolog puts a request in the queue and returns at once, since Slurm cannot cancel a Prolog that waits. Each task
//! then waits for the grant in its TaskProlog, and the Epilog releases the lease. Neither of the two that run as root ever
//! fails, because that would drain the node.

mod config;
mod task;

use std::{collections::BTreeMap, env, fs::File, io::Write, path::PathBuf, process::ExitCode, time::Duration};

use anyhow::{Context, bail, ensure};
use tonic::{Code, Status};
use tpud_api::v1;
use tpud_client::Client;

use super::{
    arguments::{FOR_EVER, duration},
    output,
    session::{Options, block_on, is_outage},
};
use crate::{
    host::{self, users},
    job::{self, Detached},
};

const JOB_LABEL: &str = "slurm.job";
const NODE_LABEL: &str = "slurm.node";
const RUN_LABEL: &str = "slurm.restarts";
const BOOT_LABEL: &str = "slurm.boot";
/// `srun` gives up on a node after twice `MessageTimeout`, which is 20 s by default.
const PROLOG_PATIENCE: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
pub struct Arguments {
    /// For the printed lines: the script that Slurm is to run, which runs this command
    #[arg(long, value_name = "PATH", default_value = "/usr/lib/tpud/slurm-hook")]
    script: PathBuf,
    /// For the printed lines: where /sys and /dev are read from
    #[arg(long, env = "TPUD_SYSROOT", value_name = "DIR", default_value = "/")]
    sysroot: PathBuf,
}

pub fn run(options: &Options, arguments: Arguments) -> anyhow::Result<ExitCode> {
    let outcome = match env::var("SLURM_SCRIPT_CONTEXT").unwrap_or_default().as_str() {
        "" => return options.clone().run(async |session| config::print(session, &arguments).await),
        "prolog_task" => return block_on(task::run(options)).flatten(),
        "prolog_slurmd" => block_on(prolog(options)).flatten(),
        "epilog_slurmd" => epilog(options),
        other => bail!("slurm-hook serves as Prolog, TaskProlog and Epilog, and not as {other}"),
    };
    outcome.unwrap_or_else(|error| output::note(&output::explain(&error)));
    Ok(ExitCode::SUCCESS)
}

fn variable(name: &str) -> anyhow::Result<String> {
    env::var(name).with_context(|| format!("Slurm has not set {name}"))
}

/// How many chips Slurm has counted out to the job on this node. Which ones it has picked is of no use.
fn chips_of_job() -> usize {
    env::var("SLURM_JOB_GPUS").unwrap_or_default().split(',').filter(|index| !index.is_empty()).count()
}

/// A requeued job keeps its id, and has one more restart.
fn this_run() -> u32 {
    let count = env::var("SLURM_JOB_RESTART_COUNT").or_else(|_| env::var("SLURM_RESTART_COUNT"));
    count.ok().and_then(|count| count.parse().ok()).unwrap_or(0)
}

fn run_of(lease: &v1::Lease) -> u32 {
    lease.labels.get(RUN_LABEL).and_then(|count| count.parse().ok()).unwrap_or(0)
}

fn labels_of_node() -> anyhow::Result<BTreeMap<String, String>> {
    Ok([(NODE_LABEL.to_owned(), variable("SLURMD_NODENAME")?)].into())
}

fn labels_of_job() -> anyhow::Result<BTreeMap<String, String>> {
    let mut labels = labels_of_node()?;
    labels.insert(JOB_LABEL.to_owned(), variable("SLURM_JOB_ID")?);
    Ok(labels)
}

/// Anyone can write our labels, but only an admin's lease lasts until it is released.
async fn leases(client: &Client, labels: BTreeMap<String, String>) -> Result<Vec<v1::Lease>, Status> {
    let leases = client.list_leases(v1::ListLeasesRequest { labels, ..Default::default() }).await?;
    Ok(leases.into_iter().filter(|lease| lease.until_released).collect())
}

async fn release(client: &Client, lease: &v1::Lease) -> Result<(), Status> {
    let request = v1::ReleaseRequest { lease_id: lease.id.clone(), ..Default::default() };
    match client.leases().release(request).await {
        Err(status) if status.code() != Code::NotFound => Err(status),
        _ => Ok(()),
    }
}

async fn prolog(options: &Options) -> anyhow::Result<()> {
    if chips_of_job() == 0 {
        return Ok(());
    }
    let job = variable("SLURM_JOB_ID")?;
    let node = variable("SLURMD_NODENAME")?;
    let boot = host::boot_id()?;
    let mut labels = labels_of_job()?;
    labels.insert(BOOT_LABEL.to_owned(), boot.clone());
    let run = this_run();
    labels.insert(RUN_LABEL.to_owned(), run.to_string());
    let request = v1::AcquireRequest {
        chips: Some(chips_of_job().try_into()?),
        name: format!("Slurm job {job}"),
        owner: users::look_up(variable("SLURM_JOB_UID")?.parse()?).to_string(),
        request_id: format!("slurm {job}.{run} {node}"),
        wait: duration(Some(FOR_EVER)),
        on_this_host: true,
        until_released: true,
        unattended: true,
        labels,
        ..Default::default()
    };
    let ask = async |client: &Client| {
        // No Epilog may have run for a job that a reboot took.
        let of_node = leases(client, labels_of_node()?).await?;
        for lost in of_node.iter().filter(|lease| lease.labels.get(BOOT_LABEL) != Some(&boot)) {
            release(client, lost).await?;
        }
        Ok(client.leases().acquire(request.clone()).await.map(drop)?)
    };
    options.through_outages(PROLOG_PATIENCE, ask).await
}

fn epilog(options: &Options) -> anyhow::Result<()> {
    let release_all = async |client: &Client| {
        let is_of_this_run = |lease: &&v1::Lease| run_of(lease) <= this_run();
        for lease in leases(client, labels_of_job()?).await?.iter().filter(is_of_this_run) {
            release(client, lease).await?;
        }
        Ok(())
    };
    // If the daemon is away, Slurm should not wait for it, and nothing else would ever release the lease.
    match job::detach(File::options().write(true).open("/dev/null")?, None)? {
        Detached::Told(trouble) => ensure!(trouble.is_empty(), "{trouble}"),
        Detached::Background(to_caller) => block_on(async {
            let trouble = options.through_outages(Duration::ZERO, &release_all).await.err();
            writeln!(&to_caller, "{}", trouble.as_ref().map(output::explain).unwrap_or_default())?;
            match trouble {
                Some(error) if is_outage(&error) && chips_of_job() > 0 => {
                    options.through_outages(Duration::MAX, &release_all).await
                }
                _ => Ok(()),
            }
        })??,
        Detached::Ended(_) | Detached::Relayed(_) => {}
    }
    Ok(())
}
