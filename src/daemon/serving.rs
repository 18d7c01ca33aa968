//! Answers calls on the daemon's sockets, for one [`Leasing`].

use std::{sync::Arc, time::Duration};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tonic_health::{ServingStatus, server::HealthReporter};

use super::{Config, leasing::Leasing, sockets::Sockets};
use crate::{
    credentials::Credentials,
    discovery::Discovery,
    metrics::Metrics,
    server::{self, Connections, Gate, Shared},
};

/// How long connections have to close once their streams have been ended.
const CLOSE_DEADLINE: Duration = Duration::from_secs(1);

/// What lasts for as long as the process.
pub struct Fixtures {
    pub config: Config,
    pub discovery: Arc<Discovery>,
    pub sockets: Sockets,
    pub credentials: Option<watch::Receiver<Arc<Credentials>>>,
    pub metrics: Arc<Metrics>,
}

pub struct Serving {
    pub leasing: Leasing,
    health: HealthReporter,
    connections: Arc<Connections>,
    stop: CancellationToken,
}

impl Serving {
    pub async fn start(fixtures: &Fixtures, leasing: Leasing) -> anyhow::Result<Self> {
        let Fixtures { config, discovery, sockets, credentials, metrics } = fixtures;
        let stop = CancellationToken::new();
        let (routes, health) = server::routes(Shared {
            registry: leasing.registry.clone(),
            platform: leasing.platform.clone(),
            coordinator: leasing.coordinator.clone(),
            hosted: leasing.hosted.clone(),
            discovery: discovery.clone(),
            limits: config.limits.clone(),
            compute_users: config.compute_users.clone(),
            boot_id: leasing.boot_id.clone(),
            stop: stop.clone(),
        })?;
        report_health(&health, ServingStatus::Serving).await;

        let mut limits = config.limits.clone();
        limits.connections = limits.connections.min(descriptors_for_connections()?);
        limits.connections_per_peer = limits.connections_per_peer.min(limits.connections.div_ceil(2));
        let gate = Gate::new(routes, &limits, metrics.clone());
        let connections = Connections::new(gate, &limits, config.keepalive(), metrics.clone(), stop.clone());
        sockets.unix.iter().for_each(|socket| connections.listen_unix(socket.clone()));
        if let Some(listener) = sockets.tcp.clone() {
            connections.listen_tcp(listener, credentials.clone());
        }
        if let Some(listener) = sockets.metrics.clone() {
            tokio::spawn(server::scrape::serve(listener, metrics.clone(), leasing.coordinator.clone(), stop.clone()));
        }
        if let Some(listener) = sockets.health.clone() {
            tokio::spawn(server::health::serve(listener, health.clone(), stop.clone()));
        }
        Ok(Self { leasing, health, connections, stop })
    }

    pub async fn stop(self) -> anyhow::Result<()> {
        report_health(&self.health, ServingStatus::NotServing).await;
        // The coordinator goes first, so that it never takes a closing connection for a holder hanging up.
        let hosted = self.leasing.hosted.clone();
        self.leasing.stop().await?;
        self.stop.cancel();
        let (_overdue, ()) =
            tokio::join!(tokio::time::timeout(CLOSE_DEADLINE, self.connections.closed()), hosted.stop_all());
        Ok(())
    }
}

async fn report_health(health: &HealthReporter, status: ServingStatus) {
    for name in server::SERVICE_NAMES {
        health.set_service_status(name, status).await;
    }
}

/// Raises the limit on descriptors as far as it goes, and keeps some back for the store and driver processes.
fn descriptors_for_connections() -> anyhow::Result<usize> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let wanted = most.min(1 << 16);
    setrlimit(Resource::RLIMIT_NOFILE, wanted, most)?;
    Ok(wanted as usize * 3 / 4)
}
