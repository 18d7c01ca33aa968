//! Riding out a daemon's restart.

use std::time::Duration;

use tokio::time::Instant;
use tonic::Status;

use crate::{api, lease::RESTART_GRACE};

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Pauses between attempts, for longer each time.
pub struct Backoff {
    pause: Duration,
    failing_since: Option<Instant>,
}

impl Backoff {
    pub fn new() -> Self {
        Self { pause: FIRST_PAUSE, failing_since: None }
    }

    pub async fn pause(&mut self) {
        self.failing_since.get_or_insert_with(Instant::now);
        tokio::time::sleep(self.pause).await;
        self.pause = LONGEST_PAUSE.min(self.pause * 2);
    }

    /// Whether to stop asking for chips. After an attempt whose outcome is unknown, that would be to leak a lease.
    pub fn gives_up(&self, outage: &Status, budget: &WaitBudget) -> bool {
        budget.is_spent() && (self.is_exhausted() || (self.failing_since.is_none() && api::is_unled(outage)))
    }

    /// Whether the attempts have been failing for longer than a restart should take.
    pub fn is_exhausted(&self) -> bool {
        self.failing_since.is_some_and(|since| since.elapsed() > RESTART_GRACE)
    }
}

/// What is left of a request's `wait`, so that retries do not start it afresh.
pub struct WaitBudget {
    wait: Option<Duration>,
    started: Instant,
}

impl WaitBudget {
    pub fn new(wait: Option<prost_types::Duration>) -> Self {
        let wait = wait.and_then(|wait| Duration::try_from(wait).ok()).filter(|wait| !wait.is_zero());
        Self { wait, started: Instant::now() }
    }

    /// Never zero, which would mean "do not queue".
    pub fn remaining(&self) -> Option<prost_types::Duration> {
        self.wait.map(|wait| api::duration(wait.saturating_sub(self.started.elapsed()).max(Duration::from_millis(1))))
    }

    fn is_spent(&self) -> bool {
        self.wait.is_none_or(|wait| self.started.elapsed() > wait)
    }
}
