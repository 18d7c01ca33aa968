//! The daemon's life: start, serve, stop.

mod config;
mod leasing;
mod serving;
mod sockets;
mod systemd;

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::bail;
pub use config::Config;
use futures_util::FutureExt;
use sd_notify::NotifyState;
pub use sockets::Addresses;
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::watch,
};

use self::{leasing::Leasing, serving::Serving, sockets::Sockets};
use crate::{
    cluster::{Cluster, SliceMarker},
    credentials::Credentials,
    discovery::{self, Discovery},
    driver::HostedLeases,
    metrics::Metrics,
    platform::{Failure, Platform},
    store::Folder,
};

/// On a slice of several hosts libtpu waits for all of them. At start-up nobody is served meanwhile.
const PATIENCE_WITH_PEERS: Duration = Duration::from_secs(20);

/// What lasts for as long as the process.
struct Daemon {
    config: Config,
    discovery: Arc<Discovery>,
    cluster: Option<Arc<Cluster>>,
    sockets: Sockets,
    credentials: Option<watch::Receiver<Arc<Credentials>>>,
    hosted: Arc<HostedLeases>,
    metrics: Arc<Metrics>,
}

/// Serves until SIGTERM or SIGINT. `ready` is called once clients can connect.
pub async fn run(config: Config, ready: impl FnOnce(&Platform, &Addresses)) -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut asked_to_stop = futures_util::future::select(terminate.recv().boxed(), interrupt.recv().boxed());
    let (daemon, mut serving) = tokio::select! {
        started = start(config, signal(SignalKind::hangup())?) => started?,
        _ = &mut asked_to_stop => return Ok(()),
    };
    for Failure { library, reason } in &serving.leasing.shared.registry.failures {
        tracing::warn!(library, reason, "library not usable");
    }
    ready(&serving.leasing.shared.platform, &daemon.sockets.addresses()?);
    systemd::tell(NotifyState::Ready).await;

    loop {
        tokio::select! {
            _ = &mut asked_to_stop => break,
            () = daemon.discovery.remeasured() => tracing::info!("taking up the newly measured topology"),
            () = systemd::feed_watchdog(serving.leasing.pulse()) => {}
            // Serving on without it would acknowledge nothing and expire nothing. A restart loses no lease.
            ended = serving.leasing.ended() => {
                ended?;
                bail!("cannot tell what has been stored; check the disk and the state folder");
            }
        }
        // To clients this is a restart, but the sockets stay open.
        serving.stop().await?;
        serving = Serving::start(&daemon, Leasing::start(&daemon, daemon.folder()?).await?).await?;
    }
    tracing::info!("stopping");
    systemd::tell(NotifyState::Stopping).await;
    if let Some(cluster) = &daemon.cluster {
        cluster.is_leaving.cancel();
    }
    let stopped = serving.stop().await;
    daemon.hosted.stop_all().await;
    stopped
}

async fn start(config: Config, hang_up: Signal) -> anyhow::Result<(Daemon, Serving)> {
    // Whatever can be wrong with the settings is found before any library touches a chip.
    let credentials = config.credentials.as_deref().map(Credentials::load).transpose()?;
    let settings = config.discovery()?;
    let slice = config.cluster()?;
    let mut folder = Folder::open(&settings.state_dir)?;
    // Neither joining a slice nor leaving one may strand live leases.
    if slice.is_some() {
        folder.check_idle()?;
    } else {
        SliceMarker::check(&settings.state_dir, None)?;
    }
    let mut sockets = Sockets::bind(&config)?;
    let discovery = Arc::new(Discovery::new(settings, &mut folder, slice.is_some()).await?);
    if discovery.manages_tpu_chips() {
        sockets.be_findable();
    }
    let cluster = match slice {
        Some(slice) => Some(Cluster::register(slice, discovery.clone()).await?),
        None => None,
    };

    let credentials = credentials.map(|loaded| watch::Sender::new(Arc::new(loaded)));
    let current = credentials.as_ref().map(watch::Sender::subscribe);
    tokio::spawn(reload_credentials(hang_up, config.credentials.clone().zip(credentials)));
    let hosted = HostedLeases::new(config.library_timeout(), config.limits.hosted_mib_per_chip, config.confinement()?);
    let daemon =
        Daemon { config, discovery, cluster, sockets, credentials: current, hosted, metrics: Arc::new(Metrics::new()) };
    if daemon.cluster.is_none() && daemon.discovery.is_assumed() {
        measure_once(Leasing::start(&daemon, folder).await?, &daemon.discovery).await?;
        folder = daemon.folder()?;
    }
    let serving = Serving::start(&daemon, Leasing::start(&daemon, folder).await?).await?;
    Ok((daemon, serving))
}

impl Daemon {
    fn folder(&self) -> anyhow::Result<Folder> {
        Folder::open(&self.discovery.settings.state_dir)
    }
}

async fn measure_once(leasing: Leasing, discovery: &Discovery) -> anyhow::Result<()> {
    let platform = &leasing.shared.platform;
    let mut deadline = discovery.settings.library_timeout;
    if platform.topology.hosts().len() > 1 {
        deadline = deadline.min(PATIENCE_WITH_PEERS);
    }
    let measure = discovery.measure(&platform.name, deadline);
    if let Err(status) = discovery::under_lease(platform, &leasing.shared.coordinator, Duration::ZERO, measure).await {
        tracing::warn!(why = status.message(), "the layout is assumed; `tpud probe` tries again");
    }
    leasing.stop().await
}

async fn reload_credentials(mut hang_up: Signal, source: Option<(PathBuf, watch::Sender<Arc<Credentials>>)>) {
    while hang_up.recv().await.is_some() {
        let Some((folder, current)) = &source else {
            tracing::info!("SIGHUP ignored: there are no credentials to reload");
            continue;
        };
        let folder = folder.clone();
        let loaded = tokio::task::spawn_blocking(move || Credentials::load(&folder)).await;
        match loaded.unwrap_or_else(|panic| Err(panic.into())) {
            Ok(new) => {
                current.send_replace(Arc::new(new));
                tracing::info!("credentials reloaded");
            }
            Err(error) => tracing::error!(error = format!("{error:#}"), "credentials not reloaded; the old ones stay"),
        }
    }
}
