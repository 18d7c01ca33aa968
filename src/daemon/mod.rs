//! The daemon's life: start, serve, stop.

mod config;
mod leasing;
mod serving;
mod sockets;
mod systemd;

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::bail;
pub use config::{Config, LogFormat};
use futures_util::FutureExt;
use sd_notify::NotifyState;
pub use sockets::Addresses;
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::watch,
};

use self::{
    leasing::Leasing,
    serving::{Fixtures, Serving},
    sockets::Sockets,
};
use crate::{
    credentials::Credentials,
    discovery::Discovery,
    metrics::Metrics,
    platform::{Failure, Platform},
    store::Folder,
};

/// On a slice of several hosts libtpu waits for all of them. At start-up nobody is served meanwhile.
const PATIENCE_WITH_PEERS: Duration = Duration::from_secs(20);

/// Serves until SIGTERM or SIGINT. `ready` is called once clients can connect.
pub async fn run(config: Config, ready: impl FnOnce(&Platform, &Addresses)) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut asked_to_stop = futures_util::future::select(terminate.recv().boxed(), interrupt.recv().boxed());
    let (fixtures, mut serving) = tokio::select! {
        started = start(config, signal(SignalKind::hangup())?) => started?,
        _ = &mut asked_to_stop => return Ok(()),
    };
    for Failure { library, reason } in &serving.leasing.registry.failures {
        tracing::warn!(library, reason, "library not usable");
    }
    ready(&serving.leasing.platform, &fixtures.sockets.addresses()?);
    systemd::tell(NotifyState::Ready);

    loop {
        tokio::select! {
            _ = &mut asked_to_stop => break,
            () = fixtures.discovery.remeasured() => tracing::info!("taking up the newly measured topology"),
            () = systemd::feed_watchdog(serving.leasing.coordinator.clone()) => {}
            // Serving on without it would acknowledge nothing and expire nothing. A restart loses no lease.
            ended = &mut serving.leasing.task => bail!("the coordinator failed: {ended:?}"),
        }
        // To clients this is a restart, but the sockets stay open.
        serving.stop().await?;
        let folder = Folder::open(&fixtures.discovery.settings.state_dir)?;
        let leasing = Leasing::start(&fixtures.config, &fixtures.discovery, folder, &fixtures.metrics).await?;
        serving = Serving::start(&fixtures, leasing).await?;
    }
    tracing::info!("stopping");
    systemd::tell(NotifyState::Stopping);
    serving.stop().await
}

async fn start(config: Config, hang_up: Signal) -> anyhow::Result<(Fixtures, Serving)> {
    // Whatever can be wrong with the settings is found before any library touches a chip.
    let credentials = config.credentials.as_deref().map(Credentials::load).transpose()?;
    let settings = config.discovery()?;
    let mut folder = Folder::open(&settings.state_dir)?;
    let mut sockets = Sockets::bind(&config)?;
    let (discovery, metrics) = (Arc::new(Discovery::new(settings).await?), Arc::new(Metrics::new()));
    if discovery.manages_tpu_chips() {
        sockets.be_findable();
    }
    if discovery.is_assumed() {
        measure_once(Leasing::start(&config, &discovery, folder, &metrics).await?, &discovery).await?;
        folder = Folder::open(&discovery.settings.state_dir)?;
    }
    let leasing = Leasing::start(&config, &discovery, folder, &metrics).await?;

    let credentials = credentials.map(|loaded| watch::Sender::new(Arc::new(loaded)));
    let current = credentials.as_ref().map(watch::Sender::subscribe);
    tokio::spawn(reload_credentials(hang_up, config.credentials.clone().zip(credentials)));
    let fixtures = Fixtures { config, discovery, sockets, credentials: current, metrics };
    let serving = Serving::start(&fixtures, leasing).await?;
    Ok((fixtures, serving))
}

async fn measure_once(leasing: Leasing, discovery: &Discovery) -> anyhow::Result<()> {
    let mut deadline = discovery.settings.library_timeout;
    if leasing.platform.topology.hosts().len() > 1 {
        deadline = deadline.min(PATIENCE_WITH_PEERS);
    }
    match discovery.probe(&leasing.platform, &leasing.coordinator, Duration::ZERO, deadline).await {
        Ok(_) => discovery.remeasured().await,
        Err(status) => tracing::warn!(why = status.message(), "the layout is assumed; `tpud probe` tries again"),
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
