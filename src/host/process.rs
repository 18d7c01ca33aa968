//! Processes, told apart from later ones that have the same pid.

use std::{io, os::fd::OwnedFd, time::Duration};

use procfs::{ProcError, process::Stat};
use rustix::{
    io::Errno,
    process::{Pid, PidfdFlags, pidfd_open},
};

use super::readiness::Readiness;

use crate::lease::Process;

pub fn stat(pid: u32) -> Option<Stat> {
    procfs::process::Process::new(pid.try_into().ok()?).ok()?.stat().ok()
}

pub fn identify(pid: u32) -> Option<Process> {
    stat(pid).as_ref().map(Process::from)
}

impl From<&Stat> for Process {
    fn from(stat: &Stat) -> Self {
        Self { pid: stat.pid as u32, start_ticks: stat.starttime }
    }
}

/// A descriptor that can never come to mean another process. `None` if this one has gone.
pub fn handle(process: Process) -> io::Result<Option<OwnedFd>> {
    let Some(pid) = Pid::from_raw(process.pid as i32) else { return Ok(None) };
    let handle = match pidfd_open(pid, PidfdFlags::empty()) {
        // The second and third are for a pid that is now a thread's.
        Err(Errno::SRCH | Errno::INVAL | Errno::NOENT) => return Ok(None),
        opened => opened?,
    };
    match procfs::process::Process::new(process.pid as i32).and_then(|found| found.stat()) {
        Ok(now) => Ok((now.starttime == process.start_ticks).then_some(handle)),
        Err(ProcError::NotFound(_)) => Ok(None),
        Err(error) => Err(io::Error::other(error)),
    }
}

pub async fn exited(process: Process) {
    loop {
        match handle(process).and_then(|handle| handle.map(Readiness::of).transpose()) {
            Ok(Some(exit)) => return exit.next().await,
            Ok(None) => return,
            // Being out of descriptors must not pass for the process having ended.
            Err(_) => tokio::time::sleep(Duration::from_millis(200)).await,
        }
    }
}
