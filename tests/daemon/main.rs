//! Tests of the real binary, through real sockets and real clients. `scripts/test` installs what they need.
//!
//! Those marked `ignore` need root, for other users, mounts and network namespaces; `scripts/test` runs them too.

#![allow(clippy::unwrap_used)]

mod access;
mod chaos;
mod client_cases;
mod cloud;
mod command_line;
#[path = "../common/mod.rs"]
mod common;
mod compute;
mod crashes;
mod deploy;
mod detached;
mod discovery;
mod doctor;
mod durability;
mod environment;
mod etcd;
mod gang_faults;
mod gangs;
mod guarded;
mod history;
mod holders;
mod hosted;
mod identities;
mod interruptions;
mod inventory;
mod leases;
mod libraries;
mod limits;
mod lost_hosts;
mod messages;
mod numbering;
mod peers;
mod privacy;
mod queue;
mod readme;
mod real_jobs;
mod released;
mod run;
mod sharing;
mod slice;
mod spelling;
mod stalls;
mod stream;
mod support;
mod terminal;
mod topology;
mod turns;
