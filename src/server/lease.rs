//! `LeaseService`.

use std::{sync::Arc, time::Duration};

use prost::Message;
use tonic::{Request, Response, Status, codegen::BoxStream};

use super::{Caller, Shared};
use crate::{
    api::{
        Reply, lease as view,
        request::{self, LONGEST_NAME, LONGEST_REASON},
        v1::{self, lease_service_server::LeaseService},
    },
    coordinator::Standing,
    credentials::Role,
    error::{Result, error, fail},
    host::{environment::Split, process},
    lease::{self, Event, Lease, Phase, Process, Scope, Secret},
    secret, text,
};

const DEFAULT_TTL: Duration = Duration::from_secs(60);
/// Everyone on loopback shares one name, so their request ids must be as hard to guess as a secret.
const SHORTEST_ANONYMOUS_REQUEST_ID: usize = 16;
/// Clients refuse more than 4 MiB by default.
const LARGEST_PAGE_BYTES: usize = 3 << 20;

pub struct Service(pub Arc<Shared>);

impl Shared {
    /// A live lease that the caller may act on.
    pub(super) fn held_lease<T>(&self, request: &Request<T>, id: &str, secret: &str) -> Result<Arc<Lease>> {
        self.lease_held_by(&Caller::of(request, Role::User)?, id, secret)
    }

    pub(super) fn lease_held_by(&self, caller: &Caller, id: &str, secret: &str) -> Result<Arc<Lease>> {
        let lease = self.coordinator.snapshot().live_lease(request::lease_id(id)?)?.clone();
        caller.check_holds(&lease, secret)?;
        Ok(lease)
    }

    fn bounded(&self, field: &str, given: Option<prost_types::Duration>) -> Result<Option<Duration>> {
        request::duration(field, given, self.limits.ttl.0)
    }
}

fn split(per_chip: bool) -> Split {
    if per_chip { Split::ByChip } else { Split::ByHost }
}

impl Service {
    fn new_request(&self, caller: Caller, asked: v1::HoldRequest, scope: Scope) -> Result<Event> {
        let platform = &self.0.platform;
        let (mut demand, wait) = (request::demand(platform, &(&asked).into())?, request::wait(asked.wait)?);
        if asked.local_job {
            if asked.hosted {
                fail!(INVALID_ARGUMENT, "a local_job opens its chips itself, so its lease cannot be hosted");
            }
            if !caller.is_on_this_host {
                fail!(FAILED_PRECONDITION, "this daemon's chips are on another machine; run the job there");
            }
            demand = request::on_local_host(platform, demand)?;
        }
        text::check("name", &asked.name, LONGEST_NAME)?;
        text::check("owner", &asked.owner, LONGEST_NAME)?;
        text::check("request_id", &asked.request_id, LONGEST_NAME)?;
        request::check_labels(&asked.labels)?;
        if caller.is_anonymous() && (1..SHORTEST_ANONYMOUS_REQUEST_ID).contains(&asked.request_id.chars().count()) {
            let least = SHORTEST_ANONYMOUS_REQUEST_ID;
            fail!(
                INVALID_ARGUMENT,
                "without credentials a request_id needs {least} characters, since whoever repeats it gets the secret"
            );
        }
        let owner = match asked.owner.trim() {
            owner if owner.is_empty() || *owner == *caller.name => caller.name.clone(),
            owner => caller.require(Role::Admin, "acquiring for someone else").map(|()| owner.into())?,
        };
        let per_host = platform.topology.chips_per_host();
        if asked.hosted && demand.chip_count() > per_host && platform.topology.hosts().len() > 1 {
            fail!(
                INVALID_ARGUMENT,
                "a hosted lease lies on one host; ask for at most {}",
                text::count(per_host, "chip")
            );
        }
        let claimed = asked.process.map(|v1::Process { pid, start_ticks }| Process { pid, start_ticks });
        let job = match caller.pid.filter(|_| asked.local_job) {
            Some(pid) => process::identify(pid),
            None => claimed.filter(|claimed| asked.local_job && process::identify(claimed.pid) == Some(*claimed)),
        };
        let request = lease::Request {
            caller: caller.name,
            owner,
            request_id: (!asked.request_id.is_empty()).then(|| Secret::new(&asked.request_id)),
            name: asked.name,
            labels: asked.labels,
            demand,
            scope,
            hosted: asked.hosted,
            preemptible: asked.preemptible,
            job,
        };
        let boot_id = caller.is_on_this_host.then(|| self.0.boot_id.clone());
        Ok(Event::Acquire { request: Arc::new(request), wait, secret: Secret::new(&secret::generate()), boot_id })
    }
}

#[tonic::async_trait]
impl LeaseService for Service {
    async fn acquire(&self, request: Request<v1::AcquireRequest>) -> Reply<v1::AcquireResponse> {
        let (caller, asked) = (Caller::of(&request, Role::User)?, request.into_inner());
        let ttl = self.0.bounded("ttl", asked.ttl)?.unwrap_or(DEFAULT_TTL.min(self.0.limits.ttl.0));
        if ttl.is_zero() {
            fail!(INVALID_ARGUMENT, "ttl is 0; leave it out for {}", text::span(DEFAULT_TTL));
        }
        let (coordinator, split) = (&self.0.coordinator, split(asked.per_chip));
        let mut follower = coordinator.follow(self.new_request(caller, asked.into(), Scope::Renewed { ttl })?).await?;
        let lease = follower.granted().await?;
        follower.finish();
        let view = view::held(&self.0.platform, &lease, split, 0, coordinator.time());
        Ok(Response::new(v1::AcquireResponse { secret: lease.secret.reveal().to_owned(), lease: Some(view) }))
    }

    type HoldStream = BoxStream<v1::HoldResponse>;

    async fn hold(&self, request: Request<v1::HoldRequest>) -> Reply<Self::HoldStream> {
        let asked = request.get_ref();
        let split = split(asked.per_chip);
        let event = if asked.lease_id.is_empty() {
            if asked.linger.is_some() && asked.ttl.is_some() {
                fail!(INVALID_ARGUMENT, "for Hold, ttl is another name for linger; give just one");
            }
            let linger = self.0.bounded("linger", asked.linger.or(asked.ttl))?.unwrap_or_default();
            self.new_request(Caller::of(&request, Role::User)?, request.into_inner(), Scope::Stream { linger })?
        } else {
            Event::Attach {
                id: self.0.held_lease(&request, &asked.lease_id, &asked.secret)?.id,
                wait: request::wait(asked.wait)?,
            }
        };
        let (mut follower, shared) = (self.0.coordinator.follow(event).await?, self.0.clone());
        Ok(Response::new(Box::pin(async_stream::try_stream! {
            loop {
                let Standing { lease, queue_position, ending } = follower.next().await?;
                let view = match &ending {
                    None => view::held(&shared.platform, &lease, split, queue_position, shared.coordinator.time()),
                    Some(ending) if lease.phase == Phase::Active => view::ended(&shared.platform, &lease, ending),
                    Some(ending) => Err(Status::from(view::refusal(ending)))?,
                };
                yield v1::HoldResponse { secret: lease.secret.reveal().to_owned(), lease: Some(view) };
                if ending.is_some() {
                    break;
                }
            }
        })))
    }

    async fn renew(&self, request: Request<v1::RenewRequest>) -> Reply<v1::RenewResponse> {
        let id = self.0.held_lease(&request, &request.get_ref().lease_id, &request.get_ref().secret)?.id;
        let lease = self.0.coordinator.request(Event::Renew(id)).await?.lease;
        let (lease, now) = (lease.ok_or_else(|| error!(NOT_FOUND, "lease {id} has ended"))?, self.0.coordinator.time());
        Ok(Response::new(v1::RenewResponse {
            expires_in: view::remaining(lease.expires, now),
            notice: view::notice(&lease, now),
        }))
    }

    async fn release(&self, request: Request<v1::ReleaseRequest>) -> Reply<v1::ReleaseResponse> {
        let id = self.0.held_lease(&request, &request.get_ref().lease_id, &request.get_ref().secret)?.id;
        self.0.coordinator.release(id, request.get_ref().job_ended).await?;
        Ok(Response::new(v1::ReleaseResponse {}))
    }

    async fn get_lease(&self, request: Request<v1::GetLeaseRequest>) -> Reply<v1::GetLeaseResponse> {
        let (caller, asked) = (Caller::of(&request, Role::Reader)?, request.get_ref());
        let machine = self.0.coordinator.snapshot();
        let lease = machine.lease(request::lease_id(&asked.lease_id)?)?;
        let (platform, position, now) = (&self.0.platform, machine.queue_position(lease), self.0.coordinator.time());
        let view = match caller.check_holds(lease, &asked.secret) {
            Ok(()) => view::held(platform, lease, Split::ByHost, position, now),
            Err(_) if asked.secret.is_empty() => view::listed(platform, lease, position, now),
            Err(refusal) => return Err(refusal.into()),
        };
        Ok(Response::new(v1::GetLeaseResponse { lease: Some(view) }))
    }

    async fn list_leases(&self, request: Request<v1::ListLeasesRequest>) -> Reply<v1::ListLeasesResponse> {
        let asked = request.get_ref();
        let after = match asked.page_token.as_str() {
            "" => 0,
            token => {
                token.parse().map_err(|_| error!(INVALID_ARGUMENT, "page_token is not one that this daemon gave"))?
            }
        };
        let page_size =
            usize::try_from(asked.page_size).map_err(|_| error!(INVALID_ARGUMENT, "page_size is negative"))?;
        let is_wanted = |request: &lease::Request| {
            (asked.owner.is_empty() || *request.owner == *asked.owner.trim())
                && asked.labels.iter().all(|(key, value)| request.labels.get(key) == Some(value))
        };

        let (machine, now) = (self.0.coordinator.snapshot(), self.0.coordinator.time());
        let mut position = machine.waiters().take_while(|waiter| waiter.id <= after).count();
        let (mut page, mut bytes) = (v1::ListLeasesResponse::default(), 0);
        for lease in machine.leases_after(after) {
            position += usize::from(lease.is_waiting());
            if !is_wanted(&lease.request) {
                continue;
            }
            if let Some(last) =
                page.leases.last().filter(|_| page.leases.len() == page_size || bytes > LARGEST_PAGE_BYTES)
            {
                page.next_page_token = last.id.clone();
                break;
            }
            let view = view::listed(&self.0.platform, lease, if lease.is_waiting() { position } else { 0 }, now);
            bytes += view.encoded_len();
            page.leases.push(view);
        }
        Ok(Response::new(page))
    }

    async fn revoke(&self, request: Request<v1::RevokeRequest>) -> Reply<v1::RevokeResponse> {
        let (caller, asked) = (Caller::of(&request, Role::Admin)?, request.get_ref());
        text::check("reason", &asked.reason, LONGEST_REASON)?;
        let message = match asked.reason.trim() {
            "" => format!("revoked by {}", caller.name),
            reason => format!("revoked by {}: {reason}", caller.name),
        };
        let (id, grace) = (request::lease_id(&asked.lease_id)?, self.0.bounded("grace", asked.grace)?);
        let lease = self.0.coordinator.request(Event::Revoke { id, message: message.into(), grace }).await?.lease;
        let notice = lease.and_then(|lease| view::notice(&lease, self.0.coordinator.time()));
        Ok(Response::new(v1::RevokeResponse { notice }))
    }
}
