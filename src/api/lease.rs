//! Leases, as the API spells them.

use super::{duration, topology, v1};
use crate::{
    error::{Code, Error},
    host::environment::{JobEnvironment, Split},
    lease::{Cause, Ending, Lease, Notice, Phase, Scope, Time},
    platform::Platform,
};

impl From<Cause> for v1::EndCause {
    fn from(cause: Cause) -> Self {
        match cause {
            Cause::Released => Self::Released,
            Cause::Expired => Self::Expired,
            Cause::HungUp => Self::HungUp,
            Cause::Revoked => Self::Revoked,
            Cause::Preempted => Self::Preempted,
            Cause::WaitTimedOut => Self::WaitTimedOut,
            Cause::DriverFailed(_) => Self::DriverFailed,
            Cause::DaemonStopped => Self::DaemonStopped,
            Cause::Rebooted => Self::Rebooted,
            Cause::ChipLost => Self::ChipLost,
            Cause::NotConfirmed => Self::NotConfirmed,
            Cause::BarrierTimedOut => Self::BarrierTimedOut,
            Cause::RankFailed => Self::RankFailed,
        }
    }
}

impl From<v1::EndCause> for Cause {
    fn from(cause: v1::EndCause) -> Self {
        match cause {
            v1::EndCause::Unspecified | v1::EndCause::Released => Self::Released,
            v1::EndCause::Expired => Self::Expired,
            v1::EndCause::HungUp => Self::HungUp,
            v1::EndCause::Revoked => Self::Revoked,
            v1::EndCause::Preempted => Self::Preempted,
            v1::EndCause::WaitTimedOut => Self::WaitTimedOut,
            v1::EndCause::DriverFailed => Self::DriverFailed(Code::ABORTED),
            v1::EndCause::DaemonStopped => Self::DaemonStopped,
            v1::EndCause::Rebooted => Self::Rebooted,
            v1::EndCause::ChipLost => Self::ChipLost,
            v1::EndCause::NotConfirmed => Self::NotConfirmed,
            v1::EndCause::BarrierTimedOut => Self::BarrierTimedOut,
            v1::EndCause::RankFailed => Self::RankFailed,
        }
    }
}

impl From<&Ending> for v1::Ending {
    fn from(ending: &Ending) -> Self {
        Self { cause: v1::EndCause::from(ending.cause).into(), message: ending.message.to_string() }
    }
}

/// The answer to a request that ended before it was granted.
pub fn refusal(ending: &Ending) -> Error {
    let code = match ending.cause {
        Cause::WaitTimedOut => Code::DEADLINE_EXCEEDED,
        Cause::NotConfirmed => Code::UNAVAILABLE,
        Cause::DriverFailed(code) => code,
        _ => Code::ABORTED,
    };
    Error { code, message: ending.message.to_string() }
}

pub fn remaining(due: Option<Time>, now: Time) -> Option<prost_types::Duration> {
    due.map(|due| duration(due.saturating_sub(now)))
}

pub fn notice(lease: &Lease, now: Time) -> Option<v1::Notice> {
    let Notice { ending, due } = lease.notice()?;
    let v1::Ending { cause, message } = (&ending).into();
    Some(v1::Notice { cause, message, remaining: remaining(due, now) })
}

/// What anyone may see.
pub fn listed(platform: &Platform, lease: &Lease, queue_position: usize, now: Time) -> v1::Lease {
    let request = &lease.request;
    let state = match lease.phase {
        Phase::Waiting { .. } => v1::LeaseState::Waiting,
        Phase::Reserved => v1::LeaseState::Reserved,
        Phase::Active => v1::LeaseState::Active,
        Phase::Draining { .. } => v1::LeaseState::Draining,
    };
    let (ttl, linger) = match request.scope {
        Scope::Renewed { ttl } => (Some(duration(ttl)), None),
        Scope::Stream { linger } => (None, Some(duration(linger))),
    };
    v1::Lease {
        id: lease.id.to_string(),
        fence: lease.fence,
        owner: request.owner.to_string(),
        name: request.name.clone(),
        chips: topology::chips(&platform.topology, &lease.chips),
        env: Default::default(),
        ranks: Vec::new(),
        state: state.into(),
        labels: request.labels.clone(),
        hosted: request.hosted,
        preemptible: request.preemptible,
        demand: request.demand.to_string(),
        ttl,
        linger,
        expires_in: remaining(lease.expires, now),
        since: Some(lease.since.into()),
        queue_position: queue_position as i32,
        notice: notice(lease, now),
        ending: lease.ending().map(Into::into),
        simulated: platform.is_simulated(),
        gang: request.gang.as_ref().map(|gang| gang.name.to_string()).unwrap_or_default(),
    }
}

/// What its holder sees: also the environment, once the chips are its to open.
pub fn held(platform: &Platform, lease: &Lease, split: Split, queue_position: usize, now: Time) -> v1::Lease {
    let mut view = listed(platform, lease, queue_position, now);
    if lease.phase == Phase::Active {
        let JobEnvironment { shared, ranks } = JobEnvironment::new(platform, &lease.chips, split);
        view.env = shared;
        view.ranks =
            ranks.into_iter().map(|(host_id, env)| v1::Rank { host_id: topology::number(host_id), env }).collect();
    }
    view
}

/// The last message of a `Hold`.
pub fn ended(platform: &Platform, lease: &Lease, ending: &Ending) -> v1::Lease {
    let (state, ending) = (v1::LeaseState::Ended.into(), Some(ending.into()));
    v1::Lease { state, ending, notice: None, expires_in: None, ..listed(platform, lease, 0, Time::ZERO) }
}
