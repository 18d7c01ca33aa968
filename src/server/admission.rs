//! Turns a caller's request for chips into an event for the state machine.

use std::{net::IpAddr, sync::Arc, time::Duration};

use tpud_api::{
    error::{Result, error, fail},
    secret, v1,
};
use tpud_core::{
    lease::{Demand, Event, Gang, Principal, Priority, Process, Rank, Request, Scope, Secret},
    text,
    text::LONGEST_NAME,
    topology::Host,
};

use super::{Caller, Shared};
use crate::{
    convert::request,
    credentials::{Digest, Role},
    host::users,
};

/// Everyone on loopback shares one name, so their request ids must be as hard to guess as a secret.
const SHORTEST_ANONYMOUS_REQUEST_ID: usize = 16;
const DEFAULT_BARRIER: Duration = Duration::from_secs(60);
const LONGEST_TIME_LIMIT: Duration = Duration::from_hours(24 * 365);

impl Shared {
    /// The host whose daemon the caller has asked.
    pub(super) fn host_of(&self, caller: &Caller) -> &Host {
        let topology = &self.platform.topology;
        caller.via().and_then(|via| topology.hosts().get(via.host_id)).unwrap_or(topology.local_host())
    }

    pub(super) fn bounded(&self, field: &str, given: Option<prost_types::Duration>) -> Result<Option<Duration>> {
        request::duration(field, given, self.limits.ttl.0)
    }

    /// The caller's host, and the caller as a rank of a gang, if it asks to be one.
    pub(super) fn rank(
        &self,
        caller: &Caller,
        asked: &v1::HoldRequest,
        job: Option<Process>,
    ) -> Result<Option<(usize, Rank)>> {
        if asked.gang.is_empty() {
            return Ok(None);
        }
        // Whoever joins a gang learns its secret.
        if caller.is_anonymous() {
            fail!(PERMISSION_DENIED, "a gang needs an identity; use the Unix socket, or TLS with credentials");
        }
        let job = job.ok_or_else(|| {
            error!(FAILED_PRECONDITION, "a gang is joined with local_job, by a process that its host's daemon can see")
        })?;
        let host = self.host_of(caller);
        let port =
            u16::try_from(asked.beacon_port).map_err(|_| error!(INVALID_ARGUMENT, "beacon_port is not a port"))?;
        // The address is the host's own, so that nobody can have the leader call elsewhere.
        let address = self.platform.host_address(host).trim_matches(['[', ']']).parse::<IpAddr>().ok();
        let rank = Rank {
            attempt: Digest::of(asked.request_id.as_bytes()).prefix(),
            boot_id: self.boot_of(caller),
            beacon: address.filter(|_| port != 0).map(|address| (address, port).into()),
            ..Rank::joining(job)
        };
        Ok(Some((self.platform.rank_of(host), rank)))
    }

    fn boot_of(&self, caller: &Caller) -> Option<Arc<str>> {
        caller.is_on_this_host().then(|| caller.via().map_or(&self.boot_id, |via| &via.boot_id).clone())
    }

    pub(super) async fn new_request(
        &self,
        caller: &Caller,
        asked: v1::HoldRequest,
        job: Option<Process>,
        scope: Scope,
        unattended: bool,
    ) -> Result<Event> {
        let demand = self.demand(caller, &asked)?;
        let wait = request::wait(asked.wait)?;
        let rank = self.rank(caller, &asked, job)?;
        check_texts(caller, &asked)?;
        let owner = owner(caller, asked.owner.trim())?;

        if self.guards_chips {
            // So that the chips can be opened to the owner before the grant is acknowledged.
            users::find_uid(&owner, self.platform.local_rank()).await;
        }

        let time_limit = request::duration("time_limit", asked.time_limit, LONGEST_TIME_LIMIT)?;
        if time_limit.is_some_and(|limit| limit.is_zero()) {
            fail!(INVALID_ARGUMENT, "the time limit is 0; leave it out for none");
        }
        let priority = match caller.role {
            Role::Admin => Priority { overall: asked.priority, own: 0 },
            _ => Priority { overall: 0, own: asked.priority },
        };
        let barrier = self.bounded("barrier", asked.barrier)?.unwrap_or(DEFAULT_BARRIER);
        let request = Arc::new(Request {
            caller: caller.principal.clone(),
            owner,
            // A rank is known again by its process.
            request_id: (!asked.request_id.is_empty() && rank.is_none()).then(|| Secret::new(&asked.request_id)),
            job: job.filter(|_| rank.is_none()),
            gang: rank.is_some().then(|| Gang {
                name: asked.gang.trim().into(),
                command: asked.command_digest.into(),
                launch: asked.launch.trim().into(),
                barrier,
                reports_success: true,
            }),
            name: asked.name,
            labels: asked.labels,
            demand,
            scope,
            hosted: asked.hosted,
            preemptible: asked.preemptible,
            supervised: asked.supervised && asked.local_job,
            unattended,
            time_limit,
            priority,
        });
        let secret = Secret::new(&secret::generate());
        Ok(match rank {
            Some((host, rank)) => Event::Join { request, wait, secret, host, rank },
            None => Event::Acquire { request, wait, secret, boot_id: self.boot_of(caller) },
        })
    }

    fn demand(&self, caller: &Caller, asked: &v1::HoldRequest) -> Result<Demand> {
        let platform = &self.platform;
        let here = self.host_of(caller);
        let demand = request::demand(platform, here, &asked.into())?;
        let per_host = platform.topology.chips_per_host();
        if asked.hosted && demand.chip_count() > per_host && platform.topology.hosts().len() > 1 {
            fail!(
                INVALID_ARGUMENT,
                "a hosted lease lies on one host; ask for at most {}",
                text::count(per_host, "chip")
            );
        }
        if asked.local_job && asked.hosted {
            fail!(INVALID_ARGUMENT, "a local_job opens its chips itself, so its lease cannot be hosted");
        }
        if (asked.local_job || asked.on_this_host) && !caller.is_on_this_host() {
            fail!(FAILED_PRECONDITION, "this daemon's chips are on another machine; run the job there");
        }
        let must_be_here = asked.on_this_host || (asked.local_job && asked.gang.is_empty());
        if must_be_here { request::on_host(platform, here, demand) } else { Ok(demand) }
    }
}

fn check_texts(caller: &Caller, asked: &v1::HoldRequest) -> Result<()> {
    for (field, given) in [
        ("name", &asked.name),
        ("owner", &asked.owner),
        ("request_id", &asked.request_id),
        ("gang", &asked.gang),
        ("launch", &asked.launch),
        ("command_digest", &asked.command_digest),
    ] {
        text::check(field, given, LONGEST_NAME)?;
    }
    request::check_labels(&asked.labels)?;
    let least = SHORTEST_ANONYMOUS_REQUEST_ID;
    if caller.is_anonymous() && (1..least).contains(&asked.request_id.chars().count()) {
        fail!(
            INVALID_ARGUMENT,
            "without credentials a request_id needs {least} characters, since whoever repeats it gets the secret"
        );
    }
    Ok(())
}

/// The caller, unless an admin has named someone else.
fn owner(caller: &Caller, named: &str) -> Result<Principal> {
    if named.is_empty() || named == caller.account().name() {
        return Ok(caller.account().clone());
    }
    caller.require(Role::Admin, "acquiring for someone else")?;
    Ok(Principal::new(named, None))
}
