//! The process that the shell knows.

use std::{
    io::{self, PipeReader},
    process::ExitStatus,
};

use nix::{
    libc,
    sys::{
        prctl,
        signal::{self, SigHandler, SigSet, SigmaskHow, Signal},
        signalfd::{SfdFlags, SignalFd},
    },
    unistd::{self, ForkResult, Pid},
};

use super::{passed_on, tree};

/// The keeper's link to the front.
pub struct Front {
    /// Nothing is written to it, and it closes when the front dies.
    pub(super) lifeline: PipeReader,
}

/// Forks. The child runs `keeper` and returns what that does; this process returns how the child ended.
///
/// Call it before any thread has been started.
pub fn fork_keeper<T>(keeper: impl FnOnce(Front) -> T) -> io::Result<Result<T, ExitStatus>> {
    let (lifeline, _held_for_life) = io::pipe()?;
    let mut awaited = passed_on();
    awaited.add(Signal::SIGCHLD);
    let inherited_mask = awaited.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    // While SIGCHLD is ignored, children vanish without a status.
    set_default(Signal::SIGCHLD)?;
    // A shell may have started others before it became this program, and those are not ours to end.
    let owns_all_children = !tree::has_children();

    // SAFETY: there is only one thread, so the child may do anything.
    let child = match unsafe { unistd::fork() }? {
        ForkResult::Parent { child } => child,
        ForkResult::Child => {
            drop(_held_for_life);
            inherited_mask.thread_set_mask()?;
            prctl::set_name(c"tpud-keeper")?;
            return Ok(Ok(keeper(Front { lifeline })));
        }
    };
    prctl::set_child_subreaper(owns_all_children)?;
    let status = pass_signals_until_exit(child, &SignalFd::with_flags(&awaited, SfdFlags::SFD_CLOEXEC)?)?;
    // Only a keeper that was itself killed leaves anything.
    while owns_all_children && tree::has_children() {
        tree::signal_descendants(&[Signal::SIGKILL]);
        nix::sys::wait::wait()?;
    }
    Ok(Err(status))
}

fn pass_signals_until_exit(keeper: Pid, signals: &SignalFd) -> io::Result<ExitStatus> {
    let leads_session = unistd::getsid(None)? == Pid::this();
    loop {
        let Some(received) = signals.read_signal()? else { continue };
        let signal = Signal::try_from(received.ssi_signo as i32)?;
        // The terminal signals the whole group, so the command has it already; but a hang-up goes to the leader alone.
        let is_from_terminal = received.ssi_code == libc::SI_KERNEL && !(leads_session && signal == Signal::SIGHUP);
        if signal == Signal::SIGCHLD {
            if let Some((_, status)) = tree::reap().find(|&(pid, _)| pid == keeper) {
                return Ok(status);
            }
        } else if !is_from_terminal {
            signal::kill(keeper, signal)?;
        }
        if signal == Signal::SIGTSTP {
            act_on(signal)?;
        }
    }
}

fn set_default(signal: Signal) -> nix::Result<()> {
    // SAFETY: the default action runs no code of ours.
    unsafe { signal::signal(signal, SigHandler::SigDfl) }.map(drop)
}

fn act_on(blocked: Signal) -> nix::Result<()> {
    signal::raise(blocked)?;
    SigSet::from(blocked).thread_unblock()?;
    SigSet::from(blocked).thread_block()
}

pub(super) fn take_default_action(signal: Signal) -> nix::Result<()> {
    if signal != Signal::SIGKILL {
        set_default(signal)?;
    }
    act_on(signal)
}
