//! The state machine's records, to and from the stored format of `proto/tpud/store/v1`.

use std::{sync::Arc, time::Duration};

use itertools::Itertools;
use prost::Message;
use tpud_api::v1;
use tpud_core::{
    lease::{
        Account, Cause, Counters, Demand, Ending, Gang, Lease, LeaseId, Phase, Place, Principal, Priority, Process,
        Rank, RankState, Record, Request, Revocation, Scope, Secret, Share, Size, UnixUser, Volatile,
    },
    topology::{Shape, Slot},
};

use self::stored::{lease::Scope as StoredScope, record::Kind};
use crate::{
    convert::{
        self,
        time::{nanos, time_of, unix_nanos},
    },
    platform::Platform,
};

#[allow(clippy::all, unused_qualifications)]
pub(super) mod stored {
    tonic::include_proto!("tpud.store.v1");
}

pub enum Decoded {
    Record(Record),
    /// Made for other hardware. `binding` if a job may still be running under it.
    Misfit {
        id: LeaseId,
        hardware: String,
        binding: bool,
    },
    /// A cordon on a chip that is not here. It stays stored, in case that hardware comes back.
    Dormant,
}

pub struct RecordCodec {
    platform: Arc<Platform>,
    pub hardware: String,
}

fn encode_process(Process { pid, start_ticks }: Process) -> stored::Process {
    stored::Process { pid, start_ticks }
}

fn decode_process(stored::Process { pid, start_ticks }: stored::Process) -> Process {
    Process { pid, start_ticks }
}

fn encode_rank(rank: &Rank) -> stored::Rank {
    stored::Rank {
        job: Some(encode_process(rank.job)),
        attempt: rank.attempt,
        boot_id: rank.boot_id.as_deref().unwrap_or_default().to_owned(),
        beacon: rank.beacon.map(|address| address.to_string()).unwrap_or_default(),
        state: convert::gang::rank_state(rank.state).into(),
        exit_status: rank.exit_status,
        is_gone: rank.is_gone,
    }
}

fn decode_rank(rank: &stored::Rank) -> Option<Rank> {
    Some(Rank {
        job: decode_process(rank.job?),
        attempt: rank.attempt,
        boot_id: (!rank.boot_id.is_empty()).then(|| rank.boot_id.as_str().into()),
        beacon: rank.beacon.parse().ok(),
        state: convert::gang::state_of_rank(v1::RankState::try_from(rank.state).ok()?)?,
        exit_status: rank.exit_status,
        is_gone: rank.is_gone,
    })
}

pub(super) fn encode_ending(ending: &Ending) -> stored::Ending {
    let known_to_all = match ending.cause {
        Cause::JobFailed | Cause::Cancelled => Cause::Released,
        Cause::HostLost => Cause::RankFailed,
        Cause::TimeLimit | Cause::Idle | Cause::SpotPreempted => Cause::Revoked,
        cause => cause,
    };
    stored::Ending {
        cause: convert::lease::end_cause(known_to_all).into(),
        finer_cause: convert::lease::end_cause(ending.cause).into(),
        message: ending.message.to_string(),
        exit_status: ending.exit_status,
        forced: ending.forced,
    }
}

pub(super) fn decode_ending(ending: stored::Ending) -> Option<Ending> {
    let finer = v1::EndCause::try_from(ending.finer_cause).ok().filter(|&cause| cause != v1::EndCause::Unspecified);
    let cause = convert::lease::cause(finer.or(v1::EndCause::try_from(ending.cause).ok())?);
    Some(Ending { exit_status: ending.exit_status, forced: ending.forced, ..Ending::new(cause, ending.message) })
}

fn decode_revocation(stored::Revocation { message, grace_nanos, cause }: stored::Revocation) -> Revocation {
    let cause = v1::EndCause::try_from(cause).ok().filter(|&cause| cause != v1::EndCause::Unspecified);
    let cause = cause.map_or(Cause::Revoked, convert::lease::cause);
    Revocation { cause, message: message.into(), grace: Duration::from_nanos(grace_nanos) }
}

/// A row of an unknown kind may, too.
pub fn may_name_chips(bytes: &[u8]) -> bool {
    !matches!(kind_of(bytes), Some(Kind::Counters(_) | Kind::Share(_)))
}

fn kind_of(bytes: &[u8]) -> Option<Kind> {
    stored::Record::decode(bytes).ok()?.kind
}

/// Whether a job may still be running under it.
fn is_binding(lease: &stored::Lease) -> bool {
    !lease.hosted && lease.phase() != stored::Phase::Waiting
}

pub fn binding_lease(bytes: &[u8]) -> Option<LeaseId> {
    match kind_of(bytes)? {
        Kind::Lease(lease) if is_binding(&lease) => Some(lease.id),
        _ => None,
    }
}

pub fn counters(bytes: &[u8]) -> Option<Counters> {
    match kind_of(bytes)? {
        Kind::Counters(stored::Counters { last_lease_id, last_fence }) => Some(Counters { last_lease_id, last_fence }),
        _ => None,
    }
}

pub fn encode_counters(Counters { last_lease_id, last_fence }: Counters) -> (String, Option<Vec<u8>>) {
    let kind = Some(Kind::Counters(stored::Counters { last_lease_id, last_fence }));
    ("next".to_owned(), Some(stored::Record { kind }.encode_to_vec()))
}

impl RecordCodec {
    pub fn new(platform: Arc<Platform>) -> Self {
        Self { hardware: platform.hardware(), platform }
    }

    /// The key, and the value unless the key is to be deleted. `None` for what goes into the history instead.
    pub fn encode(&self, record: &Record) -> Option<(String, Option<Vec<u8>>)> {
        let lease_key = |id: LeaseId| format!("lease/{id:016x}");
        let gang_key = |id: LeaseId| format!("gang/{id:016x}");
        let (key, kind) = match record {
            &Record::Counters(counters) => return Some(encode_counters(counters)),
            Record::History(_) => return None,
            Record::Share(owner, share) => {
                let encode = |Share { chip_seconds, as_of }| {
                    Kind::Share(stored::Share {
                        owner: owner.to_string(),
                        chip_seconds,
                        as_of_unix_nanos: unix_nanos(as_of),
                    })
                };
                (format!("share/{owner}"), share.map(encode))
            }
            Record::Lease(lease) => (lease_key(lease.id), Some(Kind::Lease(self.encode_lease(lease)))),
            Record::Gone(id) => (lease_key(*id), None),
            Record::PastGang(lease) => (gang_key(lease.id), Some(Kind::PastGang(self.encode_lease(lease)))),
            Record::GangForgotten(id) => (gang_key(*id), None),
            Record::SkippedFences(skipped) => {
                let ranges =
                    skipped.iter().map(|it| stored::skipped_fences::Range { first: *it.start(), last: *it.end() });
                ("skipped".to_owned(), Some(Kind::SkippedFences(stored::SkippedFences { ranges: ranges.collect() })))
            }
            Record::Cordon { chip, reason } => {
                let chip = self.encode_chips(&[*chip]).remove(0);
                let key = format!("cordon/{}/{}", chip.host, chip.indices[0]);
                (
                    key,
                    reason
                        .as_ref()
                        .map(|reason| Kind::Cordon(stored::Cordon { chip: Some(chip), reason: reason.to_string() })),
                )
            }
        };
        Some((key, kind.map(|kind| stored::Record { kind: Some(kind) }.encode_to_vec())))
    }

    /// `None` if the bytes make no sense.
    pub fn decode(&self, bytes: &[u8]) -> Option<Decoded> {
        Some(match kind_of(bytes)? {
            Kind::Counters(_) => Decoded::Record(Record::Counters(counters(bytes)?)),
            Kind::Cordon(cordon) => match self.decode_chips(&[cordon.chip?]).as_deref() {
                Some(&[chip]) => Decoded::Record(Record::Cordon { chip, reason: Some(cordon.reason.into()) }),
                _ => Decoded::Dormant,
            },
            Kind::Share(stored::Share { owner, chip_seconds, as_of_unix_nanos }) => Decoded::Record(Record::Share(
                owner.into(),
                Some(Share { chip_seconds, as_of: time_of(as_of_unix_nanos) }),
            )),
            Kind::SkippedFences(skipped) => {
                Decoded::Record(Record::SkippedFences(skipped.ranges.iter().map(|it| it.first..=it.last).collect()))
            }
            Kind::PastGang(lease) if lease.hardware != self.hardware => {
                Decoded::Misfit { id: lease.id, binding: false, hardware: lease.hardware }
            }
            Kind::PastGang(lease) => Decoded::Record(Record::PastGang(Arc::new(self.decode_lease(lease)?))),
            Kind::Lease(lease) if lease.hardware != self.hardware => {
                Decoded::Misfit { id: lease.id, binding: is_binding(&lease), hardware: lease.hardware }
            }
            Kind::Lease(lease) => Decoded::Record(Record::Lease(Arc::new(self.decode_lease(lease)?))),
        })
    }

    fn host_name(&self, slot: Slot) -> String {
        let topology = &self.platform.topology;
        self.platform.host_name(&topology.hosts()[topology.chip_in(slot).host_id])
    }

    fn host_rank(&self, name: &str) -> Option<usize> {
        Some(self.platform.rank_of(self.platform.host_named(name)?))
    }

    fn encode_user(&self, principal: &Principal) -> Option<stored::UnixUser> {
        let UnixUser { host, uid } = principal.unix_user()?;
        Some(stored::UnixUser { host: self.host_name(host * self.platform.topology.chips_per_host()), uid })
    }

    fn decode_principal(&self, name: &str, user: Option<stored::UnixUser>) -> Principal {
        Principal::new(name, user.and_then(|user| Some(UnixUser { host: self.host_rank(&user.host)?, uid: user.uid })))
    }

    fn encode_chips(&self, slots: &[Slot]) -> Vec<stored::HostChips> {
        let per_host = self.platform.topology.chips_per_host();
        (slots.chunk_by(|a, b| a / per_host == b / per_host))
            .map(|on_host| stored::HostChips {
                host: self.host_name(on_host[0]),
                indices: on_host.iter().map(|slot| (slot % per_host) as u32).collect(),
            })
            .collect()
    }

    pub(super) fn decode_chips(&self, hosts: &[stored::HostChips]) -> Option<Place> {
        let slot = |(host, index): (&str, u32)| self.platform.host_named(host)?.slots.clone().nth(index as usize);
        let named = hosts.iter().flat_map(|chips| chips.indices.iter().map(|&index| (chips.host.as_str(), index)));
        Some(named.map(slot).collect::<Option<Vec<_>>>()?.into_iter().sorted_unstable().collect())
    }

    fn encode_demand(&self, demand: &Demand) -> stored::Demand {
        let mut encoded = stored::Demand::default();
        match *demand {
            Demand::Exactly(ref place) => encoded.chips = self.encode_chips(place),
            Demand::Any { size, host } => {
                let first_slot = host.map(|rank| rank * self.platform.topology.chips_per_host());
                encoded.host = first_slot.map(|slot| self.host_name(slot)).unwrap_or_default();
                match size {
                    Size::Count(count) => encoded.count = count as u32,
                    Size::Shape(shape) => encoded.shape = shape.0.map(|side| side as u32).into(),
                }
            }
        }
        encoded
    }

    fn decode_demand(&self, demand: stored::Demand) -> Option<Demand> {
        let size = match (demand.count, &demand.shape[..]) {
            (0, &[x, y, z]) => Size::Shape(Shape([x, y, z].map(|side| side as usize))),
            (0, _) => return self.decode_chips(&demand.chips).map(Demand::Exactly),
            (count, _) => Size::Count(count as usize),
        };
        let host = match demand.host.as_str() {
            "" => None,
            name => Some(self.host_rank(name)?),
        };
        Some(Demand::Any { size, host })
    }

    pub(super) fn encode_account(&self, account: &Account) -> stored::Account {
        stored::Account {
            waited_nanos: nanos(account.waited),
            chip_seconds: account.chip_seconds,
            charged_until_unix_nanos: account.charged_until.map(unix_nanos),
            is_closed: account.is_closed,
            ended_unix_nanos: account.ended.map(unix_nanos),
            chips: self.encode_chips(&account.chips),
            peak_memory_bytes: account.peak_memory_bytes,
            measured_seconds: account.measured_seconds,
            duty_seconds: account.duty_seconds,
        }
    }

    /// The history may have chips of other hardware, which are left out.
    pub(super) fn decode_account(&self, account: stored::Account) -> Account {
        Account {
            waited: Duration::from_nanos(account.waited_nanos),
            chip_seconds: account.chip_seconds,
            charged_until: account.charged_until_unix_nanos.map(time_of),
            is_closed: account.is_closed,
            ended: account.ended_unix_nanos.map(time_of),
            chips: self.decode_chips(&account.chips).unwrap_or_default(),
            peak_memory_bytes: account.peak_memory_bytes,
            measured_seconds: account.measured_seconds,
            duty_seconds: account.duty_seconds,
        }
    }

    fn encode_lease(&self, lease: &Lease) -> stored::Lease {
        let (request, per_host) = (&lease.request, self.platform.topology.chips_per_host());
        let phase = match lease.phase {
            Phase::Waiting => stored::Phase::Waiting,
            Phase::Gathering | Phase::Confirming | Phase::Preparing => stored::Phase::Reserved,
            Phase::Active => stored::Phase::Active,
            Phase::Draining { .. } => stored::Phase::Draining,
        };
        stored::Lease {
            id: lease.id,
            hardware: self.hardware.clone(),
            secret: lease.secret.reveal().to_owned(),
            caller: request.caller.to_string(),
            caller_user: self.encode_user(&request.caller),
            owner: request.owner.to_string(),
            owner_user: self.encode_user(&request.owner),
            request_id: request.request_id.as_ref().map_or("", Secret::reveal).to_owned(),
            name: request.name.clone(),
            labels: request.labels.clone(),
            demand: Some(self.encode_demand(&request.demand)),
            scope: Some(match request.scope {
                Scope::Renewed { ttl } => StoredScope::TtlNanos(nanos(ttl)),
                Scope::Stream { linger } => StoredScope::LingerNanos(nanos(linger)),
                Scope::UntilReleased => StoredScope::UntilReleased(true),
            }),
            hosted: request.hosted,
            preemptible: request.preemptible,
            boot_id: lease.boot_id.as_deref().unwrap_or_default().to_owned(),
            phase: phase.into(),
            chips: self.encode_chips(&lease.chips),
            fence: lease.fence,
            since_unix_nanos: unix_nanos(lease.since),
            wait_nanos: nanos(lease.wait),
            revocation: (lease.revocation.as_ref()).map(|it| stored::Revocation {
                message: it.message.to_string(),
                grace_nanos: nanos(it.grace),
                cause: convert::lease::end_cause(it.cause).into(),
            }),
            supervised: request.supervised,
            unattended: request.unattended,
            asked_time_limit_nanos: request.time_limit.map(nanos),
            time_limit_nanos: lease.time_limit.map(nanos),
            overall_priority: request.priority.overall,
            own_priority: request.priority.own,
            turn: lease.turn,
            guests: lease
                .guests
                .iter()
                .map(|(&host, &job)| (self.host_name(host * per_host), encode_process(job)))
                .collect(),
            account: Some(self.encode_account(&lease.account)),
            ending: lease.ending().map(encode_ending),
            job: request.job.map(encode_process),
            job_ended: lease.ending().is_some() && !lease.is_in_use(),
            gang: request.gang.as_ref().map(|gang| stored::Gang {
                name: gang.name.to_string(),
                barrier_nanos: nanos(gang.barrier),
                ranks: Default::default(),
                members: (lease.ranks.iter())
                    .map(|(&host, rank)| (self.host_name(host * per_host), encode_rank(rank)))
                    .collect(),
                command_digest: gang.command.to_string(),
                launch: gang.launch.to_string(),
                reports_success: gang.reports_success,
            }),
        }
    }

    /// Deadlines are left at zero, for the state machine to set afresh.
    fn decode_lease(&self, lease: stored::Lease) -> Option<Lease> {
        let phase = match lease.phase() {
            stored::Phase::Unspecified => return None,
            stored::Phase::Waiting => Phase::Waiting,
            stored::Phase::Reserved if lease.gang.is_some() => Phase::Gathering,
            stored::Phase::Reserved if lease.hosted => Phase::Preparing,
            stored::Phase::Reserved => Phase::Confirming,
            stored::Phase::Active => Phase::Active,
            stored::Phase::Draining => {
                Phase::Draining { ending: decode_ending(lease.ending?)?, occupied: !lease.job_ended }
            }
        };
        let request = Request {
            caller: self.decode_principal(&lease.caller, lease.caller_user),
            owner: self.decode_principal(&lease.owner, lease.owner_user),
            request_id: (!lease.request_id.is_empty()).then(|| Secret::new(&lease.request_id)),
            name: lease.name,
            labels: lease.labels,
            demand: self.decode_demand(lease.demand?)?,
            scope: match lease.scope? {
                StoredScope::TtlNanos(ttl) => Scope::Renewed { ttl: Duration::from_nanos(ttl) },
                StoredScope::LingerNanos(linger) => Scope::Stream { linger: Duration::from_nanos(linger) },
                StoredScope::UntilReleased(_) => Scope::UntilReleased,
            },
            hosted: lease.hosted,
            preemptible: lease.preemptible,
            supervised: lease.supervised,
            unattended: lease.unattended,
            time_limit: lease.asked_time_limit_nanos.map(Duration::from_nanos),
            priority: Priority { overall: lease.overall_priority, own: lease.own_priority },
            job: lease.job.map(decode_process),
            gang: (lease.gang.as_ref()).map(|gang| Gang {
                name: gang.name.as_str().into(),
                command: gang.command_digest.as_str().into(),
                launch: gang.launch.as_str().into(),
                barrier: Duration::from_nanos(gang.barrier_nanos),
                reports_success: gang.reports_success,
            }),
        };
        let state = if lease.fence > 0 { RankState::Running } else { RankState::Joined };
        let of_0_1_0 = lease.gang.iter().flat_map(|gang| &gang.ranks);
        let of_0_1_0 = of_0_1_0.map(|(host, &job)| (host, Some(Rank { state, ..Rank::joining(decode_process(job)) })));
        let members = lease.gang.iter().flat_map(|gang| &gang.members).map(|(host, rank)| (host, decode_rank(rank)));
        let ranks =
            of_0_1_0.chain(members).map(|(host, rank)| self.host_rank(host).zip(rank)).collect::<Option<_>>()?;
        Some(Lease {
            id: lease.id,
            secret: Secret::new(&lease.secret),
            request: Arc::new(request),
            boot_id: (!lease.boot_id.is_empty()).then(|| lease.boot_id.into()),
            phase,
            chips: self.decode_chips(&lease.chips)?,
            fence: lease.fence,
            since: time_of(lease.since_unix_nanos),
            revocation: lease.revocation.map(decode_revocation),
            time_limit: lease.time_limit_nanos.map(Duration::from_nanos),
            turn: lease.turn,
            guests: lease
                .guests
                .iter()
                .map(|(host, &job)| Some((self.host_rank(host)?, decode_process(job))))
                .collect::<Option<_>>()?,
            account: self.decode_account(lease.account.unwrap_or_default()),
            wait: Duration::from_nanos(lease.wait_nanos),
            ranks,
            volatile: Volatile::default(),
        })
    }
}
