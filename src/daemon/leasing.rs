//! The part of the daemon that rests on one topology, and is made afresh when a probe finds another.

use std::sync::Arc;

use anyhow::Context;
use futures_util::FutureExt;
use tokio::{sync::watch, task::JoinHandle};
use tokio_util::sync::CancellationToken;
use tpud_core::lease::{Event, Grid, Hosts, Machine, boot_of};

use super::Daemon;
use crate::{
    agent::Agent,
    cluster::{Cluster, Membership},
    coordinator::{self, Coordinator},
    host,
    platform::{Platform, Registry},
    server::Shared,
    store::Folder,
};

pub enum Role {
    Alone(JoinHandle<anyhow::Result<()>>),
    Member(Membership),
}

pub struct Leasing {
    pub shared: Shared,
    pub role: Role,
    stop: CancellationToken,
}

fn shared(
    daemon: &Daemon,
    registry: Registry,
    platform: Arc<Platform>,
    coordinator: Coordinator,
    boot_id: String,
) -> Shared {
    Shared {
        registry: Arc::new(registry),
        platform,
        coordinator,
        hosted: daemon.hosted.clone(),
        prober: daemon.discovery.clone(),
        limits: daemon.config.limits.clone(),
        compute_users: daemon.config.compute_users.clone(),
        guards_chips: daemon.config.enforce,
        boot_id: boot_id.into(),
        peer_address: daemon.cluster.as_ref().map(|cluster| cluster.address().ip()),
        slice_name: daemon.cluster.as_ref().map(|cluster| cluster.name().to_owned()),
        lacks_quorum: Arc::default(),
        uncompacted: watch::Sender::new(None),
        stop: CancellationToken::new(),
    }
}

impl Leasing {
    pub async fn start(daemon: &Daemon, folder: Folder) -> anyhow::Result<Self> {
        let boot_id = host::boot_id().context("cannot read the boot id; is /proc mounted?")?;
        match &daemon.cluster {
            Some(cluster) => Self::as_member(daemon, folder, cluster, &boot_id).await,
            None => Self::alone(daemon, folder, boot_id).await,
        }
    }

    async fn alone(daemon: &Daemon, folder: Folder, boot_id: String) -> anyhow::Result<Self> {
        let Daemon { config, discovery, hosted, metrics, .. } = daemon;
        let (registry, platform) = discovery.platforms()?;
        let (store, records) = folder.load(platform.clone(), config.limits.history_mib).await?;
        let watch = discovery.watch(&platform).await?;
        let agent = Agent::new(platform.clone(), watch, hosted.clone(), Default::default());
        let first_view = Event::Viewed { host: agent.host(), view: agent.view() };
        let machine = coordinator::new_machine(&platform, config.policy());
        let mut task = coordinator::Task::new(machine, store, platform.clone(), Box::new(agent), metrics.clone());
        task.restore(records, &boot_id, Some(first_view)).await?;

        // So that a user database which is away as we start costs nobody their name.
        for owner in task.handle().snapshot().leases_after(0).map(|lease| &lease.request.owner) {
            if let Some(user) = owner.unix_user() {
                host::users::remember(user.uid, owner.name());
            }
            if config.enforce {
                // This starts the look-up, so that the uid is known by the time that a waiter is back.
                let _ = host::users::uid_of(owner, platform.local_rank());
            }
        }

        let shared = shared(daemon, registry, platform, task.handle(), boot_id);
        let stop = CancellationToken::new();
        let running = task.run(stop.clone());
        Ok(Self { shared, role: Role::Alone(tokio::spawn(running.map(Ok))), stop })
    }

    async fn as_member(daemon: &Daemon, folder: Folder, cluster: &Arc<Cluster>, boot_id: &str) -> anyhow::Result<Self> {
        let (registry, platform, measured_at) = cluster.platform().await?;
        let policy = daemon.config.policy();
        let stop = CancellationToken::new();
        let absent =
            Coordinator::absent(Machine::new(Grid::new(&platform.topology), 0..0, Hosts::Alone(0), policy.clone(), 0));
        let boot_id = boot_of(&platform.host_name(platform.topology.local_host()), boot_id);
        let shared = shared(daemon, registry, platform, absent, boot_id);
        let joining = cluster.join(shared.clone(), policy, measured_at, daemon.metrics.clone(), folder, stop.clone());
        Ok(Self { role: Role::Member(joining.await?), shared, stop })
    }

    /// Returns once each part that the daemon cannot do without has answered.
    pub fn pulse(&self) -> impl AsyncFn() + use<> {
        let alone = self.shared.coordinator.clone();
        let member = match &self.role {
            Role::Alone(_) => None,
            Role::Member(membership) => Some((membership.coordinator(), membership.agent())),
        };
        async move || {
            let coordinator = member.as_ref().map_or_else(|| alone.clone(), |(leading, _)| leading());
            // A refusal is an answer: a restart would not mend a full disk, and a member that does not lead has none.
            let _ = coordinator.request(Event::Tick).await;
            if let Some((_, agent)) = &member {
                agent.ask(|_| ()).await;
            }
        }
    }

    /// Returns only if something has gone wrong, or after `stop`.
    pub async fn ended(&mut self) -> anyhow::Result<()> {
        match &mut self.role {
            Role::Alone(task) | Role::Member(Membership { task, .. }) => task.await?,
        }
    }

    /// Returns once the store is closed. Driver processes are left for the caller to stop.
    pub async fn stop(mut self) -> anyhow::Result<()> {
        self.stop.cancel();
        self.ended().await
    }
}
