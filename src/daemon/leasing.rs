//! The part of the daemon that rests on one topology, and is made afresh when a probe finds another.

use std::{sync::Arc, time::SystemTime};

use anyhow::Context;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::Config;
use crate::{
    coordinator::{self, Coordinator, LocalHost},
    discovery::Discovery,
    driver::HostedLeases,
    host::{self, watch::ChipWatch},
    lease::{Grid, Machine},
    metrics::Metrics,
    platform::{Platform, Registry},
    store::Folder,
};

pub struct Leasing {
    pub registry: Arc<Registry>,
    pub platform: Arc<Platform>,
    pub coordinator: Coordinator,
    pub hosted: Arc<HostedLeases>,
    pub boot_id: Arc<str>,
    pub task: JoinHandle<()>,
    stop: CancellationToken,
}

impl Leasing {
    pub async fn start(
        config: &Config,
        discovery: &Discovery,
        folder: Folder,
        metrics: &Arc<Metrics>,
    ) -> anyhow::Result<Self> {
        let (registry, platform) = discovery.platforms()?;
        let (store, records) = folder.load(platform.clone())?;
        let boot_id: Arc<str> = host::boot_id().context("cannot read the boot id; is /proc mounted?")?.into();
        let hosted = HostedLeases::new(platform.clone(), config.library_timeout(), config.limits.hosted_mib_per_chip)?;
        let local_host = LocalHost {
            first_slot: platform.topology.local_host().slots.start,
            watch: ChipWatch::start(discovery.subjects(&platform)?).await,
            hosted: hosted.clone(),
        };

        // Counting from the clock keeps a poller from mistaking a restarted daemon's revision for one it knows.
        let first_revision = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
        let machine = Machine::new(Grid::new(&platform.topology), platform.reach(), config.policy(), first_revision);
        let mut task = coordinator::Task::new(machine, store, platform.clone(), local_host, metrics.clone());
        task.restore(records, &boot_id).await?;

        let (coordinator, stop) = (task.handle(), CancellationToken::new());
        let task = tokio::spawn(task.run(stop.clone()));
        Ok(Self { registry: Arc::new(registry), platform, coordinator, hosted, boot_id, task, stop })
    }

    /// Returns once the store is closed. Driver processes are left for the caller to stop.
    pub async fn stop(self) -> anyhow::Result<()> {
        self.stop.cancel();
        Ok(self.task.await?)
    }
}
