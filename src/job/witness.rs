//! Tells a signal that was sent to the whole process group from one that was sent to the front alone.
//!
//! The command has the first kind already, and many trainers take a second INT or TERM to mean "do not save". Nothing in
//! a signal says which kind it is, so a process in the group does nothing but report what it is sent. It does so at
//! once, so that a signal for it alone is not mistaken for a later one's twin.

use std::{
    io::{self, PipeWriter, Read, Write},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::net::UnixStream,
    },
    time::Duration,
};

use nix::{
    libc,
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        prctl,
        signal::{SigSet, Signal, kill},
        signalfd::{SfdFlags, SignalFd},
        wait::{WaitPidFlag, WaitStatus, waitpid},
    },
    unistd::{Pid, getpgrp, setpgid},
};

use super::{front::fork, passed_on};

/// The front sends this to ask, and the witness to say that it has reported everything. Any other byte is a signal.
const CAUGHT_UP: u8 = 0;
/// After this long the witness must have been stopped, and the front does without it.
const PATIENCE: Duration = Duration::from_secs(2);

/// Ends its process when dropped.
pub struct Witness {
    pid: Pid,
    /// `None` once it has failed to answer.
    socket: Option<UnixStream>,
}

impl Witness {
    /// Call it before any thread has been started. It closes `until_started`.
    pub fn start(until_started: PipeWriter) -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_read_timeout(Some(PATIENCE))?;
        if let Some(pid) = fork()? {
            return Ok(Self { pid, socket: Some(socket) });
        }
        drop((socket, until_started));
        // It ends when the front has gone, and nobody would hear of a failure.
        let _ = testify(theirs);
        // SAFETY: it takes no pointers. Returning would run the front's code a second time.
        unsafe { libc::_exit(0) }
    }

    /// Readable when it has something to report.
    pub fn news(&self) -> Option<BorrowedFd<'_>> {
        self.socket.as_ref().map(AsFd::as_fd)
    }

    /// What it has been sent since this was last called. The kernel signals a group's newest member first, so that
    /// includes every signal for the group that the front has had.
    pub fn take_received(&mut self) -> SigSet {
        let mut received = SigSet::empty();
        if let Some(socket) = &self.socket
            && ask(socket, &mut received).is_err()
        {
            self.socket = None;
        }
        received
    }
}

fn ask(mut socket: &UnixStream, received: &mut SigSet) -> io::Result<()> {
    socket.write_all(&[CAUGHT_UP])?;
    loop {
        let mut byte = [0];
        socket.read_exact(&mut byte)?;
        match byte {
            [CAUGHT_UP] => return Ok(()),
            [number] => received.add(Signal::try_from(i32::from(number))?),
        }
    }
}

fn testify(mut socket: UnixStream) -> io::Result<()> {
    prctl::set_name(c"tpud-witness")?;
    // It has a copy of the front's end of the lifeline, and may have been stopped.
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    SigSet::all().thread_block()?;
    let signals = SignalFd::with_flags(&passed_on(), SfdFlags::SFD_NONBLOCK)?;
    loop {
        let mut sources = [socket.as_fd(), signals.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        poll(&mut sources, PollTimeout::NONE)?;
        let is_asked = sources[0].any() == Some(true);
        if is_asked {
            socket.read_exact(&mut [0])?;
        }
        while let Some(received) = signals.read_signal()? {
            // This changes nothing, but waits for the lock under which the kernel signals the rest of the group.
            let _ = setpgid(Pid::this(), getpgrp());
            socket.write_all(&[received.ssi_signo as u8])?;
        }
        if is_asked {
            socket.write_all(&[CAUGHT_UP])?;
        }
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        // It is not ours to signal if it has been reaped already, or if this is the keeper's copy.
        if waitpid(self.pid, Some(WaitPidFlag::WNOHANG)) == Ok(WaitStatus::StillAlive) {
            let _ = kill(self.pid, Signal::SIGKILL).and_then(|()| waitpid(self.pid, None));
        }
    }
}
