//! `tpud run` from when its job starts: it ends the job with its lease, and the lease with its job.

use std::{
    future::pending,
    os::unix::process::ExitStatusExt,
    pin::pin,
    process::ExitStatus,
    time::{Duration, SystemTime},
};

use futures_util::future::maybe_done;
use nix::sys::signal::Signal;
use tokio::time::{Instant, sleep, timeout};
use tonic::{Code, Status};
use tpud_api::{error::Reason, v1};
use tpud_client::{Client, JobEnd, LeaseGuard, Update};

use super::{Arguments, Prepared, container::Container, rank::Rank, wait::Held};
use crate::{
    cli::{
        output::{self, note_without_blocking as note},
        progress::{self, Progress},
        requeue,
        session::Options,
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

pub async fn run_job(held: Held, options: &Options, arguments: &Arguments, front: &Front) -> anyhow::Result<Outcome> {
    let Held { client, mut guard, lease, mut progress, beacon } = held;
    let Prepared { commands, container, _adapter } = match arguments.commands(&client, &lease, guard.secret()).await {
        Ok(prepared) => prepared,
        Err(error) => {
            let end = JobEnd { is_gone: true, failure: Some("it could not start".to_owned()) };
            progress::let_go(guard.finish(end)).await;
            return Err(error);
        }
    };
    let rank = if arguments.gang.is_some() { Some(Rank::start(&lease, guard.secret(), beacon).await) } else { None };
    let mut supervised = Supervised::new(Job::start(front, commands)?, &client, &lease, arguments.kill_after.0);
    let mut exit = tokio::select! {
        status = supervised.outcome(&mut guard, &mut progress) => Exit::with(status),
        () = front.died() => Exit::killed(),
    };
    if let Some(error) = supervised.job.start_error() {
        note(error.to_string()).await;
    }
    let was_preempted = supervised.was_preempted(&guard.lease()) && front.is_alive();
    if let Some(rank) = &rank {
        supervised.judge_as_rank(&mut exit, rank, arguments, &progress).await;
    }

    let report = v1::ReleaseRequest {
        lease_id: lease.id.clone(),
        secret: guard.secret(),
        // Unless the job is gone, its chips drain until it is.
        job_ended: !supervised.job.has_processes() && container.is_none(),
        rank_only: rank.is_some(),
        failure: exit.failure.clone().unwrap_or_default(),
        exit_status: exit.shell_code(),
        guest_only: arguments.lease.is_some(),
        job_end_time: Some(SystemTime::now().into()),
        preempted: was_preempted,
        ..Default::default()
    };
    if arguments.detach
        && let Some(how) = &exit.failure
    {
        note(format!("the job has ended with {how}")).await;
    }

    // The daemon is told while what is left of the job ends.
    let release = guard.finish_with(report.clone());
    let rank = rank.filter(|_| !supervised.is_cut_short);
    // A rank that has ended by itself has its own way to be heard, and a guest's outcome is not kept.
    let must_be_heard = rank.is_none() && !report.guest_only;
    let mut tell = pin!(maybe_done(async {
        match rank {
            Some(rank) => rank.report(options, release, report.clone()).await,
            None => !progress.is_disconnected && progress::is_answered(release).await,
        }
    }));
    with_background(supervised.clear_up(container.as_ref()), tell.as_mut()).await;
    let gone_at = SystemTime::now();
    unless_interrupted(tell.as_mut(), &supervised.job, front).await;

    // A job can still be cancelled while what is left of it ends.
    let was_preempted =
        was_preempted && (report.job_ended || !requeue::is_lease_cancelled(&client, &lease.id).await.unwrap_or(false));
    let is_told = tell.take_output() == Some(true);
    let report = v1::ReleaseRequest { preempted: was_preempted, ..report.clone() };
    let untold = report_gone(&client, &report, is_told, gone_at).await.filter(|_| must_be_heard);
    Ok(Outcome { status: exit.status, was_preempted, untold })
}

/// Drives both, and returns as soon as `work` is done.
async fn with_background(work: impl Future<Output = ()>, background: impl Future<Output = ()>) {
    tokio::select! {
        () = work => {}
        never = async { background.await; pending().await } => never,
    }
}

/// The user will not wait for a daemon that is away.
async fn unless_interrupted(tell: impl Future<Output = ()>, job: &Job<'_>, front: &Front) {
    let interrupted = async {
        sleep(QUICK_END).await;
        tokio::select! {
            () = job.group_interrupted() => {}
            _ = front.interrupted() => {}
        }
    };
    tokio::select! {
        biased;
        () = tell => {}
        () = interrupted => {}
    }
}

/// Follows up the `first` report, now that nothing is left of the job. Returns what the daemon has yet to hear.
async fn report_gone(
    client: &Client,
    first: &v1::ReleaseRequest,
    is_told: bool,
    gone_at: SystemTime,
) -> Option<v1::ReleaseRequest> {
    let gone = v1::ReleaseRequest { job_ended: true, job_end_time: Some(gone_at.into()), ..first.clone() };
    let mut has_heard = is_told;
    if is_told && !first.job_ended {
        // So that the chips are free by the time that we exit, which would tell the daemon as much.
        has_heard = !client.leases().release(gone.clone()).await.is_err_and(|status| tpud_api::is_outage(&status));
    }
    (!has_heard).then_some(gone)
}

/// How a job's commands have ended.
struct Exit {
    status: ExitStatus,
    /// In words, if it has failed.
    failure: Option<String>,
}

impl Exit {
    fn with(status: ExitStatus) -> Self {
        Self { status, failure: (!status.success()).then(|| status.to_string()) }
    }

    fn killed() -> Self {
        Self { status: ExitStatus::from_raw(Signal::SIGKILL as i32), failure: Some("`tpud run` was killed".to_owned()) }
    }

    fn ended_with_its_gang() -> Self {
        const EXITED_WITH_1: i32 = 1 << 8;
        Self { status: ExitStatus::from_raw(EXITED_WITH_1), failure: Some("it was ended with its gang".to_owned()) }
    }

    fn shell_code(&self) -> Option<i32> {
        self.status.code().or(self.status.signal().map(|signal| 128 + signal))
    }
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
    /// As it was granted.
    lease: &'a v1::Lease,
    /// From TERM to KILL.
    kill_after: Duration,
    bounds: Bounds,
    /// Its lease has ended before its commands have.
    is_cut_short: bool,
    /// When its latest notice runs out, if that was of a preemption. The TERM has its effect even if that is withdrawn.
    preempted_until: Option<Instant>,
}

impl<'a> Supervised<'a> {
    fn new(job: Job<'a>, client: &'a Client, lease: &'a v1::Lease, kill_after: Duration) -> Self {
        Self { job, client, lease, kill_after, bounds: Bounds::of(lease), is_cut_short: false, preempted_until: None }
    }

    fn was_preempted(&self, lease: &v1::Lease) -> bool {
        let is_preempted = match &lease.ending {
            Some(ending) => ending.cause() == v1::EndCause::Preempted,
            None => self.preempted_until.is_some_and(|until| Instant::now() < until + QUICK_END),
        };
        is_preempted && !self.job.was_interrupted()
    }

    /// Ends the job when its lease ends, or is about to.
    async fn outcome(&mut self, guard: &mut LeaseGuard, progress: &mut Progress) -> ExitStatus {
        // A notice may have come with the grant.
        self.follow_notice(self.lease);
        let why = loop {
            let update = tokio::select! {
                biased;
                status = self.job.outcome() => return status,
                update = guard.next() => update,
            };
            if let Update::Lease(lease) = &update {
                self.follow_notice(lease);
            }
            progress.tell(&update).await;
            if let Update::Ended(status) = update {
                break status;
            }
        };
        self.is_cut_short = true;
        let grace = self.grace_after(&guard.lease(), &why);
        self.job.terminate(grace);
        let news = format!("the lease is over, so the job is being ended: {}", output::describe(&why));
        let ((), status) = tokio::join!(note(news), self.unless_forced(async |job| job.outcome().await));
        status
    }

    /// The daemon ends the lease when a notice runs out. Our own deadline is for if it cannot tell us.
    fn follow_notice(&mut self, lease: &v1::Lease) {
        let Some(remaining) = notice_left(lease) else { return self.job.reprieve() };
        let is_preemption = lease.notice.as_ref().is_some_and(|it| it.cause() == v1::EndCause::Preempted);
        self.preempted_until = if is_preemption { Instant::now().checked_add(remaining) } else { None };
        self.job.terminate(remaining);
    }

    /// From TERM to KILL, once the lease has ended.
    fn grace_after(&self, ended: &v1::Lease, why: &Status) -> Duration {
        let ending = ended.ending.clone().unwrap_or_default();
        if is_by_force(why) || ending.forced {
            return Duration::ZERO;
        }
        match notice_left(ended) {
            // A rank that a notice has ended must not cut short another that is saving its work.
            Some(remaining) if ending.exit_status.is_some() => remaining,
            _ => self.bounds.apply(self.kill_after),
        }
    }

    /// Amends `exit` with what it means for a gang, and tells the user.
    async fn judge_as_rank(&self, exit: &mut Exit, rank: &Rank, arguments: &Arguments, progress: &Progress) {
        if self.is_cut_short {
            // However gracefully it has stopped, its work is not done.
            if exit.failure.is_none() {
                *exit = Exit::ended_with_its_gang();
            }
            return;
        }
        if let Some(how) = &mut exit.failure {
            if arguments.per_chip
                && let Some(process) = self.job.first_to_fail()
                && let Some(task) = self.lease.ranks[process].env.get("RANK")
            {
                *how = format!("{how}, in its process with RANK={task}");
            }
            rank.tell_of_failure(how).await;
        }
        if progress.is_disconnected {
            let news =
                "this rank has ended while out of touch, so it cannot tell whether its gang has failed meanwhile";
            note(news.to_owned()).await;
        }
    }

    /// Returns when nothing of the job is left.
    async fn clear_up(&mut self, container: Option<&Container>) {
        if !self.job.is_terminating() {
            self.job.terminate(self.bounds.apply(self.kill_after));
        }
        if timeout(QUICK_END, self.unless_forced(async |job| job.ended().await)).await.is_err() {
            note("waiting for what the job has left running to end (see --kill-after)".to_owned()).await;
            self.unless_forced(async |job| job.ended().await).await;
        }
        if let Some(container) = container {
            container.end().await;
        }
    }

    /// Waits for something of a job that is being ended, and cuts its grace short if an admin says so.
    async fn unless_forced<T>(&mut self, awaited: impl AsyncFn(&mut Job) -> T) -> T {
        tokio::select! {
            outcome = awaited(&mut self.job) => return outcome,
            () = revoked_by_force(self.client, &self.lease.id) => self.job.terminate(Duration::ZERO),
        }
        awaited(&mut self.job).await
    }
}

fn notice_left(lease: &v1::Lease) -> Option<Duration> {
    lease.notice.as_ref()?.remaining?.try_into().ok()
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
