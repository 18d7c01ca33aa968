//! Lets the front start a new keeper when the last one asks for that, as if it were the first.

use std::{
    io::{self, PipeReader, PipeWriter, Read, Write},
    os::fd::{AsFd, OwnedFd},
};

use nix::{
    fcntl::OFlag,
    sys::signal::SigSet,
    unistd::{Pid, dup2_stdin, dup2_stdout, pipe2},
};

/// What the front lets go of or changes when it starts a keeper.
pub struct Rerun {
    front: Pid,
    input: OwnedFd,
    output: OwnedFd,
    mask: SigSet,
    asked: PipeReader,
    ask: PipeWriter,
}

impl Rerun {
    /// Call it before the first keeper is forked.
    pub fn new() -> io::Result<Self> {
        let (asked, ask) = pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        Ok(Self {
            front: Pid::this(),
            input: io::stdin().as_fd().try_clone_to_owned()?,
            output: io::stdout().as_fd().try_clone_to_owned()?,
            mask: SigSet::thread_get_mask()?,
            asked: asked.into(),
            ask: ask.into(),
        })
    }

    /// In a keeper, with the number that the job is known by.
    pub fn ask(&self, job: u64) -> io::Result<()> {
        (&self.ask).write_all(&job.to_ne_bytes())
    }

    /// When a keeper has ended. If it has asked, this process is as it was at the start, and the answer is its number.
    pub fn prepare_if_asked(&self) -> io::Result<Option<u64>> {
        let mut job = [0; 8];
        if Pid::this() != self.front || (&self.asked).read_exact(&mut job).is_err() {
            return Ok(None);
        }
        dup2_stdin(&self.input)?;
        dup2_stdout(&self.output)?;
        self.mask.thread_set_mask()?;
        Ok(Some(u64::from_ne_bytes(job)))
    }
}
