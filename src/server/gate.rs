//! What every call passes on its way in and out: authentication, and its caller's quotas.

use std::{collections::HashMap, sync::Arc};

use bytes::Bytes;
use http_body::Frame;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use parking_lot::Mutex;
use tokio::sync::watch;
use tonic::{Status, body::Body, service::Routes};
use tower::ServiceExt;

use super::{Caller, Limits, prepared};
use crate::{
    credentials::{Credentials, Digest, Proof, Role},
    error::{Result, error, fail},
    metrics::Metrics,
    quota::{Permit, Quota},
};

/// Smaller replies are covered by the limit on calls.
const LARGE_REPLY_BYTES: usize = 16 * 1024;

/// What is known of the other end of a connection.
pub enum Peer {
    Known(Caller),
    /// Another daemon of the slice, which says whose call it forwards.
    Daemon,
    /// Each call proves who makes it, by a token or else by the connection's certificate.
    Tls {
        credentials: watch::Receiver<Arc<Credentials>>,
        certificate: Option<Proof>,
        address: Arc<str>,
        is_on_this_host: bool,
        accepted: Mutex<HashMap<Proof, (Arc<str>, Role)>>,
    },
}

impl Peer {
    fn caller(&self, request: &http::Request<Incoming>) -> Result<Caller> {
        let (credentials, certificate, is_on_this_host, accepted) = match self {
            Self::Known(caller) => return Ok(caller.clone()),
            Self::Daemon => {
                return match request.headers().get(Caller::HEADER) {
                    Some(header) => {
                        Caller::from_header(header.as_bytes()).ok_or_else(|| error!(INTERNAL, "unreadable caller"))
                    }
                    None => Ok(Caller::new("another daemon".into(), Role::Reader, false)),
                };
            }
            // Load balancers ask without credentials.
            Self::Tls { address, .. } if request.uri().path().starts_with("/grpc.health.v1.Health/") => {
                return Ok(Caller::new(address.clone(), Role::Reader, false));
            }
            Self::Tls { credentials, certificate, is_on_this_host, accepted, .. } => {
                (credentials, certificate, *is_on_this_host, accepted)
            }
        };
        let proof = match (request.headers().get(http::header::AUTHORIZATION), certificate) {
            (Some(header), _) => match header.to_str().unwrap_or_default().trim().split_once(' ') {
                Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => {
                    Proof::Token(Digest::of(token.trim().as_bytes()))
                }
                _ => fail!(UNAUTHENTICATED, "the authorization header must read \"Bearer TOKEN\""),
            },
            (None, Some(certificate)) => certificate.clone(),
            (None, None) => {
                fail!(UNAUTHENTICATED, "this daemon needs a client certificate or \"authorization: Bearer TOKEN\"")
            }
        };
        // Noted while the credentials are borrowed, so that a reload cannot slip in between.
        let credentials = credentials.borrow();
        let (name, role) = credentials.identify(&proof).ok_or_else(|| match proof {
            Proof::Token(_) => error!(UNAUTHENTICATED, "that token is not known here; ask an admin for a new one"),
            Proof::Certificate { .. } => {
                error!(UNAUTHENTICATED, "that certificate is not known here; ask an admin for a new one")
            }
        })?;
        accepted.lock().insert(proof, (name.clone(), role));
        Ok(Caller::new(name, role, is_on_this_host))
    }

    /// Whether anyone has shown a right to this connection.
    pub fn is_identified(&self) -> bool {
        match self {
            Self::Known(_) | Self::Daemon => true,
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

/// Decides who answers a call, in a slice where that may be another daemon.
#[tonic::async_trait]
pub trait Detour: Send + Sync {
    async fn route(&self, request: http::Request<Body>, own: &Routes) -> Result<http::Response<Body>, Status>;
}

pub struct Gate {
    routes: Routes,
    detour: Option<Arc<dyn Detour>>,
    calls: Arc<Quota>,
    unread_bytes: Arc<Quota>,
    metrics: Arc<Metrics>,
}

impl Gate {
    pub fn new(routes: Routes, detour: Option<Arc<dyn Detour>>, limits: &Limits, metrics: Arc<Metrics>) -> Self {
        let unread_bytes = Quota::new(limits.unread_mib_per_user.saturating_mul(1 << 20));
        Self { routes: routes.prepare(), detour, calls: Quota::new(limits.calls_per_user), unread_bytes, metrics }
    }

    pub async fn pass(&self, peer: &Peer, request: http::Request<Incoming>) -> http::Response<Body> {
        self.metrics.calls.inc();
        let response = self.serve(peer, request).await.unwrap_or_else(Status::into_http);
        // A call that fails at once has its status among the headers.
        if let Some(code) = response.headers().get(Status::GRPC_STATUS) {
            self.metrics.refused(tonic::Code::from_bytes(code.as_bytes()));
        }
        response
    }

    async fn serve(&self, peer: &Peer, mut request: http::Request<Incoming>) -> Result<http::Response<Body>, Status> {
        let caller = peer.caller(&request)?;
        let name = caller.name.clone();
        let call = self.calls.take(&name, 1).ok_or_else(|| {
            error!(
                RESOURCE_EXHAUSTED,
                "{name} has {} calls open, the limit (limits.calls_per_user); end some", self.calls.limit
            )
        })?;
        request.extensions_mut().insert(caller);
        let mut response = match &self.detour {
            Some(detour) => detour.route(request.map(Body::new), &self.routes).await?,
            None => self.routes.clone().oneshot(request).await.unwrap_or_else(|never| match never {}),
        };
        prepared::substitute(&mut response);

        let unread_bytes = self.unread_bytes.clone();
        Ok(response.map(|body| {
            Body::new(body.map_frame(move |frame| {
                let _open_while_the_body_lives = &call;
                charge(frame, &unread_bytes, &name)
            }))
        }))
    }
}

/// Counts a large reply against its caller until the last of it has gone out.
fn charge(frame: Frame<Bytes>, quota: &Arc<Quota>, name: &Arc<str>) -> Frame<Bytes> {
    struct Charged {
        bytes: Bytes,
        _permit: Permit,
    }

    impl AsRef<[u8]> for Charged {
        fn as_ref(&self) -> &[u8] {
            &self.bytes
        }
    }

    let Some(bytes) = frame.data_ref().filter(|bytes| bytes.len() >= LARGE_REPLY_BYTES) else { return frame };
    match quota.take(name, bytes.len()) {
        Some(_permit) => Frame::data(Bytes::from_owner(Charged { bytes: bytes.clone(), _permit })),
        None => prepared::trailers(Status::resource_exhausted(format!(
            "{name} has left too many replies unread (limits.unread_mib_per_user); read or cancel them"
        ))),
    }
}
