//! Reads what callers ask for, and refuses what can never work.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use itertools::Itertools;
use tpud_api::{
    error::{Code, Error, Result, error, fail},
    v1,
};
use tpud_core::{
    lease::{Demand, JobReport, LeaseId, Size},
    text,
    topology::{Host, Slot},
};

use crate::platform::Platform;

pub const LONGEST_REASON: usize = 256;
const MOST_LABELS: usize = 32;
const LONGEST_LABEL_KEY: usize = 64;
const LONGEST_LABEL_VALUE: usize = 256;

/// A name in a request that matches nothing makes the request wrong, not the thing missing.
fn invalid(error: Error) -> Error {
    Error { code: Code::INVALID_ARGUMENT, ..error }
}

pub fn lease_id(written: &str) -> Result<LeaseId> {
    match written.trim() {
        "" => fail!(INVALID_ARGUMENT, "lease_id is missing"),
        id => id.parse().map_err(|_| error!(NOT_FOUND, "there is no lease {}", text::quoted(id))),
    }
}

pub fn duration(field: &str, given: Option<prost_types::Duration>, longest: Duration) -> Result<Option<Duration>> {
    let Some(given) = given else { return Ok(None) };
    match Duration::try_from(given) {
        Ok(duration) if duration <= longest => Ok(Some(duration)),
        Ok(_) => fail!(INVALID_ARGUMENT, "{field} is too long; the limit is {}", text::span(longest)),
        Err(_) => fail!(INVALID_ARGUMENT, "{field} is negative"),
    }
}

pub fn wait(given: Option<prost_types::Duration>) -> Result<Duration> {
    Ok(duration("wait", given, Duration::MAX)?.unwrap_or_default())
}

pub fn job_report(asked: &v1::ReleaseRequest) -> Result<JobReport> {
    text::check("failure", &asked.failure, LONGEST_REASON)?;
    let failure = match (asked.failure.as_str(), asked.exit_status) {
        ("", None | Some(0)) => None,
        ("", Some(status)) => Some(format!("exit status {status}").into()),
        (given, _) => Some(given.into()),
    };
    let gone_at = asked.job_end_time.map(SystemTime::try_from).transpose();
    let gone_at = gone_at.map_err(|cause| error!(INVALID_ARGUMENT, "job_end_time: {cause}"))?;
    Ok(JobReport {
        is_gone: asked.job_ended,
        failure,
        exit_status: asked.exit_status,
        gone_at,
        was_preempted: asked.preempted,
    })
}

pub fn check_labels(labels: &BTreeMap<String, String>) -> Result<()> {
    if labels.len() > MOST_LABELS {
        fail!(INVALID_ARGUMENT, "there are {} labels; the limit is {MOST_LABELS}", labels.len());
    }
    if labels.contains_key("") {
        fail!(INVALID_ARGUMENT, "a label has an empty key");
    }
    for (key, value) in labels {
        text::check("a label's key", key, LONGEST_LABEL_KEY)?;
        text::check("a label's value", value, LONGEST_LABEL_VALUE)?;
    }
    Ok(())
}

/// `Acquire`, `Hold` and `CheckFit` say what they want in the same five fields. `here` is the host that was asked.
pub fn demand(platform: &Platform, here: &Host, asked: &v1::CheckFitRequest) -> Result<Demand> {
    let topology = &platform.topology;
    if topology.chips().is_empty() {
        fail!(NOT_FOUND, "the platform {} has no devices to lease", platform.name);
    }
    let size = match (asked.chips, asked.shape.as_str(), &asked.chip_ids[..], &asked.ordinals[..]) {
        (Some(count), "", [], []) => {
            Size::Count(count.try_into().map_err(|_| error!(INVALID_ARGUMENT, "chips is negative"))?)
        }
        (None, shape, [], []) if !shape.is_empty() => Size::Shape(shape.parse()?),
        (None, "", ids, ordinals) if ids.is_empty() != ordinals.is_empty() => {
            if asked.host_id.is_some() {
                fail!(INVALID_ARGUMENT, "host_id goes with chips or shape; chip_ids and ordinals already say where");
            }
            if let Some(twice) = ids.iter().chain(ordinals).duplicates().next() {
                fail!(INVALID_ARGUMENT, "{twice} is named twice");
            }
            let mut slots = slots_of_chips(platform, ids, &[])?;
            slots.extend(slots_of_ordinals(platform, here, ordinals)?);
            return Ok(Demand::Exactly(slots.into()));
        }
        _ => fail!(INVALID_ARGUMENT, "give exactly one of chips, shape, chip_ids and ordinals"),
    };
    let host = match asked.host_id {
        Some(id) => Some(within_reach(platform, topology.host(id).map_err(invalid)?)?),
        None => (platform.reach().len() < topology.chips().len()).then_some(here),
    };
    Ok(Demand::Any { size, host: host.map(|host| platform.rank_of(host)) })
}

/// Confines a demand to the caller's host.
pub fn on_host(platform: &Platform, local: &Host, demand: Demand) -> Result<Demand> {
    let most = local.slots.len();
    if demand.chip_count() > most && platform.topology.hosts().len() > 1 {
        fail!(
            INVALID_ARGUMENT,
            "this host has {}, so one job here cannot use {demand}; start `tpud run --gang NAME` on every host{}",
            text::count(most, "chip"),
            if platform.reach().len() > most { "" } else { ", once their daemons share an etcd (--etcd)" }
        );
    }
    let rank = platform.rank_of(local);
    match demand {
        Demand::Any { size, host } if host.is_none_or(|host| host == rank) => {
            Ok(Demand::Any { size, host: Some(rank) })
        }
        Demand::Exactly(ref slots) if slots.iter().all(|slot| local.slots.contains(slot)) => Ok(demand),
        _ => fail!(INVALID_ARGUMENT, "a job that runs here can use only the chips of this host, number {}", local.id),
    }
}

/// Ascending, with no repeats.
pub fn slots_of_chips(platform: &Platform, chip_ids: &[i32], host_ids: &[i32]) -> Result<Vec<Slot>> {
    let topology = &platform.topology;
    let mut slots = Vec::new();
    for &id in chip_ids {
        let chip = topology.chip(id).map_err(invalid)?;
        within_reach(platform, &topology.hosts()[chip.host_id])?;
        slots.push(chip.slot);
    }
    for &id in host_ids {
        slots.extend(within_reach(platform, topology.host(id).map_err(invalid)?)?.slots.clone());
    }
    Ok(slots.into_iter().sorted_unstable().dedup().collect())
}

fn slots_of_ordinals(platform: &Platform, here: &Host, ordinals: &[i32]) -> Result<Vec<Slot>> {
    let topology = &platform.topology;
    let cores = topology.tensor_cores();
    let slot_of = |&ordinal: &i32| {
        let device = usize::try_from(ordinal).ok().and_then(|ordinal| cores.on_host(here.id).nth(ordinal));
        let missing = || error!(INVALID_ARGUMENT, "no ordinal {ordinal}; this host's run 0 to {}", cores.per_host - 1);
        device.map(|device| topology.chip_of(device).slot).ok_or_else(missing)
    };
    ordinals.iter().map(slot_of).process_results(|slots| slots.sorted_unstable().dedup().collect())
}

fn within_reach<'a>(platform: &Platform, host: &'a Host) -> Result<&'a Host> {
    if !platform.reach().contains(&host.slots.start) {
        let local = platform.topology.local_host_id;
        fail!(INVALID_ARGUMENT, "this daemon leases only the chips of host {local}; ask the one on host {}", host.id);
    }
    Ok(host)
}

pub fn time(field: &str, given: Option<prost_types::Timestamp>) -> Result<Option<SystemTime>> {
    given.map(SystemTime::try_from).transpose().map_err(|_| error!(INVALID_ARGUMENT, "{field} is not a time"))
}

/// `None` for the first page.
pub fn page_token(written: &str) -> Result<Option<u64>> {
    if written.is_empty() {
        return Ok(None);
    }
    written.parse().map(Some).map_err(|_| error!(INVALID_ARGUMENT, "page_token is not one that this daemon gave"))
}

pub fn page_size(given: i32) -> Result<usize> {
    given.try_into().map_err(|_| error!(INVALID_ARGUMENT, "page_size is negative"))
}
