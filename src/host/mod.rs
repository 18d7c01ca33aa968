//! The machine that the daemon runs on.

pub mod description;
pub mod environment;
pub mod holders;
mod metadata;
pub mod node;
pub mod pci;
pub mod process;
pub mod readiness;
pub mod watch;

use std::{fs, io};

use nix::unistd::{Uid, User};

/// Changes when the machine reboots.
pub fn boot_id() -> io::Result<String> {
    Ok(fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned())
}

/// May block: the user database can be on the network.
pub fn user_name(uid: u32) -> String {
    User::from_uid(Uid::from_raw(uid)).ok().flatten().map_or_else(|| format!("uid:{uid}"), |user| user.name)
}
