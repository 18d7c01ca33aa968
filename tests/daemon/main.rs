//! Tests of the real binary, through real sockets and real clients. `scripts/test` installs what they need.
//!
//! Those marked `ignore` need root, for other users, mounts and network namespaces; `scripts/test` runs them too.

#![allow(clippy::unwrap_used)]

mod access;
mod command_line;
mod crashes;
mod durability;
mod hosted;
mod inventory;
mod leases;
mod libraries;
mod limits;
mod queue;
mod readme;
mod support;
mod topology;
