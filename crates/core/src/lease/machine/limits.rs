//! What takes a lease away without anyone asking: its time limit, its idleness, and the cloud.

use std::{sync::Arc, time::Duration};

use itertools::Itertools;
use tpud_api::error::{Result, fail};

use super::{Machine, Step};
use crate::{
    lease::{Cause, Lease, Load, Phase, Principal, Request, Scope, Warnings},
    text,
};

pub const SPOT_PREEMPTION: &str = "the cloud is taking back this spot VM";

fn is_exempt(request: &Request) -> bool {
    request.scope == Scope::UntilReleased || request.caller == Principal::Probe
}

impl Machine {
    pub(super) fn time_limit_for(&self, request: &Request) -> Result<Option<Duration>> {
        if is_exempt(request) {
            return Ok(None);
        }
        match (request.time_limit, self.policy.max_time) {
            (Some(asked), Some(most)) if asked > most => {
                let (asked, most) = (text::span(asked), text::span(most));
                fail!(
                    INVALID_ARGUMENT,
                    "a time limit of {asked} is more than the {most} that is allowed here (max_time)"
                )
            }
            (asked, most) => Ok(asked.or(most)),
        }
    }
}

impl Step<'_> {
    pub(super) fn time_is_up(&mut self, lease: &Lease) {
        let lease = self.update(lease.with(|it| it.volatile.time_up_at = None));
        let message = format!("it has reached its time limit of {}", text::span(lease.time_limit.unwrap_or_default()));
        self.give_notice(&lease, Cause::TimeLimit, &message.into(), self.machine.policy.notice);
    }

    /// `load` is `None` if it is not known.
    pub(super) fn load_seen(&mut self, lease: &Lease, host: usize, load: Option<Load>) {
        if lease.phase != Phase::Active || lease.volatile.activity.by_host.get(&host) == load.as_ref() {
            return;
        }
        let mut lease = lease.clone();
        lease.note_load(self.now.time);
        let hosts = self.machine.hosts_of(&lease).count();
        // A job that is stopping under a notice reports no load, which is no reason to withdraw the notice.
        let is_stopping = lease.volatile.preemption.is_some() && load.is_none();
        let activity = &mut lease.volatile.activity;
        match load {
            Some(load) => activity.by_host.insert(host, load),
            None => activity.by_host.remove(&host),
        };
        let is_idle = activity.by_host.values().filter(|load| load.is_idle).count() == hosts;
        if is_idle && activity.idle_since.is_none() {
            let limit = if is_exempt(&lease.request) { None } else { self.machine.policy.idle_limit };
            activity.idle_since = Some(self.now.time);
            activity.overdue_at = limit.map(|limit| self.after(limit));
        } else if !is_idle && !(is_stopping && activity.is_overdue) {
            self.reschedule |= activity.is_overdue;
            activity.idle_since = None;
            activity.overdue_at = None;
            activity.is_overdue = false;
        }
        self.update(lease);
    }

    /// From now on it yields to a waiter, as a preemptible lease does.
    pub(super) fn idle_for_too_long(&mut self, lease: &Lease) {
        self.update(lease.with(|it| {
            it.volatile.activity.overdue_at = None;
            it.volatile.activity.is_overdue = true;
        }));
        self.reschedule = true;
    }

    pub(super) fn warned(&mut self, host: usize, warnings: &Warnings) {
        if self.machine.conditions.warnings.get(&host).unwrap_or(&Warnings::default()) != warnings {
            Arc::make_mut(&mut self.machine.conditions).set_warnings(host, warnings);
            self.machine.revision += 1;
            self.reschedule = true;
            self.warn_of_spot_preemption();
        }
    }

    /// A slice is taken back as a whole, so one host's word counts for all.
    pub(super) fn warn_of_spot_preemption(&mut self) {
        if self.machine.conditions.is_preempted {
            for lease in self.machine.holders().filter(|lease| lease.ending().is_none()).cloned().collect_vec() {
                self.give_notice(&lease, Cause::SpotPreempted, &SPOT_PREEMPTION.into(), self.machine.policy.notice);
            }
        }
    }
}
