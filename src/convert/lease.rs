//! Leases, as the API spells them.

use itertools::Itertools;
use tpud_api::{
    duration,
    error::{Code, Error, Reason},
    v1,
};
use tpud_core::lease::{Cause, Ending, Lease, Load, Machine, Notice, Phase, Scope, Time};

use super::topology;
use crate::{
    host::environment::{Changes, JobEnvironment, Peers, Split},
    platform::Platform,
};

pub fn end_cause(cause: Cause) -> v1::EndCause {
    match cause {
        Cause::Released => v1::EndCause::Released,
        Cause::JobFailed => v1::EndCause::JobFailed,
        Cause::Cancelled => v1::EndCause::Cancelled,
        Cause::Expired => v1::EndCause::Expired,
        Cause::HungUp => v1::EndCause::HungUp,
        Cause::Revoked => v1::EndCause::Revoked,
        Cause::Preempted => v1::EndCause::Preempted,
        Cause::WaitTimedOut => v1::EndCause::WaitTimedOut,
        Cause::DriverFailed(_) => v1::EndCause::DriverFailed,
        Cause::DaemonStopped => v1::EndCause::DaemonStopped,
        Cause::Rebooted => v1::EndCause::Rebooted,
        Cause::ChipLost => v1::EndCause::ChipLost,
        Cause::NotConfirmed => v1::EndCause::NotConfirmed,
        Cause::BarrierTimedOut => v1::EndCause::BarrierTimedOut,
        Cause::RankFailed => v1::EndCause::RankFailed,
        Cause::TimeLimit => v1::EndCause::TimeLimit,
        Cause::Idle => v1::EndCause::Idle,
        Cause::SpotPreempted => v1::EndCause::SpotPreempted,
        Cause::HostLost => v1::EndCause::HostLost,
    }
}

pub fn cause(cause: v1::EndCause) -> Cause {
    match cause {
        v1::EndCause::Unspecified | v1::EndCause::Released => Cause::Released,
        v1::EndCause::JobFailed => Cause::JobFailed,
        v1::EndCause::Cancelled => Cause::Cancelled,
        v1::EndCause::Expired => Cause::Expired,
        v1::EndCause::HungUp => Cause::HungUp,
        v1::EndCause::Revoked => Cause::Revoked,
        v1::EndCause::Preempted => Cause::Preempted,
        v1::EndCause::WaitTimedOut => Cause::WaitTimedOut,
        v1::EndCause::DriverFailed => Cause::DriverFailed(Code::ABORTED),
        v1::EndCause::DaemonStopped => Cause::DaemonStopped,
        v1::EndCause::Rebooted => Cause::Rebooted,
        v1::EndCause::ChipLost => Cause::ChipLost,
        v1::EndCause::NotConfirmed => Cause::NotConfirmed,
        v1::EndCause::BarrierTimedOut => Cause::BarrierTimedOut,
        v1::EndCause::RankFailed => Cause::RankFailed,
        v1::EndCause::TimeLimit => Cause::TimeLimit,
        v1::EndCause::Idle => Cause::Idle,
        v1::EndCause::SpotPreempted => Cause::SpotPreempted,
        v1::EndCause::HostLost => Cause::HostLost,
    }
}

/// What anyone may see.
pub fn ending(ending: &Ending) -> v1::Ending {
    v1::Ending {
        cause: end_cause(ending.cause).into(),
        message: ending.message.to_string(),
        exit_status: ending.exit_status,
        forced: ending.forced,
    }
}

/// The answer to a request that ended before it was granted.
pub fn refusal(ending: &Ending) -> Error {
    let message = ending.in_full();
    match ending.cause {
        Cause::WaitTimedOut => Error::because(Reason::WaitTimedOut, message),
        Cause::NotConfirmed => Error::because(Reason::NotConfirmed, message),
        Cause::DriverFailed(code) => Error::new(code, message),
        _ => Error::because(Reason::LeaseLost, message),
    }
}

pub fn remaining(due: Option<Time>, now: Time) -> Option<prost_types::Duration> {
    due.map(|due| duration(due.saturating_sub(now)))
}

pub fn notice(lease: &Lease, now: Time) -> Option<v1::Notice> {
    let Notice { ending, due } = lease.notice()?;
    Some(v1::Notice {
        cause: end_cause(ending.cause).into(),
        message: ending.message.to_string(),
        remaining: remaining(due, now),
    })
}

/// What anyone may see.
pub fn listed(platform: &Platform, machine: &Machine, lease: &Lease, queue_position: usize, now: Time) -> v1::Lease {
    let expected_start = if lease.is_waiting() { machine.expected_start(lease, now) } else { None };
    v1::Lease { expected_wait: remaining(expected_start, now), ..described(platform, lease, queue_position, now) }
}

fn load(lease: &Lease, now: Time) -> Option<v1::Load> {
    let Load { memory_used_bytes, memory_total_bytes, duty_cycle, .. } = lease.volatile.activity.load()?;
    let idle_for = lease.volatile.activity.idle_since.map(|since| duration(now.saturating_sub(since)));
    Some(v1::Load { memory_used_bytes, memory_total_bytes, duty_cycle, idle_for })
}

fn described(platform: &Platform, lease: &Lease, queue_position: usize, now: Time) -> v1::Lease {
    let request = &lease.request;
    let state = match lease.phase {
        Phase::Waiting => v1::LeaseState::Waiting,
        Phase::Gathering | Phase::Confirming | Phase::Preparing => v1::LeaseState::Reserved,
        Phase::Active => v1::LeaseState::Active,
        Phase::Draining { .. } => v1::LeaseState::Draining,
    };
    let (ttl, linger) = match request.scope {
        Scope::Renewed { ttl } => (Some(duration(ttl)), None),
        Scope::Stream { linger } => (None, Some(duration(linger))),
        Scope::UntilReleased => (None, None),
    };
    v1::Lease {
        id: lease.id.to_string(),
        fence: lease.fence,
        owner: request.owner.to_string(),
        name: request.name.clone(),
        chips: topology::chips(&platform.topology, &lease.chips),
        env: Default::default(),
        unset_env: Vec::new(),
        stray_chips: Vec::new(),
        ranks: Vec::new(),
        state: state.into(),
        labels: request.labels.clone(),
        hosted: request.hosted,
        preemptible: request.preemptible,
        demand: request.demand.to_string(),
        ttl,
        linger,
        expires_in: remaining(lease.volatile.expires, now),
        since: Some(lease.since.into()),
        queue_position: queue_position as i32,
        notice: notice(lease, now),
        ending: lease.ending().map(ending),
        obstacle: String::new(),
        members: super::gang::members(platform, lease),
        simulated: platform.is_simulated(),
        time_limit: lease.time_limit.map(duration),
        time_left: remaining(lease.volatile.time_up_at.filter(|_| lease.phase == Phase::Active), now),
        priority: request.priority.overall + request.priority.own,
        expected_wait: None,
        notice_period: None,
        load: load(lease, now),
        until_released: request.scope == Scope::UntilReleased,
        overstayed: lease
            .account
            .ended
            .filter(|_| lease.fence > 0)
            .map(|ended| duration(ended.elapsed().unwrap_or_default())),
        gang: request.gang.as_ref().map(|gang| gang.name.to_string()).unwrap_or_default(),
    }
}

/// What its holder sees: also the environment, once the chips are its to open.
pub fn held(
    platform: &Platform,
    machine: &Machine,
    lease: &Lease,
    split: Split,
    queue_position: usize,
    now: Time,
) -> v1::Lease {
    let mut view = listed(platform, machine, lease, queue_position, now);
    if lease.phase == Phase::Active {
        view.notice_period = Some(duration(machine.notice_period()));
        let seen = |slot| machine.observed_of(slot);
        // The ranks of a gang that 0.1.0 started tell their numbers from variables that are now a launcher's to set.
        let is_old_gang = lease.request.gang.as_ref().is_some_and(|gang| !gang.reports_success);
        let split = if is_old_gang && split == Split::LeftToLauncher { Split::PerHost } else { split };
        let peers = if split == Split::PerChip || lease.request.gang.is_some() { Peers::Told } else { Peers::Untold };
        match JobEnvironment::new(platform, &lease.chips, split, peers, &seen) {
            Ok(job) => {
                let rank = |(host_id, env)| v1::Rank { host_id: topology::number(host_id), env };
                view.env = job.shared.set;
                view.unset_env = job.shared.unset;
                view.ranks = job.ranks.into_iter().map(rank).collect();
            }
            Err(refusal) => view.obstacle = refusal.message,
        }
        let with_nodes = |&slot| v1::Chip {
            device_nodes: seen(slot).nodes.to_vec(),
            ..topology::chip(platform.topology.chip_in(slot))
        };
        view.chips = lease.chips.iter().map(with_nodes).sorted_unstable_by_key(|chip| chip.id).collect();
        view.stray_chips = topology::chips(&platform.topology, &machine.strays_of(lease).collect_vec());
    } else if lease.is_waiting() {
        view.obstacle = machine.obstacle_of(lease);
    }
    view
}

/// As [`held`], for a lease of one host whose job spans the slice.
pub fn in_whole_slice(platform: &Platform, machine: &Machine, lease: &Lease, now: Time) -> Result<v1::Lease, Error> {
    let Changes { set: env, unset: unset_env } =
        JobEnvironment::in_whole_slice(platform, &lease.chips, &|slot| machine.observed_of(slot))?;
    let mut view = v1::Lease { env, unset_env, ..held(platform, machine, lease, Split::LeftToLauncher, 0, now) };
    for rank in &mut view.ranks {
        rank.env.clear();
    }
    Ok(view)
}

/// The last message of a `Hold`.
pub fn ended(platform: &Platform, lease: &Lease, how: &Ending) -> v1::Lease {
    v1::Lease {
        state: v1::LeaseState::Ended.into(),
        ending: Some(v1::Ending { message: how.in_full().to_owned(), ..ending(how) }),
        notice: None,
        expires_in: None,
        time_left: None,
        load: None,
        ..described(platform, lease, 0, Time::ZERO)
    }
}
