//! What a lease is.

use std::{
    collections::BTreeMap,
    fmt,
    ops::Range,
    sync::Arc,
    time::{Duration, SystemTime},
};

use imbl::{OrdMap, OrdSet};
use subtle::ConstantTimeEq;
use tpud_api::error::Code;

use super::{Account, Activity, Demand, Gang, Place, Principal, Rank, RankState};
use crate::topology::Slot;

/// Counts up from 1 and is never reused, so it is also a waiter's ticket.
pub type LeaseId = u64;

/// Monotonic time since the daemon started. Every deadline is one of these, so the wall clock expires nothing.
pub type Time = Duration;

#[derive(Clone, Copy, Debug)]
pub struct Now {
    pub time: Time,
    /// For showing to people, and for the least fence after a start.
    pub wall: SystemTime,
}

/// Text that must appear in no listing or log.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Secret(Arc<str>);

impl Secret {
    pub fn new(text: &str) -> Self {
        Self(text.into())
    }

    pub fn reveal(&self) -> &str {
        &self.0
    }

    pub fn matches(&self, presented: &str) -> bool {
        self.0.as_bytes().ct_eq(presented.as_bytes()).into()
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}

/// What keeps a lease alive.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    Renewed {
        ttl: Duration,
    },
    Stream {
        linger: Duration,
    },
    /// A scheduler's. No limit ends it, and its chips drain until it has been released.
    UntilReleased,
}

/// Higher goes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Priority {
    /// An admin's, among all waiters.
    pub overall: i32,
    /// Anyone else's, among their own.
    pub own: i32,
}

/// A process, told apart from a later one with its pid by when it started.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Process {
    pub pid: u32,
    pub start_ticks: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    pub caller: Principal,
    /// The caller, unless an admin acts for someone else, or an anonymous caller's Unix user is known.
    pub owner: Principal,
    pub request_id: Option<Secret>,
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub demand: Demand,
    pub scope: Scope,
    pub hosted: bool,
    pub preemptible: bool,
    /// The chips drain until this process has exited.
    pub job: Option<Process>,
    pub gang: Option<Gang>,
    /// Its holder is `tpud run`, which ends the job with the lease.
    pub supervised: bool,
    /// Its caller does not stay while it waits, and yet counts as there.
    pub unattended: bool,
    pub time_limit: Option<Duration>,
    pub priority: Priority,
}

impl Request {
    /// One that asks for nothing special.
    pub fn new(owner: Principal, demand: Demand) -> Self {
        Self {
            caller: owner.clone(),
            owner,
            request_id: None,
            name: String::new(),
            labels: BTreeMap::new(),
            demand,
            scope: Scope::Stream { linger: Duration::ZERO },
            hosted: false,
            preemptible: false,
            job: None,
            gang: None,
            supervised: false,
            unattended: false,
            time_limit: None,
            priority: Priority::default(),
        }
    }

    /// Whether ending its lease really frees its chips. Any other holder can keep them open.
    pub fn can_be_taken_back(&self) -> bool {
        (self.supervised || self.hosted) && self.scope != Scope::UntilReleased
    }

    /// Such a job costs nobody else more than a notice, so no cap applies to it.
    pub fn is_sure_to_yield(&self) -> bool {
        self.preemptible && self.can_be_taken_back()
    }

    /// Whether another with the same caller and request id asks for the same. A name may have changed meanwhile.
    pub(super) fn is_repeated_by(&self, other: &Self) -> bool {
        let has_same_owner = self.owner.is(&other.owner) || self.caller == Principal::Anonymous;
        has_same_owner && *self == Self { caller: self.caller.clone(), owner: self.owner.clone(), ..other.clone() }
    }
}

/// What the holder of a lease says of its job as it releases it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobReport {
    /// None of its processes is left.
    pub is_gone: bool,
    pub failure: Option<Arc<str>>,
    pub exit_status: Option<i32>,
    /// When it went, if that could not be said at the time.
    pub gone_at: Option<SystemTime>,
    /// It has stopped for a notice of preemption.
    pub was_preempted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Released,
    JobFailed,
    /// Released before it was granted, or called off by its owner.
    Cancelled,
    Expired,
    HungUp,
    Revoked,
    Preempted,
    WaitTimedOut,
    /// With the library's own code.
    DriverFailed(Code),
    DaemonStopped,
    Rebooted,
    NotConfirmed,
    BarrierTimedOut,
    RankFailed,
    /// A rank's host has vanished, or has come back without it. As a notice, it has only gone silent.
    HostLost,
    /// Only ever a notice: a lease keeps a chip that has gone missing.
    ChipLost,
    TimeLimit,
    Idle,
    /// The cloud is taking back the VM.
    SpotPreempted,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Ending {
    pub cause: Cause,
    /// Anyone may read it.
    pub message: Arc<str>,
    /// What the holder and the log get instead, if that is more. It is not stored.
    pub private_message: Option<Arc<str>>,
    pub exit_status: Option<i32>,
    /// Revoked by force: its chips do not wait for its job.
    pub forced: bool,
}

impl Ending {
    pub fn new(cause: Cause, message: impl Into<Arc<str>>) -> Self {
        Self { cause, message: message.into(), private_message: None, exit_status: None, forced: false }
    }

    pub fn in_full(&self) -> &str {
        self.private_message.as_ref().unwrap_or(&self.message)
    }

    pub fn rebooted() -> Self {
        Self::new(Cause::Rebooted, "lost when its holder's host rebooted")
    }

    pub fn daemon_stopped() -> Self {
        Self::new(Cause::DaemonStopped, "the daemon stopped, and a hosted lease does not outlive it")
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Notice {
    pub ending: Ending,
    pub due: Option<Time>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Revocation {
    pub cause: Cause,
    pub message: Arc<str>,
    /// Kept so that a restart can give the holder all of it again.
    pub grace: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Preemption {
    pub cause: Cause,
    /// Names the waiter.
    pub message: Arc<str>,
    pub due: Time,
}

/// The diagram is at the top of [the module](super).
#[derive(Clone, Debug, PartialEq)]
pub enum Phase {
    Waiting,
    /// A gang has its chips, and awaits a rank on each of their hosts.
    Gathering,
    /// Its hosts are looking at its chips afresh.
    Confirming,
    /// Its driver process is starting.
    Preparing,
    Active,
    Draining {
        ending: Ending,
        /// Its driver process or job has not been seen to exit.
        occupied: bool,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Lease {
    pub id: LeaseId,
    pub secret: Secret,
    pub request: Arc<Request>,
    /// Set if the holder runs on the daemon's host, and so cannot outlive this boot.
    pub boot_id: Option<Arc<str>>,
    /// How long it may wait in the queue.
    pub wait: Duration,
    pub phase: Phase,
    pub chips: Place,
    /// 0 until it is granted.
    pub fence: u64,
    /// When it was granted or, before that, asked for.
    pub since: SystemTime,
    pub revocation: Option<Revocation>,
    /// Everyone who has joined its gang, by host. Here and throughout leasing, a host goes by its rank of position.
    pub ranks: OrdMap<usize, Rank>,
    /// The request's or, failing that, the admin's as it was then.
    pub time_limit: Option<Duration>,
    /// Set for a waiter that no lighter user may overtake any more. Lower goes first.
    pub turn: Option<u64>,
    /// By host: the jobs that run in a lease which someone else keeps alive.
    pub guests: OrdMap<usize, Process>,
    pub account: Account,
    pub volatile: Volatile,
}

/// What is not stored of a lease. A restart gives every holder its full time again.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Volatile {
    /// Calls that are attached to it.
    pub followers: u32,
    /// How many of those are each host's rank's.
    pub attached: OrdMap<usize, u32>,
    /// The daemon, or that of the lease's host, has been away. It is not known yet whether its job has gone meanwhile.
    pub is_out_of_touch: bool,
    pub expires: Option<Time>,
    pub wait_until: Time,
    /// When it gives up on gathering, confirming or preparing; or when waiters stop counting on its draining chips.
    pub phase_until: Option<Time>,
    /// Until then a gathering gang keeps the best place, even if ranks have come only for another.
    pub settled_until: Option<Time>,
    pub revoked_at: Time,
    pub preemption: Option<Preemption>,
    /// The last preemption that has been withdrawn. `tpud run` has sent its job TERM all the same.
    pub withdrawn: Option<Preemption>,
    /// Why one of its chips has become unavailable.
    pub lost_chip: Option<Arc<str>>,
    /// Tells this request for confirmation from any earlier one.
    pub round: u64,
    pub unconfirmed: OrdSet<usize>,
    pub silence: Option<Silence>,
    /// When its time limit brings it a notice. Before the grant, the latest that this could be.
    pub time_up_at: Option<Time>,
    /// When its account is next brought up to date and stored.
    pub checkpoint_at: Option<Time>,
    pub activity: Activity,
}

/// The hosts that have gone silent under a gang's running ranks.
#[derive(Clone, Debug, PartialEq)]
pub struct Silence {
    /// When each counts as lost. One whose keeper cannot be asked never does.
    pub hosts: OrdMap<usize, Option<Time>>,
    pub message: Arc<str>,
}

impl Lease {
    pub fn is_waiting(&self) -> bool {
        self.phase == Phase::Waiting
    }

    pub fn with(&self, change: impl FnOnce(&mut Self)) -> Self {
        let mut changed = self.clone();
        change(&mut changed);
        changed
    }

    /// "lease 7 of alice (train.py)".
    pub fn title(&self) -> String {
        match self.request.name.as_str() {
            "" => format!("lease {} of {}", self.id, self.request.owner),
            name => format!("lease {} of {} ({name})", self.id, self.request.owner),
        }
    }

    /// The process that runs its job, or its gang's rank, on a host where it has chips.
    pub fn job_on(&self, host: usize) -> Option<Process> {
        let rank = self.ranks.get(&host).filter(|rank| !rank.is_gone);
        self.request.job.or(rank.map(|rank| rank.job)).or(self.guests.get(&host).copied())
    }

    /// Whether its chips drain all together, until its driver process or job has exited or its scheduler has spoken.
    pub(super) fn is_occupied_as_a_whole(&self) -> bool {
        self.request.hosted || self.request.job.is_some() || self.request.scope == Scope::UntilReleased
    }

    /// Whether it stands although the host of whoever asked for it has rebooted.
    pub(super) fn outlives_reboots(&self) -> bool {
        self.request.scope == Scope::UntilReleased && (self.fence > 0 || self.request.unattended)
    }

    /// When its holder must begin to stop, if that is known.
    pub(super) fn expected_end(&self) -> Option<Time> {
        if self.is_stuck() || self.request.scope == Scope::UntilReleased {
            return None;
        }
        if self.ending().is_some() {
            return Some(Time::ZERO);
        }
        let Volatile { revoked_at, time_up_at, .. } = self.volatile;
        match &self.revocation {
            // Counting the notice would let each borrower of earmarked chips make room for another.
            Some(Revocation { cause: Cause::TimeLimit, .. }) => Some(Time::ZERO),
            Some(_) => Some(time_up_at.map_or(revoked_at, |it| it.min(revoked_at))),
            None => time_up_at,
        }
    }

    pub fn has_chip_among(&self, slots: &Range<Slot>) -> bool {
        let first_not_below = self.chips.partition_point(|&chip| chip < slots.start);
        self.chips.get(first_not_below).is_some_and(|chip| slots.contains(chip))
    }

    /// Whether its holder, job or driver process may have its chips open, or be about to open them.
    pub fn is_in_use(&self) -> bool {
        matches!(self.phase, Phase::Preparing | Phase::Active | Phase::Draining { occupied: true, .. })
    }

    /// Whether it has drained for so long that no waiter should count on its chips.
    pub(super) fn is_stuck(&self) -> bool {
        self.ending().is_some() && self.volatile.phase_until.is_none()
    }

    pub fn is_running_on(&self, host: usize) -> bool {
        self.ranks.get(&host).is_some_and(|rank| rank.state == RankState::Running)
    }

    pub fn ending(&self) -> Option<&Ending> {
        match &self.phase {
            Phase::Draining { ending, .. } => Some(ending),
            _ => None,
        }
    }

    /// The most pressing warning for its holder.
    pub fn notice(&self) -> Option<Notice> {
        let Volatile { revoked_at, preemption, lost_chip, silence, .. } = &self.volatile;
        let notice = |cause, message: &Arc<str>, due| Notice { ending: Ending::new(cause, message.clone()), due };
        let revoked = self.revocation.as_ref().map(|it| notice(it.cause, &it.message, Some(*revoked_at)));
        let preempted = preemption.as_ref().map(|it| notice(it.cause, &it.message, Some(it.due)));
        (revoked.into_iter().chain(preempted).min_by_key(|notice| notice.due))
            .or_else(|| silence.as_ref().map(|it| notice(Cause::HostLost, &it.message, None)))
            .or_else(|| lost_chip.as_ref().map(|reason| notice(Cause::ChipLost, reason, None)))
    }

    /// When time alone next changes it.
    pub(super) fn next_deadline(&self) -> Option<Time> {
        let volatile = &self.volatile;
        let deadlines = [
            if self.is_waiting() { Some(volatile.wait_until) } else { volatile.phase_until },
            if self.phase == Phase::Active { volatile.time_up_at } else { None },
            self.revocation.is_some().then_some(volatile.revoked_at),
            volatile.preemption.as_ref().map(|it| it.due),
            volatile.expires,
            volatile.settled_until,
            volatile.checkpoint_at,
            volatile.activity.overdue_at,
        ];
        let hosts_lost = volatile.silence.iter().flat_map(|silence| silence.hosts.values().copied());
        deadlines.into_iter().chain(hosts_lost).flatten().min()
    }
}
