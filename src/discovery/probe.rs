//! Measuring the chips, which opens all of them, and so needs a lease like any other use.

use std::{sync::Arc, time::Duration};

use tonic::Status;

use super::Discovery;
use crate::{
    api,
    coordinator::Coordinator,
    error::{error, fail},
    lease::{Demand, Event, PROBE, Request, Scope, Secret},
    platform::Platform,
    secret,
};

impl Discovery {
    /// Returns whether the answer is new. If it is, [`Self::remeasured`] returns, and the chips stay leased until the
    /// daemon has started afresh, so that nobody is given them on the strength of the old layout.
    pub async fn probe(
        &self,
        platform: &Platform,
        coordinator: &Coordinator,
        wait: Duration,
        deadline: Duration,
    ) -> Result<bool, Status> {
        if platform.is_simulated() {
            fail!(FAILED_PRECONDITION, "the simulator has nothing to measure");
        }
        let request = Request {
            caller: PROBE.into(),
            owner: PROBE.into(),
            request_id: None,
            name: String::new(),
            labels: Default::default(),
            demand: Demand::Exactly(platform.topology.local_host().slots.clone().collect()),
            scope: Scope::Stream { linger: Duration::ZERO },
            hosted: false,
            preemptible: false,
            job: None,
        };
        let secret = Secret::new(&secret::generate());
        let acquire = Event::Acquire { request: Arc::new(request), wait, secret, boot_id: None };
        let mut follower = coordinator.follow(acquire).await.map_err(|status| {
            Status::new(status.code(), format!("measuring needs every chip of this host: {}", status.message()))
        })?;
        let lease = follower.granted().await?;

        let ended = async {
            loop {
                if let Some(ending) = follower.next().await?.ending {
                    return Err::<bool, Status>(api::lease::refusal(&ending).into());
                }
            }
        };
        let outcome = tokio::select! {
            ended = ended => return ended,
            outcome = self.measure(&platform.name, deadline) => outcome,
        };
        if outcome == Ok(true) {
            follower.finish();
            self.remeasured.notify_one();
        } else {
            coordinator.release(lease.id, false).await?;
        }
        Ok(outcome.map_err(|reason| error!(FAILED_PRECONDITION, "nothing was measured: {reason}"))?)
    }
}
