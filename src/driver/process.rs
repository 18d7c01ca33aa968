//! The driver process itself: it serves its one connection, and exits when that closes.

use std::{
    io,
    os::{fd::AsFd, unix::net::UnixStream},
    sync::{Arc, OnceLock},
};

use anyhow::{Context, ensure};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    service::TowerToHyperService,
};
use nix::{
    sys::{
        prctl,
        signal::Signal,
        socket::{getsockopt, sockopt::PeerCredentials},
    },
    unistd,
};
use rustix::{
    process::{Resource, Rlimit, getrlimit, setrlimit},
    thread::{CapabilitySet, CapabilitySets, set_capabilities, set_no_new_privs},
};
use tonic::{Request, Response, service::Routes};

use super::session::Session;
use crate::{
    api::{
        Reply,
        driver::{self, driver_service_server::*},
        v1::{self, context_service_server::*},
    },
    backend::{self, Source},
    error::{Result, error},
};

pub fn main() -> anyhow::Result<()> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let daemon = getsockopt(&socket, PeerCredentials).context("a driver process is started only by `tpud serve`")?;
    prctl::set_name(c"tpud-driver")?;
    give_up_privileges().context("cannot give up the daemon's privileges")?;
    // A library that hangs would not notice the socket closing.
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    ensure!(unistd::getppid().as_raw() == daemon.pid(), "the daemon has already gone");
    socket.set_nonblocking(true)?;

    let driver = Driver::default();
    let routes = Routes::new(DriverServiceServer::new(driver.clone())).add_service(ContextServiceServer::new(driver));
    // Dropping the runtime waits for library calls in progress and then drops the session, which frees the devices.
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let socket = TokioIo::new(tokio::net::UnixStream::from_std(socket)?);
        let server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
        // The daemon asks us to stop by shutting the socket, which may read as an error.
        let _ = server.serve_connection(socket, TowerToHyperService::new(routes)).await;
        Ok(())
    })
}

/// Called while there is one thread, since each has capabilities of its own.
fn give_up_privileges() -> io::Result<()> {
    // VFIO pins device memory, which without a capability counts against this limit. Only root can lift it altogether.
    let memory = getrlimit(Resource::Memlock);
    (setrlimit(Resource::Memlock, Rlimit { current: None, maximum: None }))
        .or_else(|_| setrlimit(Resource::Memlock, Rlimit { current: memory.maximum, ..memory }))?;
    let none = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
    Ok(set_no_new_privs(true)?)
}

#[derive(Clone, Default)]
struct Driver {
    session: Arc<OnceLock<Session>>,
}

/// Runs library code off the thread that watches the socket.
async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Reply<T> {
    let outcome = tokio::task::spawn_blocking(work).await.map_err(|panic| error!(INTERNAL, "{panic}"))?;
    Ok(Response::new(outcome?))
}

impl Driver {
    async fn with_session<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Session) -> Result<T> + Send + 'static,
    ) -> Reply<T> {
        let session = self.session.clone();
        off_thread(move || work(session.get().ok_or_else(|| error!(INTERNAL, "no devices are open"))?)).await
    }
}

fn source(json: &[u8]) -> Result<Source> {
    serde_json::from_slice(json).map_err(|cause| error!(INTERNAL, "unreadable source: {cause}"))
}

#[tonic::async_trait]
impl DriverService for Driver {
    async fn inspect(&self, request: Request<driver::InspectRequest>) -> Reply<driver::InspectResponse> {
        off_thread(move || {
            backend::inspect(&source(&request.get_ref().source_json)?).map(|()| driver::InspectResponse {})
        })
        .await
    }
    async fn survey(&self, request: Request<driver::SurveyRequest>) -> Reply<driver::SurveyResponse> {
        off_thread(move || {
            let survey = backend::load(&source(&request.get_ref().source_json)?)?.survey()?;
            let survey_json = serde_json::to_vec(&survey).map_err(|cause| error!(INTERNAL, "{cause}"))?;
            Ok(driver::SurveyResponse { survey_json })
        })
        .await
    }

    async fn open(&self, request: Request<driver::OpenRequest>) -> Reply<driver::OpenResponse> {
        let (request, slot) = (request.into_inner(), self.session.clone());
        off_thread(move || {
            let session = Session::open(&source(&request.source_json)?, &request)?;
            slot.set(session).map_err(|_| error!(INTERNAL, "a driver process serves only one lease"))?;
            Ok(driver::OpenResponse {})
        })
        .await
    }
}

#[tonic::async_trait]
impl ContextService for Driver {
    async fn list_resources(&self, _: Request<v1::ListResourcesRequest>) -> Reply<v1::ListResourcesResponse> {
        self.with_session(|session| Ok(session.list_resources())).await
    }

    async fn get_memory_stats(&self, request: Request<v1::GetMemoryStatsRequest>) -> Reply<v1::GetMemoryStatsResponse> {
        self.with_session(move |session| session.memory_stats(request.get_ref().ordinal)).await
    }
}
