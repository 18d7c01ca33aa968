//! The daemon's life: start, serve, stop.

mod config;
mod leasing;
mod serving;
mod sockets;
mod systemd;

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::anyhow;
pub use config::{Config, LogFormat};
use futures_util::{FutureExt, future::OptionFuture};
use sd_notify::NotifyState;
pub use sockets::Addresses;
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::watch,
};

use self::{leasing::Leasing, serving::Serving, sockets::Sockets};
use crate::{
    cluster::{Cluster, Enrolment},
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
struct Fixtures {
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
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut asked_to_stop = futures_util::future::select(terminate.recv().boxed(), interrupt.recv().boxed());
    let (fixtures, mut serving) = tokio::select! {
        started = start(config, signal(SignalKind::hangup())?) => started?,
        _ = &mut asked_to_stop => return Ok(()),
    };
    for Failure { library, reason } in &serving.leasing.shared.registry.failures {
        tracing::warn!(library, reason, "library not usable");
    }
    ready(&serving.leasing.shared.platform, &fixtures.sockets.addresses()?);
    systemd::tell(NotifyState::Ready);

    loop {
        tokio::select! {
            _ = &mut asked_to_stop => break,
            () = fixtures.discovery.remeasured() => tracing::info!("taking up the newly measured topology"),
            () = systemd::feed_watchdog(serving.leasing.shared.coordinator.clone()) => {}
            // Serving on without it would acknowledge nothing and expire nothing. A restart loses no lease.
            ended = serving.leasing.ended() => return ended.and(Err(anyhow!("cannot tell what has been stored; check the disk"))),
        }
        // To clients this is a restart, but the sockets stay open.
        serving.stop().await?;
        serving = Serving::start(&fixtures, Leasing::start(&fixtures, fixtures.folder()?).await?).await?;
    }
    tracing::info!("stopping");
    systemd::tell(NotifyState::Stopping);
    fixtures.cluster.iter().for_each(|cluster| cluster.is_leaving.cancel());
    let stopped = serving.stop().await;
    fixtures.hosted.stop_all().await;
    stopped
}

async fn start(config: Config, hang_up: Signal) -> anyhow::Result<(Fixtures, Serving)> {
    // Whatever can be wrong with the settings is found before any library touches a chip.
    let credentials = config.credentials.as_deref().map(Credentials::load).transpose()?;
    let (settings, slice) = (config.discovery()?, config.cluster()?);
    let mut folder = Folder::open(&settings.state_dir)?;
    match slice {
        Some(_) => _ = folder.check_idle()?,
        None => _ = Enrolment::check(&settings.state_dir, None)?,
    }
    let mut sockets = Sockets::bind(&config)?;
    let discovery = Arc::new(Discovery::new(settings).await?);
    if discovery.manages_tpu_chips() {
        sockets.be_findable();
    }
    let cluster = OptionFuture::from(slice.map(|slice| Cluster::enrol(slice, discovery.clone()))).await.transpose()?;

    let credentials = credentials.map(|loaded| watch::Sender::new(Arc::new(loaded)));
    let current = credentials.as_ref().map(watch::Sender::subscribe);
    tokio::spawn(reload_credentials(hang_up, config.credentials.clone().zip(credentials)));
    let hosted = HostedLeases::new(config.library_timeout(), config.limits.hosted_mib_per_chip);
    let fixtures = Fixtures {
        config,
        discovery,
        cluster,
        sockets,
        credentials: current,
        hosted,
        metrics: Arc::new(Metrics::new()),
    };
    if fixtures.cluster.is_none() && fixtures.discovery.is_assumed() {
        measure_once(Leasing::start(&fixtures, folder).await?, &fixtures.discovery).await?;
        folder = fixtures.folder()?;
    }
    let serving = Serving::start(&fixtures, Leasing::start(&fixtures, folder).await?).await?;
    Ok((fixtures, serving))
}

impl Fixtures {
    fn folder(&self) -> anyhow::Result<Folder> {
        Folder::open(&self.discovery.settings.state_dir)
    }
}

async fn measure_once(leasing: Leasing, discovery: &Discovery) -> anyhow::Result<()> {
    let (platform, mut deadline) = (&leasing.shared.platform, discovery.settings.library_timeout);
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
        match Credentials::load(folder).map(|new| current.send_replace(Arc::new(new))) {
            Ok(_) => tracing::info!("credentials reloaded"),
            Err(error) => tracing::error!(error = format!("{error:#}"), "credentials not reloaded; the old ones stay"),
        }
    }
}
