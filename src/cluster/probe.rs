//! Measures a slice on all its hosts at once, as libtpu demands.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use itertools::Itertools;
use tokio::sync::Mutex;
use tonic::Status;

use super::{Cluster, roster::Roster};
use crate::{
    coordinator::Coordinator,
    discovery::{self, Prober, SliceMeasurement},
    platform::Platform,
};

pub struct SliceProber {
    pub cluster: Arc<Cluster>,
    pub roster: Roster,
    /// Probes that are started together, as on every host at once, share one run.
    pub last: Mutex<Option<Result<bool, Status>>>,
}

impl SliceProber {
    async fn measure(&self, platform: &Platform) -> Result<bool, String> {
        let sessions = self.roster.borrow().clone();
        let answers = join_all(sessions.iter().map(async |session| session.as_ref()?.ask(true).await?)).await;
        let named = platform.topology.hosts().iter().map(|host| platform.host_name(host)).zip(answers);
        let (measured, failures): (Vec<_>, Vec<_>) = named
            .map(|(name, answer)| {
                answer.unwrap_or_else(|| Err("no answer".to_owned())).map_err(|why| format!("{name}: {why}"))
            })
            .partition_result();
        if !failures.is_empty() {
            return Err(failures.iter().take(4).join("; "));
        }

        let (new, directory) = (SliceMeasurement::new(measured)?, &self.cluster.directory);
        let store = async {
            let (known, measured_at) = directory.measurement().await?;
            let is_new = known.as_ref() != Some(&new);
            if is_new {
                directory.set_measurement(measured_at, Some(&new)).await?;
            }
            Ok(is_new)
        };
        store.await.map_err(|status: Status| status.message().to_owned())
    }
}

#[tonic::async_trait]
impl Prober for SliceProber {
    async fn probe(&self, platform: &Platform, coordinator: &Coordinator, wait: Duration) -> Result<bool, Status> {
        let mut last = match self.last.try_lock() {
            Ok(last) => last,
            Err(_) => match self.last.lock().await {
                last if last.is_none() => last,
                last => return last.clone().expect("just checked"),
            },
        };
        *last = None;
        last.insert(discovery::under_lease(platform, coordinator, wait, self.measure(platform)).await).clone()
    }
}
