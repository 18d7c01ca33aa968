//! Leaves the terminal, for a job that is to outlive it.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, PipeReader, PipeWriter, Write},
    os::fd::{AsRawFd, RawFd},
    process::ExitStatus,
};

use nix::{
    errno::Errno,
    sys::{
        prctl,
        signal::{SigSet, Signal},
    },
    unistd::{dup2_stderr, dup2_stdin, dup2_stdout, setsid},
};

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
    /// The process that has copied the output to its file, once nothing is left that could write more.
    Relayed(ExitStatus),
}

/// Call it before any thread has been started. Of what is open, the background keeps only `kept`.
pub fn detach(output: File, kept: Option<RawFd>) -> io::Result<Detached> {
    set_default(Signal::SIGCHLD)?;
    // What the command line was parsed in would otherwise stay with the job for as long as that waits.
    // SAFETY: it takes no pointers, and gives back only memory that is free.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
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

    // A job that had the file itself would empty it by writing to `/dev/stderr`, which opens it afresh.
    let (from_job, to_relay) = io::pipe()?;
    if let Some(job) = fork()? {
        drop((to_caller, to_relay));
        relay(from_job)?;
        return tree::wait_for(job).map(Detached::Relayed);
    }
    dup2_stdout(&to_relay)?;
    dup2_stderr(&to_relay)?;
    Ok(Detached::Background(to_caller))
}

/// Whoever has passed down a pipe or a lock must not wait for a process that outlives the front.
pub(super) fn let_go_of_inherited_files() -> io::Result<()> {
    let null = File::options().read(true).write(true).open("/dev/null")?;
    for fd in close_fds::iter_open_fds(0) {
        // SAFETY: it takes no pointers. All that this process has opened itself is closed on exec.
        if unsafe { libc::fcntl(fd, libc::F_GETFD) } == 0 {
            // SAFETY: it takes no pointers, and the descriptor stays open.
            Errno::result(unsafe { libc::dup2(null.as_raw_fd(), fd) })?;
        }
    }
    Ok(())
}

fn relay(from_job: PipeReader) -> io::Result<()> {
    prctl::set_name(c"tpud-log")?;
    // It must outlast a job that is told to stop, in order to keep its last words.
    SigSet::all().thread_block()?;
    let mut from_job = BufReader::new(from_job);
    while let piece @ [_, ..] = from_job.fill_buf()? {
        // A full disk costs the job its output, and not its work.
        let _ = io::stderr().write_all(piece);
        let length = piece.len();
        from_job.consume(length);
    }
    Ok(())
}
