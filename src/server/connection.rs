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

use super::{
    Caller, Limits,
    gate::{Gate, Peer},
    listen::UnixSocket,
};
use crate::{
    credentials::{Credentials, Proof, Role},
    host,
    metrics::Metrics,
    quota::{Permit, Quota},
};

/// How long a TLS peer has to shake hands, and then to show who it is.
const INTRODUCTION_DEADLINE: Duration = Duration::from_secs(30);
/// Calls that are cancelled before they start count against their connection, which h2 closes after 20 by default.
const MOST_PENDING_RESETS: usize = 4096;
/// At HTTP/2's default of 16 KiB, an upload spends more time on frames than on bytes.
const LARGEST_FRAME_BYTES: u32 = 256 << 10;

pub struct Connections {
    gate: Gate,
    streams_per_connection: u32,
    keepalive: Duration,
    all: Arc<Quota>,
    per_peer: Arc<Quota>,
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
            metrics,
            stop,
            tasks: TaskTracker::new(),
        })
    }

    pub fn listen_unix(self: &Arc<Self>, socket: Arc<UnixSocket>) {
        let this = self.clone();
        self.tasks.spawn(async move {
            while let Some((stream, _)) = accept(&this.stop, || socket.listener.accept()).await {
                this.tasks.spawn(this.clone().serve_unix(stream));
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

    fn admit(&self, peer: &Arc<str>) -> Option<[Permit; 2]> {
        let permits = self.per_peer.take(peer, 1).zip(self.all.take(&"".into(), 1));
        if permits.is_none() {
            self.metrics.connections_refused.inc();
            tracing::debug!(%peer, "connection refused: over limits.connections or limits.connections_per_peer");
        }
        permits.map(Into::into)
    }

    async fn serve_unix(self: Arc<Self>, stream: UnixStream) -> Option<()> {
        let process = stream.peer_cred().ok()?;
        let uid = process.uid();
        let role = if uid == 0 || uid == geteuid().as_raw() { Role::Admin } else { Role::User };
        // An admin can always get in, to put things right.
        let _permits = if role == Role::Admin { None } else { Some(self.admit(&uid.to_string().into())?) };
        let name = tokio::task::spawn_blocking(move || host::user_name(uid)).await.ok()?.into();
        let pid = process.pid().and_then(|pid| pid.try_into().ok()).filter(|&pid| pid != 0);
        // No pings: the kernel says when this peer dies, and a job stopped with Ctrl-Z still has its chips open.
        self.serve(stream, Peer::Known(Caller { pid, ..Caller::new(name, role, true) }), None).await
    }

    async fn serve_tcp(
        self: Arc<Self>,
        stream: TcpStream,
        remote: SocketAddr,
        credentials: Option<watch::Receiver<Arc<Credentials>>>,
    ) -> Option<()> {
        let ip = remote.ip().to_canonical();
        let address = ip.to_string().into();
        let _permits = self.admit(&address)?;
        stream.set_nodelay(true).ok()?;
        let keepalive = Some(self.keepalive);
        let Some(credentials) = credentials else {
            return self.serve(stream, Peer::Known(Caller::anonymous()), keepalive).await;
        };

        let is_on_this_host = ip.is_loopback() || stream.local_addr().is_ok_and(|local| local.ip() == remote.ip());
        let tls = credentials.borrow().tls.clone();
        let stream = self.shake_hands(stream, remote, tls).await?;
        let certificate =
            stream.get_ref().1.peer_certificates().and_then(|chain| Proof::of_certificate(chain.first()?));
        let peer = Peer::Tls { credentials, certificate, address, is_on_this_host, accepted: Default::default() };
        self.serve(stream, peer, keepalive).await
    }

    async fn serve_peer(self: Arc<Self>, stream: TcpStream, remote: SocketAddr, tls: Arc<ServerConfig>) -> Option<()> {
        let _permits = self.admit(&remote.ip().to_string().into())?;
        stream.set_nodelay(true).ok()?;
        self.serve(self.shake_hands(stream, remote, tls).await?, Peer::Daemon, Some(self.keepalive)).await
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
        let connection = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .auto_date_header(false)
            .max_frame_size(LARGEST_FRAME_BYTES)
            .max_concurrent_streams(self.streams_per_connection)
            .max_pending_accept_reset_streams(MOST_PENDING_RESETS)
            .keep_alive_interval(keepalive)
            .keep_alive_timeout(self.keepalive)
            .serve_connection(TokioIo::new(stream), service);
        let stranger = async {
            sleep(INTRODUCTION_DEADLINE).await;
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
        if let Some(permits) = per_peer.take(&remote.ip().to_string().into(), 1).zip(all.take(&"".into(), 1)) {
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
