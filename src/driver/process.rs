//! The driver process itself: it answers calls until the daemon shuts its control socket.

use std::{
    io,
    net::Shutdown,
    os::{fd::AsFd, unix::net::UnixStream},
    sync::{Arc, OnceLock, Weak},
    thread,
};

use anyhow::{Context, ensure};
use nix::{
    sys::{
        prctl,
        signal::Signal,
        socket::{getsockopt, sockopt::PeerCredentials},
    },
    unistd,
};
use prost::Message;
use tpud_api::error::{Result, error};

use super::{
    STACK_BYTES, confine,
    lane::{self, FarEnd},
    sandbox::{self, Sandbox},
    session::Session,
};
use crate::{
    backend::{self, Source, Staging},
    wire::driver::{Open, call::Kind},
};

/// `sandbox` is given if this process will run users' programs.
pub fn main(sandbox: Option<Sandbox>) -> anyhow::Result<()> {
    confine::close_inherited_descriptors();
    let control = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let daemon = getsockopt(&control, PeerCredentials).context("a driver process is started only by `tpud serve`")?;
    prctl::set_name(c"tpud-driver")?;
    confine::give_up_privileges().context("cannot give up the daemon's privileges")?;
    // A library that hangs would not notice the socket closing.
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    ensure!(unistd::getppid().as_raw() == daemon.pid(), "the daemon has already gone");
    if let Some(sandbox) = &sandbox {
        sandbox.enter().context("cannot confine the driver process")?;
    }

    // Dropped once the calls in progress have ended, which frees the devices.
    let (session, is_confined) = (OnceLock::new(), sandbox.is_some());
    thread::scope(|threads| {
        let mut lanes: Vec<Weak<UnixStream>> = Vec::new();
        while let Some(lane) = lane::accept(&control).map(Arc::new) {
            lanes.retain(|lane| lane.strong_count() > 0);
            lanes.push(Arc::downgrade(&lane));
            let session = &session;
            // Without a thread the lane closes, which the daemon reports.
            let _ = thread::Builder::new()
                .stack_size(STACK_BYTES)
                .spawn_scoped(threads, move || serve(&lane, session, is_confined));
        }
        lanes.iter().filter_map(Weak::upgrade).for_each(|lane| drop(lane.shutdown(Shutdown::Both)));
    });
    Ok(())
}

/// Returns when the lane closes.
fn serve(lane: &UnixStream, session: &OnceLock<Session>, is_confined: bool) -> io::Result<()> {
    let mut lane = FarEnd::new(lane);
    loop {
        let outcome = match (lane.next_call()?, session.get()) {
            (Kind::InspectJson(json), _) => source(&json).and_then(|it| backend::inspect(&it)).map(|()| Vec::new()),
            (Kind::SurveyJson(json), _) => survey(&json),
            (Kind::Open(request), _) => open(&request, session, is_confined).map(|()| Vec::new()),
            (_, None) => Err(error!(INTERNAL, "no devices are open")),
            (Kind::ListResources(_), Some(session)) => Ok(session.list_resources().encode_to_vec()),
            (Kind::GetMemoryStats(request), Some(session)) => encoded(session.memory_stats(request.ordinal)),
            (Kind::Compile(request), Some(session)) => encoded(session.compile(&request)),
            (Kind::PutBuffer(request), Some(session)) => encoded(session.put_buffer(&request, &mut lane)?),
            (Kind::GetBuffer(request), Some(session)) => session.get_buffer(&request, &mut lane)?.map(|()| Vec::new()),
            (Kind::DeleteResources(request), Some(session)) => Ok(session.delete(&request.handles).encode_to_vec()),
            (Kind::Attach(pipe), Some(session)) => {
                return session.attach(pipe.try_into().unwrap_or_default(), &mut lane);
            }
            (Kind::Execute(request), Some(session)) => {
                session.execute(&request, &mut lane)?;
                continue;
            }
        };
        lane.answer(outcome)?;
    }
}

fn encoded(outcome: Result<impl Message>) -> Result<Vec<u8>> {
    outcome.map(|message| message.encode_to_vec())
}

fn source(json: &[u8]) -> Result<Source> {
    serde_json::from_slice(json).map_err(|cause| error!(INTERNAL, "unreadable source: {cause}"))
}

fn survey(json: &[u8]) -> Result<Vec<u8>> {
    serde_json::to_vec(&backend::load(&source(json)?)?.survey()?).map_err(|cause| error!(INTERNAL, "{cause}"))
}

fn open(request: &Open, session: &OnceLock<Session>, is_confined: bool) -> Result<()> {
    let opened = Session::open(&source(&request.source_json)?, request)?;
    Staging::keep_spares_up_to(request.host_memory_bytes as usize / 4);
    confine::limit_growth(request.host_memory_bytes)
        .map_err(|cause| error!(INTERNAL, "cannot limit memory: {cause}"))?;
    if is_confined {
        sandbox::refuse_calls().map_err(|cause| error!(INTERNAL, "cannot confine the driver process: {cause}"))?;
    }
    session.set(opened).map_err(|_| error!(INTERNAL, "a driver process serves only one lease"))
}
