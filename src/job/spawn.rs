//! Starts a job's commands in the front's process group, which the keeper then leaves.
//!
//! Until it has left, a signal for the group reaches the keeper, and may or may not reach a command. So each command
//! waits at a gate with its signals blocked. What the keeper passes on meanwhile merges with any copy that the command
//! has itself, and the command gets it exactly once.

use std::{
    io::{self, PipeReader, PipeWriter, Read, Write},
    os::unix::process::CommandExt,
    process::Command,
};

use nix::{
    fcntl::OFlag,
    libc,
    sys::{
        prctl,
        signal::{SigSet, Signal},
    },
    unistd::{self, ForkResult, Pid, pipe2},
};

use super::tree;
use crate::host::{jobs, process};

/// A command that could not be started.
#[derive(Debug, thiserror::Error)]
#[error("cannot run {program}: {cause}")]
pub struct StartError {
    program: String,
    cause: io::Error,
}

/// The commands start when this is dropped.
pub struct Gate {
    _shut: PipeWriter,
}

/// Where a command that cannot be started says why.
pub struct Failures {
    program: String,
    error_numbers: PipeReader,
}

impl Failures {
    pub fn first(&mut self) -> Option<StartError> {
        let mut number = [0; 4];
        self.error_numbers.read_exact(&mut number).ok()?;
        Some(StartError {
            program: self.program.clone(),
            cause: io::Error::from_raw_os_error(i32::from_ne_bytes(number)),
        })
    }
}

/// Makes a process for each command. They are all of one program, which gets the signal mask `mask`.
pub fn fork_all(commands: Vec<Command>, mask: SigSet) -> io::Result<(Vec<Pid>, Gate, Failures)> {
    let program = commands.first().map(|command| command.get_program().display().to_string()).unwrap_or_default();
    let mark = process::identify(std::process::id()).map(|us| (jobs::KEEPER_VARIABLE, jobs::name_of(us)));
    let (gate, shut) = io::pipe()?;
    let (error_numbers, failed) = pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
    let keeper = Pid::this();
    let mut children = Vec::new();
    for mut command in commands {
        command.envs(mark.clone());
        // SAFETY: the child only allocates, which the C library allows after a fork, and reads the environment, which
        // no thread changes.
        match unsafe { unistd::fork() } {
            Ok(ForkResult::Parent { child }) => children.push(child),
            Ok(ForkResult::Child) => {
                drop(shut);
                let cause = match wait_at(gate, keeper, mask) {
                    Ok(()) => command.exec(),
                    Err(cause) => cause,
                };
                exit_as_a_shell_would(&cause, failed.into());
            }
            Err(cause) => {
                tree::kill_descendants()?;
                return Err(io::Error::other(StartError { program, cause: cause.into() }));
            }
        }
    }
    Ok((children, Gate { _shut: shut }, Failures { program, error_numbers: error_numbers.into() }))
}

fn wait_at(mut gate: PipeReader, keeper: Pid, mask: SigSet) -> io::Result<()> {
    // A command must not run on without a lease if both the front and the keeper are killed.
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    gate.read_to_end(&mut Vec::new())?;
    if Pid::parent() != keeper {
        return Err(io::ErrorKind::BrokenPipe.into());
    }
    Ok(mask.thread_set_mask()?)
}

fn exit_as_a_shell_would(cause: &io::Error, mut failed: PipeWriter) -> ! {
    // It fails only if the keeper has gone.
    let _ = failed.write_all(&cause.raw_os_error().unwrap_or(libc::EINVAL).to_ne_bytes());
    let status = if cause.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
    // SAFETY: it takes no pointers. Returning would run the keeper's code a second time.
    unsafe { libc::_exit(status) }
}
