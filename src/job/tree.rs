//! The descendants of a process that adopts its orphans.

use std::{collections::HashMap, io, os::unix::process::ExitStatusExt, process::ExitStatus};

use itertools::Itertools;
use nix::{sys::signal::Signal, unistd::Pid};
use procfs::process::Stat;
use rustix::process::{WaitId, WaitIdOptions, WaitOptions, wait, waitid};

use crate::host::process;

/// Counts those that have exited and not been reaped.
pub fn has_children() -> bool {
    waitid(WaitId::All, WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT).is_ok()
}

/// The children that have exited, or have done what `also` asks about.
pub fn reap(also: WaitOptions) -> impl Iterator<Item = (Pid, ExitStatus)> {
    std::iter::from_fn(move || wait(WaitOptions::NOHANG | also).ok().flatten())
        .map(|(pid, status)| (Pid::from_raw(pid.as_raw_nonzero().get()), ExitStatus::from_raw(status.as_raw())))
}

/// Waits for one child to exit, and reaps any others meanwhile.
pub fn wait_for(child: Pid) -> io::Result<ExitStatus> {
    loop {
        match rustix::io::retry_on_intr(|| wait(WaitOptions::empty()))? {
            Some((pid, status)) if pid.as_raw_nonzero().get() == child.as_raw() => {
                return Ok(ExitStatus::from_raw(status.as_raw()));
            }
            _ => {}
        }
    }
}

/// Returns when none is left.
pub fn kill_descendants() -> io::Result<()> {
    while has_children() {
        signal_descendants(Signal::SIGKILL);
        rustix::io::retry_on_intr(|| wait(WaitOptions::empty()))?;
        reap(WaitOptions::empty()).for_each(drop);
    }
    Ok(())
}

fn children_by_parent() -> HashMap<i32, Vec<Stat>> {
    let everyone = procfs::process::all_processes().into_iter().flatten().filter_map(|found| found.ok()?.stat().ok());
    everyone.into_group_map_by(|stat| stat.ppid)
}

/// Those that we have started, and the orphans that we have adopted.
pub fn children() -> Vec<Pid> {
    let ours = children_by_parent().remove(&Pid::this().as_raw());
    ours.into_iter().flatten().map(|child| Pid::from_raw(child.pid)).collect()
}

/// One that is born meanwhile may be missed. It becomes our child when its parent dies, so repeat until none is left.
pub fn signal_descendants(signal: Signal) {
    let mut children_of = children_by_parent();
    let mut parents = vec![Pid::this().as_raw()];
    while let Some(parent) = parents.pop() {
        for child in children_of.remove(&parent).unwrap_or_default() {
            parents.push(child.pid);
            process::signal(process::described_by(&child), signal);
        }
    }
}
