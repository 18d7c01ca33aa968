//! Tells a signal that was sent to the whole process group from one that was sent to the front alone.
//!
//! The command has the first kind already, and many trainers take a second INT or TERM to mean "do not save". Nothing in
//! a signal says which kind it is, so a process in the group does nothing but notice whether it was sent one too.

use std::{
    io::{self, Read, Write},
    os::unix::net::UnixStream,
};

use nix::{
    libc,
    sys::{
        prctl,
        signal::{SigSet, Signal, kill},
        signalfd::{SfdFlags, SignalFd},
        wait::{WaitPidFlag, WaitStatus, waitpid},
    },
    unistd::{ForkResult, Pid, fork},
};

/// Ends its process when dropped.
pub struct Witness {
    pid: Pid,
    socket: UnixStream,
}

impl Witness {
    /// Call it before any thread has been started.
    pub fn start() -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        // SAFETY: there is only one thread, so the child may do anything.
        if let ForkResult::Parent { child } = unsafe { fork() }? {
            return Ok(Self { pid: child, socket });
        }
        drop(socket);
        // It ends when the front has gone, and nobody would hear of a failure.
        let _ = testify(theirs);
        // SAFETY: it takes no pointers. Returning would run the front's code a second time.
        unsafe { libc::_exit(0) }
    }

    /// The kernel signals a group's newest member first, so the witness has it by the time that the front asks.
    pub fn also_got(&mut self, signal: Signal) -> bool {
        let mut answer = [0];
        let asked = self.socket.write_all(&[signal as u8]).and_then(|()| self.socket.read_exact(&mut answer));
        asked.is_ok() && answer == [1]
    }
}

fn testify(mut socket: UnixStream) -> io::Result<()> {
    prctl::set_name(c"tpud-witness")?;
    SigSet::all().thread_block()?;
    let mut asked = [0];
    loop {
        socket.read_exact(&mut asked)?;
        let pending = SignalFd::with_flags(&Signal::try_from(i32::from(asked[0]))?.into(), SfdFlags::SFD_NONBLOCK)?;
        socket.write_all(&[pending.read_signal()?.is_some().into()])?;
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
