//! What every call passes on its way in and out: authentication, and its caller's quotas.

use std::{collections::HashMap, sync::Arc};

use bytes::Bytes;
use http_body::Frame;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tonic::{Status, body::Body, service::Routes};
use tower::ServiceExt;
use tpud_api::error::{Error, Result, error, fail};
use tpud_core::lease::{Principal, UnixUser};

use super::{Caller, Limits, Origin, prepared};
use crate::{
    credentials::{Credentials, Digest, Proof, Role},
    host::{tcp_peer::Ends, users},
    metrics::Metrics,
    quota::{Permit, Quota},
};

/// Smaller replies are covered by the limit on calls.
const LARGE_REPLY_BYTES: usize = 16 * 1024;

/// The connection from another daemon that a call has come on. It is cancelled when that closes.
#[derive(Clone, Default)]
pub struct PeerConnection(pub CancellationToken);

/// What is known of the other end of a connection.
pub enum Peer {
    Unix {
        uid: u32,
        pid: Option<u32>,
        role: Role,
    },
    /// Without credentials, and so anonymous.
    Loopback {
        uid: Option<u32>,
        ends: Ends,
    },
    /// It is served only to be told why not.
    Refused(Error),
    /// Another daemon of the slice, which says whose call it forwards.
    Daemon(PeerConnection),
    /// Each call proves who makes it, by a token or else by the connection's certificate.
    Tls {
        credentials: watch::Receiver<Arc<Credentials>>,
        certificate: Option<Proof>,
        address: Arc<str>,
        origin: Origin,
        accepted: Mutex<HashMap<Proof, (Arc<str>, Role)>>,
    },
}

impl Peer {
    /// Brings the name of a user of this host up to date. A renewal does not wait for that if there is an earlier name.
    async fn look_up_user(&self, request: &http::Request<Incoming>) {
        let (&Self::Unix { uid, .. } | &Self::Loopback { uid: Some(uid), .. }) = self else { return };
        if request.uri().path() != "/tpud.v1.LeaseService/Renew" || !users::is_known(uid) {
            users::refresh(uid).await;
        }
    }

    /// `host` is this one.
    fn caller(&self, request: &http::Request<Incoming>, host: usize) -> Result<Caller> {
        let unix_user = |uid| Principal::Unix { user: UnixUser { host, uid }, name: users::name(uid) };
        match self {
            &Self::Unix { uid, pid, role } => Ok(Caller::new(unix_user(uid), role, Origin::UnixSocket { pid })),
            &Self::Loopback { uid, ends } => {
                let anonymous = Caller::new(Principal::Anonymous, Role::User, Origin::LocalTcp(ends));
                Ok(Caller { counts_as: uid.map(unix_user), ..anonymous })
            }
            Self::Refused(refusal) => Err(refusal.clone()),
            Self::Daemon(_) => match request.headers().get(Caller::HEADER) {
                Some(header) => {
                    Caller::from_header(header.as_bytes()).ok_or_else(|| error!(INTERNAL, "unreadable caller"))
                }
                None => Ok(Caller::new(Principal::Named("another daemon".into()), Role::Reader, Origin::Remote)),
            },
            // Load balancers ask without credentials.
            Self::Tls { address, .. } if request.uri().path().starts_with("/grpc.health.v1.Health/") => {
                Ok(Caller::new(Principal::Named(address.clone()), Role::Reader, Origin::Remote))
            }
            Self::Tls { credentials, certificate, origin, accepted, .. } => {
                let proof = presented_proof(request.headers(), certificate.as_ref())?;
                // Noted while the credentials are borrowed, so that a reload cannot slip in between.
                let credentials = credentials.borrow();
                let (name, role) = credentials.identify(&proof).ok_or_else(|| unknown(&proof))?;
                accepted.lock().insert(proof, (name.clone(), role));
                Ok(Caller::new(Principal::Named(name), role, origin.clone()))
            }
        }
    }

    /// Whether anyone has shown a right to this connection.
    pub fn is_identified(&self) -> bool {
        match self {
            Self::Unix { .. } | Self::Loopback { .. } | Self::Daemon(_) => true,
            Self::Refused(_) => false,
            Self::Tls { accepted, .. } => !accepted.lock().is_empty(),
        }
    }

    /// Returns when a reload has withdrawn or changed a credential that this connection used.
    pub async fn disowned(&self) {
        if let Self::Tls { credentials, accepted, .. } = self {
            let is_stale = |now: &Arc<Credentials>| {
                accepted.lock().iter().any(|(proof, was)| now.identify(proof).as_ref() != Some(was))
            };
            if credentials.clone().wait_for(is_stale).await.is_ok() {
                return;
            }
        }
        std::future::pending().await
    }
}

/// A call's token, or else its connection's certificate.
fn presented_proof(headers: &http::HeaderMap, certificate: Option<&Proof>) -> Result<Proof> {
    let Some(header) = headers.get(http::header::AUTHORIZATION) else {
        return certificate.cloned().ok_or_else(|| {
            error!(
                UNAUTHENTICATED,
                "this daemon needs a client certificate or \"authorization: Bearer TOKEN\"; a folder such as \
                 users/NAME, among its credentials, has one of them"
            )
        });
    };
    match header.to_str().unwrap_or_default().trim().split_once(' ') {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => {
            Ok(Proof::Token(Digest::of(token.trim().as_bytes())))
        }
        _ => fail!(UNAUTHENTICATED, "the authorization header must read \"Bearer TOKEN\""),
    }
}

fn unknown(proof: &Proof) -> Error {
    let kind = match proof {
        Proof::Token(_) => "token",
        Proof::Certificate { .. } => "certificate",
    };
    error!(UNAUTHENTICATED, "that {kind} is not known here; ask an admin for a new one")
}

/// Decides who answers a call, in a slice where that may be another daemon.
#[tonic::async_trait]
pub trait Router: Send + Sync {
    async fn route(&self, request: http::Request<Body>, own: &Routes) -> Result<http::Response<Body>, Status>;
}

/// Whose quota something counts against.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Payer {
    User(UnixUser),
    /// Kept apart from that user's own, which a tunnel of theirs must not use up.
    Loopback(Option<UnixUser>),
    Named(Arc<str>),
}

impl From<&Caller> for Payer {
    fn from(caller: &Caller) -> Self {
        match &caller.principal {
            &Principal::Unix { user, .. } => Self::User(user),
            Principal::Named(name) => Self::Named(name.clone()),
            Principal::Anonymous | Principal::Probe => Self::Loopback(caller.account().unix_user()),
        }
    }
}

pub struct Gate {
    routes: Routes,
    router: Option<Arc<dyn Router>>,
    /// This host, by its rank of position.
    host: usize,
    calls: Arc<Quota<Payer>>,
    unread_bytes: Arc<Quota<Payer>>,
    metrics: Arc<Metrics>,
}

impl Gate {
    pub fn new(
        routes: Routes,
        router: Option<Arc<dyn Router>>,
        host: usize,
        limits: &Limits,
        metrics: Arc<Metrics>,
    ) -> Self {
        let unread_bytes = Quota::new(limits.unread_mib_per_user.saturating_mul(1 << 20));
        Self { routes: routes.prepare(), router, host, calls: Quota::new(limits.calls_per_user), unread_bytes, metrics }
    }

    pub async fn pass(&self, peer: &Peer, request: http::Request<Incoming>) -> http::Response<Body> {
        self.metrics.calls.inc();
        let response = self.serve(peer, request).await.unwrap_or_else(Status::into_http);
        // A call that fails at once has its status among the headers.
        let Some(status) = Status::from_header_map(response.headers()) else { return response };
        self.metrics.refused(status.code());
        if status.code() == tonic::Code::Ok { response } else { tpud_api::with_reason(status).into_http() }
    }

    async fn serve(&self, peer: &Peer, mut request: http::Request<Incoming>) -> Result<http::Response<Body>, Status> {
        peer.look_up_user(&request).await;
        let caller = peer.caller(&request, self.host)?;
        let payer = Payer::from(&caller);
        let call = self.calls.take(&payer, 1).ok_or_else(|| {
            let name = caller.account();
            let limit = self.calls.limit;
            error!(Reason::TooManyCalls, "{name} has {limit} calls open, the limit (limits.calls_per_user); end some")
        })?;
        request.extensions_mut().insert(caller);
        if let Peer::Daemon(connection) = peer {
            request.extensions_mut().insert(connection.clone());
        }
        let mut response = match &self.router {
            Some(router) => router.route(request.map(Body::new), &self.routes).await?,
            None => self.routes.clone().oneshot(request).await.unwrap_or_else(|never| match never {}),
        };
        prepared::substitute(&mut response);

        let unread_bytes = self.unread_bytes.clone();
        Ok(response.map(|body| {
            Body::new(body.map_frame(move |frame| {
                let _open_while_the_body_lives = &call;
                charge(frame, &unread_bytes, &payer)
            }))
        }))
    }
}

/// Counts a large reply against its caller until the last of it has gone out.
fn charge(frame: Frame<Bytes>, quota: &Arc<Quota<Payer>>, payer: &Payer) -> Frame<Bytes> {
    struct Charged {
        bytes: Bytes,
        _permit: Permit<Payer>,
    }

    impl AsRef<[u8]> for Charged {
        fn as_ref(&self) -> &[u8] {
            &self.bytes
        }
    }

    let Some(bytes) = frame.data_ref().filter(|bytes| bytes.len() >= LARGE_REPLY_BYTES) else { return frame };
    match quota.take(payer, bytes.len()) {
        Some(_permit) => Frame::data(Bytes::from_owner(Charged { bytes: bytes.clone(), _permit })),
        None => {
            let way_out = "(limits.unread_mib_per_user); read or cancel them";
            prepared::trailers(error!(Reason::TooManyCalls, "you have left too many replies unread {way_out}").into())
        }
    }
}
