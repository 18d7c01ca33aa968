//! A member's end of its session: assignments go to its agent, and the agent's views to the leader.

use std::{net::SocketAddr, sync::Arc};

use futures_util::stream;
use tokio::{sync::mpsc, task::JoinSet, time::timeout};
use tokio_util::sync::CancellationToken;
use tonic::{Status, transport::Channel};
use tpud_api::error::error;

use super::{
    Cluster, MemberState,
    forward::{LeaderLink, LeaderStatus},
    json,
    keys::KEEPALIVE,
    protocol,
};
use crate::{
    store::RecordCodec,
    wire::peer::{
        self, answer::Measured, join_request::Kind as Report, join_response::Kind as Order,
        peer_service_client::PeerServiceClient,
    },
};

struct MemberSession<'a> {
    cluster: &'a Arc<Cluster>,
    member: &'a MemberState,
    codec: RecordCodec,
    leader_address: SocketAddr,
    channel: Channel,
    /// Forwarded calls end with the session, so that the leader can tell from it whether one was hung up.
    closed: CancellationToken,
    answers: JoinSet<peer::Answer>,
}

/// Returns why the session ended or, if we were told to `stop`, nothing.
pub async fn run(
    cluster: &Arc<Cluster>,
    member: &MemberState,
    leader_address: SocketAddr,
    channel: Channel,
    stop: &CancellationToken,
) -> Result<(), Status> {
    let mut client = PeerServiceClient::new(channel.clone()).max_decoding_message_size(usize::MAX);
    let codec = RecordCodec::new(member.shared.platform.clone());
    let closed = CancellationToken::new();
    let _closes = closed.clone().drop_guard();
    let mut session =
        MemberSession { cluster, member, codec, leader_address, channel, closed, answers: JoinSet::new() };

    let (reports, mut outbox) = mpsc::unbounded_channel();
    // If the session has broken, the next one says the same.
    let report = move |kind| _ = reports.send(peer::JoinRequest { kind: Some(kind) });
    let mut views = member.agent.views.clone();
    views.mark_unchanged();
    report(Report::Hello(session.hello().await));
    let outgoing = stream::poll_fn(move |context| outbox.poll_recv(context));
    let Some(joined) = stop.run_until_cancelled(client.join(outgoing)).await else { return Ok(()) };
    let mut orders = joined?.into_inner();
    loop {
        tokio::select! {
            () = stop.cancelled() => break,
            message = orders.message() => {
                session.obey(message?.ok_or_else(|| Status::unavailable("the leader has ended the session"))?.kind)?;
            }
            Ok(()) = views.changed() => report(Report::View((&**views.borrow_and_update()).into())),
            Some(Ok(answer)) = session.answers.join_next() => report(Report::Answer(answer)),
        }
    }

    if cluster.is_leaving.is_cancelled() {
        // So that their leases end now, and not when this daemon is back.
        member.shared.hosted.stop_all().await;
        let last = member.agent.ask(|agent| agent.work(false).unwrap_or_else(|| agent.view())).await;
        report(Report::View((&*last).into()));
    }
    drop(report);
    let last_orders = async {
        while let Ok(Some(message)) = orders.message().await {
            session.obey(message.kind.filter(|order| matches!(order, Order::Assignment(_) | Order::Inventory(_))))?;
        }
        Ok(())
    };
    timeout(KEEPALIVE / 3, last_orders).await.unwrap_or(Ok(()))
}

impl MemberSession<'_> {
    async fn hello(&self) -> peer::Hello {
        let (cluster, platform) = (self.cluster, &self.member.shared.platform);
        let (held, view) = self.member.agent.ask(|agent| (agent.logic.held(), agent.view())).await;
        peer::Hello {
            version: protocol::VERSION,
            host_name: platform.host_name(platform.topology.local_host()),
            instance: cluster.us.instance.clone(),
            machine_name: nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned(),
            address: cluster.us.address.to_string(),
            boot_id: self.member.shared.boot_id.to_string(),
            measured_at: self.member.measured_at,
            held: Some(protocol::encode_assignment(&self.codec, &held)),
            view: Some((&*view).into()),
        }
    }

    fn obey(&mut self, order: Option<Order>) -> Result<(), Status> {
        let (cluster, member) = (self.cluster.clone(), self.member);
        match order {
            Some(Order::Welcome(peer::Welcome { session, .. })) => {
                let noted = cluster.marker.write(&cluster.discovery.settings.state_dir);
                noted.map_err(|cause| error!(FAILED_PRECONDITION, "cannot write to the state folder: {cause}"))?;
                let link = LeaderLink {
                    address: self.leader_address,
                    channel: self.channel.clone(),
                    session,
                    closed: self.closed.clone(),
                };
                member.set_leader_status(LeaderStatus::Leader(Arc::new(link)));
            }
            Some(Order::Assignment(assignment)) => {
                let assignment = protocol::decode_assignment(&self.codec, assignment)?;
                member.agent.tell(|agent| agent.assign(assignment));
                member.memory.is_stale.notify_one();
            }
            Some(Order::Question(peer::Question { number, measure })) => {
                self.answers.spawn(async move {
                    if !measure {
                        return peer::Answer { number, measured: None };
                    }
                    let measured = match cluster.discovery.measure_worker(&cluster.boot_id).await {
                        Ok(measurement) => Measured::MeasurementJson(json::encode(&measurement)),
                        Err(why) => Measured::Failure(why),
                    };
                    peer::Answer { number, measured: Some(measured) }
                });
            }
            Some(Order::Inventory(inventory)) => *member.last_inventory.lock() = Some(inventory),
            // From a later release.
            None => {}
        }
        Ok(())
    }
}
