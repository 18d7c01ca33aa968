//! Remembers the processes that had no chip, so that a census need read only those that have run since.
//!
//! A process gets a descriptor or a mapping only by running, and its CPU clock is a hundred times quicker to read.

use std::{
    collections::HashMap,
    thread,
    time::{Duration, Instant},
};

use nix::{time::clock_getcpuclockid, unistd::Pid};

/// The clock of a process that is running lags by up to one of the scheduler's ticks.
const LONGEST_TICK: Duration = Duration::from_millis(10);
/// Fewer processes than this are read in less time than that.
const FEWEST_WORTH_IT: usize = 200;

#[derive(Default)]
pub struct Sleepers {
    /// Each one's CPU time before it was found to have no chip.
    known: HashMap<u32, Duration>,
}

/// The CPU times of processes, with all that they did before `since` counted. Empty if there are only a few.
pub fn cpu_times(pids: &[u32], since: Instant) -> HashMap<u32, Duration> {
    if pids.len() < FEWEST_WORTH_IT {
        return HashMap::new();
    }
    thread::sleep(LONGEST_TICK.saturating_sub(since.elapsed()));
    let time_of = |pid: u32| clock_getcpuclockid(Pid::from_raw(pid.cast_signed())).and_then(|clock| clock.now()).ok();
    pids.iter().filter_map(|&pid| Some((pid, time_of(pid)?.into()))).collect()
}

impl Sleepers {
    /// Forgets those that have run or gone.
    pub fn wake(&mut self, cpu_times: &HashMap<u32, Duration>) {
        self.known.retain(|pid, time| cpu_times.get(pid) == Some(time));
    }

    pub fn contains(&self, pid: u32) -> bool {
        self.known.contains_key(&pid)
    }

    pub fn add(&mut self, pid: u32, cpu_times: &HashMap<u32, Duration>) {
        self.known.extend(cpu_times.get(&pid).map(|&time| (pid, time)));
    }
}
