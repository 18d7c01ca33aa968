//! What a lease has used, for its owner's share and for the history.

use std::time::{Duration, SystemTime};

use imbl::OrdMap;

use super::{Lease, Place, Time};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Account {
    /// From the request to the grant.
    pub waited: Duration,
    /// Up to `charged_until`. Chips that drain count too.
    pub chip_seconds: f64,
    /// The grant, if it is not set.
    pub charged_until: Option<SystemTime>,
    /// Nothing more is charged, since its job went at some unknown time after `charged_until`.
    pub is_closed: bool,
    pub ended: Option<SystemTime>,
    /// All that it had when it ended.
    pub chips: Place,
    pub peak_memory_bytes: Option<u64>,
    /// For how long its duty cycle has been known, and the integral of that over this time.
    pub measured_seconds: f64,
    pub duty_seconds: f64,
}

impl Account {
    /// In percent.
    pub fn mean_duty_cycle(&self) -> Option<f64> {
        (self.measured_seconds > 0.0).then(|| self.duty_seconds / self.measured_seconds)
    }
}

/// What libtpu says of a job's chips.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Load {
    pub memory_used_bytes: Option<u64>,
    pub memory_total_bytes: Option<u64>,
    /// In percent.
    pub duty_cycle: Option<f64>,
    /// Every chip has been heard of, and is doing nothing.
    pub is_idle: bool,
}

/// An active lease's load. The machine's decisions rest only on `is_overdue`; the rest is for display and accounts.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Activity {
    pub by_host: OrdMap<usize, Load>,
    /// When the load was last added to the account.
    pub noted_at: Time,
    pub idle_since: Option<Time>,
    /// When it will have been idle for longer than the limit.
    pub overdue_at: Option<Time>,
    pub is_overdue: bool,
}

impl Activity {
    /// Over the hosts where it is known.
    pub fn load(&self) -> Option<Load> {
        if self.by_host.is_empty() {
            return None;
        }
        let all = || self.by_host.values();
        let duty_cycles: Vec<_> = all().filter_map(|load| load.duty_cycle).collect();
        Some(Load {
            memory_used_bytes: all().filter_map(|load| load.memory_used_bytes).reduce(u64::saturating_add),
            memory_total_bytes: all().filter_map(|load| load.memory_total_bytes).reduce(u64::saturating_add),
            duty_cycle: (!duty_cycles.is_empty()).then(|| duty_cycles.iter().sum::<f64>() / duty_cycles.len() as f64),
            is_idle: self.idle_since.is_some(),
        })
    }
}

/// An owner's recent use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Share {
    pub chip_seconds: f64,
    pub as_of: SystemTime,
}

impl Share {
    pub fn at(self, now: SystemTime, half_life: Duration) -> f64 {
        let age = now.duration_since(self.as_of).unwrap_or_default();
        self.chip_seconds * 0.5_f64.powf(age.div_duration_f64(half_life))
    }
}

impl Lease {
    pub fn charged_until(&self) -> SystemTime {
        self.account.charged_until.unwrap_or(self.since)
    }

    /// The chip-seconds that its account does not have yet, and is expected to get.
    pub fn uncharged(&self, now: SystemTime) -> f64 {
        let may_have_gone = self.ending().is_some() && self.volatile.is_out_of_touch;
        if self.fence == 0 || self.account.is_closed || may_have_gone { 0.0 } else { self.chip_seconds_until(now) }
    }

    pub(super) fn chip_seconds_until(&self, time: SystemTime) -> f64 {
        self.chips.len() as f64 * time.duration_since(self.charged_until()).unwrap_or_default().as_secs_f64()
    }

    /// Brings the account's figures of load up to date.
    pub(super) fn note_load(&mut self, now: Time) {
        let activity = &mut self.volatile.activity;
        let seconds = now.saturating_sub(activity.noted_at).as_secs_f64();
        activity.noted_at = now;
        let load = activity.load().unwrap_or_default();
        let account = &mut self.account;
        account.peak_memory_bytes = account.peak_memory_bytes.max(load.memory_used_bytes);
        if let Some(duty_cycle) = load.duty_cycle {
            account.measured_seconds += seconds;
            account.duty_seconds += duty_cycle * seconds;
        }
    }
}
