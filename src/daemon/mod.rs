//! The daemon's life: start, serve, stop.

mod config;
mod platforms;
mod sockets;

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Context, bail};
pub use config::{Config, LogFormat};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
pub use sockets::Addresses;
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::watch,
    task::JoinHandle,
};
use tokio_util::sync::CancellationToken;
use tonic_health::{ServingStatus, server::HealthReporter};

use self::sockets::Sockets;
use crate::{
    coordinator,
    credentials::Credentials,
    driver::HostedLeases,
    host,
    lease::{Event, Grid, Machine, Observation},
    metrics::Metrics,
    platform::Platform,
    server::{self, Connections, Gate, Shared},
    store::Folder,
};

/// How long connections have to close once their streams have been ended.
const CLOSE_DEADLINE: Duration = Duration::from_secs(1);

/// Serves until SIGTERM or SIGINT. `ready` is called once clients can connect.
pub async fn run(config: Config, ready: impl FnOnce(&Platform, &Addresses)) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let hang_up = signal(SignalKind::hangup())?;
    let asked_to_stop = async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    tokio::pin!(asked_to_stop);

    let mut daemon = tokio::select! {
        started = Daemon::start(&config, hang_up) => started?,
        () = &mut asked_to_stop => return Ok(()),
    };
    ready(&daemon.platform, &daemon.addresses);
    tokio::select! {
        () = asked_to_stop => daemon.stop().await,
        // Serving on without it would acknowledge nothing and expire nothing. A restart loses no lease.
        ended = &mut daemon.coordinator => bail!("the coordinator failed: {ended:?}"),
    }
}

struct Daemon {
    platform: Arc<Platform>,
    addresses: Addresses,
    health: HealthReporter,
    coordinator: JoinHandle<()>,
    stop_coordinator: CancellationToken,
    connections: Arc<Connections>,
    stop_serving: CancellationToken,
    hosted: Arc<HostedLeases>,
}

impl Daemon {
    async fn start(config: &Config, hang_up: Signal) -> anyhow::Result<Self> {
        // Whatever can be wrong with the settings is found before any library touches a chip.
        let credentials = config.credentials.as_deref().map(Credentials::load).transpose()?;
        let folder = Folder::open(&config.state_dir()?)?;
        let sockets = Sockets::bind(config)?;
        let (registry, platform) = platforms::load(config).await?;
        let (store, records) = folder.load(platform.clone())?;

        let (metrics, hosted) =
            (Arc::new(Metrics::new()), HostedLeases::new(platform.clone(), config.library_timeout()));
        let boot_id: Arc<str> = host::boot_id().context("cannot read the boot id; is /proc mounted?")?.into();
        // Counting from the clock keeps a poller from mistaking a restarted daemon's revision for one it knows.
        let first_revision = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
        let machine = Machine::new(Grid::new(&platform.topology), platform.reach(), config.policy(), first_revision);
        let mut task = coordinator::Task::new(machine, store, platform.clone(), hosted.clone(), metrics.clone());
        task.restore(unusable_chips(&platform), records, &boot_id).await?;

        let (stop_coordinator, stop_serving) = (CancellationToken::new(), CancellationToken::new());
        let (routes, health) = server::routes(Shared {
            registry,
            platform: platform.clone(),
            coordinator: task.handle(),
            hosted: hosted.clone(),
            limits: config.limits.clone(),
            boot_id,
            stop: stop_serving.clone(),
        })?;
        report_health(&health, ServingStatus::Serving).await;
        let mut limits = config.limits.clone();
        limits.connections = limits.connections.min(descriptors_for_connections()?);
        limits.connections_per_peer = limits.connections_per_peer.min(limits.connections.div_ceil(2));
        let gate = Gate::new(routes, &limits, metrics.clone());
        let connections = Connections::new(gate, &limits, config.keepalive(), metrics.clone(), stop_serving.clone());

        let addresses = sockets.addresses()?;
        let credentials = credentials.map(|loaded| watch::Sender::new(Arc::new(loaded)));
        connections.listen_unix(sockets.unix);
        if let Some(listener) = sockets.tcp {
            connections.listen_tcp(listener, credentials.as_ref().map(watch::Sender::subscribe));
        }
        if let Some(listener) = sockets.metrics {
            tokio::spawn(server::scrape::serve(listener, metrics, task.handle(), stop_serving.clone()));
        }
        tokio::spawn(reload_credentials(hang_up, config.credentials.clone().zip(credentials)));
        let coordinator = tokio::spawn(task.run(stop_coordinator.clone()));
        Ok(Self { platform, addresses, health, coordinator, stop_coordinator, connections, stop_serving, hosted })
    }

    async fn stop(self) -> anyhow::Result<()> {
        tracing::info!("stopping");
        report_health(&self.health, ServingStatus::NotServing).await;
        // The coordinator goes first, so that it never takes a closing connection for a holder hanging up.
        self.stop_coordinator.cancel();
        self.coordinator.await?;
        self.stop_serving.cancel();
        let (_overdue, ()) =
            tokio::join!(tokio::time::timeout(CLOSE_DEADLINE, self.connections.closed()), self.hosted.stop_all());
        Ok(())
    }
}

async fn report_health(health: &HealthReporter, status: ServingStatus) {
    for name in server::SERVICE_NAMES {
        health.set_service_status(name, status).await;
    }
}

fn unusable_chips(platform: &Platform) -> Vec<Event> {
    let topology = &platform.topology;
    let event = |(&id, reason): (&i32, &String)| {
        let chip = topology.chip_of(topology.tensor_cores().get(id).ok()?).slot;
        Some(Event::Observed {
            chip,
            observation: Observation { unavailable: Some(reason.as_str().into()), ..Default::default() },
        })
    };
    topology.unusable.iter().filter_map(event).collect()
}

/// Raises the limit on descriptors as far as it goes, and keeps some back for the store and driver processes.
fn descriptors_for_connections() -> anyhow::Result<usize> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let wanted = most.min(1 << 16);
    setrlimit(Resource::RLIMIT_NOFILE, wanted, most)?;
    Ok(wanted as usize * 3 / 4)
}

async fn reload_credentials(
    mut hang_up: Signal,
    source: Option<(std::path::PathBuf, watch::Sender<Arc<Credentials>>)>,
) {
    while hang_up.recv().await.is_some() {
        match source
            .as_ref()
            .map(|(folder, current)| Credentials::load(folder).map(|new| current.send_replace(Arc::new(new))))
        {
            Some(Ok(_)) => tracing::info!("credentials reloaded"),
            Some(Err(error)) => {
                tracing::error!(error = format!("{error:#}"), "credentials not reloaded; the old ones stay")
            }
            None => tracing::info!("SIGHUP ignored: there are no credentials to reload"),
        }
    }
}
