//! The process that the shell knows.

use std::{
    io::{self, PipeReader, PipeWriter, Read, Write},
    os::{fd::AsFd, unix::process::ExitStatusExt},
    process::ExitStatus,
};

use nix::{
    errno::Errno,
    fcntl::OFlag,
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        prctl,
        signal::{self, SigHandler, SigSet, SigmaskHow, Signal},
        signalfd::{SfdFlags, SignalFd},
    },
    unistd::{self, ForkResult, Pid, pipe2},
};
use rustix::process::{PidfdFlags, WaitOptions, pidfd_open};

use super::{
    Front, background::let_go_of_inherited_files, kept_for_the_keeper, let_go_of_input_and_output, passed_on, tree,
    witness::Witness,
};

/// Which process [`fork_keeper`] has returned in.
pub enum Role {
    Keeper(Front),
    /// The keeper has ended like this, or has said to. Nothing is left of its job.
    Ancestor(ExitStatus),
}

struct Keeper {
    pid: Pid,
    group_signals: PipeWriter,
    dismissal: PipeReader,
}

enum Parting {
    KeeperEnded(ExitStatus),
    Dismissed(ExitStatus),
}

/// Call it before any thread has been started.
pub fn fork_keeper() -> io::Result<Role> {
    let awaited = passed_on() | Signal::SIGCHLD | Signal::SIGTTIN;
    let inherited_mask = awaited.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    // While SIGCHLD is ignored, children vanish without a status.
    set_default(Signal::SIGCHLD)?;
    // A shell may have started others before it became this program, as for `> >(tee log)`. They and their orphans are
    // not ours to end, so a process between us and the keeper then stands ready to adopt the job.
    let needs_go_between = tree::has_children();
    prctl::set_child_subreaper(!needs_go_between)?;
    let (lifeline, held_for_life) = io::pipe()?;
    let (mut from_keeper, mut to_front) = io::pipe()?;
    let (group_signals, tell_of_group_signal) = pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
    let (dismissal, dismiss) = pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
    let (no_witness_yet, until_witness) = io::pipe()?;
    let front = Pid::this();

    let Some(child) = fork()? else {
        drop((held_for_life, tell_of_group_signal, from_keeper, dismissal, until_witness));
        if needs_go_between {
            prctl::set_child_subreaper(true)?;
            if let Some(keeper) = fork()? {
                drop(to_front);
                let_go_of_inherited_files()?;
                let status = tree::wait_for(keeper)?;
                tree::kill_descendants()?;
                return Ok(Role::Ancestor(status));
            }
            to_front.write_all(&Pid::this().as_raw().to_ne_bytes())?;
        }
        prctl::set_name(c"tpud-keeper")?;
        kept_for_the_keeper().thread_block()?;
        let (group_signals, dismiss) = (group_signals.into(), dismiss.into());
        return Ok(Role::Keeper(Front {
            pid: front,
            lifeline,
            group_signals,
            no_witness_yet,
            dismiss,
            inherited_mask,
        }));
    };

    drop(to_front);
    let mut keeper = child.as_raw().to_ne_bytes();
    if needs_go_between {
        from_keeper.read_exact(&mut keeper)?;
    }
    let keeper = Keeper {
        pid: Pid::from_raw(i32::from_ne_bytes(keeper)),
        group_signals: tell_of_group_signal.into(),
        dismissal: dismissal.into(),
    };
    let_go_of_input_and_output()?;
    // Not before there is a keeper, or a signal for the group could pass for delivered when nobody else has had it.
    let witness = Witness::start(until_witness)?;
    let signals = SignalFd::with_flags(&awaited, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
    match pass_signals_until_exit(child, keeper, witness, &signals)? {
        Parting::KeeperEnded(status) => {
            // Only a keeper that was itself killed leaves anything.
            if !needs_go_between {
                tree::kill_descendants()?;
            }
            Ok(Role::Ancestor(status))
        }
        Parting::Dismissed(status) => Ok(Role::Ancestor(status)),
    }
}

/// Gives the child's pid to the parent.
pub(super) fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: there is only one thread, so the child may do anything.
    Ok(match unsafe { unistd::fork() }? {
        ForkResult::Parent { child } => Some(child),
        ForkResult::Child => None,
    })
}

fn pass_signals_until_exit(
    child: Pid,
    mut keeper: Keeper,
    mut witness: Witness,
    signals: &SignalFd,
) -> io::Result<Parting> {
    // A thread of some preloaded library may take SIGCHLD, and this does not depend on that.
    let exit = rustix::process::Pid::from_raw(child.as_raw()).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
    loop {
        let ended = tree::reap(WaitOptions::empty()).find(|&(pid, _)| pid == child);
        let mut told = [0; 4];
        if keeper.dismissal.read_exact(&mut told).is_ok() {
            return Ok(Parting::Dismissed(ExitStatus::from_raw(i32::from_ne_bytes(told))));
        } else if let Some((_, status)) = ended {
            return Ok(Parting::KeeperEnded(status));
        }
        let sources =
            [Some(signals.as_fd()), Some(keeper.dismissal.as_fd()), witness.news(), exit.as_ref().map(AsFd::as_fd)];
        let mut sources: Vec<_> = sources.into_iter().flatten().map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        match poll(&mut sources, PollTimeout::NONE) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(error) => return Err(error.into()),
        }

        let (received, sent_to_group) = compare_with(&mut witness, signals)?;
        for (signal, sender) in received {
            match signal {
                Signal::SIGCHLD => {}
                // This is how the keeper says that the command has stopped.
                Signal::SIGTTIN if sender == keeper.pid => act_on(Signal::SIGTSTP)?,
                Signal::SIGTTIN => act_on(Signal::SIGTTIN)?,
                Signal::SIGCONT if sender == keeper.pid => {}
                // These two fail only if the keeper has just ended, or has long been stopped.
                signal if sent_to_group.contains(signal) => _ = keeper.group_signals.write(&[signal as u8]),
                signal => _ = signal::kill(keeper.pid, signal),
            }
        }
    }
}

/// The signals that we have received, with their senders, and those that the witness has. A signal for the group is in
/// both or in neither, since each side is read again until it has nothing new.
fn compare_with(witness: &mut Witness, signals: &SignalFd) -> io::Result<(Vec<(Signal, Pid)>, SigSet)> {
    let mut ours = Vec::new();
    let mut theirs = SigSet::empty();
    loop {
        theirs = theirs | witness.take_received();
        let known = ours.len();
        while let Some(received) = signals.read_signal()? {
            ours.push((Signal::try_from(received.ssi_signo as i32)?, Pid::from_raw(received.ssi_pid as i32)));
        }
        if ours[known..].iter().all(|&(signal, _)| signal == Signal::SIGCHLD) {
            break;
        }
    }
    // As in the kernel, CONT cancels the stops that came before it.
    let last_cont = ours.iter().rposition(|&(signal, _)| signal == Signal::SIGCONT).unwrap_or(0);
    ours.extract_if(..last_cont, |(signal, _)| matches!(signal, Signal::SIGTSTP | Signal::SIGTTIN)).for_each(drop);
    Ok((ours, theirs))
}

pub(super) fn set_default(signal: Signal) -> nix::Result<()> {
    // SAFETY: the default action runs no code of ours.
    unsafe { signal::signal(signal, SigHandler::SigDfl) }.map(drop)
}

/// Has a signal that we block take effect on us, once.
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
