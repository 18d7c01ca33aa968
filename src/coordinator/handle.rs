//! How the rest of the daemon reaches the coordinator.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use tokio::{
    sync::{broadcast, mpsc, oneshot, watch},
    time::{Instant, timeout},
};
use tonic::Status;
use tpud_api::error::{Result, error};
use tpud_core::lease::{Event, Lease, Machine, Now, Time};

use super::{Follower, Forwarder, Journal};
use crate::{outage, store::History};

const RELEASE_PATIENCE: Duration = Duration::from_secs(5);

/// The state as of one commit.
pub type Snapshot = Arc<Machine>;

pub(super) struct Command {
    pub event: Event,
    /// `None` for a fact, which nobody awaits and which must not be lost.
    pub reply: Option<oneshot::Sender<Result<Outcome>>>,
    pub forwarder: Option<Arc<dyn Forwarder>>,
}

impl Command {
    pub fn fact(event: Event) -> Self {
        Self { event, reply: None, forwarder: None }
    }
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
    pub(super) history: Option<Arc<History>>,
    pub journal: watch::Sender<Journal>,
    /// Tells this coordinator's journal from any other's.
    pub term: u64,
}

impl Coordinator {
    /// For a daemon that does not lead its slice: it has no leases to show, and answers no request.
    pub fn absent(blank: Machine) -> Self {
        let (commands, snapshots) = (mpsc::unbounded_channel().0, watch::channel(Arc::new(blank)).1);
        let (revisions, started, journal) = (broadcast::Sender::new(1), Instant::now(), Default::default());
        Self { commands, snapshots, revisions, started, history: None, journal, term: 0 }
    }

    pub fn history(&self) -> Result<&History, Status> {
        self.history.as_deref().ok_or_else(outage::stopping)
    }

    /// The state, and the number that the journal's next happening will have.
    pub fn begin_watching(&self) -> (Snapshot, u64) {
        let mut begun = None;
        self.journal.send_if_modified(|journal| begun.replace(journal.begin(self.snapshot())).is_some());
        begun.expect("the closure has run")
    }

    /// Returns once the change is durable. Dropping the future does not cancel the change.
    pub async fn request(&self, event: Event) -> Result<Outcome, Status> {
        self.send(event, None).await
    }

    async fn send(&self, event: Event, forwarder: Option<Arc<dyn Forwarder>>) -> Result<Outcome, Status> {
        let (reply, replied) = oneshot::channel();
        self.commands.send(Command { event, reply: Some(reply), forwarder }).map_err(|_| outage::stopping())?;
        Ok(replied.await.map_err(|_| outage::stopping())??)
    }

    /// For `Acquire`, `Join` and `Attach`.
    pub async fn follow(&self, event: Event, forwarder: Option<Arc<dyn Forwarder>>) -> Result<Follower, Status> {
        let too_late =
            || error!(Reason::HostNotNeeded, "the gang has run on other hosts, so this one is not needed").into();
        self.send(event, forwarder).await?.follower.ok_or_else(too_late)
    }

    /// Waits a little for the chips to come free, so that the caller can acquire them again at once.
    pub async fn release(&self, release: Event) -> Result<(), Status> {
        if let Some(id) = self.request(release).await?.lease.map(|lease| lease.id) {
            self.until(RELEASE_PATIENCE, |machine| !machine.is_letting_go(id)).await;
        }
        Ok(())
    }

    /// Returns once the state is as wanted, or `patience` is over.
    pub async fn until(&self, patience: Duration, is_wanted: impl Fn(&Machine) -> bool) {
        let _ = timeout(patience, self.snapshots.clone().wait_for(|machine| is_wanted(machine))).await;
    }

    /// Tells of something that has happened. Once the daemon is stopping, nothing counts any more.
    pub fn report(&self, event: Event) {
        let _ = self.commands.send(Command::fact(event));
    }

    /// Never waits for the coordinator, and holds every change that has been acknowledged.
    pub fn snapshot(&self) -> Snapshot {
        self.snapshots.borrow().clone()
    }

    /// A snapshot for each commit that changes the revision.
    pub fn revisions(&self) -> broadcast::Receiver<Snapshot> {
        self.revisions.subscribe()
    }

    pub fn time(&self) -> Time {
        self.started.elapsed()
    }

    pub(super) fn now(&self) -> Now {
        Now { time: self.time(), wall: SystemTime::now() }
    }
}
