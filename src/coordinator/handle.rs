//! How the rest of the daemon reaches the coordinator.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use tokio::{
    sync::{broadcast, mpsc, oneshot, watch},
    time::Instant,
};
use tonic::Status;

use super::Follower;
use crate::{
    api,
    error::Result,
    lease::{Event, Lease, LeaseId, Machine, Now, Time},
};

/// The state as of one commit.
pub type Snapshot = Arc<Machine>;

pub(super) struct Command {
    pub event: Event,
    /// `None` for a fact, which nobody awaits and which must not be lost.
    pub reply: Option<oneshot::Sender<Result<Outcome>>>,
}

pub struct Outcome {
    /// The lease that the request was about, if it lives on.
    pub lease: Option<Arc<Lease>>,
    /// For `Acquire` and `Attach`.
    pub follower: Option<Follower>,
}

#[derive(Clone)]
pub struct Coordinator {
    pub(super) commands: mpsc::UnboundedSender<Command>,
    pub(super) snapshots: watch::Receiver<Snapshot>,
    pub(super) revisions: broadcast::Sender<Snapshot>,
    pub(super) started: Instant,
}

impl Coordinator {
    /// Returns once the change is durable. Dropping the future does not cancel the change.
    pub async fn request(&self, event: Event) -> Result<Outcome, Status> {
        let (reply, replied) = oneshot::channel();
        self.commands.send(Command { event, reply: Some(reply) }).map_err(|_| api::stopping())?;
        Ok(replied.await.map_err(|_| api::stopping())??)
    }

    /// Tells of something that has happened. Once the daemon is stopping, nothing counts any more.
    pub fn report(&self, event: Event) {
        let _ = self.commands.send(Command { event, reply: None });
    }

    /// Never waits for the coordinator, and holds every change that has been acknowledged.
    pub fn snapshot(&self) -> Snapshot {
        self.snapshots.borrow().clone()
    }

    /// A snapshot for each commit that changes the revision.
    pub fn revisions(&self) -> broadcast::Receiver<Snapshot> {
        self.revisions.subscribe()
    }

    /// Waits, but no longer than `patience`, until a lease that is over has let go of its chips.
    pub async fn drained(&self, id: LeaseId, patience: Duration) {
        let mut snapshots = self.snapshots.clone();
        let _ = tokio::time::timeout(patience, snapshots.wait_for(|machine| machine.lease(id).is_err())).await;
    }

    pub fn time(&self) -> Time {
        self.started.elapsed()
    }

    pub(super) fn now(&self) -> Now {
        Now { time: self.time(), wall: SystemTime::now() }
    }
}
