//! `LeaseService`.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_util::StreamExt;
use itertools::Itertools;
use prost::Message;
use tonic::{Request, Response, codegen::BoxStream};
use tpud_api::{
    error::{Result, error, fail},
    v1::{self, lease_service_server::LeaseService},
};
use tpud_core::{
    lease::{Event, Lease, LeaseId, Phase, Process, Scope},
    text,
    topology::Host,
};

use super::{
    Caller, Shared,
    lease_watch::is_wanted,
    route::{Route, Routing},
};
use crate::{
    convert::{
        inventory::Inventory,
        lease as view,
        request::{self, LONGEST_REASON},
    },
    coordinator::LeaseUpdate,
    credentials::Role,
    host::environment::Split,
    server::Reply,
};

const DEFAULT_TTL: Duration = Duration::from_secs(60);
/// How long a job that is being killed has to close its chips, before they are named as still open.
const KILL_PATIENCE: Duration = Duration::from_secs(3);
/// Clients refuse more than 4 MiB by default.
const LARGEST_PAGE_BYTES: usize = 3 << 20;

/// Every rank of a gang is sent its members, so that must not grow with the square of its size.
const MOST_MEMBERS_SHOWN: usize = 64;

pub(super) const ROUTING: Routing = Routing {
    service: v1::lease_service_server::SERVICE_NAME,
    by_method: |method| match method {
        "Hold" => Route::LeaderWithJob,
        "Release" => Route::LeaderOrKeptOutcome,
        _ => Route::Leader,
    },
};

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

    fn ttl(&self, given: Option<prost_types::Duration>) -> Result<Option<Duration>> {
        match self.bounded("ttl", given)? {
            Some(ttl) if ttl.is_zero() => {
                fail!(INVALID_ARGUMENT, "ttl is 0; give a longer one, or leave it out")
            }
            ttl => Ok(ttl),
        }
    }

    /// `only` is the host of a gang's rank or of a guest, which is shown its own part.
    fn hold_response(&self, update: &LeaseUpdate, split: Split, only: Option<&Host>) -> Result<v1::HoldResponse> {
        let (LeaseUpdate { lease, queue_position, ending }, platform) = (update, &self.platform);
        // Not before the grant: if the gang fails to start, no host may take that for success.
        if only.is_some_and(|host| lease.fence > 0 && !lease.has_chip_among(&host.slots)) {
            let hosts = lease.chips.iter().map(|&slot| platform.topology.chip_in(slot).host_id as i64);
            let hosts = text::ranges(hosts.sorted_unstable().dedup());
            fail!(Reason::HostNotNeeded, "the gang runs elsewhere (host {hosts}), so this one is not needed");
        }
        let mut view = match ending {
            None => view::held(
                platform,
                &self.coordinator.snapshot(),
                lease,
                split,
                *queue_position,
                self.coordinator.time(),
            ),
            Some(ending) if lease.phase == Phase::Active => view::ended(platform, lease, ending),
            Some(ending) => return Err(view::refusal(ending)),
        };
        if let Some(host) = only {
            view.chips.retain(|chip| chip.host_id() as usize == host.id);
            view.ranks.retain(|rank| rank.host_id() as usize == host.id);
            let is_shown = |it: &v1::GangMember| it.rank.is_some_and(|rank| (rank as usize) < MOST_MEMBERS_SHOWN);
            view.members.retain(|member| is_shown(member) || member.host_id() as usize == host.id);
        }
        Ok(v1::HoldResponse { secret: lease.secret.reveal().to_owned(), lease: Some(view) })
    }
}

fn split(per_chip: bool) -> Split {
    if per_chip { Split::PerChip } else { Split::LeftToLauncher }
}

#[tonic::async_trait]
impl LeaseService for Service {
    async fn acquire(&self, request: Request<v1::AcquireRequest>) -> Reply<v1::AcquireResponse> {
        let (caller, asked) = (Caller::of(&request, Role::User)?, request.into_inner());
        let scope = if asked.until_released {
            caller.require(Role::Admin, "until_released")?;
            if asked.ttl.is_some() || asked.time_limit.is_some() {
                fail!(INVALID_ARGUMENT, "a lease that lasts until it is released has no ttl or time_limit");
            }
            Scope::UntilReleased
        } else {
            Scope::Renewed { ttl: self.0.ttl(asked.ttl)?.unwrap_or(DEFAULT_TTL.min(self.0.limits.ttl.0)) }
        };
        if asked.unattended && !asked.until_released {
            fail!(INVALID_ARGUMENT, "unattended goes with until_released");
        }
        let (coordinator, split, unattended) = (&self.0.coordinator, split(asked.per_chip), asked.unattended);
        let event = self.0.new_request(&caller, asked.into(), None, scope, unattended).await?;
        let mut follower = coordinator.follow(event, caller.forwarder()).await?;
        let lease = follower.until(|lease| lease.phase == Phase::Active || (unattended && lease.is_waiting())).await?;
        follower.finish();
        let machine = coordinator.snapshot();
        let view =
            view::held(&self.0.platform, &machine, &lease, split, machine.queue_position(&lease), coordinator.time());
        Ok(Response::new(v1::AcquireResponse { secret: lease.secret.reveal().to_owned(), lease: Some(view) }))
    }

    type HoldStream = BoxStream<v1::HoldResponse>;

    async fn hold(&self, request: Request<v1::HoldRequest>) -> Reply<Self::HoldStream> {
        let (caller, asked) = (Caller::of(&request, Role::User)?, request.into_inner());
        let job = caller.job(&asked).await?;
        if asked.guest {
            return self.hold_as_guest(caller, asked, job).await;
        }
        let (split, rank) = (split(asked.per_chip), self.0.rank(&caller, &asked, job)?);
        let is_rank = rank.is_some();
        let event = if asked.lease_id.is_empty() {
            if asked.linger.is_some() && asked.ttl.is_some() {
                fail!(INVALID_ARGUMENT, "for Hold, ttl is another name for linger; give just one");
            }
            let linger = self.0.bounded("linger", asked.linger.or(asked.ttl))?.unwrap_or_default();
            let (scope, unattended) = (Scope::Stream { linger }, false);
            self.0.new_request(&caller, asked, job, scope, unattended).await?
        } else {
            let (machine, id) = (self.0.coordinator.snapshot(), request::lease_id(&asked.lease_id)?);
            caller.check_holds(machine.past_gang(id).map_or_else(|| machine.live_lease(id), Ok)?, &asked.secret)?;
            Event::Attach { id, wait: request::wait(asked.wait)?, rank }
        };
        let (mut follower, shared) = (self.0.coordinator.follow(event, caller.forwarder()).await?, self.0.clone());
        Ok(Response::new(Box::pin(async_stream::try_stream! {
            let mut last_wait = None;
            loop {
                let update = follower.next().await?;
                // Until that is over the lease may not be stored, and its id could go to another.
                if update.lease.phase == Phase::Confirming && update.ending.is_none() {
                    continue;
                }
                let response = shared.hold_response(&update, split, is_rank.then(|| shared.host_of(&caller)))?;
                let waiting = response.lease.as_ref().filter(|lease| lease.queue_position > 0);
                let wait = waiting.map(|lease| (lease.queue_position, lease.obstacle.clone(), lease.expected_wait.is_some()));
                if wait.is_none() || wait != last_wait {
                    last_wait = wait;
                    yield response;
                }
                if update.ending.is_some() {
                    break;
                }
            }
        })))
    }

    async fn renew(&self, request: Request<v1::RenewRequest>) -> Reply<v1::RenewResponse> {
        let id = self.0.held_lease(&request, &request.get_ref().lease_id, &request.get_ref().secret)?.id;
        let renewal = self.0.ttl(request.get_ref().ttl)?.map_or(Event::Renew(id), |ttl| Event::SetTtl { id, ttl });
        let lease = self.0.coordinator.request(renewal).await?.lease;
        let (lease, now) =
            (lease.ok_or_else(|| error!(Reason::LeaseEnded, "lease {id} has ended"))?, self.0.coordinator.time());
        Ok(Response::new(v1::RenewResponse {
            expires_in: view::remaining(lease.volatile.expires, now),
            notice: view::notice(&lease, now),
        }))
    }

    async fn release(&self, request: Request<v1::ReleaseRequest>) -> Reply<v1::ReleaseResponse> {
        let (caller, asked) = (Caller::of(&request, Role::User)?, request.get_ref());
        let report = request::job_report(asked)?;
        let (machine, id) = (self.0.coordinator.snapshot(), request::lease_id(&asked.lease_id)?);
        let lease = machine.lease(id)?;
        let is_a_schedulers = lease.request.scope == Scope::UntilReleased && !asked.guest_only;
        if !asked.job_ended && !is_a_schedulers && !asked.cancel {
            machine.live_lease(id)?;
        }
        caller.check_holds(lease, &asked.secret)?;
        // Its owner could otherwise free the chips under a job that the scheduler still counts on them for.
        if is_a_schedulers && asked.secret.trim().is_empty() {
            caller.require(Role::Admin, "ending a scheduler's lease without its secret")?;
        }
        let host = self.0.platform.rank_of(self.0.host_of(&caller));
        let release = if asked.guest_only && !asked.job_ended {
            return Ok(Response::new(v1::ReleaseResponse {}));
        } else if asked.guest_only {
            Event::GuestLeft { id, host, exit_status: asked.exit_status }
        } else if asked.cancel {
            Event::Cancel { id, by: caller.account().clone() }
        } else if asked.rank_only && lease.request.gang.is_some() {
            Event::RankEnded { id, host, report }
        } else {
            let by = Some(caller.account().clone()).filter(|by| !by.is(&lease.request.owner));
            Event::Release { id, by, report }
        };
        self.0.coordinator.release(release).await?;
        Ok(Response::new(v1::ReleaseResponse {}))
    }

    async fn get_lease(&self, request: Request<v1::GetLeaseRequest>) -> Reply<v1::GetLeaseResponse> {
        let (caller, asked) = (Caller::of(&request, Role::Reader)?, request.get_ref());
        let machine = self.0.coordinator.snapshot();
        let lease = machine.lease(request::lease_id(&asked.lease_id)?)?;
        let (platform, position, now) = (&self.0.platform, machine.queue_position(lease), self.0.coordinator.time());
        let view = match caller.check_holds(lease, &asked.secret) {
            Ok(()) if asked.whole_slice && lease.phase == Phase::Active => {
                view::in_whole_slice(platform, &machine, lease, now)?
            }
            Ok(()) => view::held(platform, &machine, lease, split(asked.per_chip), position, now),
            Err(_) if asked.secret.is_empty() => view::listed(platform, &machine, lease, position, now),
            Err(refusal) => return Err(refusal.into()),
        };
        Ok(Response::new(v1::GetLeaseResponse { lease: Some(view) }))
    }

    async fn list_leases(&self, request: Request<v1::ListLeasesRequest>) -> Reply<v1::ListLeasesResponse> {
        let (caller, asked) = (Caller::of(&request, Role::Reader)?, request.get_ref());
        let (after, page_size) = (request::page_token(&asked.page_token)?, request::page_size(asked.page_size)?);
        let (machine, now) = (self.0.coordinator.snapshot(), self.0.coordinator.time());
        // The queue is gone through only as far as this page needs.
        let (mut queue, mut positions) = (machine.waiters().zip(1..), HashMap::new());
        let (mut page, mut bytes) = (v1::ListLeasesResponse::default(), 0);
        for lease in machine.leases_after(after.unwrap_or(0)) {
            if !is_wanted(lease, &asked.owner, &asked.labels)
                || (asked.mine && !caller.account().is(&lease.request.owner))
            {
                continue;
            }
            if let Some(last) =
                page.leases.last().filter(|_| page.leases.len() == page_size || bytes > LARGEST_PAGE_BYTES)
            {
                page.next_page_token = last.id.clone();
                break;
            }
            while lease.is_waiting()
                && !positions.contains_key(&lease.id)
                && let Some((waiter, position)) = queue.next()
            {
                positions.insert(waiter.id, position);
            }
            let view =
                view::listed(&self.0.platform, &machine, lease, positions.get(&lease.id).copied().unwrap_or(0), now);
            bytes += view.encoded_len();
            page.leases.push(view);
        }
        Ok(Response::new(page))
    }

    async fn revoke(&self, request: Request<v1::RevokeRequest>) -> Reply<v1::RevokeResponse> {
        let (caller, asked) = (Caller::of(&request, Role::Admin)?, request.get_ref());
        text::check("reason", &asked.reason, LONGEST_REASON)?;
        let (by, how) = (&caller.principal, if asked.force { ", by force" } else { "" });
        let message = match asked.reason.trim() {
            "" => format!("revoked by {by}{how}").into(),
            reason => format!("revoked by {by}{how}: {reason}").into(),
        };
        let (id, grace) = (request::lease_id(&asked.lease_id)?, self.0.bounded("grace", asked.grace)?);
        if asked.force {
            if grace.is_some_and(|grace| !grace.is_zero()) {
                fail!(INVALID_ARGUMENT, "force ends a lease at once, so it takes no grace");
            }
            return self.revoke_by_force(id, message).await;
        }
        let lease = self.0.coordinator.request(Event::Revoke { id, message, grace }).await?.lease;
        let notice = lease.and_then(|lease| view::notice(&lease, self.0.coordinator.time()));
        Ok(Response::new(v1::RevokeResponse { notice, draining: self.draining_chips(id) }))
    }

    type WatchLeasesStream = BoxStream<v1::WatchLeasesResponse>;

    async fn watch_leases(&self, request: Request<v1::WatchLeasesRequest>) -> Reply<Self::WatchLeasesStream> {
        Ok(Response::new(self.0.clone().watch_leases(request.into_inner()).boxed()))
    }

    async fn list_history(&self, request: Request<v1::ListHistoryRequest>) -> Reply<v1::ListHistoryResponse> {
        let (caller, mut asked) = (Caller::of(&request, Role::Reader)?, request.into_inner());
        if asked.mine {
            asked.owner = caller.account().to_string();
        }
        self.0.list_history(asked).await.map(Response::new)
    }

    async fn get_usage(&self, request: Request<v1::GetUsageRequest>) -> Reply<v1::GetUsageResponse> {
        self.0.get_usage(request.into_inner()).await.map(Response::new)
    }
}

impl Service {
    async fn hold_as_guest(
        &self,
        caller: Caller,
        asked: v1::HoldRequest,
        job: Option<Process>,
    ) -> Reply<BoxStream<v1::HoldResponse>> {
        let shared = self.0.clone();
        let lease = shared.lease_held_by(&caller, &asked.lease_id, &asked.secret)?;
        let job =
            job.ok_or_else(|| error!(FAILED_PRECONDITION, "a guest is a local_job that its host's daemon can see"))?;
        let (id, host) = (lease.id, shared.platform.rank_of(shared.host_of(&caller)));
        shared.coordinator.request(Event::GuestCame { id, host, job }).await?;
        let respond = move |update: LeaseUpdate| {
            let response = shared.hold_response(&update, split(asked.per_chip), Some(shared.host_of(&caller)))?;
            // The secret is its keeper's to give.
            Ok(v1::HoldResponse { secret: asked.secret.clone(), ..response })
        };
        Ok(Response::new(self.0.clone().follow_as_guest(lease).map(move |update| respond(update?)).boxed()))
    }

    async fn revoke_by_force(&self, id: LeaseId, message: Arc<str>) -> Reply<v1::RevokeResponse> {
        let coordinator = &self.0.coordinator;
        coordinator.request(Event::RevokeByForce { id, message: message.clone() }).await?;
        tracing::info!(lease = id, why = &*message, "chips taken back");
        coordinator.until(KILL_PATIENCE, |machine| machine.lease(id).is_err()).await;
        Ok(Response::new(v1::RevokeResponse { notice: None, draining: self.draining_chips(id) }))
    }

    fn draining_chips(&self, id: LeaseId) -> Vec<v1::ChipStatus> {
        let machine = self.0.coordinator.snapshot();
        let Some(lease) = machine.lease(id).ok().filter(|lease| lease.ending().is_some()) else { return Vec::new() };
        Inventory::new(&self.0.platform.topology, &machine).blockers(&lease.chips)
    }
}
