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

/// What one keeper tells the next.
#[derive(Clone, Copy)]
pub struct EarlierLeases {
    /// The job is known by this one.
    pub first: u64,
    pub last: u64,
}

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

    /// In a keeper.
    pub fn ask(&self, EarlierLeases { first, last }: EarlierLeases) -> io::Result<()> {
        (&self.ask).write_all([first, last].map(u64::to_ne_bytes).as_flattened())
    }

    /// When a keeper has ended. If it has asked, this process is as it was at the start.
    pub fn prepare_if_asked(&self) -> io::Result<Option<EarlierLeases>> {
        let mut ids = [[0; 8]; 2];
        if Pid::this() != self.front || (&self.asked).read_exact(ids.as_flattened_mut()).is_err() {
            return Ok(None);
        }
        dup2_stdin(&self.input)?;
        dup2_stdout(&self.output)?;
        self.mask.thread_set_mask()?;
        let [first, last] = ids.map(u64::from_ne_bytes);
        Ok(Some(EarlierLeases { first, last }))
    }
}
