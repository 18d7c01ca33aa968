//! A Kubernetes DRA driver. It is an ordinary client of the daemon, and keeps no state: a claim's lease is found by its
//! labels.

mod authority;
mod cdi;
mod claims;
mod devices;
mod kubelet;
mod publish;

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::Context;
use clap::Parser;
use tokio::signal::unix::{SignalKind, signal};
use tpud_client::{Address, Client, ConnectError, Identity};
use tracing_subscriber::EnvFilter;

/// Between attempts to reach the daemon or the API server.
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// Publishes this node's TPU chips to Kubernetes, and leases them from tpud for pods
#[derive(Parser)]
#[command(name = "tpud-dra", version, max_term_width = 120)]
struct Settings {
    /// This node's name in Kubernetes
    #[arg(long, env = "NODE_NAME", value_name = "NAME")]
    node_name: String,
    /// The name that device classes and claims know this driver by
    #[arg(long, env = "TPUD_DRIVER_NAME", value_name = "NAME", default_value = "tpud.local")]
    driver_name: String,
    /// The daemon, as HOST:PORT or unix:PATH [default: the one on this host]
    #[arg(long, env = "TPUD_ADDRESS", value_name = "ADDR")]
    address: Option<Address>,
    /// An admin's folder from `tpud credentials`. On the Unix socket, root needs none
    #[arg(long, env = "TPUD_IDENTITY", value_name = "DIR")]
    identity: Option<PathBuf>,
    /// The kubelet's --root-dir, at the same path as on the host
    #[arg(long, env = "TPUD_KUBELET_DIR", value_name = "DIR", default_value = "/var/lib/kubelet")]
    kubelet_dir: PathBuf,
    /// Where the container runtime reads CDI files
    #[arg(long, env = "TPUD_CDI_DIR", value_name = "DIR", default_value = "/var/run/cdi")]
    cdi_dir: PathBuf,
}

/// What the driver's parts share.
struct Driver {
    settings: Settings,
    tpud: Client,
    kubernetes: kube::Client,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let settings = Settings::parse();
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("info"));
    tracing_subscriber::fmt().with_env_filter(filter).with_ansi(false).with_writer(std::io::stderr).init();
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    // Leases and the published chips stay, so that a restart disturbs no pod.
    tokio::select! {
        failure = run(settings) => failure,
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    }
}

async fn run(settings: Settings) -> anyhow::Result<()> {
    let kubernetes =
        kube::Client::try_default().await.context("cannot find the API server; outside a pod, set KUBECONFIG")?;
    let driver = Arc::new(Driver { tpud: connect(&settings).await?, settings, kubernetes });
    tokio::select! {
        failure = kubelet::serve(driver.clone()) => failure,
        never = driver.keep_publishing() => match never {},
        never = driver.keep_collecting() => match never {},
    }
}

/// The daemon may start after us.
async fn connect(settings: &Settings) -> anyhow::Result<Client> {
    let identity = settings.identity.as_deref().map(Identity::load).transpose()?;
    loop {
        match Client::find(settings.address.clone(), identity.clone()).await {
            Err(error @ (ConnectError::Unreachable { .. } | ConnectError::NoLocalDaemon)) => {
                tracing::warn!(%error, "waiting for the daemon")
            }
            outcome => return Ok(outcome?),
        }
        tokio::time::sleep(RETRY_AFTER).await;
    }
}

/// For people to read, in a pod's events or the log.
fn explain(error: &anyhow::Error) -> String {
    match error.downcast_ref::<tonic::Status>() {
        Some(status) if tpud_client::api::is_broken_connection(status) => "tpud is not answering".to_owned(),
        Some(status) => status.message().to_owned(),
        None => format!("{error:#}"),
    }
}
