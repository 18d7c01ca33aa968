//! One term as leader: the same coordinator and services as on a single host, over etcd and the members' sessions.

use std::{sync::Arc, time::Duration};

use prost::Message;
use tokio::{sync::watch, time::timeout};
use tokio_util::sync::CancellationToken;
use tonic::{Status, body::Body, service::Routes};
use tower::ServiceExt;
use tpud_core::lease::Event;

use super::{
    Cluster, MemberState,
    directory::LeaderLease,
    keepers, peer_service,
    probe::SliceProber,
    roster::{RemoteAgents, Roster},
    session::Forwarded,
};
use crate::{
    convert::inventory::whole,
    coordinator::{self, Coordinator},
    outage,
    server::{self, Caller, Origin, PeerConnection, Route, Router, Shared},
    store::{Compactor, RecordCodec, Store, Term, Uncompacted},
    wire::{
        peer::{join_response::Kind, peer_service_server},
        peer_v1,
    },
};

/// A new leader hears from its members for this long before it serves, so that it does not take them for silent.
const WARM_UP: Duration = Duration::from_millis(400);
/// Members are sent the inventory no more often than this, plus a little for each chip that each of them is sent.
const SHARE_EVERY: Duration = Duration::from_millis(50);
const SHARE_EVERY_PER_CHIP: Duration = Duration::from_micros(20);

/// What a daemon serves to the others while it leads.
pub struct LeaderTerm {
    routes: Routes,
    roster: Roster,
    is_warm: watch::Sender<bool>,
    pub coordinator: Coordinator,
    stop: CancellationToken,
}

/// Returns when the term is over. An error is one that another term would meet again.
pub async fn lead(
    cluster: Arc<Cluster>,
    member: Arc<MemberState>,
    term: Term,
    leader_lease: LeaderLease,
    stop: CancellationToken,
) -> anyhow::Result<()> {
    let serving = serve(&cluster, &member, term, &stop);
    tokio::pin!(serving);
    let outcome = tokio::select! {
        outcome = &mut serving => outcome,
        why = cluster.directory.keep(&leader_lease, member.measured_at) => {
            tracing::warn!(why, "no longer leading");
            stop.cancel();
            serving.await
        }
    };
    cluster.directory.resign(leader_lease).await;
    outcome
}

async fn serve(
    cluster: &Arc<Cluster>,
    member: &MemberState,
    term: Term,
    stop: &CancellationToken,
) -> anyhow::Result<()> {
    let platform = &member.shared.platform;
    let compactor = Compactor::new(cluster.directory.etcd.clone(), member.shared.uncompacted.clone());
    let load = Store::of_slice(term, compactor, platform.clone(), member.shared.limits.history_mib);
    let Some(Ok(loaded)) = stop.run_until_cancelled(load).await else { return Ok(()) };
    let (store, records) =
        loaded.map_err(|error| error.context(format!("cannot use the slice {}", cluster.directory.name)))?;
    let roster = Roster::new(vec![None; platform.topology.hosts().len()]);
    let agents = Box::new(RemoteAgents { roster: roster.clone(), codec: RecordCodec::new(platform.clone()) });
    let machine = coordinator::new_machine(platform, member.policy.clone());
    let mut task = coordinator::Task::new(machine, store, platform.clone(), agents, member.metrics.clone());
    if task.restore(records, "", None).await.is_err() {
        return Ok(());
    }

    let coordinator = task.handle();
    let closing = CancellationToken::new();
    let prober = Arc::new(SliceProber { cluster: cluster.clone(), roster: roster.clone(), last: Default::default() });
    let shared = Shared {
        coordinator: coordinator.clone(),
        prober: prober.clone(),
        stop: closing.clone(),
        ..member.shared.clone()
    };
    let shared = Arc::new(shared);
    let peers =
        peer_service::Service { shared: shared.clone(), roster: roster.clone(), measured_at: member.measured_at };
    let routes = (server::routes(shared.clone())?.0)
        .add_service(peer_service_server::PeerServiceServer::new(peers))
        .add_service(peer_v1::peer_service_server::PeerServiceServer::new(peer_service::Refusal))
        .prepare();
    let leading =
        Arc::new(LeaderTerm { routes, roster, is_warm: watch::Sender::new(false), coordinator, stop: closing.clone() });
    member.leading.send_replace(Some(leading.clone()));
    tracing::info!("leading");

    let measure = async {
        if platform.topology.is_assumed() {
            leading.until_warm().await;
            prober.measure_when_possible(platform, &leading.coordinator).await;
        }
    };
    let ask_keepers = keepers::keep_asking(&leading.coordinator, member.policy.host_lost_after);
    let chores = async {
        tokio::join!(leading.warm_up(), leading.keep_sharing(&shared), measure, ask_keepers, gauge_compaction(member))
    };
    tokio::select! {
        ended = tokio::spawn(task.run(stop.clone())) => ended?,
        _ = chores => unreachable!("sharing goes on for ever"),
    }
    leading.share(&shared);
    member.leading.send_replace(None);
    member.metrics.compaction_refused.set(0);
    closing.cancel();
    Ok(())
}

/// Keeps the metric that says whether etcd refuses to compact.
async fn gauge_compaction(member: &MemberState) {
    let mut uncompacted = member.shared.uncompacted.subscribe();
    uncompacted.mark_changed();
    while uncompacted.changed().await.is_ok() {
        member.metrics.compaction_refused.set(matches!(*uncompacted.borrow(), Some(Uncompacted::Refused(_))).into());
    }
}

impl LeaderTerm {
    async fn everyone_joined(&self) {
        // The roster is ours, so it does not close.
        let _ = self.roster.subscribe().wait_for(|sessions| sessions.iter().all(Option::is_some)).await;
    }

    async fn warm_up(&self) {
        let _some_may_be_down = timeout(WARM_UP, self.everyone_joined()).await;
        // Once this is answered, so is all that they have reported.
        let _ = self.coordinator.request(Event::Tick).await;
        self.is_warm.send_replace(true);
    }

    async fn until_warm(&self) {
        let mut is_warm = self.is_warm.subscribe();
        self.stop.run_until_cancelled(is_warm.wait_for(|&is_warm| is_warm)).await;
    }

    async fn keep_sharing(&self, shared: &Shared) {
        let topology = &shared.platform.topology;
        let pause = SHARE_EVERY + SHARE_EVERY_PER_CHIP * (topology.chips().len() * topology.hosts().len()) as u32;
        self.until_warm().await;
        loop {
            let mut revisions = self.coordinator.revisions();
            self.share(shared);
            tokio::time::sleep(pause).await;
            let _changed_or_lagged = revisions.recv().await;
        }
    }

    fn share(&self, shared: &Shared) {
        // Before then it would show hosts as silent that are not.
        if *self.is_warm.borrow() {
            let inventory = bytes::Bytes::from(whole(&shared.platform, &self.coordinator.snapshot()).encode_to_vec());
            for session in self.roster.borrow().iter().flatten() {
                session.send(Kind::Inventory(inventory.clone()));
            }
        }
    }
}

/// Sends what comes in on the peer port to the leader's services, if this daemon leads.
pub struct PeerRouter(pub watch::Receiver<Option<Arc<LeaderTerm>>>);

#[tonic::async_trait]
impl Router for PeerRouter {
    async fn route(&self, mut request: http::Request<Body>, own: &Routes) -> Result<http::Response<Body>, Status> {
        if matches!(Route::of(&request), Route::HostOfLease) {
            let Ok(response) = own.clone().oneshot(request).await;
            return Ok(response);
        }
        let leading = self.0.borrow().clone().ok_or_else(outage::stopping)?;
        let connection = request.extensions().get::<PeerConnection>().cloned().unwrap_or_default();
        if let Some(Caller { origin: Origin::Forwarded { via, .. }, .. }) = request.extensions_mut().get_mut() {
            let session = leading.roster.borrow().get(via.host_id).cloned().flatten();
            let session = session.filter(|session| session.id == via.session).ok_or_else(outage::stopping)?;
            via.forwarder = Some(Arc::new(Forwarded(session, connection)));
            leading.until_warm().await;
        }
        let Ok(response) = leading.routes.clone().oneshot(request).await;
        Ok(response)
    }
}
