//! The process that the shell knows.

use std::{io, process::ExitStatus};

use nix::{
    sys::{
        prctl,
        signal::{self, SigHandler, SigSet, SigmaskHow, Signal},
        signalfd::{SfdFlags, SignalFd},
    },
    unistd::{self, ForkResult, Pid},
};
use rustix::process::WaitOptions;

use super::{Front, passed_on, tree, witness::Witness};

/// Forks. The child runs `keeper` and returns what that does; this process returns how the child ended.
///
/// Call it before any thread has been started.
pub fn fork_keeper<T>(keeper: impl FnOnce(Front) -> T) -> io::Result<Result<T, ExitStatus>> {
    let mut awaited = passed_on();
    awaited.extend([Signal::SIGCHLD, Signal::SIGTTIN]);
    let inherited_mask = awaited.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    // While SIGCHLD is ignored, children vanish without a status.
    set_default(Signal::SIGCHLD)?;
    // A shell may have started others before it became this program, and those are not ours to end.
    let owns_all_children = !tree::has_children();
    let witness = Witness::start()?;
    let ((lifeline, held_for_life), front) = (io::pipe()?, Pid::this());

    // SAFETY: there is only one thread, so the child may do anything.
    let child = match unsafe { unistd::fork() }? {
        ForkResult::Parent { child } => child,
        ForkResult::Child => {
            drop((held_for_life, witness));
            prctl::set_name(c"tpud-keeper")?;
            return Ok(Ok(keeper(Front::new(front, lifeline, inherited_mask)?)));
        }
    };
    prctl::set_child_subreaper(owns_all_children)?;
    let status = pass_signals_until_exit(child, witness, &SignalFd::with_flags(&awaited, SfdFlags::SFD_CLOEXEC)?)?;
    // Only a keeper that was itself killed leaves anything.
    while owns_all_children && tree::has_children() {
        tree::signal_descendants(&[Signal::SIGKILL]);
        nix::sys::wait::wait()?;
    }
    Ok(Err(status))
}

fn pass_signals_until_exit(keeper: Pid, mut witness: Witness, signals: &SignalFd) -> io::Result<ExitStatus> {
    loop {
        let Some(received) = signals.read_signal()? else { continue };
        let is_from_keeper = received.ssi_pid == keeper.as_raw() as u32;
        match Signal::try_from(received.ssi_signo as i32)? {
            Signal::SIGCHLD => {
                if let Some((_, status)) = tree::reap(WaitOptions::empty()).find(|&(pid, _)| pid == keeper) {
                    return Ok(status);
                }
            }
            Signal::SIGTTIN => act_on(if is_from_keeper { Signal::SIGTSTP } else { Signal::SIGTTIN })?,
            Signal::SIGCONT if is_from_keeper => {}
            signal if !witness.also_got(signal) => signal::kill(keeper, signal)?,
            _ => {}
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
