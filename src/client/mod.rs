//! The Rust client.
//!
//! ```no_run
//! use tpud::{api::v1::HoldRequest, client::Client};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let client = Client::local().await?;
//! let mut guard = client.hold(HoldRequest { chips: Some(2), ..Default::default() });
//! let lease = guard.granted().await?;
//! std::process::Command::new("./train").envs(&lease.env).status()?;
//! drop(guard); // The chips go back.
//! # Ok(())
//! # }
//! ```

mod address;
mod guard;
mod identity;
mod retry;

use std::{io, path::PathBuf, time::Duration};

pub use address::Address;
pub use guard::{JobEnd, LeaseGuard, Update};
use hyper_util::rt::TokioIo;
pub use identity::{Bearer, Identity};
use itertools::Itertools;
use tonic::{
    Code, Status,
    service::interceptor::InterceptedService,
    transport::{Channel, Endpoint},
};

use self::retry::{Backoff, WaitBudget};
use crate::{
    api::{
        self,
        v1::{
            self, context_service_client::ContextServiceClient, inventory_service_client::InventoryServiceClient,
            lease_service_client::LeaseServiceClient, topology_service_client::TopologyServiceClient,
        },
    },
    host::{environment::is_device_variable, process},
    secret,
};

const CONNECT_DEADLINE: Duration = Duration::from_secs(10);
/// Notices a dead connection, and makes a new one, well within `TCP_LINGER`.
const KEEPALIVE: Duration = Duration::from_secs(5);
/// A broken TCP connection may be only the network. A broken Unix one is a dead process.
const TCP_LINGER: Duration = Duration::from_secs(30);
const LARGEST_REPLY_BYTES: usize = 64 << 20;

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error("cannot reach a daemon at {address}: {}", api::root_cause(.cause))]
    Unreachable { address: Address, cause: tonic::transport::Error },
    #[error("no daemon is running here (tried {}); start one with `tpud serve`, or give --address", Address::local().iter().join(", "))]
    NoLocalDaemon,
    #[error("cannot read {}", path.display())]
    Identity { path: PathBuf, source: io::Error },
}

pub type Transport = InterceptedService<Channel, Bearer>;

/// A connection to a daemon, made again whenever it breaks. Clones share it.
#[derive(Clone)]
pub struct Client {
    transport: Transport,
    address: Address,
}

impl Client {
    /// Finds the daemon on this host.
    pub async fn local() -> Result<Self, ConnectError> {
        for address in Address::local() {
            if let Ok(client) = Self::connect(address, None).await {
                return Ok(client);
            }
        }
        Err(ConnectError::NoLocalDaemon)
    }

    /// With an identity, TCP uses TLS. A Unix socket needs none.
    pub async fn connect(address: Address, identity: Option<Identity>) -> Result<Self, ConnectError> {
        match open(&address, identity).await {
            Ok(transport) => Ok(Self { transport, address }),
            Err(cause) => Err(ConnectError::Unreachable { address, cause }),
        }
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    pub fn topology(&self) -> TopologyServiceClient<Transport> {
        TopologyServiceClient::new(self.transport.clone()).max_decoding_message_size(LARGEST_REPLY_BYTES)
    }

    pub fn leases(&self) -> LeaseServiceClient<Transport> {
        LeaseServiceClient::new(self.transport.clone()).max_decoding_message_size(LARGEST_REPLY_BYTES)
    }

    pub fn inventory(&self) -> InventoryServiceClient<Transport> {
        InventoryServiceClient::new(self.transport.clone()).max_decoding_message_size(LARGEST_REPLY_BYTES)
    }

    pub fn contexts(&self) -> ContextServiceClient<Transport> {
        ContextServiceClient::new(self.transport.clone()).max_decoding_message_size(LARGEST_REPLY_BYTES)
    }

    /// Asks for a lease that lasts as long as the guard. Call it within a tokio runtime.
    pub fn hold(&self, mut request: v1::HoldRequest) -> LeaseGuard {
        if request.request_id.is_empty() {
            request.request_id = secret::generate();
        }
        if matches!(self.address, Address::Tcp(_)) && request.linger.or(request.ttl).is_none() {
            request.linger = Some(api::duration(TCP_LINGER));
        }
        if matches!(self.address, Address::Tcp(_)) && request.local_job {
            let us = process::identify(std::process::id());
            request.process = us.map(|us| v1::Process { pid: us.pid, start_ticks: us.start_ticks });
        }
        LeaseGuard::start(self.clone(), request)
    }

    /// `Acquire`, riding out a restart without losing its place in the queue or leasing twice.
    pub async fn acquire(&self, mut request: v1::AcquireRequest) -> Result<v1::AcquireResponse, Status> {
        if request.request_id.is_empty() {
            request.request_id = secret::generate();
        }
        let (budget, mut backoff) = (WaitBudget::new(request.wait), Backoff::new());
        loop {
            match self.leases().acquire(request.clone()).await {
                Err(status) if api::is_outage(&status) && !backoff.gives_up(&status, &budget) => backoff.pause().await,
                outcome => {
                    let mut reply = outcome?.into_inner();
                    reply.lease.iter_mut().for_each(keep_only_device_variables);
                    return Ok(reply);
                }
            }
            request.wait = budget.remaining();
        }
    }

    /// `Release`, riding out a restart.
    pub async fn release(&self, lease_id: &str, secret: &str) -> Result<(), Status> {
        self.send_release(v1::ReleaseRequest { lease_id: lease_id.into(), secret: secret.into(), ..Default::default() })
            .await
    }

    async fn send_release(&self, request: v1::ReleaseRequest) -> Result<(), Status> {
        let (mut backoff, mut is_retry) = (Backoff::new(), false);
        loop {
            match self.leases().release(request.clone()).await {
                Err(status) if api::is_outage(&status) && !backoff.is_exhausted() => backoff.pause().await,
                // An earlier attempt got through.
                Err(status) if status.code() == Code::NotFound && is_retry => return Ok(()),
                outcome => return outcome.map(drop),
            }
            is_retry = true;
        }
    }

    /// `ListLeases`, with all its pages.
    pub async fn list_leases(&self, mut request: v1::ListLeasesRequest) -> Result<Vec<v1::Lease>, Status> {
        let mut leases = Vec::new();
        loop {
            let page = self.leases().list_leases(request.clone()).await?.into_inner();
            leases.extend(page.leases);
            if page.next_page_token.is_empty() {
                return Ok(leases);
            }
            request.page_token = page.next_page_token;
        }
    }
}

pub(crate) fn keep_only_device_variables(lease: &mut v1::Lease) {
    for variables in lease.ranks.iter_mut().map(|rank| &mut rank.env).chain([&mut lease.env]) {
        variables.retain(|name, value| is_device_variable(name, value));
    }
}

async fn open(address: &Address, identity: Option<Identity>) -> Result<Transport, tonic::transport::Error> {
    let (channel, bearer) = match address {
        Address::Unix(name) => {
            let path = api::socket_address(name);
            let connect = tower::service_fn(move |_| {
                let path = path.clone();
                async { tokio::net::UnixStream::connect(path).await.map(TokioIo::new) }
            });
            (Endpoint::from_static("http://localhost").connect_with_connector(connect).await?, None)
        }
        Address::Tcp(authority) => {
            let scheme = if identity.is_some() { "https" } else { "http" };
            let mut endpoint = Endpoint::from_shared(format!("{scheme}://{authority}"))?
                .connect_timeout(CONNECT_DEADLINE)
                .http2_keep_alive_interval(KEEPALIVE)
                .keep_alive_timeout(KEEPALIVE);
            if let Some(Identity { tls, .. }) = identity.clone() {
                let name = authority.host().trim_matches(['[', ']']);
                endpoint = endpoint.tls_config(tls.domain_name(name).timeout(CONNECT_DEADLINE))?;
            }
            (endpoint.connect().await?, identity.map(|identity| identity.bearer))
        }
    };
    Ok(InterceptedService::new(channel, bearer.unwrap_or_default()))
}
