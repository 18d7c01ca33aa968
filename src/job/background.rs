//! Leaves the terminal, for a job that is to outlive it.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, PipeWriter},
    os::fd::{AsRawFd, RawFd},
    process::ExitStatus,
};

use nix::unistd::{dup2_stderr, dup2_stdin, dup2_stdout, setsid};

use super::{
    front::{fork, set_default},
    tree,
};

/// Which process [`detach`] has returned in.
pub enum Detached {
    /// It has a session of its own. The caller waits until a line has been written here.
    Background(PipeWriter),
    /// The caller, with that line.
    Told(String),
    /// The caller, once the other has ended without a word.
    Ended(ExitStatus),
}

/// Call it before any thread has been started. Of what is open, the background keeps only `kept`.
pub fn detach(output: File, kept: Option<RawFd>) -> io::Result<Detached> {
    set_default(nix::sys::signal::Signal::SIGCHLD)?;
    let (from_background, to_caller) = io::pipe()?;
    if let Some(background) = fork()? {
        drop(to_caller);
        return match BufReader::new(from_background).lines().next().transpose()? {
            Some(line) => Ok(Detached::Told(line)),
            None => tree::wait_for(background).map(Detached::Ended),
        };
    }
    setsid()?;
    dup2_stdin(File::open("/dev/null")?)?;
    dup2_stdout(&output)?;
    dup2_stderr(&output)?;
    drop((output, from_background));
    // Whoever has passed down a pipe, as ssh and make do, would wait for the job to close it.
    let kept = [kept.unwrap_or(to_caller.as_raw_fd()), to_caller.as_raw_fd()];
    // SAFETY: there is only one thread, and it owns no other descriptor.
    unsafe { close_fds::close_open_fds(3, &kept) };
    Ok(Detached::Background(to_caller))
}
