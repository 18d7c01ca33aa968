//! Leasing, as a state machine that is told the time.
//!
//! ```text
//!                 a gang       in a slice      hosted
//!  ► Waiting ──► Gathering ──► Confirming ──► Preparing ──► Active ──► Draining ──► (gone)
//!       ▲                          │
//!       └─── a host does not ──────┘
//! ```
//!
//! A lease skips the phases that do not apply to it, and may end in any.
//!
//! | Phase | Its deadline | Then |
//! |---|---|---|
//! | Waiting | The request's `wait` | It ends |
//! | Gathering | The gang's barrier | It ends, unless it can move to hosts that have joined |
//! | Confirming | 3 s | It goes back to its place in the queue if it may still wait, and otherwise ends |
//! | Preparing | The time that a library has to start | It ends |
//! | Active | Its ttl or linger, a notice, or the silence of a rank's host | It ends |
//! | Active | Its time limit | It gets a notice |
//! | Draining | 30 s | Waiters stop counting on its chips |
//!
//! An [`Event`] goes into the [`Machine`]; [`Record`]s to store and [`Effect`]s to run come out. Whatever takes time,
//! such as a driver process starting, is left to each host's [`Agent`], whose [`View`] comes back as another event.

mod account;
mod agent;
mod chip_set;
mod event;
mod gang;
mod ledger;
mod machine;
mod model;
mod placement;
mod principal;
mod queue;

pub use account::{Account, Activity, Load, Share};
pub use agent::{Agent, Assignment, Confirmation, Driver, Host, LeaseKey, Recollection, Status, View, Warnings};
pub use chip_set::ChipSet;
pub use event::{Counters, Effect, Event, Greeting, Holder, Observation, Outbox, Record};
pub use gang::{Gang, Rank, RankState, Seat};
pub use machine::{ChipState, Fit, Hosts, Machine, Policy, RESTART_GRACE, SPOT_PREEMPTION, boot_of};
pub use model::{
    Cause, Ending, JobReport, Lease, LeaseId, Notice, Now, Phase, Preemption, Priority, Process, Request, Revocation,
    Scope, Secret, Silence, Time, Volatile,
};
pub use placement::{Demand, Grid, Place, Size};
pub use principal::{Principal, UnixUser};
