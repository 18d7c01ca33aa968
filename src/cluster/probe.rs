//! Measures a slice on all its hosts at once, as libtpu demands.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::future::join_all;
use itertools::Itertools;
use tokio::{sync::Mutex, time::sleep};
use tonic::{Code, Status};

use super::{Cluster, json, roster::Roster};
use crate::{
    coordinator::Coordinator,
    discovery::{self, Prober, SliceMeasurement},
    platform::Platform,
    wire::peer::answer::Measured,
};

const LOOK_FOR_A_CHANCE_EVERY: Duration = Duration::from_millis(250);
/// How long a probe that a waiter needs stays in the queue, and the pause after one that has failed.
const PATIENCE: Duration = Duration::from_secs(600);

pub struct SliceProber {
    pub cluster: Arc<Cluster>,
    pub roster: Roster,
    /// Probes that are started together, as on every host at once, share one run.
    pub last: Mutex<Option<Result<bool, Status>>>,
}

impl SliceProber {
    /// For a slice whose layout is assumed: measures it when it is idle, or when a waiter needs that. Never returns.
    pub async fn measure_when_possible(&self, platform: &Platform, coordinator: &Coordinator) {
        loop {
            let machine = coordinator.snapshot();
            let is_needed = machine.waiters().any(|waiter| machine.grid().lacks_positions_for(&waiter.request.demand));
            let is_idle = machine.grantable().len() == machine.grid().chip_count();
            let is_worth_trying = is_needed || (is_idle && !self.cluster.has_failed_to_measure.load(Relaxed));
            if is_worth_trying && self.roster.borrow().iter().all(|it| it.as_ref().is_some_and(|it| it.is_welcomed())) {
                let wait = if is_needed { PATIENCE } else { Duration::ZERO };
                let outcome = self.probe(platform, coordinator, wait).await;
                if let Some(status) = outcome.err().filter(|status| status.code() == Code::FailedPrecondition) {
                    tracing::warn!(why = status.message(), "the layout is assumed; `tpud probe` tries again");
                    self.cluster.has_failed_to_measure.store(true, Relaxed);
                    sleep(PATIENCE).await;
                }
            }
            sleep(LOOK_FOR_A_CHANCE_EVERY).await;
        }
    }

    async fn measure(&self, platform: &Platform) -> Result<bool, String> {
        let sessions = self.roster.borrow().clone();
        let answers = join_all(sessions.iter().map(async |session| session.as_ref()?.ask(true).await?)).await;
        let named = platform.topology.hosts().iter().map(|host| platform.host_name(host)).zip(answers);
        let (measured, failures): (Vec<_>, Vec<_>) = named
            .map(|(name, answer)| {
                let measured = match answer {
                    Some(Measured::MeasurementJson(measurement)) => {
                        json::decode(&measurement).map_err(|error| error.message)
                    }
                    Some(Measured::Failure(why)) => Err(why),
                    None => Err("no answer".to_owned()),
                };
                measured.map_err(|why| format!("{name}: {why}"))
            })
            .partition_result();
        if !failures.is_empty() {
            return Err(failures.iter().take(4).join("; "));
        }

        let new = SliceMeasurement::new(measured)?;
        let directory = &self.cluster.directory;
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
            Err(_) => {
                let last = self.last.lock().await;
                // There is no outcome if the run that we have waited for was called off.
                if let Some(outcome) = &*last {
                    return outcome.clone();
                }
                last
            }
        };
        *last = None;
        let outcome = discovery::under_lease(platform, coordinator, wait, self.measure(platform)).await;
        *last = Some(outcome.clone());
        outcome
    }
}
