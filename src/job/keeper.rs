//! A running job, as its keeper sees it.

use std::{
    io,
    os::unix::process::{CommandExt, ExitStatusExt},
    process::{Command, ExitStatus},
    time::Duration,
};

use nix::{
    sys::{
        prctl,
        signal::{SigmaskHow, Signal, kill},
        signalfd::{SfdFlags, SignalFd},
    },
    unistd::{Pid, setpgid},
};
use tokio::time::{Instant, sleep_until};

use super::{Front, passed_on, tree};
use crate::host::readiness::Readiness;

/// Between rounds of SIGKILL, for a tree that is still growing or that we may not signal.
const KILL_AGAIN_AFTER: Duration = Duration::from_millis(500);

impl Front {
    /// Returns when the front has been killed.
    pub async fn died(&self) {
        match Readiness::of(&self.lifeline) {
            Ok(lifeline) => lifeline.next().await,
            // With no way to tell, the lease still ends with the job.
            Err(_) => std::future::pending().await,
        }
    }
}

/// A command that could not be started.
#[derive(Debug, thiserror::Error)]
#[error("cannot run {program}: {cause}")]
pub struct StartError {
    program: String,
    cause: io::Error,
}

impl StartError {
    /// What a shell would give.
    pub fn status(&self) -> ExitStatus {
        ExitStatus::from_raw(if self.cause.kind() == io::ErrorKind::NotFound { 127 } else { 126 } << 8)
    }
}

pub struct Job {
    signals: SignalFd,
    signalled: Readiness,
    /// The commands that have not exited.
    running: Vec<Pid>,
    /// That of the first command to fail or, if none does, of the last to succeed.
    status: Option<ExitStatus>,
    kill_at: Option<Instant>,
}

impl Job {
    /// If one command cannot be started the job is already over, and the error comes with it.
    pub fn start(commands: Vec<Command>) -> io::Result<(Self, Option<StartError>)> {
        let mut awaited = passed_on();
        // Blocking SIGTTOU lets us write to the terminal from outside its foreground group.
        awaited.extend([Signal::SIGCHLD, Signal::SIGTTOU]);
        let inherited_mask = awaited.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let signals = SignalFd::with_flags(&awaited, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        let signalled = Readiness::of(&signals)?;
        prctl::set_child_subreaper(true)?;
        let group = nix::unistd::getpgrp();
        setpgid(Pid::this(), Pid::this())?;

        let mut job = Self { signals, signalled, running: Vec::new(), status: None, kill_at: None };
        for mut command in commands {
            // SAFETY: setting the signal mask is async-signal-safe.
            unsafe { command.pre_exec(move || Ok(inherited_mask.thread_set_mask()?)) };
            match command.process_group(group.as_raw()).spawn() {
                Ok(child) => job.running.push(Pid::from_raw(child.id() as i32)),
                Err(cause) => {
                    let error = StartError { program: command.get_program().display().to_string(), cause };
                    job.status = Some(error.status());
                    return Ok((job, Some(error)));
                }
            }
        }
        Ok((job, None))
    }

    /// Passes signals on until every command has succeeded or one has failed. Safe to cancel and call again.
    pub async fn outcome(&mut self) -> ExitStatus {
        loop {
            match self.status {
                Some(status) if self.running.is_empty() || !status.success() => return status,
                _ => self.attend().await,
            }
        }
    }

    pub fn has_processes(&self) -> bool {
        tree::has_children()
    }

    /// Sends TERM to every process, unless it has been sent, and KILL after `grace` unless that is due sooner.
    pub fn terminate(&mut self, grace: Duration) {
        if self.kill_at.is_none() && self.has_processes() {
            // A stopped process acts on TERM only once it runs.
            tree::signal_descendants(&[Signal::SIGTERM, Signal::SIGCONT]);
        }
        self.kill_at = self.kill_at.into_iter().chain(Instant::now().checked_add(grace)).min();
    }

    /// Calls off the KILL of a job that has outlived its TERM.
    pub fn reprieve(&mut self) {
        self.kill_at = None;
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

    async fn attend(&mut self) {
        let kill_at = self.kill_at;
        tokio::select! {
            () = self.signalled.next() => {}
            () = async { sleep_until(kill_at.unwrap_or_else(Instant::now)).await }, if kill_at.is_some() => {
                tree::signal_descendants(&[Signal::SIGKILL]);
                self.kill_at = Some(Instant::now() + KILL_AGAIN_AFTER);
            }
        }
        while let Ok(Some(received)) = self.signals.read_signal() {
            let signal = Signal::try_from(received.ssi_signo as i32).ok().filter(|&it| passed_on().contains(it));
            for (&pid, signal) in self.running.iter().zip(signal.into_iter().cycle()) {
                // Until it is reaped the pid is our child's, which may have become another user's.
                let _ = kill(pid, signal);
            }
        }
        for (pid, status) in tree::reap() {
            if self.running.contains(&pid) {
                self.running.retain(|&other| other != pid);
                self.status = self.status.filter(|earlier| !earlier.success()).or(Some(status));
            }
        }
    }
}
