//! Sends a client's calls on: those about leases to the leader, and those on a hosted lease to its host.
//!
//! They go as they came, unread but for the first message of a few, with a header that says who is calling.

use std::{collections::HashMap, convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use bytes::{Bytes, BytesMut};
use futures_util::{StreamExt, stream};
use http_body::Frame;
use http_body_util::{BodyExt, BodyStream, StreamBody};
use parking_lot::Mutex;
use prost::Message;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tonic::{Status, body::Body, service::Routes, transport::Channel};
use tower::ServiceExt;
use tpud_api::{HEADER_BYTES, v1};
use tpud_core::lease::{LeaseId, Process};

use super::{Cluster, MemberState};
use crate::{
    convert, outage,
    server::{self, Caller, LARGEST_PROGRAM_REQUEST_BYTES, LARGEST_REQUEST_BYTES, Route, Router, Via},
    wire::peer::{LocateRequest, peer_service_client::PeerServiceClient},
};

/// Calls wait out a change of leader. An inventory is served stale sooner than that.
const ELECTION_PATIENCE: Duration = Duration::from_secs(5);
const INVENTORY_PATIENCE: Duration = Duration::from_millis(500);
const MOST_REMEMBERED_HOSTS: usize = 1024;

pub struct LeaderLink {
    pub address: SocketAddr,
    /// The session's own.
    pub channel: Channel,
    pub session: u64,
    pub closed: CancellationToken,
}

#[derive(Clone)]
pub enum LeaderStatus {
    Leader(Arc<LeaderLink>),
    Searching,
    /// With what etcd said.
    NoQuorum(String),
}

/// The one field that every request of `ContextService` has.
#[derive(Message)]
struct NamesLease {
    #[prost(string, tag = "1")]
    lease_id: String,
}

pub struct ClientRouter {
    pub cluster: Arc<Cluster>,
    pub member: Arc<MemberState>,
    /// The daemon of each hosted lease that has been asked for lately.
    pub hosts: Mutex<HashMap<LeaseId, SocketAddr>>,
}

#[tonic::async_trait]
impl Router for ClientRouter {
    async fn route(&self, mut request: http::Request<Body>, own: &Routes) -> Result<http::Response<Body>, Status> {
        let caller = request.extensions().get::<Caller>().expect("the gate has named the caller").clone();
        let route = Route::of(&request);
        let first = match route {
            Route::Here | Route::Leader | Route::LeaderOrLastInventory => None,
            Route::HostOfLease if self.member.shared.check_may_compute(&caller).is_ok() => {
                peek(&mut request, LARGEST_PROGRAM_REQUEST_BYTES).await
            }
            _ => peek(&mut request, LARGEST_REQUEST_BYTES).await,
        };
        let answer_here = async |request| Ok(own.clone().oneshot(request).await.unwrap_or_else(|never| match never {}));
        match route {
            Route::Here => answer_here(request).await,
            Route::LeaderIf(is_for_leader) if !first.clone().is_some_and(is_for_leader) => answer_here(request).await,
            Route::Leader | Route::LeaderIf(_) => self.to_leader(request, &caller, None, ELECTION_PATIENCE).await,
            Route::LeaderWithJob => {
                let job = caller.job(&decoded(first)).await?;
                self.to_leader(request, &caller, job, ELECTION_PATIENCE).await
            }
            Route::LeaderOrKeptOutcome => match self.to_leader(request, &caller, None, ELECTION_PATIENCE).await {
                Err(outage) => self.keep_outcome(&caller, decoded(first)).await.ok_or(outage),
                answered => answered,
            },
            Route::LeaderOrLastInventory => {
                let answered = self.to_leader(request, &caller, None, INVENTORY_PATIENCE).await;
                answered.or_else(|outage| self.stale_inventory().ok_or(outage))
            }
            Route::HostOfLease => match self.host_of_lease(decoded(first)).await? {
                Some(host) => {
                    self.forward(request, &caller, self.via(0, None), host, self.member.shared.stop.clone()).await
                }
                None => answer_here(request).await,
            },
        }
    }
}

impl ClientRouter {
    async fn to_leader(
        &self,
        request: http::Request<Body>,
        caller: &Caller,
        job: Option<Process>,
        patience: Duration,
    ) -> Result<http::Response<Body>, Status> {
        let leader = self.leader(patience).await?;
        self.forward(request, caller, self.via(leader.session, job), leader.address, leader.closed.clone()).await
    }

    /// `None` unless this is the word of a rank that runs here, and it has been stored.
    async fn keep_outcome(&self, caller: &Caller, asked: v1::ReleaseRequest) -> Option<http::Response<Body>> {
        let MemberState { agent, memory, .. } = &*self.member;
        let id = convert::request::lease_id(&asked.lease_id).ok()?;
        let outcome = convert::request::job_report(&asked).ok()?;
        let held = agent.ask(|agent| agent.logic.held()).await;
        let lease = held.leases.iter().find(|lease| lease.id == id && !lease.ranks.is_empty() && asked.rank_only)?;
        caller.check_holds(lease, &asked.secret).ok()?;
        let key = lease.key();
        agent.tell(|agent| agent.logic.keep_outcome(key, outcome));
        memory.save(agent).await.ok()?;
        reply(&v1::ReleaseResponse {})
    }

    fn via(&self, session: u64, job: Option<Process>) -> Via {
        let shared = &self.member.shared;
        Via {
            host_id: shared.platform.topology.local_host_id,
            boot_id: shared.boot_id.clone(),
            session,
            job,
            forwarder: None,
        }
    }

    async fn leader(&self, patience: Duration) -> Result<Arc<LeaderLink>, Status> {
        let mut leader_status = self.member.leader_status.subscribe();
        let is_known = |leader_status: &LeaderStatus| match leader_status {
            LeaderStatus::Leader(link) => !link.closed.is_cancelled(),
            LeaderStatus::Searching => false,
            LeaderStatus::NoQuorum(_) => true,
        };
        let known =
            self.member.shared.stop.run_until_cancelled(timeout(patience, leader_status.wait_for(is_known))).await;
        match known.ok_or_else(outage::stopping)?.ok().and_then(Result::ok).as_deref() {
            Some(LeaderStatus::Leader(link)) => Ok(link.clone()),
            Some(LeaderStatus::NoQuorum(why)) => Err(outage::no_leader(why)),
            _ => Err(outage::no_leader("its leader cannot be reached from this host")),
        }
    }

    /// `None` if the call is for this daemon to answer.
    async fn host_of_lease(&self, NamesLease { lease_id }: NamesLease) -> Result<Option<SocketAddr>, Status> {
        let shared = &self.member.shared;
        if lease_id.is_empty() {
            return Ok(None);
        }
        let id = convert::request::lease_id(&lease_id)?;
        if shared.hosted.link(id).is_some() {
            return Ok(None);
        }
        if let Some(&address) = self.hosts.lock().get(&id) {
            return Ok(Some(address));
        }

        let mut leader = PeerServiceClient::new(self.leader(ELECTION_PATIENCE).await?.channel.clone());
        let located = leader
            .locate(LocateRequest { lease_id })
            .await
            .map_err(|status| if tpud_api::is_broken_connection(&status) { outage::interrupted() } else { status });
        let address: SocketAddr = located?.get_ref().address.parse().map_err(|_| Status::internal("a bad address"))?;
        let mut hosts = self.hosts.lock();
        if hosts.len() == MOST_REMEMBERED_HOSTS {
            hosts.clear();
        }
        hosts.insert(id, address);
        Ok(Some(address))
    }

    /// The call ends as an outage when `closed` is cancelled.
    async fn forward(
        &self,
        request: http::Request<Body>,
        caller: &Caller,
        via: Via,
        address: SocketAddr,
        closed: CancellationToken,
    ) -> Result<http::Response<Body>, Status> {
        let onward = http::Request::post(request.uri().path())
            .version(http::Version::HTTP_2)
            .header(http::header::CONTENT_TYPE, "application/grpc")
            .header(http::header::TE, "trailers")
            .header(Caller::HEADER, caller.to_header(via));
        let onward = onward.body(request.into_body()).map_err(|cause| Status::internal(cause.to_string()))?;
        let passage = self.member.lanes.enter(&self.cluster.keys, caller.into(), address)?;
        let Some(Ok(response)) = closed.run_until_cancelled(passage.channel().oneshot(onward)).await else {
            // A host that has restarted is at another port.
            self.hosts.lock().clear();
            return Err(outage::interrupted());
        };
        // An error comes with no body, and must be passed on as that.
        if response.headers().contains_key(Status::GRPC_STATUS) {
            return Ok(response.map(|_| Body::empty()));
        }
        Ok(response.map(|mut body| {
            Body::new(StreamBody::new(async_stream::stream! {
                let _open_while_the_call_is = passage;
                loop {
                    let frame = match closed.run_until_cancelled(body.frame()).await {
                        Some(Some(Ok(frame))) => frame,
                        _ => server::trailers(outage::interrupted()),
                    };
                    let is_last = frame.is_trailers();
                    yield Ok::<_, Infallible>(frame);
                    if is_last {
                        break;
                    }
                }
            }))
        }))
    }

    fn stale_inventory(&self) -> Option<http::Response<Body>> {
        let last = v1::GetInventoryResponse::decode(self.member.last_inventory.lock().clone()?).ok()?;
        reply(&v1::GetInventoryResponse { stale: true, ..last })
    }
}

fn reply(message: &impl Message) -> Option<http::Response<Body>> {
    let frames = [Frame::data(tpud_api::frame(message)), server::trailers(Status::ok(""))];
    let body = Body::new(StreamBody::new(stream::iter(frames.map(Ok::<_, Infallible>))));
    http::Response::builder().header(http::header::CONTENT_TYPE, "application/grpc").body(body).ok()
}

/// What is wrong with an unreadable one is for whoever reads it next to explain.
fn decoded<M: Message + Default>(first: Option<Bytes>) -> M {
    first.and_then(|first| M::decode(first).ok()).unwrap_or_default()
}

/// Where the first message ends, once its header has arrived.
fn end_of_message(read: &[u8]) -> Option<usize> {
    let [_is_compressed, length @ ..] = *read.first_chunk::<HEADER_BYTES>()?;
    Some(HEADER_BYTES + u32::from_be_bytes(length) as usize)
}

/// Reads a call's first message, and leaves it to be read again. It waits for none of more than `most` bytes.
async fn peek(request: &mut http::Request<Body>, most: usize) -> Option<Bytes> {
    let mut rest = std::mem::take(request.body_mut());
    let mut read = BytesMut::new();
    while end_of_message(&read).is_none_or(|end| read.len() < end && end <= HEADER_BYTES + most)
        && let Some(Ok(frame)) = rest.frame().await
    {
        read.extend_from_slice(frame.data_ref().map_or(&[], Bytes::as_ref));
    }
    let read = read.freeze();
    let message = end_of_message(&read).filter(|&end| end <= read.len()).map(|end| read.slice(HEADER_BYTES..end));
    *request.body_mut() =
        Body::new(StreamBody::new(stream::iter([Ok(Frame::data(read))]).chain(BodyStream::new(rest))));
    message
}
