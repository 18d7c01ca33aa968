//! A lease that is held for as long as a value lives.

use std::time::SystemTime;

use tokio::{
    sync::{oneshot, watch},
    task::JoinHandle,
    time::{sleep, timeout},
};
use tonic::{Code, Status};
use tpud_api::{
    error::{Error, Reason, error},
    v1,
    variables::keep_only_device_variables,
};

use crate::{
    ANSWER_DEADLINE, Client, api, connect,
    retry::{Backoff, RESTART_PATIENCE, WaitBudget},
};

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

/// Holds a lease, across restarts of the daemon and cuts in the network, and releases it when dropped. A gang's rank
/// whose guard is dropped has failed; one that has succeeded calls [`release`](Self::release) or [`finish`](Self::finish).
pub struct LeaseGuard {
    known: watch::Receiver<Known>,
    /// Dropping it tells the task to release the lease. Sending on it also says how the job stands.
    keep: oneshot::Sender<v1::ReleaseRequest>,
    task: JoinHandle<Result<(), Status>>,
}

impl LeaseGuard {
    pub(crate) fn start(client: Client, request: v1::HoldRequest) -> Self {
        let (publish, known) = watch::channel(Known::default());
        let (keep, dropped) = oneshot::channel();
        let task = tokio::spawn(hold_and_release(client, request, publish, dropped));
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

    /// Returns once the daemon has confirmed.
    pub async fn release(self) -> Result<(), Status> {
        self.finish(JobEnd::default()).await
    }

    /// As `release`, for a `local_job`.
    pub async fn finish(self, JobEnd { is_gone, failure }: JobEnd) -> Result<(), Status> {
        let job_end_time = is_gone.then(|| SystemTime::now().into());
        let failure = failure.unwrap_or_default();
        self.finish_with(v1::ReleaseRequest { job_ended: is_gone, failure, job_end_time, ..Default::default() }).await
    }

    /// As `finish`, with all that a release can say of a job, such as its exit status. The guard fills in which lease
    /// or rank it is about.
    pub async fn finish_with(self, report: v1::ReleaseRequest) -> Result<(), Status> {
        // It fails only if the runtime is shutting down.
        let _ = self.keep.send(report);
        self.task.await.map_err(|cause| Status::cancelled(cause.to_string()))?
    }
}

/// The guard's task. It holds the lease until `dropped` resolves, and then releases it.
async fn hold_and_release(
    client: Client,
    request: v1::HoldRequest,
    publish: watch::Sender<Known>,
    mut dropped: oneshot::Receiver<v1::ReleaseRequest>,
) -> Result<(), Status> {
    let rank_only = !request.gang.is_empty();
    let guest_only = request.guest;
    let mut last = publish.subscribe();
    let mut holding = Box::pin(hold(&client, request, publish));
    let said = tokio::select! {
        () = &mut holding => dropped.await,
        said = &mut dropped => {
            // A request that is on its way makes a lease, which only its first reply lets us release.
            let is_answered = last.wait_for(|known| !known.lease.id.is_empty() || known.is_disconnected);
            tokio::select! {
                biased;
                _ = timeout(ANSWER_DEADLINE, is_answered) => {}
                () = &mut holding => {}
            }
            said
        }
    };
    let report = said.unwrap_or_else(|_| {
        // A rank has succeeded only if it says so.
        let failure = if rank_only { "its guard was dropped" } else { "" };
        v1::ReleaseRequest { failure: failure.to_owned(), ..Default::default() }
    });
    // The stream stays open meanwhile, so that the lease ends as released and not as hung up.
    let Known { lease, secret, ended, .. } = last.borrow().clone();
    // The chips of a lease that has ended still wait to hear that its job has.
    if lease.id.is_empty() || (ended.is_some() && !report.job_ended) {
        return Ok(());
    }
    match client.send_release(v1::ReleaseRequest { lease_id: lease.id, secret, rank_only, guest_only, ..report }).await
    {
        Err(status) if status.code() != Code::NotFound => Err(status),
        _ => Ok(()),
    }
}

/// Returns when the lease has ended.
async fn hold(client: &Client, request: v1::HoldRequest, publish: watch::Sender<Known>) {
    let budget = WaitBudget::new(request.wait);
    let mut known = publish.subscribe();
    let gives_up_before_the_grant = async {
        tokio::select! {
            status = overdue(client, &budget, &publish) => status,
            () = async { _ = known.wait_for(|known| known.lease.fence > 0).await } => std::future::pending().await,
        }
    };
    let ended = tokio::select! {
        biased;
        ended = stay_attached(client, request, &budget, &publish) => ended,
        silence = gives_up_before_the_grant => silence,
    };
    publish.send_modify(|known| known.ended = Some(ended));
}

/// Returns when the wait is over and the daemon has not said so.
async fn overdue(client: &Client, budget: &WaitBudget, known: &watch::Sender<Known>) -> Status {
    let is_stuck = async {
        sleep(budget.whole().saturating_add(RESTART_PATIENCE)).await;
        // A gang that is gathering and a driver that is starting have deadlines of their own.
        if known.borrow().lease.state() == v1::LeaseState::Reserved {
            std::future::pending::<()>().await;
        }
    };
    tokio::select! {
        silence = client.silence(budget.whole()) => silence,
        () = is_stuck => connect::silent(),
    }
}

async fn stay_attached(
    client: &Client,
    mut request: v1::HoldRequest,
    budget: &WaitBudget,
    publish: &watch::Sender<Known>,
) -> Status {
    let mut backoff = Backoff::default();
    loop {
        let status = match follow(client, &mut request, publish, &mut backoff).await {
            Ok(lost) => return lost,
            Err(status) => status,
        };
        let is_crowded_out = !request.lease_id.is_empty() && api::reason_of(&status) == Some(Reason::TooManyCalls);
        if !api::is_outage(&status) && !is_crowded_out {
            return status;
        }
        // However long the daemon is away, it gives a holder time to come back; so a holder never gives up.
        let is_granted = publish.borrow().lease.fence > 0;
        if !is_granted && backoff.gives_up(&status, budget, ANSWER_DEADLINE) {
            return status;
        }
        publish.send_if_modified(|known| !std::mem::replace(&mut known.is_disconnected, true));
        backoff.pause().await;
        request.wait = budget.remaining();
    }
}

/// Follows one stream, and returns why the lease has ended. An error leaves `request` ready to re-attach.
async fn follow(
    client: &Client,
    request: &mut v1::HoldRequest,
    publish: &watch::Sender<Known>,
    backoff: &mut Backoff,
) -> Result<Status, Status> {
    let mut stream = client.leases().hold(request.clone()).await?.into_inner();
    while let Some(v1::HoldResponse { secret, lease: Some(mut lease) }) = stream.message().await? {
        keep_only_device_variables(&mut lease);
        *backoff = Backoff::default();
        request.lease_id = lease.id.clone();
        request.secret = secret.clone();
        let ended = lease.ending.as_ref().map(|it| Status::from(Error::because(Reason::LeaseLost, &it.message)));
        // The end may overtake a notice before anyone has seen it.
        if ended.is_some() && lease.notice.is_none() {
            lease.notice = publish.borrow().lease.notice.clone();
        }
        publish.send_replace(Known { lease, secret, is_disconnected: false, ended: ended.clone() });
        if let Some(ended) = ended {
            return Ok(ended);
        }
    }
    Err(error!(Reason::DaemonStopping, "the daemon has closed the stream").into())
}
