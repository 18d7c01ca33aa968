//! A lease that is held for as long as a value lives.

use tokio::{
    sync::{oneshot, watch},
    task::JoinHandle,
};
use tonic::{Code, Status};

use super::{
    Client, keep_only_device_variables,
    retry::{Backoff, WaitBudget},
};
use crate::api::{self, v1};

/// Something that has happened to a held lease.
#[derive(Clone, Debug)]
pub enum Update {
    /// The lease as it now stands: waiting, with its place in the queue, or active, with any notice.
    Lease(Box<v1::Lease>),
    /// The daemon cannot be reached. That ends no lease, and the guard keeps trying.
    Disconnected,
    /// The lease is over, or was never granted. Stop using its chips.
    Ended(Status),
}

/// How a `local_job` stands as its lease is released.
#[derive(Clone, Debug, Default)]
pub struct JobEnd {
    /// None of its processes is left, so the chips need not wait for this one to exit.
    pub is_gone: bool,
    /// How it failed, if it did. This ends the rest of its gang.
    pub failure: Option<String>,
}

#[derive(Clone, Default)]
struct Known {
    lease: v1::Lease,
    secret: String,
    is_disconnected: bool,
    ended: Option<Status>,
}

/// Holds a lease, across restarts of the daemon and cuts in the network, and releases it when dropped.
pub struct LeaseGuard {
    known: watch::Receiver<Known>,
    /// Dropping it tells the task to release the lease. Sending on it also says how the job stands.
    keep: oneshot::Sender<JobEnd>,
    task: JoinHandle<Result<(), Status>>,
}

impl LeaseGuard {
    pub(super) fn start(client: Client, request: v1::HoldRequest) -> Self {
        let (publish, known) = watch::channel(Known::default());
        let (keep, mut dropped) = oneshot::channel();
        let task = tokio::spawn(async move {
            let (rank_only, last) = (!request.gang.is_empty(), publish.subscribe());
            let holding = hold(&client, request, publish);
            tokio::pin!(holding);
            let said = tokio::select! {
                () = &mut holding => dropped.await,
                said = &mut dropped => said,
            };
            let JobEnd { is_gone: job_ended, failure } = said.unwrap_or_default();
            // The stream stays open meanwhile, so that the lease ends as released and not as hung up.
            let Known { lease, secret, ended, .. } = last.borrow().clone();
            // The chips of a lease that has ended still wait to hear that its job has.
            if lease.id.is_empty() || (ended.is_some() && !job_ended) {
                return Ok(());
            }
            let failure = failure.unwrap_or_default();
            match client
                .send_release(v1::ReleaseRequest { lease_id: lease.id, secret, job_ended, rank_only, failure })
                .await
            {
                Err(status) if status.code() != Code::NotFound => Err(status),
                _ => Ok(()),
            }
        });
        Self { known, keep, task }
    }

    /// The lease as last heard of.
    pub fn lease(&self) -> v1::Lease {
        self.known.borrow().lease.clone()
    }

    pub fn secret(&self) -> String {
        self.known.borrow().secret.clone()
    }

    /// Waits for the next update, skipping any that it has already overtaken. After `Ended` it repeats that.
    pub async fn next(&mut self) -> Update {
        let is_over = self.known.changed().await.is_err();
        let known = self.known.borrow_and_update();
        match &known.ended {
            Some(status) => Update::Ended(status.clone()),
            None if is_over => Update::Ended(Status::cancelled("the runtime is shutting down")),
            None if known.is_disconnected => Update::Disconnected,
            None => Update::Lease(Box::new(known.lease.clone())),
        }
    }

    /// Waits until the chips are ours.
    pub async fn granted(&mut self) -> Result<v1::Lease, Status> {
        self.known.mark_changed();
        loop {
            match self.next().await {
                Update::Lease(lease) if lease.state() == v1::LeaseState::Active => return Ok(*lease),
                Update::Ended(status) => return Err(status),
                _ => {}
            }
        }
    }

    /// As dropping it, but returns once the daemon has confirmed.
    pub async fn release(self) -> Result<(), Status> {
        self.finish(JobEnd::default()).await
    }

    /// As `release`, for a `local_job`.
    pub async fn finish(self, end: JobEnd) -> Result<(), Status> {
        // It fails only if the runtime is shutting down.
        let _ = self.keep.send(end);
        self.task.await.map_err(|cause| Status::cancelled(cause.to_string()))?
    }
}

/// Returns when the lease has ended.
async fn hold(client: &Client, mut request: v1::HoldRequest, publish: watch::Sender<Known>) {
    let (budget, mut backoff) = (WaitBudget::new(request.wait), Backoff::new());
    let ended = loop {
        let status = match follow(client, &mut request, &publish, &mut backoff).await {
            Ok(ending) => break Status::aborted(ending.message),
            Err(status) => status,
        };
        // However long the daemon is away, it gives a holder time to come back; so a holder never gives up.
        let is_granted = publish.borrow().lease.fence > 0;
        if !api::is_outage(&status) || (!is_granted && backoff.gives_up(&status, &budget)) {
            break status;
        }
        publish.send_if_modified(|known| !std::mem::replace(&mut known.is_disconnected, true));
        backoff.pause().await;
        request.wait = budget.remaining();
    };
    publish.send_modify(|known| known.ended = Some(ended));
}

/// One stream. Leaves `request` ready to re-attach.
async fn follow(
    client: &Client,
    request: &mut v1::HoldRequest,
    publish: &watch::Sender<Known>,
    backoff: &mut Backoff,
) -> Result<v1::Ending, Status> {
    let mut stream = client.leases().hold(request.clone()).await?.into_inner();
    while let Some(v1::HoldResponse { secret, lease: Some(mut lease) }) = stream.message().await? {
        keep_only_device_variables(&mut lease);
        *backoff = Backoff::new();
        (request.lease_id, request.secret) = (lease.id.clone(), secret.clone());
        let ending = lease.ending.clone();
        let ended = ending.as_ref().map(|ending| Status::aborted(&ending.message));
        publish.send_replace(Known { lease, secret, is_disconnected: false, ended });
        if let Some(ending) = ending {
            return Ok(ending);
        }
    }
    Err(api::stopping())
}
