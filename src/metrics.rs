//! Prometheus metrics. No label comes from a caller's text, so none can leak or grow without bound.

use std::{
    fmt,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use prometheus_client::{
    encoding::text::encode,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Registry, Unit},
};
use tpud_core::lease::{Cause, ChipState, Machine};

use crate::{convert, log};

type Label = [(&'static str, String); 1];

/// `END_CAUSE_HUNG_UP` as `hung_up`.
pub fn cause_name(cause: Cause) -> String {
    convert::lease::end_cause(cause).as_str_name().trim_start_matches("END_CAUSE_").to_lowercase()
}

fn state_name(state: ChipState) -> String {
    convert::inventory::chip_state(state).as_str_name().trim_start_matches("CHIP_STATE_").to_lowercase()
}

pub struct Metrics {
    registry: Registry,
    chips: Family<Label, Gauge>,
    leases: Gauge,
    waiters: Gauge,
    largest_free: Gauge,
    waits: Histogram,
    holds: Histogram,
    commits: Histogram,
    grants: Counter,
    ends: Family<Label, Counter>,
    refusals: Family<Label, Counter>,
    tasks: Gauge,
    dropped_lines: Counter,
    /// By lease id.
    memory_used: Family<Label, Gauge>,
    memory_total: Family<Label, Gauge>,
    duty_cycle: Family<Label, Gauge<f64, AtomicU64>>,
    idle_leases: Gauge,
    pub calls: Counter,
    pub commit_failures: Counter,
    pub compaction_refused: Gauge,
    pub connections: Gauge,
    pub connections_refused: Counter,
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("tpud");
        fn add<M: prometheus_client::registry::Metric + Clone + Default>(
            registry: &mut Registry,
            name: &str,
            help: &str,
        ) -> M {
            let metric = M::default();
            registry.register(name, help, metric.clone());
            metric
        }
        let mut seconds = |name: &str, help: &str, first: f64| {
            let histogram = Histogram::new(exponential_buckets(first, 4.0, 10));
            registry.register_with_unit(name, help, Unit::Seconds, histogram.clone());
            histogram
        };
        Self {
            waits: seconds("lease_wait", "Time from request to grant", 0.1),
            holds: seconds("lease_held", "Time from grant to end", 1.0),
            commits: seconds("commit", "Time to make a group of changes durable", 0.000_05),
            chips: add(&mut registry, "chips", "Chips that this daemon leases, by state"),
            leases: add(&mut registry, "leases", "Leases that have chips"),
            waiters: add(&mut registry, "waiters", "Requests in the queue"),
            largest_free: add(
                &mut registry,
                "largest_free_chips",
                "Chips in the largest shape that would be granted now",
            ),
            grants: add(&mut registry, "grants", "Leases granted"),
            ends: add(&mut registry, "ends", "Leases and waits ended, by cause"),
            refusals: add(&mut registry, "refusals", "Calls answered at once with an error, by gRPC code"),
            tasks: add(&mut registry, "tasks", "Tasks that the daemon is running"),
            dropped_lines: add(&mut registry, "log_lines_dropped", "Log lines lost because nobody was reading"),
            memory_used: add(&mut registry, "lease_memory_used_bytes", "Device memory that a lease's job uses"),
            memory_total: add(&mut registry, "lease_memory_total_bytes", "Device memory that a lease's job has"),
            duty_cycle: add(&mut registry, "lease_duty_cycle_percent", "How much of the time a lease's chips compute"),
            idle_leases: add(&mut registry, "idle_leases", "Leases whose chips are known to be doing nothing"),
            calls: add(&mut registry, "calls", "Calls received"),
            commit_failures: add(&mut registry, "commit_failures", "Commits that the disk refused"),
            compaction_refused: add(
                &mut registry,
                "etcd_compaction_refused",
                "1 if etcd does not let this leader compact it",
            ),
            connections: add(&mut registry, "connections", "Open connections"),
            connections_refused: add(&mut registry, "connections_refused", "Connections closed for being over a limit"),
            registry,
        }
    }

    pub fn granted(&self, waited: Duration) {
        self.grants.inc();
        self.waits.observe(waited.as_secs_f64());
    }

    pub fn ended(&self, cause: Cause, held: Option<Duration>) {
        self.ends.get_or_create(&[("cause", cause_name(cause))]).inc();
        held.inspect(|held| self.holds.observe(held.as_secs_f64()));
    }

    pub fn committed(&self, took: Duration) {
        self.commits.observe(took.as_secs_f64());
    }

    pub fn refused(&self, code: tonic::Code) {
        self.refusals.get_or_create(&[("code", format!("{code:?}"))]).inc();
    }

    fn set_loads(&self, machine: &Machine) {
        self.memory_used.clear();
        self.memory_total.clear();
        self.duty_cycle.clear();
        self.idle_leases.set(0);
        for (id, load) in machine.holders().filter_map(|lease| Some((lease.id, lease.volatile.activity.load()?))) {
            let label = [("lease", id.to_string())];
            for (family, bytes) in
                [(&self.memory_used, load.memory_used_bytes), (&self.memory_total, load.memory_total_bytes)]
            {
                bytes.map(|bytes| family.get_or_create(&label).set(bytes.try_into().unwrap_or(i64::MAX)));
            }
            load.duty_cycle.map(|percent| self.duty_cycle.get_or_create(&label).set(percent));
            self.idle_leases.inc_by(load.is_idle.into());
        }
    }

    /// In the OpenMetrics text format.
    pub fn render(&self, machine: &Machine) -> Result<String, fmt::Error> {
        use ChipState::*;
        for state in [Free, Leased, Draining, Foreign, Cordoned, Unavailable] {
            let count = machine.reach().filter(|&chip| machine.chip_state(chip) == state).count();
            self.chips.get_or_create(&[("state", state_name(state))]).set(count as i64);
        }
        self.set_loads(machine);
        self.leases.set(machine.holders().len() as i64);
        self.waiters.set(machine.waiter_count() as i64);
        let largest = machine.grid().largest_shapes(&machine.grantable(), 1);
        self.largest_free.set(largest.first().map_or(0, |shape| shape.volume() as i64));
        self.tasks.set(tokio::runtime::Handle::current().metrics().num_alive_tasks() as i64);
        self.dropped_lines.inner().store(log::dropped_lines() as u64, Relaxed);
        let mut text = String::new();
        encode(&mut text, &self.registry).map(|()| text)
    }
}
