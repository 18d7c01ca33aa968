//! Accepts connections, and serves HTTP/2 on each.

use std::{convert::Infallible, io, net::SocketAddr, sync::Arc, time::Duration};

use hyper::{server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use nix::unistd::geteuid;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream, UnixStream},
    sync::watch,
    time::{sleep, timeout},
};
use tokio_rustls::{TlsAcceptor, rustls::ServerConfig, server::TlsStream};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tpud_api::{
    FLOW_WINDOW_BYTES, LARGEST_FRAME_BYTES,
    error::{Error, error},
};

use super::{
    Limits, Origin,
    gate::{Gate, Peer, PeerConnection},
    listen::UnixSocket,
};
use crate::{
    blocking,
    credentials::{Credentials, Proof, Role},
    host::tcp_peer::{self, Ends, TcpPeer},
    metrics::Metrics,
    quota::{Permit, Quota},
};

/// How long a TLS peer has to shake hands, and then to show who it is.
const INTRODUCTION_DEADLINE: Duration = Duration::from_secs(30);
/// How long a connection that is refused stays open to hear why, and how many may at once. The rest are just closed.
const REFUSAL_DEADLINE: Duration = Duration::from_secs(2);
const MOST_REFUSALS: usize = 64;
/// Every TLS connection starts with a record of this type.
const TLS_HANDSHAKE: u8 = 22;
/// Calls that are cancelled before they start count against their connection, which h2 closes after 20 by default.
const MOST_PENDING_RESETS: usize = 4096;
/// What hyper gives by default.
const SMALL_FLOW_WINDOW_BYTES: u32 = 1 << 20;

/// The right to keep a connection open.
#[derive(Default)]
struct Admission {
    _as_one_of_all: Option<Permit<()>>,
    _as_one_of_its_peers: Option<Permit>,
    /// Set if it is open only to hear this.
    refusal: Option<Error>,
}

impl Admission {
    fn peer_or_refusal(&self, peer: Peer) -> Peer {
        self.refusal.clone().map_or(peer, Peer::Refused)
    }
}

pub struct Connections {
    gate: Gate,
    streams_per_connection: u32,
    keepalive: Duration,
    all: Arc<Quota<()>>,
    per_peer: Arc<Quota>,
    refusals: Arc<Quota<()>>,
    metrics: Arc<Metrics>,
    stop: CancellationToken,
    tasks: TaskTracker,
}

impl Connections {
    pub fn new(
        gate: Gate,
        limits: &Limits,
        keepalive: Duration,
        metrics: Arc<Metrics>,
        stop: CancellationToken,
    ) -> Arc<Self> {
        Arc::new(Self {
            gate,
            streams_per_connection: limits.streams_per_connection,
            keepalive,
            all: Quota::new(limits.connections),
            per_peer: Quota::new(limits.connections_per_peer),
            refusals: Quota::new(MOST_REFUSALS),
            metrics,
            stop,
            tasks: TaskTracker::new(),
        })
    }

    /// `has_admins` makes root and the daemon's own user admins.
    pub fn listen_unix(self: &Arc<Self>, socket: Arc<UnixSocket>, has_admins: bool) {
        let this = self.clone();
        self.tasks.spawn(async move {
            while let Some((stream, _)) = accept(&this.stop, || socket.listener.accept()).await {
                this.tasks.spawn(this.clone().serve_unix(stream, has_admins));
            }
        });
    }

    /// With TLS if there are credentials.
    pub fn listen_tcp(
        self: &Arc<Self>,
        listener: Arc<TcpListener>,
        credentials: Option<watch::Receiver<Arc<Credentials>>>,
    ) {
        let this = self.clone();
        self.tasks.spawn(async move {
            while let Some((stream, address)) = accept(&this.stop, || listener.accept()).await {
                this.tasks.spawn(this.clone().serve_tcp(stream, address, credentials.clone()));
            }
        });
    }

    /// For the slice's other daemons, whom `tls` alone lets in.
    pub fn listen_to_peers(self: &Arc<Self>, listener: Arc<TcpListener>, tls: Arc<ServerConfig>) {
        let this = self.clone();
        self.tasks.spawn(async move {
            while let Some((stream, address)) = accept(&this.stop, || listener.accept()).await {
                this.tasks.spawn(this.clone().serve_peer(stream, address, tls.clone()));
            }
        });
    }

    /// Once told to stop: returns when the last connection has closed.
    pub async fn closed(&self) {
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// `None` if there is no room even to say so.
    fn admit(&self, peer: &str) -> Option<Admission> {
        let limit = match (self.per_peer.take(&peer.into(), 1), self.all.take(&(), 1)) {
            (own @ Some(_), any @ Some(_)) => {
                return Some(Admission { _as_one_of_all: any, _as_one_of_its_peers: own, refusal: None });
            }
            (None, _) => {
                format!("{peer} has {} connections, the limit (limits.connections_per_peer)", self.per_peer.limit)
            }
            (_, None) => format!("the daemon has {} connections, the limit (limits.connections)", self.all.limit),
        };
        self.metrics.connections_refused.inc();
        let refusal = Some(error!(Reason::TooManyCalls, "{limit}; try again when some have closed"));
        Some(Admission { _as_one_of_all: Some(self.refusals.take(&(), 1)?), _as_one_of_its_peers: None, refusal })
    }

    async fn serve_unix(self: Arc<Self>, stream: UnixStream, has_admins: bool) -> Option<()> {
        let process = stream.peer_cred().ok()?;
        let uid = process.uid();
        let role = if has_admins && (uid == 0 || uid == geteuid().as_raw()) { Role::Admin } else { Role::User };
        let admission = match role {
            // An admin can always get in, to put things right.
            Role::Admin => Admission::default(),
            _ => self.admit(&format!("uid {uid}"))?,
        };
        let pid = process.pid().and_then(|pid| pid.try_into().ok()).filter(|&pid| pid != 0);
        // No pings: the kernel says when this peer dies, and a job stopped with Ctrl-Z still has its chips open.
        self.serve(stream, admission.peer_or_refusal(Peer::Unix { uid, pid, role }), None).await
    }

    async fn serve_tcp(
        self: Arc<Self>,
        stream: TcpStream,
        remote: SocketAddr,
        credentials: Option<watch::Receiver<Arc<Credentials>>>,
    ) -> Option<()> {
        stream.set_nodelay(true).ok()?;
        let ends = Ends { ours: stream.local_addr().ok()?, theirs: remote };
        match credentials {
            Some(credentials) => self.serve_tls(stream, ends, credentials).await,
            None => self.serve_loopback(stream, ends).await,
        }
    }

    async fn serve_loopback(self: Arc<Self>, stream: TcpStream, ends: Ends) -> Option<()> {
        let uid = match blocking::within(INTRODUCTION_DEADLINE, move || tcp_peer::find(ends)).await? {
            TcpPeer::User(uid) => Some(uid),
            // One that has been reset is not found either.
            TcpPeer::Unknown => stream.peer_addr().map(|_| None).ok()?,
            TcpPeer::Gone => return None,
        };
        let admission = self.admit(&uid.map_or("loopback".to_owned(), |uid| format!("uid {uid} on loopback")))?;
        self.serve(stream, admission.peer_or_refusal(Peer::Loopback { uid, ends }), Some(self.keepalive)).await
    }

    async fn serve_tls(
        self: Arc<Self>,
        stream: TcpStream,
        ends: Ends,
        credentials: watch::Receiver<Arc<Credentials>>,
    ) -> Option<()> {
        let ip = ends.theirs.ip().to_canonical();
        let admission = self.admit(&ip.to_string())?;
        let patience = if admission.refusal.is_some() { REFUSAL_DEADLINE } else { INTRODUCTION_DEADLINE };
        let mut first_byte = [0];
        self.stop.run_until_cancelled(timeout(patience, stream.peek(&mut first_byte))).await?.ok()?.ok()?;
        // Hanging up on it would look like an outage.
        if first_byte != [TLS_HANDSHAKE] {
            let way_out = "give your folder from `tpud credentials` as the identity (--identity, TPUD_IDENTITY)";
            let refusal =
                error!(Reason::IdentityRequired, "this daemon has credentials, and takes only TLS; {way_out}");
            return self.serve(stream, Peer::Refused(refusal), None).await;
        }

        let tls = credentials.borrow().tls.clone();
        let stream = timeout(patience, self.shake_hands(stream, ends.theirs, tls)).await.ok()??;
        let certificate =
            stream.get_ref().1.peer_certificates().and_then(|chain| Proof::of_certificate(chain.first()?));
        let is_local = ip.is_loopback() || ends.ours.ip() == ends.theirs.ip();
        let origin = if is_local { Origin::LocalTcp(ends) } else { Origin::Remote };
        let peer = Peer::Tls {
            credentials,
            certificate,
            address: ip.to_string().into(),
            origin,
            accepted: Default::default(),
        };
        self.serve(stream, admission.peer_or_refusal(peer), Some(self.keepalive)).await
    }

    async fn serve_peer(self: Arc<Self>, stream: TcpStream, remote: SocketAddr, tls: Arc<ServerConfig>) -> Option<()> {
        let _admission = self.admit(&remote.ip().to_string()).filter(|admission| admission.refusal.is_none())?;
        stream.set_nodelay(true).ok()?;
        let connection = PeerConnection::default();
        let _closes = connection.0.clone().drop_guard();
        self.serve(self.shake_hands(stream, remote, tls).await?, Peer::Daemon(connection), Some(self.keepalive)).await
    }

    async fn shake_hands(
        &self,
        stream: TcpStream,
        remote: SocketAddr,
        tls: Arc<ServerConfig>,
    ) -> Option<TlsStream<TcpStream>> {
        let handshake = timeout(INTRODUCTION_DEADLINE, TlsAcceptor::from(tls).accept(stream));
        let stream = self.stop.run_until_cancelled(handshake).await?.ok()?;
        stream.inspect_err(|error| tracing::debug!(%remote, %error, "TLS handshake failed")).ok()
    }

    async fn serve(
        self: &Arc<Self>,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        peer: Peer,
        keepalive: Option<Duration>,
    ) -> Option<()> {
        let shared = Arc::new((self.clone(), peer));
        let (_, peer) = &*shared;
        let service = service_fn(|request| {
            let shared = shared.clone();
            async move { Ok::<_, Infallible>(shared.0.gate.pass(&shared.1, request).await) }
        });
        // Only these may be far away.
        let is_far = matches!(peer, Peer::Tls { .. } | Peer::Daemon(_));
        let window = if is_far { FLOW_WINDOW_BYTES } else { SMALL_FLOW_WINDOW_BYTES };
        let connection = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .auto_date_header(false)
            .max_frame_size(LARGEST_FRAME_BYTES)
            .initial_stream_window_size(window)
            .initial_connection_window_size(window)
            .max_concurrent_streams(self.streams_per_connection)
            .max_pending_accept_reset_streams(MOST_PENDING_RESETS)
            .keep_alive_interval(keepalive)
            .keep_alive_timeout(self.keepalive)
            .serve_connection(TokioIo::new(stream), service);
        let stranger = async {
            sleep(if matches!(peer, Peer::Refused(_)) { REFUSAL_DEADLINE } else { INTRODUCTION_DEADLINE }).await;
            if peer.is_identified() {
                std::future::pending::<()>().await;
            }
        };
        tokio::pin!(connection);

        self.metrics.connections.inc();
        let ended = tokio::select! {
            biased;
            ended = connection.as_mut() => ended,
            () = self.stop.cancelled() => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
            () = stranger => Ok(()),
            () = peer.disowned() => Ok(()),
        };
        self.metrics.connections.dec();
        ended.inspect_err(|error| tracing::debug!(%error, "connection failed")).ok()
    }
}

/// For ports that anyone may reach: a few connections at a time, each for a short while.
pub async fn serve_briefly<F: Future + Send + 'static>(
    listener: &TcpListener,
    stop: &CancellationToken,
    answer: impl Fn(TcpStream) -> F,
) {
    const DEADLINE: Duration = Duration::from_secs(10);
    let (all, per_peer) = (Quota::new(256), Quota::new(16));
    while let Some((stream, remote)) = accept(stop, || listener.accept()).await {
        if let Some(permits) = per_peer.take(&remote.ip(), 1).zip(all.take(&(), 1)) {
            let answering = timeout(DEADLINE, answer(stream));
            tokio::spawn(async move {
                // A failure is for whoever asked to report.
                let _ = answering.await;
                drop(permits);
            });
        }
    }
}

/// The next connection, or `None` once told to stop.
async fn accept<T, F: Future<Output = io::Result<T>>>(stop: &CancellationToken, accept: impl Fn() -> F) -> Option<T> {
    loop {
        match stop.run_until_cancelled(accept()).await? {
            Ok(accepted) => return Some(accepted),
            Err(error) => {
                // Most likely out of descriptors, and trying again at once would spin.
                tracing::warn!(%error, "cannot accept a connection");
                sleep(Duration::from_millis(200)).await;
            }
        }
    }
}
