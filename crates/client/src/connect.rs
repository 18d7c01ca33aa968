//! Finding a daemon, and connecting to it.

use std::{
    io,
    os::fd::{AsRawFd, RawFd},
    path::PathBuf,
    sync::{Arc, OnceLock},
    time::Duration,
};

use hyper_util::rt::TokioIo;
use tonic::{
    GrpcMethod, Request, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{self, Channel, Endpoint},
};
use tpud_api::{Address, FLOW_WINDOW_BYTES, LARGEST_FRAME_BYTES, error::error, root_cause};

use crate::{Client, Identity};

/// How long the daemon has to answer a call that waits for nothing, or to accept a connection.
pub const ANSWER_DEADLINE: Duration = Duration::from_secs(8);
/// Notices a dead connection, and makes a new one, well within a lease's linger.
const KEEPALIVE: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error("cannot reach a daemon at {address}: {}", root_cause(.cause))]
    Unreachable { address: Address, cause: transport::Error },
    #[error(
        "TLS with the daemon at {address} failed: {}; the identity must come from that daemon's credentials, and they \
         must name this host (`tpud credentials --host`)",
        root_cause(.cause)
    )]
    Tls { address: Address, cause: transport::Error },
    #[error(
        "no daemon is running here (tried {}); start its service or `tpud serve`, or give --address",
        Address::local().map(|address| address.to_string()).join(", ")
    )]
    NoLocalDaemon,
    #[error("cannot read {}", path.display())]
    Identity { path: PathBuf, source: io::Error },
    #[error(
        "an identity is for TCP, and on {0} you would act as your Unix user; give HOST:PORT as the address, or leave \
         out the identity (--identity, TPUD_IDENTITY)"
    )]
    IdentityOnUnixSocket(Address),
}

pub type Transport = InterceptedService<Channel, CallDefaults>;

/// Gives each call the token, if there is one, and a deadline unless it has one or may rightly take long.
#[derive(Clone)]
pub struct CallDefaults {
    authorization: Option<AsciiMetadataValue>,
}

impl Interceptor for CallDefaults {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(header) = &self.authorization {
            request.metadata_mut().insert("authorization", header.clone());
        }
        let may_take_long = |call: &GrpcMethod| {
            call.service() == "tpud.v1.ContextService"
                || matches!(call.method(), "Acquire" | "Hold" | "Probe" | "Attach")
        };
        if !request.extensions().get().is_some_and(may_take_long) && !request.metadata().contains_key("grpc-timeout") {
            request.set_timeout(ANSWER_DEADLINE);
        }
        Ok(request)
    }
}

pub(crate) fn silent() -> Status {
    error!(Reason::DaemonSilent, "the daemon is not answering; it may be stopped, or stuck on its disk").into()
}

impl Client {
    /// Finds the daemon on this host.
    pub async fn local() -> Result<Self, ConnectError> {
        for address in Address::local() {
            match Self::connect(address, None).await {
                Err(ConnectError::Unreachable { cause, .. }) if is_nobody_there(&cause) => {}
                outcome => return outcome,
            }
        }
        Err(ConnectError::NoLocalDaemon)
    }

    /// With an identity, TCP uses TLS. A Unix socket knows its caller, and takes none.
    pub async fn connect(address: Address, identity: Option<Identity>) -> Result<Self, ConnectError> {
        if matches!(address, Address::Unix(_)) && identity.is_some() {
            return Err(ConnectError::IdentityOnUnixSocket(address));
        }
        let unix_socket = Arc::default();
        match open(&address, identity.as_ref(), &unix_socket).await {
            Ok(channel) => {
                let defaults = CallDefaults { authorization: identity.and_then(|identity| identity.authorization) };
                Ok(Self { transport: InterceptedService::new(channel, defaults), address, unix_socket })
            }
            Err(cause) if identity.is_some() && is_tls_failure(&cause) => Err(ConnectError::Tls { address, cause }),
            Err(cause) => Err(ConnectError::Unreachable { address, cause }),
        }
    }

    /// Without an address it is the daemon on this host: over TLS if there is an identity to show.
    pub async fn find(address: Option<Address>, identity: Option<Identity>) -> Result<Self, ConnectError> {
        match (address, identity) {
            (Some(address), identity) => Self::connect(address, identity).await,
            (None, Some(identity)) => Self::connect(Address::loopback(), Some(identity)).await,
            (None, None) => Self::local().await,
        }
    }
}

fn kind_of(failure: &transport::Error) -> Option<io::ErrorKind> {
    root_cause(failure).downcast_ref::<io::Error>().map(io::Error::kind)
}

/// Only then is the next address tried. A daemon that is there and refuses us must not be reached another way.
fn is_nobody_there(failure: &transport::Error) -> bool {
    use io::ErrorKind::{AddrNotAvailable, ConnectionRefused, NetworkUnreachable, NotFound};
    matches!(kind_of(failure), Some(NotFound | ConnectionRefused | NetworkUnreachable | AddrNotAvailable))
}

fn is_tls_failure(failure: &transport::Error) -> bool {
    use io::ErrorKind::{ConnectionReset, InvalidData, UnexpectedEof};
    matches!(kind_of(failure), Some(InvalidData | UnexpectedEof | ConnectionReset))
}

fn for_bulk(endpoint: Endpoint) -> Endpoint {
    endpoint
        .max_frame_size(LARGEST_FRAME_BYTES)
        .initial_stream_window_size(FLOW_WINDOW_BYTES)
        .initial_connection_window_size(2 * FLOW_WINDOW_BYTES)
}

async fn open(
    address: &Address,
    identity: Option<&Identity>,
    first_socket: &Arc<OnceLock<RawFd>>,
) -> Result<Channel, transport::Error> {
    match address {
        // No pings: to give up on a daemon that is paused would be to hang up on our leases.
        Address::Unix(name) => {
            let path = tpud_api::socket_address(name);
            let first_socket = first_socket.clone();
            let connect = tower::service_fn(move |_| {
                let (path, first_socket) = (path.clone(), first_socket.clone());
                async move {
                    let socket = tokio::net::UnixStream::connect(path).await?;
                    first_socket.get_or_init(|| socket.as_raw_fd());
                    io::Result::Ok(TokioIo::new(socket))
                }
            });
            for_bulk(Endpoint::from_static("http://localhost")).connect_with_connector(connect).await
        }
        Address::Tcp(authority) => {
            let scheme = if identity.is_some() { "https" } else { "http" };
            let mut endpoint = for_bulk(Endpoint::from_shared(format!("{scheme}://{authority}"))?)
                .connect_timeout(ANSWER_DEADLINE)
                .http2_keep_alive_interval(KEEPALIVE)
                .keep_alive_timeout(KEEPALIVE);
            if let Some(identity) = identity {
                let name = authority.host().trim_matches(['[', ']']);
                endpoint = endpoint.tls_config(identity.tls().domain_name(name).timeout(ANSWER_DEADLINE))?;
            }
            endpoint.connect().await
        }
    }
}
