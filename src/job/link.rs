//! The keeper's link to the front.

use std::{
    io::{self, PipeReader, PipeWriter, Read, Write},
    os::{fd::AsFd, unix::process::ExitStatusExt},
    process::ExitStatus,
    thread,
    time::{Duration, Instant},
};

use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        signal::{SigSet, Signal, kill},
        signalfd::{SfdFlags, SignalFd},
    },
    unistd::Pid,
};

use super::{background::let_go_of_inherited_files, passed_on};
use crate::host::{process, readiness::Readiness};

const STOP_PATIENCE: Duration = Duration::from_millis(200);

pub struct Front {
    pub(super) pid: Pid,
    /// Nothing is written to it, and it closes when the front dies.
    pub(super) lifeline: PipeReader,
    /// The front writes to it the number of each signal that was sent to its whole process group.
    pub(super) group_signals: PipeReader,
    /// It closes once the front can tell those from other signals.
    pub(super) no_witness_yet: PipeReader,
    /// A wait status that is written to it has the front end like that, without us.
    pub(super) dismiss: PipeWriter,
    /// What the command would have had without us.
    pub(super) inherited_mask: SigSet,
}

pub(super) fn is_interruption(signal: Signal) -> bool {
    matches!(signal, Signal::SIGINT | Signal::SIGTERM | Signal::SIGHUP | Signal::SIGQUIT)
}

/// Signals that are blocked, as they arrive.
pub(super) struct Signals {
    source: SignalFd,
    readiness: Readiness,
}

impl Signals {
    pub fn new(set: SigSet) -> io::Result<Self> {
        let source = SignalFd::with_flags(&set, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        Ok(Self { readiness: Readiness::of(&source)?, source })
    }

    /// One that has arrived already.
    pub fn take(&self) -> Option<Signal> {
        Signal::try_from(self.source.read_signal().ok()??.ssi_signo as i32).ok()
    }

    pub async fn next(&self) -> Signal {
        loop {
            if let Some(signal) = self.take() {
                return signal;
            }
            self.readiness.next().await;
        }
    }
}

/// Signals that the front's whole process group has been sent.
pub(super) struct GroupSignals<'a> {
    pipe: &'a PipeReader,
    readiness: Readiness,
}

impl GroupSignals<'_> {
    /// `None` once the front has gone.
    fn take(&self) -> io::Result<Option<Signal>> {
        let mut pipe = self.pipe;
        let mut number = [0];
        Ok(if pipe.read(&mut number)? == 0 { None } else { Some(Signal::try_from(i32::from(number[0]))?) })
    }

    /// Among those that have not been taken yet.
    pub fn has_interruption(&self) -> bool {
        std::iter::from_fn(|| self.take().ok().flatten()).any(is_interruption)
    }

    pub async fn next(&self) -> Signal {
        loop {
            match self.take() {
                Ok(Some(signal)) => return signal,
                Ok(None) => std::future::pending().await,
                Err(_) => self.readiness.next().await,
            }
        }
    }
}

impl Front {
    /// For when the job is over. The keeper goes on as a background process, with no output, that signals can end.
    pub fn dismiss(self, status: ExitStatus) -> io::Result<()> {
        let_go_of_inherited_files()?;
        // It fails only if the front has died.
        let _ = (&self.dismiss).write_all(&status.into_raw().to_ne_bytes());
        Ok(passed_on().thread_unblock()?)
    }

    /// Those from now on.
    pub(super) fn group_signals(&self) -> io::Result<GroupSignals<'_>> {
        (&self.no_witness_yet).read_to_end(&mut Vec::new())?;
        let signals = GroupSignals { pipe: &self.group_signals, readiness: Readiness::of(&self.group_signals)? };
        while signals.take().is_ok_and(|signal| signal.is_some()) {}
        Ok(signals)
    }

    pub fn is_alive(&self) -> bool {
        poll(&mut [PollFd::new(self.lifeline.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(0)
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
        if self.is_alive() {
            // It fails only if the front has just died.
            let _ = kill(self.pid, signal);
        }
    }

    /// For while there is no job. Returns the first signal that would have ended the command. Ctrl-Z stops the front
    /// alone, so that the place in the queue is kept.
    pub async fn interrupted(&self) -> io::Result<Signal> {
        let is_harmless = |signal: &Signal| matches!(signal, Signal::SIGCONT | Signal::SIGWINCH);
        let signals = Signals::new(passed_on().iter().filter(|signal| !is_harmless(signal)).collect())?;
        loop {
            match signals.next().await {
                signal if self.inherited_mask.contains(signal) || process::ignores(signal) => {}
                Signal::SIGTSTP => self.stop(),
                signal => return Ok(signal),
            }
        }
    }

    /// It blocks until that shows, so that no job is started meanwhile. A front that has no shell never stops.
    fn stop(&self) {
        self.mirror(true);
        let started = Instant::now();
        while !self.is_stopped() && started.elapsed() < STOP_PATIENCE {
            thread::sleep(Duration::from_millis(1));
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
