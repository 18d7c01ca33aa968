//! Measuring the chips, which opens all of them, and so needs a lease like any other use.

use std::{sync::Arc, time::Duration};

use tonic::Status;
use tpud_api::{
    error::{Error, error, fail},
    secret,
};
use tpud_core::lease::{Demand, Event, Principal, Request, Secret};

use super::Discovery;
use crate::{convert, coordinator::Coordinator, platform::Platform};

#[tonic::async_trait]
pub trait Prober: Send + Sync {
    /// Returns whether the answer is new. If it is, the daemon is about to take it up.
    async fn probe(&self, platform: &Platform, coordinator: &Coordinator, wait: Duration) -> Result<bool, Status>;
}

#[tonic::async_trait]
impl Prober for Discovery {
    async fn probe(&self, platform: &Platform, coordinator: &Coordinator, wait: Duration) -> Result<bool, Status> {
        let is_new =
            under_lease(platform, coordinator, wait, self.measure(&platform.name, self.settings.library_timeout))
                .await?;
        if is_new {
            self.announce_remeasured();
        }
        Ok(is_new)
    }
}

/// `measure` says whether the answer is new, or why there is none. If it is new, the chips stay leased until the daemon
/// has started afresh, so that nobody is given them on the strength of the old layout.
pub async fn under_lease(
    platform: &Platform,
    coordinator: &Coordinator,
    wait: Duration,
    measure: impl Future<Output = Result<bool, String>>,
) -> Result<bool, Status> {
    if platform.is_simulated() {
        fail!(FAILED_PRECONDITION, "the simulator has nothing to measure");
    }
    let request = Request::new(Principal::Probe, Demand::Exactly(platform.reach().collect()));
    let acquire =
        Event::Acquire { request: Arc::new(request), wait, secret: Secret::new(&secret::generate()), boot_id: None };
    let mut follower = (coordinator.follow(acquire, None).await).map_err(|status| Error {
        message: format!("measuring needs every chip: {}", status.message()),
        ..status.into()
    })?;
    let lease = follower.granted().await?;

    let ended = async {
        loop {
            if let Some(ending) = follower.next().await?.ending {
                return Err::<bool, Status>(convert::lease::refusal(&ending).into());
            }
        }
    };
    let outcome = tokio::select! {
        ended = ended => return ended,
        outcome = measure => outcome,
    };
    if outcome == Ok(true) {
        follower.finish();
    } else {
        coordinator.release(Event::release(lease.id)).await?;
    }
    Ok(outcome.map_err(|reason| error!(FAILED_PRECONDITION, "nothing was measured: {reason}"))?)
}
