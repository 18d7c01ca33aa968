//! A running job, as its keeper sees it.

use std::{
    collections::HashSet,
    io,
    os::unix::process::ExitStatusExt,
    process::{Command, ExitStatus},
    time::Duration,
};

use itertools::Itertools;
use nix::{
    sys::{
        prctl,
        signal::{Signal, kill, killpg},
    },
    unistd::{Pid, getpgid, getpgrp, setsid},
};
use rustix::process::WaitOptions;
use tokio::time::{Instant, sleep_until};

use super::{
    Front, kept_for_the_keeper, let_go_of_input_and_output,
    link::{GroupSignals, Signals, is_interruption},
    passed_on,
    spawn::{self, Failures, StartError},
    tree,
};

/// Between rounds of SIGKILL, for a tree that is still growing or that we may not signal.
const KILL_AGAIN_AFTER: Duration = Duration::from_millis(500);

pub struct Job<'a> {
    front: &'a Front,
    signals: Signals,
    group_signals: GroupSignals<'a>,
    /// The front's process group, where the commands start.
    group: Pid,
    /// The commands that have not exited.
    running: Vec<Pid>,
    /// Those of them that are stopped.
    stopped: HashSet<Pid>,
    /// That of the first command to fail or, if none does, of the last to succeed.
    status: Option<ExitStatus>,
    /// All the commands, in order, and the first of them to fail.
    commands: Vec<Pid>,
    first_to_fail: Option<usize>,
    failures_to_start: Failures,
    kill_at: Option<Instant>,
    /// Our children that have had their TERM.
    warned: HashSet<Pid>,
    was_interrupted: bool,
}

impl<'a> Job<'a> {
    pub fn start(front: &'a Front, commands: Vec<Command>) -> io::Result<Self> {
        let signals = Signals::new(kept_for_the_keeper())?;
        let group_signals = front.group_signals()?;
        let group = getpgrp();
        prctl::set_child_subreaper(true)?;
        let (running, gate, failures_to_start) = spawn::fork_all(commands, front.inherited_mask)?;
        setsid()?;
        let_go_of_input_and_output()?;
        let mut job = Self {
            front,
            signals,
            group_signals,
            group,
            commands: running.clone(),
            running,
            stopped: HashSet::new(),
            status: None,
            first_to_fail: None,
            failures_to_start,
            kill_at: None,
            warned: HashSet::new(),
            was_interrupted: false,
        };
        while let Some(signal) = job.signals.take() {
            job.pass_on(signal);
        }
        drop(gate);
        // One of those signals may have been SIGCHLD.
        job.reap();
        Ok(job)
    }

    /// Why it has failed, if a command could not be started.
    pub fn start_error(&mut self) -> Option<StartError> {
        self.failures_to_start.first()
    }

    /// Passes signals on until every command has succeeded or one has failed. Safe to cancel and call again.
    pub async fn outcome(&mut self) -> ExitStatus {
        loop {
            match self.settled() {
                Some(status) => return status,
                None => self.attend().await,
            }
        }
    }

    fn settled(&self) -> Option<ExitStatus> {
        self.status.filter(|status| self.running.is_empty() || !status.success())
    }

    /// Its place among the commands.
    pub fn first_to_fail(&self) -> Option<usize> {
        self.first_to_fail
    }

    /// Whether its user has told it to stop.
    pub fn was_interrupted(&self) -> bool {
        self.was_interrupted || self.group_signals.has_interruption()
    }

    /// For when it has ended. Returns when the terminal, or anyone else, tells the front's whole group to stop.
    pub async fn group_interrupted(&self) {
        while !is_interruption(self.group_signals.next().await) {}
    }

    pub fn has_processes(&self) -> bool {
        tree::has_children()
    }

    /// Begins to send TERM, unless it has begun, and sends KILL after `grace` unless that is due sooner.
    pub fn terminate(&mut self, grace: Duration) {
        if self.kill_at.is_none() && self.has_processes() {
            self.warn();
            // A stopped process acts on TERM only once it runs.
            tree::signal_descendants(Signal::SIGCONT);
        }
        self.kill_at = self.kill_at.into_iter().chain(Instant::now().checked_add(grace)).min();
    }

    /// A trainer cannot save once its workers have died. So the commands get TERM first, and any other process only
    /// when they and its own parent have gone.
    fn warn(&mut self) {
        let due = if self.settled().is_some() { tree::children() } else { self.running.clone() };
        for child in due.into_iter().filter(|&child| self.warned.insert(child)) {
            // It may have become another user's; then all that we can do is wait.
            let _ = kill(child, Signal::SIGTERM);
        }
    }

    /// Calls off the KILL of a job that has outlived its TERM.
    pub fn reprieve(&mut self) {
        self.kill_at = None;
        self.warned.clear();
    }

    pub fn is_terminating(&self) -> bool {
        self.kill_at.is_some()
    }

    /// Returns when no process is left. Call `terminate` first.
    pub async fn ended(&mut self) {
        while self.has_processes() {
            self.attend().await;
        }
    }

    /// Waits for a signal or for the time to kill, and acts on it.
    async fn attend(&mut self) {
        let kill_at = self.kill_at;
        tokio::select! {
            signal = self.signals.next() => self.pass_on(signal),
            signal = self.group_signals.next() => {
                self.was_interrupted |= is_interruption(signal);
                // A command that has made a group of its own, as `timeout` does, has missed it.
                let groups = self.running.iter().filter_map(|&pid| getpgid(Some(pid)).ok());
                for group in groups.filter(|&group| group != self.group).unique() {
                    let _ = killpg(group, signal);
                }
            }
            () = async { sleep_until(kill_at.unwrap_or_else(Instant::now)).await }, if kill_at.is_some() => {
                tree::signal_descendants(Signal::SIGKILL);
                self.kill_at = Some(Instant::now() + KILL_AGAIN_AFTER);
            }
        }
        self.reap();
        if self.is_terminating() && self.has_processes() {
            self.warn();
        }
    }

    fn pass_on(&mut self, signal: Signal) {
        self.was_interrupted |= is_interruption(signal);
        if passed_on().contains(signal) {
            for &pid in &self.running {
                // Until it is reaped the pid is our child's, which may have become another user's.
                let _ = kill(pid, signal);
            }
        }
    }

    /// As for a shell, that is when all its commands are.
    fn is_stopped(&self) -> bool {
        !self.running.is_empty() && self.running.iter().all(|pid| self.stopped.contains(pid))
    }

    fn reap(&mut self) {
        let mut has_news = false;
        for (pid, status) in tree::reap(WaitOptions::UNTRACED | WaitOptions::CONTINUED) {
            has_news |= self.running.contains(&pid);
            if status.stopped_signal().is_some() {
                self.stopped.insert(pid);
                continue;
            }
            self.stopped.remove(&pid);
            if !status.continued() {
                self.note_exit(pid, status);
            }
        }
        if has_news {
            self.front.mirror(self.is_stopped());
        }
    }

    fn note_exit(&mut self, pid: Pid, status: ExitStatus) {
        self.warned.remove(&pid);
        if !self.running.contains(&pid) {
            return;
        }
        self.running.retain(|&other| other != pid);
        if self.first_to_fail.is_none() && !status.success() {
            self.first_to_fail = self.commands.iter().position(|&command| command == pid);
        }
        if self.status.is_none_or(|earlier| earlier.success()) {
            self.status = Some(status);
        }
    }
}
