//! Tells when nothing is left of a local job.
//!
//! A keeper outlives its job, unless it is killed. So the job's processes also carry their keeper's name in their
//! environment, by which those that survive it are found.

use std::time::Duration;

use futures_util::future::join_all;
use itertools::Itertools;
use nix::sys::signal::Signal;
use tpud_core::lease::Process;

use super::process;
use crate::blocking;

pub const KEEPER_VARIABLE: &str = "TPUD_KEEPER";
const READ_PATIENCE: Duration = Duration::from_secs(1);

/// The value of [`KEEPER_VARIABLE`].
pub fn name_of(keeper: Process) -> String {
    format!("{}:{}", keeper.pid, keeper.start_ticks)
}

/// `job` is a keeper, or any other process that has taken a lease for itself.
pub async fn ended(job: Process) {
    let mut left = vec![job];
    while !left.is_empty() {
        join_all(left.into_iter().map(process::exited)).await;
        left = tokio::task::spawn_blocking(move || survivors(job)).await.unwrap_or_default();
    }
}

/// Begins to kill whatever a keeper has started and we may signal. The keeper does that too, unless it is stopped or dead.
pub fn kill(keeper: Process) {
    tokio::task::spawn_blocking(move || {
        let mut signalled = Vec::new();
        // One may have been born while the others were being found.
        loop {
            let new = survivors(keeper).into_iter().filter(|it| !signalled.contains(it)).collect_vec();
            if new.is_empty() {
                break;
            }
            for survivor in new {
                process::signal(survivor, Signal::SIGKILL);
                signalled.push(survivor);
            }
        }
    });
}

fn survivors(keeper: Process) -> Vec<Process> {
    let mark = format!("{KEEPER_VARIABLE}={}", name_of(keeper));
    let if_marked = move |pid| {
        let environment = process::read(pid, "environ").ok()?;
        let is_marked = environment.split(|&byte| byte == 0).any(|entry| entry == mark.as_bytes());
        if is_marked { process::identify(pid) } else { None }
    };
    blocking::each("environment", process::all_pids(), READ_PATIENCE, if_marked).into_values().flatten().collect()
}
