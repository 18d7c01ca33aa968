//! Tells systemd how the daemon is. Without systemd, it does nothing.

use sd_notify::NotifyState;

use crate::{coordinator::Coordinator, lease::Event};

pub fn tell(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!(%error, "cannot notify systemd");
    }
}

/// Never returns. Only a coordinator that answers counts as alive.
pub async fn feed_watchdog(coordinator: Coordinator) {
    while let Some(deadline) = sd_notify::watchdog_enabled() {
        // A refusal is an answer: a restart would not mend a full disk.
        let _ = coordinator.request(Event::Tick).await;
        tell(NotifyState::Watchdog);
        tokio::time::sleep(deadline / 3).await;
    }
    std::future::pending().await
}
