//! `tpud run` from when its job starts: it ends the job with its lease, and the lease with its job.

use std::{
    future::pending,
    os::unix::process::ExitStatusExt,
    pin::pin,
    process::ExitStatus,
    time::{Duration, SystemTime},
};

use futures_util::future::{OptionFuture, maybe_done};
use nix::sys::signal::Signal;
use tokio::time::{Instant, sleep, timeout};
use tonic::{Code, Status};
use tpud_api::{error::Reason, v1};
use tpud_client::{Client, JobEnd, LeaseGuard, Update};

use super::{Arguments, Prepared, container::Container, rank::Rank, wait::Held};
use crate::{
    cli::{
        output,
        progress::{self, Progress},
    },
    job::{Front, Job},
};

/// A lease that has ended has no stream, so this is how often we ask whether it has been revoked by force.
const ASK_EVERY: Duration = Duration::from_millis(200);
/// Leftovers that take longer than this to end are worth a word.
const QUICK_END: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Outcome {
    pub status: ExitStatus,
    /// A preemption has ended it, and neither its user nor anything else.
    pub was_preempted: bool,
    /// What the daemon has yet to hear, because it is away.
    pub untold: Option<v1::ReleaseRequest>,
}

pub async fn run_job(held: Held, arguments: &Arguments, front: &Front) -> anyhow::Result<Outcome> {
    let Held { client, mut guard, lease, mut progress, beacon } = held;
    let Prepared { commands, container, _adapter } = match arguments.commands(&client, &lease, guard.secret()).await {
        Ok(prepared) => prepared,
        Err(error) => {
            progress::let_go(guard.finish(JobEnd { is_gone: true, failure: Some("it could not start".to_owned()) }))
                .await;
            return Err(error);
        }
    };
    let rank = OptionFuture::from(arguments.gang.is_some().then(|| Rank::start(&lease, guard.secret(), beacon))).await;
    let (job, failure) = Job::start(front, commands)?;
    if let Some(failure) = failure {
        output::note_without_blocking(failure.to_string()).await;
    }
    let mut job = Supervised {
        job,
        client: &client,
        lease_id: &lease.id,
        kill_after: arguments.kill_after.0,
        bounds: Bounds::of(&lease),
        is_cut_short: false,
        preempted_until: None,
    };
    let (mut status, failure) = tokio::select! {
        status = job.outcome(&mut guard, &mut progress) => (status, (!status.success()).then(|| status.to_string())),
        () = front.died() => (ExitStatus::from_raw(Signal::SIGKILL as i32), Some("`tpud run` was killed".to_owned())),
    };
    let was_preempted = job.was_preempted(&guard.lease()) && front.is_alive();
    let failure = match (&rank, failure) {
        // However gracefully it has stopped, its work is not done.
        (Some(_), None) if job.is_cut_short => {
            status = ExitStatus::from_raw(1 << 8);
            Some("it was ended with its gang".to_owned())
        }
        (Some(rank), Some(how)) if !job.is_cut_short => {
            let process = job.job.first_to_fail().filter(|_| arguments.per_chip);
            let task = process.and_then(|process| lease.ranks[process].env.get("RANK"));
            let how = task.map(|task| format!("{how}, in its process with RANK={task}")).unwrap_or(how);
            rank.tell_of_failure(&how).await;
            Some(how)
        }
        (_, failure) => failure,
    };

    if rank.is_some() && progress.is_disconnected && !job.is_cut_short {
        let news = "this rank has ended while out of touch, so it cannot tell whether its gang has failed meanwhile";
        output::note_without_blocking(news.to_owned()).await;
    }

    // Unless the job is gone, its chips drain until it is.
    let exit_status = status.code().or(status.signal().map(|signal| 128 + signal));
    let is_gone = !job.job.has_processes() && container.is_none();
    let request = v1::ReleaseRequest {
        lease_id: lease.id.clone(),
        secret: guard.secret(),
        job_ended: is_gone,
        rank_only: rank.is_some(),
        failure: failure.clone().unwrap_or_default(),
        exit_status,
        guest_only: arguments.lease.is_some(),
        ..Default::default()
    };
    if let Some(how) = failure.as_ref().filter(|_| arguments.detach) {
        output::note_without_blocking(format!("the job has ended with {how}")).await;
    }
    let (release, is_cut_short) =
        (guard.finish_with_status(JobEnd { is_gone, failure }, exit_status), job.is_cut_short);
    let mut tell = pin!(maybe_done(async {
        match rank.filter(|_| !is_cut_short) {
            Some(rank) => rank.report(&client, release, request.clone()).await,
            None => !progress.is_disconnected && progress::is_answered(release).await,
        }
    }));
    tokio::select! {
        () = async {
            job.clear_up().await;
            OptionFuture::from(container.as_ref().map(Container::end)).await;
        } => {}
        never = async { tell.as_mut().await; pending().await } => never,
    }
    let gone_at = SystemTime::now();
    tokio::select! {
        biased;
        () = tell.as_mut() => {}
        // The user will not wait for a daemon that is away.
        _ = async { sleep(QUICK_END).await; front.interrupted().await } => {}
    }
    let was_preempted = was_preempted && (is_gone || !is_cancelled(&client, &lease.id).await);
    let (is_told, gone) = (tell.take_output() == Some(true), v1::ReleaseRequest { job_ended: true, ..request.clone() });
    if is_told && !is_gone {
        // So that the chips are free by the time that we exit, which would tell the daemon as much.
        let _ = client.leases().release(gone.clone()).await;
    }
    let untold =
        (!is_told && !gone.rank_only).then(|| v1::ReleaseRequest { job_end_time: Some(gone_at.into()), ..gone });
    Ok(Outcome { status, was_preempted, untold })
}

/// Others count on a job that is preemptible, or has a time limit, to be gone within a notice of that.
struct Bounds {
    longest_grace: Option<Duration>,
    gone_by: Option<Instant>,
}

impl Bounds {
    fn of(lease: &v1::Lease) -> Self {
        let span = |given: Option<prost_types::Duration>| Duration::try_from(given?).ok();
        let notice = span(lease.notice_period);
        let whole = span(lease.time_left).zip(notice).map(|(left, notice)| left.saturating_add(notice));
        Self {
            longest_grace: notice.filter(|_| lease.preemptible),
            gone_by: whole.and_then(|it| Instant::now().checked_add(it)),
        }
    }

    fn apply(&self, grace: Duration) -> Duration {
        let left = self.gone_by.map(|due| due.saturating_duration_since(Instant::now()));
        self.longest_grace.into_iter().chain(left).fold(grace, Duration::min)
    }
}

struct Supervised<'a> {
    job: Job<'a>,
    client: &'a Client,
    lease_id: &'a str,
    /// From TERM to KILL.
    kill_after: Duration,
    bounds: Bounds,
    /// Its lease has ended before its commands have.
    is_cut_short: bool,
    /// When its latest notice runs out, if that was of a preemption. The TERM has its effect even if that is withdrawn.
    preempted_until: Option<Instant>,
}

impl Supervised<'_> {
    fn was_preempted(&self, lease: &v1::Lease) -> bool {
        let is_preempted = match &lease.ending {
            Some(ending) => ending.cause() == v1::EndCause::Preempted,
            None => self.preempted_until.is_some_and(|until| Instant::now() < until + QUICK_END),
        };
        is_preempted && !self.job.was_interrupted()
    }

    /// Ends the job when its lease ends, or is about to.
    async fn outcome(&mut self, guard: &mut LeaseGuard, progress: &mut Progress) -> ExitStatus {
        let why = loop {
            let update = tokio::select! {
                biased;
                status = self.job.outcome() => return status,
                update = guard.next() => update,
            };
            match &update {
                // The daemon ends the lease when the notice runs out. Our own deadline is for if it cannot tell us.
                Update::Lease(lease) => match lease.notice.as_ref().and_then(|it| it.remaining?.try_into().ok()) {
                    Some(remaining) => {
                        let is_preemption =
                            lease.notice.as_ref().is_some_and(|it| it.cause() == v1::EndCause::Preempted);
                        self.preempted_until = Instant::now().checked_add(remaining).filter(|_| is_preemption);
                        self.job.terminate(remaining);
                    }
                    None => self.job.reprieve(),
                },
                Update::Disconnected => {}
                Update::Ended(status) => break status.clone(),
            }
            progress.tell(&update).await;
        };
        self.is_cut_short = true;
        let v1::Lease { ending, notice, .. } = guard.lease();
        let (ending, notice) = (ending.unwrap_or_default(), notice.and_then(|it| it.remaining?.try_into().ok()));
        self.job.terminate(match notice {
            _ if is_by_force(&why) || ending.forced => Duration::ZERO,
            // A rank that a notice has ended must not cut short another that is saving its work.
            Some(remaining) if ending.exit_status.is_some() => remaining,
            _ => self.bounds.apply(self.kill_after),
        });
        let news = format!("the lease is over, so the job is being ended: {}", output::describe(&why));
        tokio::join!(output::note_without_blocking(news), self.unless_forced(async |job| job.outcome().await)).1
    }

    /// Returns when no process of the job is left.
    async fn clear_up(&mut self) {
        if !self.job.is_terminating() {
            self.job.terminate(self.bounds.apply(self.kill_after));
        }
        if timeout(QUICK_END, self.unless_forced(async |job| job.ended().await)).await.is_err() {
            let news = "waiting for what the job has left running to end (see --kill-after)";
            output::note_without_blocking(news.to_owned()).await;
            self.unless_forced(async |job| job.ended().await).await;
        }
    }

    /// Waits for something of a job that is being ended, and cuts its grace short if an admin says so.
    async fn unless_forced<T>(&mut self, awaited: impl AsyncFn(&mut Job) -> T) -> T {
        tokio::select! {
            outcome = awaited(&mut self.job) => return outcome,
            () = revoked_by_force(self.client, self.lease_id) => self.job.terminate(Duration::ZERO),
        }
        awaited(&mut self.job).await
    }
}

/// A job can still be cancelled while what is left of it ends.
async fn is_cancelled(client: &Client, lease_id: &str) -> bool {
    let request = v1::GetLeaseRequest { lease_id: lease_id.to_owned(), ..Default::default() };
    let ending = client.leases().get_lease(request).await.ok().and_then(|reply| reply.into_inner().lease?.ending);
    ending.is_some_and(|ending| ending.cause() == v1::EndCause::Cancelled)
}

fn is_by_force(status: &Status) -> bool {
    tpud_api::reason_of(status) == Some(Reason::RevokedByForce)
}

async fn revoked_by_force(client: &Client, lease_id: &str) {
    let request = v1::GetLeaseRequest { lease_id: lease_id.to_owned(), ..Default::default() };
    loop {
        sleep(ASK_EVERY).await;
        match client.leases().get_lease(request.clone()).await.map(|reply| reply.into_inner().lease?.ending) {
            Ok(Some(ending)) if ending.forced => return,
            Err(status) if is_by_force(&status) => return,
            Err(status) if status.code() == Code::NotFound => pending().await,
            _ => {}
        }
    }
}
