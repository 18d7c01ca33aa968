//! Runs a command so that its whole tree of processes can be ended, whatever happens to whoever started it.
//!
//! ```text
//! front ──► keeper ──► the command ──► whatever that starts
//! ```
//!
//! The *front* is the process that the shell knows. It passes signals on and ends as the command ended. The *keeper*
//! holds the lease, and adopts every orphan of the job, so that none can leave by `setsid`. The command is in the
//! front's process group, so the terminal treats it as if it had been typed; the keeper moves to a session of its
//! own, so that neither Ctrl-Z nor a SIGKILL for the group reaches it. If the keeper is killed, its parent adopts the
//! job and kills that. A keeper that has still to report when the job is over dismisses the front, and stays behind.
//!
//! The keeper blocks every signal that it reads before it starts any thread, so no thread can take one from it.

#[allow(unsafe_code)]
mod background;
#[allow(unsafe_code)]
mod front;
mod keeper;
mod link;
mod rerun;
#[allow(unsafe_code)]
mod spawn;
mod tree;
#[allow(unsafe_code)]
mod witness;

use std::{
    fs::File,
    io,
    os::unix::process::ExitStatusExt,
    process::{ExitCode, ExitStatus},
};

pub use background::{Detached, detach};
pub use front::{Role, fork_keeper};
pub use keeper::Job;
pub use link::Front;
use nix::{
    sys::{
        prctl,
        signal::{SigSet, Signal},
    },
    unistd::{dup2_stdin, dup2_stdout},
};
pub use rerun::{EarlierLeases, Rerun};

/// What people and programs send to a job.
fn passed_on() -> SigSet {
    use Signal::*;
    let ending = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGABRT, SIGXCPU, SIGPWR];
    ending.into_iter().chain([SIGTSTP, SIGCONT, SIGWINCH]).collect()
}

/// All that the keeper reads, or must not be stopped by.
fn kept_for_the_keeper() -> SigSet {
    passed_on() | Signal::SIGCHLD | Signal::SIGTTIN | Signal::SIGTTOU
}

/// Whoever is at the other end of a pipe must see it close when the command closes it.
fn let_go_of_input_and_output() -> io::Result<()> {
    let null = File::options().read(true).write(true).open("/dev/null")?;
    Ok(dup2_stdin(&null).and_then(|()| dup2_stdout(&null))?)
}

/// Ends this process as another ended. A shell tells death by SIGINT from an exit status of 130, and stops a loop.
pub fn end_like(status: ExitStatus) -> ExitCode {
    let Some(signal) = status.signal() else { return ExitCode::from(status.code().unwrap_or(1) as u8) };
    if let Ok(signal) = Signal::try_from(signal) {
        // Any core dump that matters has been written. If this fails, the status below is the next best thing.
        let _ = prctl::set_dumpable(false).and_then(|()| front::take_default_action(signal));
    }
    ExitCode::from(128 + signal as u8)
}
