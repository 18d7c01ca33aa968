//! The keeper's link to the front.

use std::io::{self, PipeReader};

use nix::{
    sys::{
        signal::{SigSet, Signal, kill},
        signalfd::{SfdFlags, SignalFd},
    },
    unistd::{Pid, getppid},
};

use crate::host::{process, readiness::Readiness};

pub struct Front {
    pid: Pid,
    /// Nothing is written to it, and it closes when the front dies.
    lifeline: PipeReader,
    /// What the command would have had without us.
    pub(super) inherited_mask: SigSet,
}

/// Signals that are blocked, as they arrive.
pub(super) struct Signals(SignalFd, Readiness);

impl Signals {
    pub fn new(set: SigSet) -> io::Result<Self> {
        set.thread_block()?;
        let signals = SignalFd::with_flags(&set, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        Readiness::of(&signals).map(|readiness| Self(signals, readiness))
    }

    pub async fn next(&self) -> Signal {
        loop {
            match self.0.read_signal().ok().flatten().and_then(|it| Signal::try_from(it.ssi_signo as i32).ok()) {
                Some(signal) => return signal,
                None => self.1.next().await,
            }
        }
    }
}

fn job_control() -> SigSet {
    SigSet::from_iter([Signal::SIGTSTP, Signal::SIGTTOU, Signal::SIGCONT])
}

impl Front {
    /// Until there is a job, any signal but a stop does to the keeper what it would have done to the command.
    pub(super) fn new(pid: Pid, lifeline: PipeReader, inherited_mask: SigSet) -> io::Result<Self> {
        (inherited_mask | job_control()).thread_set_mask()?;
        Ok(Self { pid, lifeline, inherited_mask })
    }

    /// Returns when the front has been killed.
    pub async fn died(&self) {
        match Readiness::of(&self.lifeline) {
            Ok(lifeline) => lifeline.next().await,
            // With no way to tell, the lease still ends with the job.
            Err(_) => std::future::pending().await,
        }
    }

    /// Has the front stop or go on as the command has, for the shell to see.
    pub(super) fn mirror(&self, is_stopped: bool) {
        // Not TSTP, which would merge with the terminal's own. Like that, it is cancelled by a CONT that overtakes it.
        let signal = if is_stopped { Signal::SIGTTIN } else { Signal::SIGCONT };
        if getppid() == self.pid {
            // It fails only if the front has just died.
            let _ = kill(self.pid, signal);
        }
    }

    /// While there is no job, Ctrl-Z stops the front alone, so that the place in the queue is kept. Returns only errors.
    pub async fn stop_on_request(&self) -> io::Error {
        let signals = match Signals::new(Signal::SIGTSTP.into()) {
            Ok(signals) => signals,
            Err(error) => return error,
        };
        loop {
            signals.next().await;
            self.mirror(true);
        }
    }

    pub fn is_stopped(&self) -> bool {
        process::stat(self.pid.as_raw() as u32).is_some_and(|stat| stat.state == 'T')
    }

    pub async fn until_running(&self) -> io::Result<()> {
        let signals = Signals::new(Signal::SIGCONT.into())?;
        while self.is_stopped() {
            signals.next().await;
        }
        Ok(())
    }
}
