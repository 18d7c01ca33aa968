//! Scenarios for single rules, and seeded simulations for all of them together.

mod auditor;
mod bench;
mod policies;
mod scenarios;
mod simulation;
mod slice_simulation;
mod traces;

use std::{sync::Arc, time::Duration};

use crate::{
    lease::{
        Demand, Event, Grid, Hosts, Lease, LeaseId, Load, Machine, Observation, Policy, Principal, Process, Request,
        Scope, Secret, Size, Status, View, Warnings,
    },
    topology::{Slot, simulated},
};

const NOTICE: Duration = Duration::from_secs(30);
const IDLE_LIMIT: Duration = Duration::from_secs(10);
const WEEK: Duration = Duration::from_secs(7 * 24 * 3600);
const HOST_LOST_AFTER: Duration = Duration::from_secs(100);

/// `TPUD_SIMULATION_STEPS` makes the simulations longer.
fn steps() -> usize {
    std::env::var("TPUD_SIMULATION_STEPS").map_or(100_000, |steps| steps.parse().unwrap())
}

fn machine(slice: &str, chips_per_user: Option<usize>) -> Machine {
    machine_on(Hosts::Alone(0), slice, chips_per_user, 1)
}

fn machine_on(hosts: Hosts, slice: &str, chips_per_user: Option<usize>, first_revision: u64) -> Machine {
    let grid = Grid::new(&simulated(slice));
    let policy = Policy {
        notice: NOTICE,
        chips_per_user,
        leases_per_user: 12,
        waiters: 20,
        prepare_within: Duration::from_secs(150),
        host_lost_after: HOST_LOST_AFTER,
        max_time: None,
        idle_limit: Some(IDLE_LIMIT),
        half_life: Some(WEEK),
    };
    Machine::new(grid.clone(), 0..grid.chip_count(), hosts, policy, first_revision)
}

/// The last view of a host, with nothing in it of drivers and jobs.
fn view_of(machine: &Machine, host: usize) -> View {
    let chips = machine.grid.slot_range(Some(host)).map(|chip| machine.observed_of(chip)).collect();
    let load = |lease: &Arc<Lease>| {
        Some(Status { load: Some(*lease.volatile.activity.by_host.get(&host)?), ..Status::default() })
    };
    let leases = machine.holders().filter_map(|lease| Some((lease.key(), load(lease)?))).collect();
    View { chips, leases, warnings: machine.conditions.warnings.get(&host).cloned().unwrap_or_default() }
}

/// A view in which only this chip has changed.
fn seeing(machine: &Machine, chip: Slot, observation: Observation) -> Event {
    let host = machine.grid.host_of(chip);
    let mut view = view_of(machine, host);
    view.chips[chip % machine.grid.per_host()] = observation;
    Event::Viewed { host, view: Arc::new(view) }
}

/// A view in which only what is said of this lease has changed.
fn saying(machine: &Machine, host: usize, id: LeaseId, status: Status) -> Event {
    let mut view = View { chips: Vec::new(), ..view_of(machine, host) };
    view.leases.extend(machine.lease(id).map(|lease| (lease.key(), status)));
    Event::Viewed { host, view: Arc::new(view) }
}

fn warning(machine: &Machine, warnings: Warnings) -> Event {
    Event::Viewed { host: 0, view: Arc::new(View { warnings, ..view_of(machine, 0) }) }
}

fn load(is_idle: bool) -> Status {
    Status { load: Some(Load { is_idle, ..Load::default() }), ..Status::default() }
}

const JOB: Process = Process { pid: 1, start_ticks: 1 };

fn request(owner: &str, chips: usize) -> Request {
    Request::new(Principal::Named(owner.into()), Demand::Any { size: Size::Count(chips), host: None })
}

fn acquire(request: Request, wait: Duration, boot_id: Option<&str>) -> Event {
    Event::Acquire { request: Arc::new(request), wait, secret: Secret::new("s"), boot_id: boot_id.map(Into::into) }
}
