//! What goes into the state machine, and what comes out.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use super::{Ending, Lease, LeaseId, Process, Request, Secret};
use crate::{error::Error, topology::Slot};

#[derive(Clone, Debug)]
pub enum Event {
    /// Attaches its caller as a follower. A zero `wait` does not queue.
    Acquire {
        request: Arc<Request>,
        wait: Duration,
        secret: Secret,
        boot_id: Option<Arc<str>>,
    },
    /// A stream re-attaches. A zero `wait` keeps a waiter's deadline.
    Attach {
        id: LeaseId,
        wait: Duration,
    },
    /// A follower hung up.
    Detach(LeaseId),
    Renew(LeaseId),
    Release(LeaseId),
    /// A release by a job that has left no process behind.
    Finish(LeaseId),
    Revoke {
        id: LeaseId,
        message: Arc<str>,
        grace: Option<Duration>,
    },
    /// No reason lifts the cordon.
    Cordon {
        chips: Vec<Slot>,
        reason: Option<Arc<str>>,
    },
    /// A hosted lease's driver process has opened its devices.
    Opened(LeaseId),
    /// A lease's driver process or job is gone; with an error if it was not asked to go.
    Vacated {
        id: LeaseId,
        error: Option<Error>,
    },
    Observed {
        chip: Slot,
        observation: Observation,
    },
    /// Deadlines may have passed.
    Tick,
    /// The daemon has not been running for a while, which is not the holders' fault.
    Resumed,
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
    /// Why a holder could have been missed.
    pub unverified: Option<Arc<str>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Holder {
    pub pid: u32,
    pub user: String,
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
    Cordon { chip: Slot, reason: Option<Arc<str>> },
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
    /// Start its driver process, and answer with `Opened` or `Vacated`.
    Open(Arc<Lease>),
    /// Stop its driver process or await its job, and answer with `Vacated`.
    Vacate(Arc<Lease>),
}

#[derive(Debug, Default)]
pub struct Outbox {
    pub records: Vec<Record>,
    pub effects: Vec<Effect>,
}
