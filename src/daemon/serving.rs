//! Answers calls on the daemon's sockets, for one [`Leasing`].

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tonic_health::{ServingStatus, server::HealthReporter};

use super::{
    Daemon,
    leasing::{Leasing, Role},
};
use crate::{
    cluster,
    server::{self, Connections, Gate, Limits, scrape},
};

/// How long connections have to close once their streams have been ended.
const CLOSE_DEADLINE: Duration = Duration::from_secs(1);

pub struct Serving {
    pub leasing: Leasing,
    health: HealthReporter,
    connections: Vec<Arc<Connections>>,
}

impl Serving {
    pub async fn start(daemon: &Daemon, mut leasing: Leasing) -> anyhow::Result<Self> {
        let Daemon { config, sockets, credentials, metrics, .. } = daemon;
        let stop = leasing.shared.stop.clone();
        let coordinator = leasing.shared.coordinator.clone();
        let (routes, health) = server::routes(Arc::new(leasing.shared.clone()))?;
        report_health(&health, ServingStatus::Serving).await;

        let mut limits = config.limits.clone();
        limits.connections = limits.connections.min(descriptors_for_connections()?);
        limits.connections_per_peer = limits.connections_per_peer.min(limits.connections.div_ceil(2));
        let host = leasing.shared.platform.local_rank();
        let connections_for = |router, keepalive, limits: &Limits| {
            let gate = Gate::new(routes.clone(), router, host, limits, metrics.clone());
            Connections::new(gate, limits, keepalive, metrics.clone(), stop.clone())
        };
        let mut connections = Vec::new();
        let mut router = None;
        let mut leader: scrape::Leader = Arc::new(move || coordinator.clone());
        if let (Role::Member(membership), Some(cluster)) = (&mut leasing.role, &daemon.cluster) {
            // Each user's forwarded calls have a connection to themselves, and that must hold all of them.
            let streams_per_connection = limits.calls_per_user.saturating_mul(2).try_into().unwrap_or(u32::MAX);
            let limits = Limits { streams_per_connection, ..limits.clone() };
            let peers = connections_for(Some(membership.for_peers.clone()), cluster::KEEPALIVE, &limits);
            peers.listen_to_peers(cluster.listener.clone(), cluster.tls.clone());
            connections.push(peers);
            membership.joined().await?;
            router = Some(membership.for_clients.clone());
            leader = Arc::new(membership.coordinator());
        }

        let clients = connections_for(router, config.keepalive(), &limits);
        for socket in &sockets.unix {
            clients.listen_unix(socket.clone(), !config.no_socket_admins);
        }
        if let Some(listener) = sockets.tcp.clone() {
            clients.listen_tcp(listener, credentials.clone());
        }
        connections.push(clients);
        if let Some(listener) = sockets.metrics.clone() {
            tokio::spawn(scrape::serve(listener, metrics.clone(), leader, stop.clone()));
        }
        if let Some(listener) = sockets.health.clone() {
            tokio::spawn(server::health::serve(listener, health.clone(), stop));
        }
        Ok(Self { leasing, health, connections })
    }

    pub async fn stop(self) -> anyhow::Result<()> {
        report_health(&self.health, ServingStatus::NotServing).await;
        // The coordinator goes first, so that it never takes a closing connection for a holder hanging up.
        let stop = self.leasing.shared.stop.clone();
        self.leasing.stop().await?;
        stop.cancel();
        let _overdue =
            tokio::time::timeout(CLOSE_DEADLINE, join_all(self.connections.iter().map(|it| it.closed()))).await;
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
