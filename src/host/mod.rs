//! The machine that the daemon runs on.

pub mod cloud;
pub mod command;
pub mod description;
pub mod environment;
pub mod guard;
pub mod holders;
pub mod jobs;
pub mod load;
pub mod metadata;
pub mod node;
pub mod pci;
pub mod process;
pub mod readiness;
mod sleepers;
pub mod tcp_peer;
pub mod users;
pub mod watch;

use std::{fs, io};

/// What an agent has of its host.
pub struct Facilities {
    pub chips: watch::ChipWatch,
    pub guard: Option<guard::Guard>,
    pub warnings: tokio::sync::watch::Receiver<tpud_core::lease::Warnings>,
}

/// Changes when the machine reboots.
pub fn boot_id() -> io::Result<String> {
    Ok(fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned())
}
