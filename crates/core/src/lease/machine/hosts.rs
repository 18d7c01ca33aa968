//! What hosts' agents are told and what they say; and hosts that go silent and come back.

use std::sync::Arc;

use itertools::Itertools;

use super::{Hosts, Machine, Step};
use crate::{
    lease::{
        Assignment, Cause, Demand, Driver, Effect, Ending, Greeting, JobReport, Lease, LeaseId, Observation, Phase,
        RankState, Request, Silence, Size, Status, View, Volatile, Warnings,
    },
    text,
};

const MOST_NAMED: usize = 8;

/// Names one boot of one host of a slice.
pub fn boot_of(host_name: &str, boot_id: &str) -> String {
    format!("{host_name} {boot_id}")
}

impl Machine {
    pub fn assignment(&self, host: usize) -> Assignment {
        let leases = self.ledger.duties_of(host).map(|lease| self.part_on(lease, host)).collect();
        Assignment { leases, last_lease_id: self.counters.last_lease_id, last_fence: self.counters.last_fence }
    }

    /// What one host's agent needs of a lease. Its size does not grow with the lease's.
    fn part_on(&self, lease: &Arc<Lease>, host: usize) -> Arc<Lease> {
        if !self.spans_daemons() {
            return lease.clone();
        }
        let slots = self.grid.slot_range(Some(host));
        let mut request = lease.request.clone();
        if matches!(&request.demand, Demand::Exactly(place) if place.len() > slots.len()) {
            let demand = Demand::Any { size: Size::Count(request.demand.chip_count()), host: None };
            request = Arc::new(Request { demand, ..Request::clone(&request) });
        }
        let [start, end] = [slots.start, slots.end].map(|slot| lease.chips.partition_point(|&chip| chip < slot));
        Arc::new(Lease {
            request,
            chips: lease.chips[start..end].into(),
            ranks: lease.ranks.get(&host).map(|rank| (host, rank.clone())).into_iter().collect(),
            guests: lease.guests.get(&host).map(|&job| (host, job)).into_iter().collect(),
            account: Default::default(),
            volatile: Volatile { round: lease.volatile.round, ..Volatile::default() },
            ..Lease::clone(lease)
        })
    }

    pub(super) fn is_silent(&self, host: usize) -> bool {
        self.is_out_of_sight(self.grid.slot_range(Some(host)).start)
    }

    /// Whether nobody can be heard from where a lease is. Its chips are then no use to anyone else either.
    pub(super) fn is_cut_off(&self, lease: &Lease) -> bool {
        !lease.chips.is_empty() && self.hosts_of(lease).all(|host| self.is_silent(host))
    }

    pub(super) fn host_name(&self, host: usize) -> String {
        match &self.hosts {
            Hosts::Alone(_) => format!("host {host}"),
            Hosts::Slice(names) => names[host].clone(),
        }
    }

    /// Each with `remark` after it.
    pub(super) fn host_names(&self, mut hosts: impl Iterator<Item = usize>, remark: &str) -> String {
        let named = hosts.by_ref().take(MOST_NAMED).map(|host| self.host_name(host) + remark).join(", ");
        match hosts.count() {
            0 => named,
            more => format!("{named} and {more} more"),
        }
    }
}

impl Step<'_> {
    pub(super) fn viewed(&mut self, host: usize, view: &View) {
        self.warned(host, &view.warnings);
        for lease in self.machine.ledger.duties_of(host).cloned().collect_vec() {
            self.load_seen(&lease, host, view.leases.get(&lease.key()).and_then(|status| status.load));
        }
        for (chip, seen) in self.machine.grid.slot_range(Some(host)).zip(&view.chips) {
            self.observed(chip, seen);
        }
        for ((id, secret), Status { confirmation, driver, ended_job, outcome, .. }) in &view.leases {
            // Each fact may change the lease, or end it.
            let current = |step: &Self| step.machine.ledger.get(*id).filter(|lease| lease.secret == *secret).cloned();
            if let Some(confirmation) = confirmation
                && let Some(lease) = current(self)
            {
                self.confirmed(&lease, host, confirmation);
            }
            if let Some(driver) = driver
                && let Some(lease) = current(self)
            {
                self.driver_seen(&lease, driver);
            }
            if let Some(outcome) = outcome
                && current(self).is_some()
            {
                self.rank_ended(*id, host, outcome).expect("the lease is there");
            }
            if let Some(job) = *ended_job
                && let Some(lease) = current(self)
                && lease.job_on(host) == Some(job)
            {
                self.job_gone(lease, host);
            }
        }
    }

    fn job_gone(&mut self, lease: Arc<Lease>, host: usize) {
        if lease.request.gang.is_some() {
            self.rank_gone(&lease, host, Cause::RankFailed, "it was killed, or its host has rebooted");
        } else if lease.request.job.is_none() {
            self.guest_left(lease.id, host, None).expect("the lease is there");
        } else {
            let message = if lease.volatile.is_out_of_touch {
                "its job has exited while the daemon was away, so its outcome is not known"
            } else {
                "its job has exited"
            };
            let lease = self.excuse_outage(Arc::unwrap_or_clone(lease), None);
            self.vacated(&lease, Ending::new(Cause::HungUp, message));
        }
    }

    fn driver_seen(&mut self, lease: &Arc<Lease>, driver: &Driver) {
        match driver {
            Driver::Open if lease.phase == Phase::Preparing => self.grant(Lease::clone(lease)),
            Driver::Gone(None) if lease.is_in_use() => self.vacated(lease, Ending::daemon_stopped()),
            Driver::Gone(Some(error)) if lease.is_in_use() => {
                // A library's last words may quote the owner's program or data.
                let ending = Ending::new(Cause::DriverFailed(error.code), "its driver process failed");
                self.vacated(lease, Ending { private_message: Some(error.message.as_str().into()), ..ending });
            }
            _ => {}
        }
    }

    pub(super) fn host_silent(&mut self, host: usize) {
        let unavailable = Some("its host's daemon is not answering".into());
        let observation = Observation { open: true, silent: true, unavailable, ..Default::default() };
        for chip in self.machine.grid.slot_range(Some(host)) {
            self.observed(chip, &observation);
        }
        self.warned(host, &Warnings::default());
        for lease in self.machine.ledger.duties_of(host).cloned().collect_vec() {
            self.load_seen(&lease, host, None);
        }
        for lease in self.machine.ledger.duties_of(host).cloned().collect_vec() {
            if lease.phase == Phase::Confirming {
                // The host may come back with other chips than it has confirmed.
                let mut lease = Arc::unwrap_or_clone(lease);
                lease.volatile.unconfirmed.insert(host);
                self.update(lease);
            } else {
                self.set_silence(&lease, host, true);
            }
        }
    }

    pub(super) fn keeper_heard(&mut self, id: LeaseId, host: usize) {
        if let Ok(lease) = self.machine.live_lease(id).cloned() {
            self.set_silence(&lease, host, self.machine.is_silent(host));
        }
    }

    /// Starts a running rank's time of silence afresh, or ends it.
    pub(super) fn set_silence(&mut self, lease: &Lease, host: usize, is_silent: bool) {
        if !is_silent && lease.volatile.silence.is_none() {
            return;
        }
        let mut lease = lease.clone();
        let limit = self.machine.policy.host_lost_after;
        let mut hosts = lease.volatile.silence.take().map(|silence| silence.hosts).unwrap_or_default();
        let is_news = if is_silent && lease.phase == Phase::Active && lease.is_running_on(host) {
            hosts.insert(host, lease.ranks[&host].beacon.map(|_| self.after(limit))).is_none()
        } else if hosts.remove(&host).is_some() {
            true
        } else {
            return;
        };
        if !hosts.is_empty() {
            let names = self.machine.host_names(hosts.keys().copied(), "");
            let limit = text::span(limit);
            let message = format!(
                "{names} cannot be heard; the gang fails only if a rank there is out of reach too, for {limit}"
            );
            lease.volatile.silence = Some(Silence { hosts, message: message.into() });
        }
        if is_news {
            self.out.effects.push(Effect::Changed(lease.id));
        }
        self.update(lease);
    }

    /// The host may only be cut off, so its chips drain until it is back.
    pub(super) fn host_lost(&mut self, lease: &Arc<Lease>, host: usize) {
        let limit = text::span(self.machine.policy.host_lost_after);
        let how = format!("neither its daemon nor its keeper has answered for {limit}");
        let report = JobReport { failure: Some(how.into()), ..JobReport::default() };
        self.settle(lease, host, RankState::Lost, &report, Cause::HostLost);
    }

    pub(super) fn host_joined(&mut self, host: usize, Greeting { session, boot_id, held }: &Greeting) {
        self.adopt(host, held);
        let any_boot = boot_of(&self.machine.host_name(host), "");
        let is_earlier =
            |then: &Option<Arc<str>>| then.as_ref().is_some_and(|it| it.starts_with(&any_boot) && it != boot_id);
        for lease in self.machine.clone().leases_after(0).filter(|lease| lease.ending().is_none()) {
            // A rank that runs is left to the view, which may have its outcome.
            if lease.fence == 0 && lease.ranks.get(&host).is_some_and(|rank| is_earlier(&rank.boot_id)) {
                self.leave(lease, host);
            } else if is_earlier(&lease.boot_id) && !lease.outlives_reboots() {
                self.end(lease, Ending::rebooted());
            } else if lease.volatile.expires.is_some() && self.machine.is_chosen(lease, host) {
                self.await_return(lease);
            } else {
                self.set_silence(lease, host, false);
            }
        }
        self.out.effects.push(Effect::Welcome { host, session: *session });
        self.out.reassigned.insert(host);
    }
}
