//! The Rust client of tpud.
//!
//! ```no_run
//! use tpud_client::{Client, JobEnd, api::v1::HoldRequest};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let client = Client::local().await?;
//! let mut guard = client.hold(HoldRequest { chips: Some(2), local_job: true, ..Default::default() });
//! let lease = guard.granted().await?;
//! std::process::Command::new("./train").envs(&lease.env).status()?;
//! guard.finish(JobEnd { is_gone: true, failure: None }).await?;
//! # Ok(())
//! # }
//! ```
//!
//! Errors are gRPC statuses. [`api::reason_of`] tells them apart, and [`api::is_outage`] says which are worth another
//! try.

mod connect;
mod container;
mod guard;
mod identity;
mod retry;

use std::{
    collections::BTreeMap,
    fs,
    os::fd::RawFd,
    process,
    sync::{Arc, OnceLock},
    time::Duration,
};

pub use connect::{ANSWER_DEADLINE, CallDefaults, ConnectError, Transport};
pub use container::{ContainerEdits, NotAChip};
pub use guard::{JobEnd, LeaseGuard, Update};
pub use identity::Identity;
#[doc(hidden)]
pub use retry::Backoff;
use tokio::time::sleep;
use tonic::{Code, Status};
pub use tpud_api::{self as api, Address};
use tpud_api::{
    error::{Reason, error},
    secret,
    stream::stream_service_client::StreamServiceClient,
    v1::{
        self, context_service_client::ContextServiceClient, inventory_service_client::InventoryServiceClient,
        lease_service_client::LeaseServiceClient, topology_service_client::TopologyServiceClient,
    },
    variables::keep_only_device_variables,
};

use self::retry::{RESTART_PATIENCE, WaitBudget};

/// A broken TCP connection may be only the network. A broken Unix one is a dead process.
const TCP_LINGER: Duration = Duration::from_secs(30);
const LARGEST_REPLY_BYTES: usize = 64 << 20;
/// How often a call that may rightly take long asks whether the daemon is still there.
const PING_EVERY: Duration = Duration::from_secs(1);

/// A connection to a daemon, made again whenever it breaks. Clones share it.
#[derive(Clone)]
pub struct Client {
    transport: Transport,
    address: Address,
    unix_socket: Arc<OnceLock<RawFd>>,
}

impl Client {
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

    /// The descriptor of its first connection, if that is over a Unix socket. A forked child should close it.
    #[doc(hidden)]
    pub fn unix_socket(&self) -> Option<RawFd> {
        self.unix_socket.get().copied()
    }

    /// For the PJRT plugin.
    #[doc(hidden)]
    pub fn streams(&self) -> StreamServiceClient<Transport> {
        StreamServiceClient::new(self.transport.clone())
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
            request.process = this_process();
        }
        LeaseGuard::start(self.clone(), request)
    }

    /// `Acquire`, riding out a restart without losing its place in the queue or leasing twice.
    pub async fn acquire(&self, mut request: v1::AcquireRequest) -> Result<v1::AcquireResponse, Status> {
        if request.request_id.is_empty() {
            request.request_id = secret::generate();
        }
        let budget = WaitBudget::new(request.wait);
        let mut backoff = Backoff::default();
        let attempts = async {
            loop {
                match self.leases().acquire(request.clone()).await {
                    // After an attempt whose outcome is unknown, to give up soon would be to leak a lease.
                    Err(status) if api::is_outage(&status) && !backoff.gives_up(&status, &budget, RESTART_PATIENCE) => {
                        backoff.pause().await;
                    }
                    outcome => return outcome,
                }
                request.wait = budget.remaining();
            }
        };
        let mut reply = self.unless_silent(budget.whole(), attempts).await?.into_inner();
        if let Some(lease) = &mut reply.lease {
            keep_only_device_variables(lease);
        }
        Ok(reply)
    }

    /// `Release`, riding out a restart.
    pub async fn release(&self, lease_id: &str, secret: &str) -> Result<(), Status> {
        let request = v1::ReleaseRequest { lease_id: lease_id.into(), secret: secret.into(), ..Default::default() };
        self.unless_silent(Duration::ZERO, self.send_release(request)).await
    }

    /// The same, with all that a request can say.
    pub async fn send_release(&self, request: v1::ReleaseRequest) -> Result<(), Status> {
        let mut backoff = Backoff::default();
        let mut is_retry = false;
        loop {
            match self.leases().release(request.clone()).await {
                Err(status) if api::is_outage(&status) && !backoff.has_failed_for(RESTART_PATIENCE) => {
                    backoff.pause().await;
                }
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

    /// Waits until a lease that these labels pick has been granted, riding out restarts. It fails if that has ended.
    pub async fn granted(&self, lease_id: &str, labels: &BTreeMap<String, String>) -> Result<(), Status> {
        let watch = async || {
            let request = v1::WatchLeasesRequest { labels: labels.clone(), ..Default::default() };
            let mut changes = self.leases().watch_leases(request).await?.into_inner();
            while changes.message().await?.is_some() {
                let request = v1::GetLeaseRequest { lease_id: lease_id.to_owned(), ..Default::default() };
                let lease = self.leases().get_lease(request).await?.into_inner().lease.unwrap_or_default();
                if let Some(ending) = lease.ending {
                    return Err(error!(Reason::LeaseEnded, "lease {lease_id} has ended: {}", ending.message).into());
                } else if lease.fence > 0 {
                    return Ok(());
                }
            }
            Err(error!(Reason::DaemonStopping, "the daemon has closed the stream").into())
        };
        let mut backoff = Backoff::default();
        loop {
            match watch().await {
                Err(status) if api::is_outage(&status) => backoff.pause().await,
                outcome => return outcome,
            }
        }
    }

    /// `ListHistory`, over as many pages as it takes to find `most`.
    pub async fn history(
        &self,
        mut request: v1::ListHistoryRequest,
        most: usize,
    ) -> Result<Vec<v1::PastLease>, Status> {
        let mut leases = Vec::new();
        loop {
            request.page_size = (most - leases.len()).try_into().unwrap_or(i32::MAX);
            let page = self.leases().list_history(request.clone()).await?.into_inner();
            leases.extend(page.leases);
            if page.next_page_token.is_empty() || leases.len() >= most {
                return Ok(leases);
            }
            request.page_token = page.next_page_token;
        }
    }

    /// Awaits a call that has no deadline. Once `wait` is over, it fails if the daemon answers nothing else either.
    pub async fn unless_silent<T>(
        &self,
        wait: Duration,
        call: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Status> {
        tokio::select! {
            biased;
            outcome = call => outcome,
            silence = self.silence(wait) => Err(silence),
        }
    }

    /// Returns, no sooner than `wait` from now, once the daemon has left a question unanswered.
    async fn silence(&self, wait: Duration) -> Status {
        sleep(wait.saturating_sub(ANSWER_DEADLINE)).await;
        loop {
            sleep(PING_EVERY).await;
            if let Err(status) = self.topology().list_platforms(v1::ListPlatformsRequest {}).await
                && api::reason_of(&status) == Some(Reason::DaemonSilent)
            {
                return connect::silent();
            }
        }
    }
}

/// `None` on a system without `/proc`, where no daemon runs either.
fn this_process() -> Option<v1::Process> {
    const START_TIME_FIELD: usize = 22;
    let stat = fs::read("/proc/self/stat").ok()?;
    // The second field is the program's name, in brackets, and may have anything in it.
    let from_third_field = String::from_utf8_lossy(stat.rsplit(|&byte| byte == b')').next()?).into_owned();
    let start_ticks = from_third_field.split_whitespace().nth(START_TIME_FIELD - 3)?.parse().ok()?;
    Some(v1::Process { pid: process::id(), start_ticks })
}
