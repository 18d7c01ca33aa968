//! `ContextService`: authorises each call, and relays it to the lease's driver process.

use std::{
    convert::Infallible,
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::stream::{self, Empty};
use itertools::Itertools;
use tonic::{Request, Status, Streaming, body::Body, server::NamedService};
use tpud_api::{
    HEADER_BYTES, array,
    error::{Result, error, fail},
    v1::{self, context_service_server::*},
};
use tpud_core::{
    lease::{Lease, Phase},
    text,
    text::LONGEST_NAME,
};

use super::{
    Caller, Shared,
    limits::{LARGEST_PROGRAM_REQUEST_BYTES, LARGEST_REQUEST_BYTES},
    prepared,
    route::{Route, Routing},
};
use crate::{convert::request, credentials::Role, driver::Link, server::Reply, wire::driver::call::Kind};

pub(super) const ROUTING: Routing = Routing { service: SERVICE_NAME, by_method: |_| Route::HostOfLease };

/// Reads a large request only from a caller who may run programs.
#[derive(Clone)]
pub struct Server {
    shared: Arc<Shared>,
    for_anyone: ContextServiceServer<Service>,
    for_programs: ContextServiceServer<Service>,
}

impl Server {
    pub fn new(shared: Arc<Shared>) -> Self {
        let taking = |bytes| ContextServiceServer::new(Service(shared.clone())).max_decoding_message_size(bytes);
        Self { for_anyone: taking(LARGEST_REQUEST_BYTES), for_programs: taking(LARGEST_PROGRAM_REQUEST_BYTES), shared }
    }
}

impl NamedService for Server {
    const NAME: &'static str = SERVICE_NAME;
}

impl tower::Service<http::Request<Body>> for Server {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = tonic::codegen::BoxFuture<Self::Response, Infallible>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let is_query =
            ["/ListResources", "/GetMemoryStats"].iter().any(|method| request.uri().path().ends_with(method));
        if !is_query && let Some(caller) = request.extensions().get() {
            return match self.shared.check_may_compute(caller) {
                Ok(()) => self.for_programs.call(request),
                Err(refusal) => Box::pin(std::future::ready(Ok(Status::from(refusal).into_http()))),
            };
        }
        self.for_anyone.call(request)
    }
}

impl Shared {
    pub fn check_may_compute(&self, caller: &Caller) -> Result<()> {
        if !self.platform.can_compute() {
            let able = self.registry.platforms.iter().filter(|it| it.can_compute()).map(|it| &it.name).join(" or ");
            let way = match able.as_str() {
                "" => "a PJRT library can, such as libtpu or, for the platform cpu, XLA's CPU plugin".to_owned(),
                able => format!("a daemon started with --platform {able} can"),
            };
            fail!(UNIMPLEMENTED, "the platform {} cannot run programs; {way}", self.platform.name);
        }
        caller.check_may_compute(&self.compute_users)?;
        match &self.hosted.confinement {
            Err(why) if caller.role < Role::Admin => {
                fail!(PERMISSION_DENIED, "only admins may run programs here, since they cannot be confined: {why}")
            }
            _ => Ok(()),
        }
    }
}

/// Refuses a lease that cannot have open devices.
pub fn check_hosted(lease: &Lease) -> Result<()> {
    let id = lease.id;
    if !lease.request.hosted {
        fail!(
            FAILED_PRECONDITION,
            "lease {id} is direct, so the daemon has not opened its chips; acquire with hosted set"
        );
    }
    if lease.phase != Phase::Active {
        fail!(FAILED_PRECONDITION, "lease {id} has not been granted yet");
    }
    Ok(())
}

pub(super) struct Service(pub Arc<Shared>);

impl Service {
    /// A driver process here vouches for its lease, so that a job computes on while its slice has no leader.
    fn link(&self, caller: &Caller, lease_id: &str, secret: &str) -> Result<(Arc<Lease>, Arc<Link>)> {
        let id = request::lease_id(lease_id)?;
        let Some((lease, link)) = self.0.hosted.link(id) else {
            if self.0.platform.members.is_none() {
                check_hosted(&*self.0.lease_held_by(caller, lease_id, secret)?)?;
            }
            fail!(Reason::LeaseEnded, "lease {id} has ended");
        };
        caller.check_holds(&lease, secret)?;
        Ok((lease, link))
    }

    /// Takes the secret out of the request, since the driver process has no use for it.
    pub(super) fn owners_link(&self, caller: &Caller, lease_id: &str, secret: &mut String) -> Result<Arc<Link>> {
        let (lease, link) = self.link(caller, lease_id, &std::mem::take(secret))?;
        if !lease.request.owner.is(&caller.principal) {
            fail!(PERMISSION_DENIED, "only {}, who owns lease {}, may compute on it", lease.request.owner, lease.id);
        }
        Ok(link)
    }
}

fn split<T>(request: Request<T>) -> Result<(Caller, T)> {
    Ok((Caller::of(&request, Role::User)?, request.into_inner()))
}

async fn relay<T: Default>(link: Arc<Link>, call: Kind) -> Reply<T> {
    Ok(prepared::unary(link.call(call).await?))
}

#[tonic::async_trait]
impl ContextService for Service {
    async fn list_resources(&self, request: Request<v1::ListResourcesRequest>) -> Reply<v1::ListResourcesResponse> {
        let (caller, asked) = split(request)?;
        relay(self.link(&caller, &asked.lease_id, &asked.secret)?.1, Kind::ListResources(Default::default())).await
    }

    async fn get_memory_stats(&self, request: Request<v1::GetMemoryStatsRequest>) -> Reply<v1::GetMemoryStatsResponse> {
        let (caller, asked) = split(request)?;
        let call = Kind::GetMemoryStats(v1::GetMemoryStatsRequest { ordinal: asked.ordinal, ..Default::default() });
        relay(self.link(&caller, &asked.lease_id, &asked.secret)?.1, call).await
    }

    async fn compile(&self, request: Request<v1::CompileRequest>) -> Reply<v1::CompileResponse> {
        let (caller, mut asked) = split(request)?;
        relay(self.owners_link(&caller, &asked.lease_id, &mut asked.secret)?, Kind::Compile(asked)).await
    }

    async fn put_buffer(&self, request: Request<Streaming<v1::PutBufferRequest>>) -> Reply<v1::PutBufferResponse> {
        let (caller, mut pieces) = split(request)?;
        let mut first = pieces.message().await?.ok_or_else(|| error!(INVALID_ARGUMENT, "the stream is empty"))?;
        let link = self.owners_link(&caller, &first.lease_id, &mut first.secret)?;
        let (array, size) = array::required(first.r#type.as_ref()).map(|(array, size)| (array.clone(), size))?;
        let mut piece = std::mem::take(&mut first.data);
        let mut exchange = link.begin(Kind::PutBuffer(first)).await?;
        exchange.receive().await?;

        // The piece that completes the array is held back, so that a stream that proves too long makes no buffer.
        let mut received = 0;
        loop {
            received += piece.len();
            if received >= size {
                break;
            }
            exchange.send_bytes(&piece).await?;
            let short =
                || error!(INVALID_ARGUMENT, "{array} takes {size} bytes, but the stream ended after {received}");
            piece = pieces.message().await?.ok_or_else(short)?.data;
        }
        while received == size
            && let Some(more) = pieces.message().await?
        {
            received += more.data.len();
        }
        if received > size {
            fail!(INVALID_ARGUMENT, "{array} takes {size} bytes, but the stream has more");
        }
        exchange.send_bytes(&piece).await?;
        Ok(prepared::unary(exchange.finish().await?))
    }

    async fn execute(&self, request: Request<v1::ExecuteRequest>) -> Reply<v1::ExecuteResponse> {
        let (caller, mut asked) = split(request)?;
        text::check("request_id", &asked.request_id, LONGEST_NAME)?;
        relay(self.owners_link(&caller, &asked.lease_id, &mut asked.secret)?, Kind::Execute(asked)).await
    }

    type GetBufferStream = Empty<Result<v1::GetBufferResponse, Status>>;

    async fn get_buffer(&self, request: Request<v1::GetBufferRequest>) -> Reply<Self::GetBufferStream> {
        let (caller, mut asked) = split(request)?;
        let link = self.owners_link(&caller, &asked.lease_id, &mut asked.secret)?;
        let mut exchange = link.begin(Kind::GetBuffer(asked)).await?;
        let mut frame = exchange.receive().await?;
        let frames = async_stream::try_stream! {
            while frame.len() > HEADER_BYTES {
                yield frame;
                frame = exchange.receive().await?;
            }
            exchange.done();
            Err(Status::ok(""))?;
        };
        Ok(prepared::streaming(stream::empty(), frames))
    }

    async fn delete_resources(
        &self,
        request: Request<v1::DeleteResourcesRequest>,
    ) -> Reply<v1::DeleteResourcesResponse> {
        let (caller, mut asked) = split(request)?;
        relay(self.owners_link(&caller, &asked.lease_id, &mut asked.secret)?, Kind::DeleteResources(asked)).await
    }
}
