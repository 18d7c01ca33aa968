//! A slice whose hosts each have a daemon, and share an etcd.
//!
//! Every daemon is a *member*: it has an agent for its own chips, driver processes and jobs, and keeps a session with the
//! leader, to which it forwards its clients' calls. One, elected through etcd, is also the *leader*: it runs the one
//! coordinator. Only the leader writes to etcd or has a lease there, so etcd's load does not grow with the slice.

mod agent_task;
mod directory;
mod forward;
mod json;
mod keepers;
mod keys;
mod lanes;
mod leader;
mod marker;
mod member;
mod member_session;
mod memory;
mod peer_service;
mod probe;
mod protocol;
mod roster;
mod session;

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use bytes::Bytes;
pub use keys::KEEPALIVE;
pub use marker::SliceMarker;
use parking_lot::Mutex;
use tokio::{net::TcpListener, sync::watch, task::JoinHandle};
use tokio_rustls::rustls::ServerConfig;
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tpud_core::lease::Policy;

use self::{
    agent_task::AgentHandle,
    directory::{Directory, Leader},
    forward::{ClientRouter, LeaderStatus},
    keys::Keys,
    lanes::Lanes,
    leader::{LeaderTerm, PeerRouter},
    memory::Memory,
};
use crate::{
    agent::Agent,
    coordinator::Coordinator,
    discovery::Discovery,
    etcd::Etcd,
    host,
    metrics::Metrics,
    platform::{Platform, Registry},
    server::{Router, Shared, listen},
    store::{Folder, RecordCodec},
};

/// How long etcd may be away when the daemon starts.
const START_PATIENCE: Duration = Duration::from_secs(20);
/// How long a daemon tries to join before it serves without having done so.
const JOIN_PATIENCE: Duration = Duration::from_secs(6);

pub struct Settings {
    pub etcd: Etcd,
    pub slice: String,
    pub peer_listen: Option<String>,
}

/// What lasts for as long as the process.
pub struct Cluster {
    directory: Directory,
    discovery: Arc<Discovery>,
    marker: SliceMarker,
    keys: Keys,
    us: Leader,
    boot_id: String,
    pub listener: Arc<TcpListener>,
    pub tls: Arc<ServerConfig>,
    has_failed_to_measure: AtomicBool,
    /// The process is stopping, and not just taking up a new topology.
    pub is_leaving: CancellationToken,
}

/// What rests on one topology.
struct MemberState {
    shared: Shared,
    policy: Policy,
    metrics: Arc<Metrics>,
    measured_at: i64,
    leader_status: watch::Sender<LeaderStatus>,
    leading: watch::Sender<Option<Arc<LeaderTerm>>>,
    last_inventory: Mutex<Option<Bytes>>,
    agent: AgentHandle,
    memory: Memory,
    lanes: Lanes,
}

impl MemberState {
    /// Returns the earlier one.
    fn set_leader_status(&self, status: LeaderStatus) -> LeaderStatus {
        self.shared.lacks_quorum.store(matches!(status, LeaderStatus::NoQuorum(_)), Relaxed);
        self.leader_status.send_replace(status)
    }
}

pub struct Membership {
    pub for_clients: Arc<dyn Router>,
    pub for_peers: Arc<dyn Router>,
    pub task: JoinHandle<anyhow::Result<()>>,
    member: Arc<MemberState>,
}

/// Repeats a call until etcd is there.
async fn patiently<T>(mut call: impl AsyncFnMut() -> Result<T, Status>) -> anyhow::Result<T> {
    let started = Instant::now();
    loop {
        match call().await {
            Ok(answer) => return Ok(answer),
            Err(status) => {
                ensure!(started.elapsed() < START_PATIENCE, "cannot use {}; check --etcd", status.message());
                tracing::warn!(why = status.message(), "waiting for etcd");
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
        }
    }
}

/// The address from which this host reaches etcd is most likely one at which the others can reach it.
fn address_towards(etcd: &Etcd) -> Option<IpAddr> {
    let members = etcd.urls().filter_map(|url| url.authority()?.as_str().to_socket_addrs().ok()).flatten();
    let route = |member: SocketAddr| {
        let any = if member.is_ipv4() { IpAddr::from(Ipv4Addr::UNSPECIFIED) } else { Ipv6Addr::UNSPECIFIED.into() };
        // Connecting a UDP socket sends nothing.
        UdpSocket::bind((any, 0)).and_then(|socket| socket.connect(member).and_then(|()| socket.local_addr())).ok()
    };
    members.filter_map(route).map(|ours| ours.ip()).min_by_key(|ip| (ip.is_loopback(), ip.is_ipv6()))
}

impl Cluster {
    pub async fn register(
        Settings { etcd, slice, peer_listen }: Settings,
        discovery: Arc<Discovery>,
    ) -> anyhow::Result<Arc<Self>> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
        ensure!(
            (1..=128).contains(&slice.len()) && slice.chars().all(is_plain),
            "--slice takes letters, digits and . _ -"
        );
        let marker = SliceMarker::check(&discovery.settings.state_dir, Some(&slice))?;
        let (_, platform) = discovery.member_platform(None)?;
        let hardware = format!("{} ({} chips)", platform.hardware(), platform.topology.chip_bounds);
        let host_name = platform.host_name(platform.topology.local_host());
        let directory = Directory { etcd, name: slice };
        let keys = patiently(async || directory.register(&hardware, &host_name).await).await??;

        let address = match peer_listen {
            Some(written) => listen::resolve(&written)?,
            None => {
                let ip =
                    address_towards(&directory.etcd).context("cannot tell this host's address; give --peer-listen")?;
                SocketAddr::new(ip, 0)
            }
        };
        ensure!(
            !address.ip().is_unspecified(),
            "--peer-listen needs the address at which the other hosts reach this one"
        );
        let listener = listen::tcp(address, "--peer-listen")?;
        Ok(Arc::new(Self {
            us: Leader {
                instance: marker.instance.clone(),
                address: listener.local_addr()?,
                version: protocol::VERSION,
            },
            boot_id: host::boot_id()?,
            listener: Arc::new(listener),
            tls: keys.server()?,
            has_failed_to_measure: AtomicBool::new(false),
            is_leaving: CancellationToken::new(),
            directory,
            discovery,
            marker,
            keys,
        }))
    }

    pub fn name(&self) -> &str {
        &self.directory.name
    }

    pub fn address(&self) -> SocketAddr {
        self.us.address
    }

    /// The slice's topology, and the revision of the measurement that it rests on.
    pub async fn platform(&self) -> anyhow::Result<(Registry, Arc<Platform>, i64)> {
        loop {
            let (measurement, measured_at) = patiently(async || self.directory.measurement().await).await?;
            if measurement.as_ref().is_none_or(|it| self.discovery.is_still_as(it, &self.boot_id)) {
                let (registry, platform) = self.discovery.member_platform(measurement.as_ref())?;
                return Ok((registry, platform, measured_at));
            }
            tracing::warn!("this host has rebooted or been replaced, so the slice's measurement is withdrawn");
            patiently(async || self.directory.set_measurement(measured_at, None).await).await?;
        }
    }

    /// Takes part until told to `stop`. `shared` has no coordinator behind it.
    pub async fn join(
        self: &Arc<Self>,
        shared: Shared,
        policy: Policy,
        measured_at: i64,
        metrics: Arc<Metrics>,
        mut folder: Folder,
        stop: CancellationToken,
    ) -> anyhow::Result<Membership> {
        let watch = self.discovery.watch(&shared.platform).await?;
        let (memory, mut recollection) =
            Memory::open(&self.discovery.settings.state_dir, RecordCodec::new(shared.platform.clone()))?;
        recollection.held.last_fence = recollection.held.last_fence.max(folder.check_idle()?);
        let agent = AgentHandle::spawn(Agent::new(shared.platform.clone(), watch, shared.hosted.clone(), recollection));
        let member = Arc::new(MemberState {
            shared,
            policy,
            metrics,
            measured_at,
            leader_status: watch::Sender::new(LeaderStatus::Searching),
            leading: watch::Sender::new(None),
            last_inventory: Mutex::default(),
            agent,
            memory,
            lanes: Lanes::default(),
        });

        let (cluster, running) = (self.clone(), member.clone());
        let task = tokio::spawn(async move {
            let MemberState { agent, memory, lanes, .. } = &*running;
            let chores = async { tokio::join!(memory.keep_up(agent), lanes.close_idle()) };
            tokio::select! {
                outcome = member::run(cluster.clone(), running.clone(), stop) => outcome?,
                _ = chores => unreachable!("they go on for ever"),
            }
            memory.save_or_warn(agent).await;
            // No lease can come to this host without its confirming it, so one that has none is free to run alone.
            let (is_idle, held) = agent.ask(|agent| (agent.logic.is_idle(), agent.logic.held())).await;
            if is_idle && cluster.is_leaving.is_cancelled() {
                folder.raise_fence(held.last_fence)?;
                SliceMarker::withdraw(&cluster.discovery.settings.state_dir)?;
            }
            Ok(())
        });
        let for_clients =
            Arc::new(ClientRouter { cluster: self.clone(), member: member.clone(), hosts: Mutex::default() });
        Ok(Membership { for_clients, for_peers: Arc::new(PeerRouter(member.leading.subscribe())), task, member })
    }
}

impl Membership {
    /// Waits a while for the first session, so that a daemon that is refused says so before it says that it serves.
    pub async fn joined(&mut self) -> anyhow::Result<()> {
        let mut leader_status = self.member.leader_status.subscribe();
        let has_leader = leader_status.wait_for(|status| matches!(status, LeaderStatus::Leader(_)));
        tokio::select! {
            ended = &mut self.task => ended?,
            _ = tokio::time::timeout(JOIN_PATIENCE, has_leader) => Ok(()),
        }
    }

    pub fn agent(&self) -> AgentHandle {
        self.member.agent.clone()
    }

    /// Gives the slice's coordinator while this daemon leads.
    pub fn coordinator(&self) -> impl Fn() -> Coordinator + Clone + Send + Sync + use<> {
        let member = self.member.clone();
        move || {
            member.leading.borrow().as_ref().map_or(&member.shared.coordinator, |leading| &leading.coordinator).clone()
        }
    }
}
