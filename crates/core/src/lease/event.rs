//! What goes into the state machine, and what comes out.

use std::{
    collections::BTreeSet,
    ops::RangeInclusive,
    sync::Arc,
    time::{Duration, SystemTime},
};

use super::{
    Assignment, Ending, JobReport, Lease, LeaseId, Principal, Process, Rank, Request, Seat, Secret, Share, View,
};
use crate::topology::{Shape, Slot};

#[derive(Clone, Debug)]
pub enum Event {
    /// Attaches its caller as a follower. A zero `wait` does not queue.
    Acquire {
        request: Arc<Request>,
        wait: Duration,
        secret: Secret,
        boot_id: Option<Arc<str>>,
    },
    /// As `Acquire`, for a gang, whose lease may exist already.
    Join {
        request: Arc<Request>,
        wait: Duration,
        secret: Secret,
        host: usize,
        rank: Rank,
    },
    /// A stream re-attaches. A zero `wait` keeps a waiter's deadline.
    Attach {
        id: LeaseId,
        wait: Duration,
        rank: Option<(usize, Rank)>,
    },
    /// A follower hung up.
    Detach(LeaseId, Option<Seat>),
    /// A follower was cut off by the loss of a daemon on its way, which is not its fault.
    Stranded(LeaseId, Option<Seat>),
    /// The keeper of a rank on a silent host has answered.
    KeeperHeard {
        id: LeaseId,
        host: usize,
    },
    /// A rank's job has ended.
    RankEnded {
        id: LeaseId,
        host: usize,
        report: JobReport,
    },
    Renew(LeaseId),
    /// A renewal that also changes the ttl.
    SetTtl {
        id: LeaseId,
        ttl: Duration,
    },
    /// A job begins to run in a lease that someone else keeps alive.
    GuestCame {
        id: LeaseId,
        host: usize,
        job: Process,
    },
    /// Nothing is left of that job.
    GuestLeft {
        id: LeaseId,
        host: usize,
        exit_status: Option<i32>,
    },
    /// Ends a lease whose job is not wanted any more.
    Cancel {
        id: LeaseId,
        by: Principal,
    },
    /// `by` is set if it is not the owner.
    Release {
        id: LeaseId,
        by: Option<Principal>,
        report: JobReport,
    },
    Revoke {
        id: LeaseId,
        message: Arc<str>,
        grace: Option<Duration>,
    },
    /// Ends a lease now, or one that has ended over again, and does not wait for its job.
    RevokeByForce {
        id: LeaseId,
        message: Arc<str>,
    },
    /// Without a `reason`, it lifts the cordon.
    Cordon {
        chips: Vec<Slot>,
        reason: Option<Arc<str>>,
    },
    /// What a host's agent sees.
    Viewed {
        host: usize,
        view: Arc<View>,
    },
    HostSilent(usize),
    HostJoined {
        host: usize,
        greeting: Arc<Greeting>,
    },
    /// Deadlines may have passed.
    Tick,
    /// The daemon has not been running for a while, which is not the holders' fault.
    Resumed,
    /// The daemon has heard nobody for this long, so it does not count against them.
    Stalled(Duration),
}

impl Event {
    /// A release by the owner, with no word of a job.
    pub fn release(id: LeaseId) -> Self {
        Self::Release { id, by: None, report: JobReport::default() }
    }
}

/// What a host of a slice says of itself when it joins.
#[derive(Clone, Debug, Default)]
pub struct Greeting {
    pub session: u64,
    /// As [`boot_of`](super::boot_of) gives it.
    pub boot_id: Arc<str>,
    /// What it has from earlier leaders, or from running alone.
    pub held: Assignment,
}

/// What the host shows of a chip. The default is a chip that is there and known to be closed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Observation {
    /// Open in some process, or not yet seen to be closed.
    pub open: bool,
    /// It counts as open only until a look that is under way, or due when its lease ends, has said.
    pub checking: bool,
    pub holders: Vec<Holder>,
    pub unavailable: Option<Arc<str>>,
    /// It is unavailable only because its host cannot be heard.
    pub silent: bool,
    /// Why a holder could have been missed.
    pub unverified: Option<Arc<str>>,
    /// The driver's number for it, if that is no longer its index.
    pub driver_index: Option<usize>,
    /// The paths of its device nodes.
    pub nodes: Arc<[String]>,
    /// The box that it forms with the other chip of its pair, if that has been measured or set.
    pub pair_shape: Option<Shape>,
    /// It is on the bus, but its VFIO node has never been in sight, as in a container that was given only others.
    pub is_hidden: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Holder {
    pub pid: u32,
    pub user: String,
    /// The program and its script.
    pub command: String,
    pub started: SystemTime,
    /// The process and its ancestors, by which a lease's job is recognised.
    pub lineage: Vec<Process>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counters {
    pub last_lease_id: LeaseId,
    pub last_fence: u64,
}

/// A change that must be durable before anyone hears of it.
#[derive(Clone, Debug)]
pub enum Record {
    Counters(Counters),
    Lease(Arc<Lease>),
    Gone(LeaseId),
    Cordon {
        chip: Slot,
        reason: Option<Arc<str>>,
    },
    /// A gang that is over, for hosts that come late.
    PastGang(Arc<Lease>),
    GangForgotten(LeaseId),
    /// Fences that this state has never given. A lease with one is from a later copy of it, which has been lost.
    SkippedFences(Vec<RangeInclusive<u64>>),
    /// By the owner's name. It is forgotten once it has faded.
    Share(Arc<str>, Option<Share>),
    /// A lease that has given back its last chip, for the history. It is never loaded.
    History(Arc<Lease>),
}

/// Work to do once the records are durable.
#[derive(Clone, Debug)]
pub enum Effect {
    /// Its followers should see it as it now stands.
    Changed(LeaseId),
    Granted {
        lease: Arc<Lease>,
        waited: Duration,
    },
    Ended {
        lease: Arc<Lease>,
        ending: Ending,
    },
    /// This session with a host may begin.
    Welcome {
        host: usize,
        session: u64,
    },
    /// A host has reported a lease that the store has lost.
    Adopted(Arc<Lease>),
    /// The job of a lease that had ended already has now ended too.
    JobEnded {
        lease: Arc<Lease>,
        exit_status: i32,
    },
}

#[derive(Debug, Default)]
pub struct Outbox {
    pub records: Vec<Record>,
    pub effects: Vec<Effect>,
    /// The hosts whose assignments may have changed.
    pub reassigned: BTreeSet<usize>,
}
