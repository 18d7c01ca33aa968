//! The limits that keep one caller from exhausting the daemon.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde::Deserialize;

use crate::text::Span;

/// Enough to name every chip of the largest slice, with every label.
pub const LARGEST_REQUEST_BYTES: usize = 64 * 1024;

/// The `[limits]` table of the config file.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// Also the longest `linger` and the longest grace of a revocation.
    pub ttl: Span,
    pub waiters: usize,
    pub leases_per_user: usize,
    pub connections: usize,
    /// For each Unix user, and each IP address.
    pub connections_per_peer: usize,
    pub streams_per_connection: u32,
    pub calls_per_user: usize,
    /// Large replies that have been prepared and not yet read.
    pub unread_mib_per_user: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            ttl: Span(Duration::from_secs(7 * 24 * 3600)),
            waiters: 50_000,
            leases_per_user: 20_000,
            connections: 16_384,
            connections_per_peer: 4096,
            streams_per_connection: 16_384,
            calls_per_user: 25_000,
            unread_mib_per_user: 512,
        }
    }
}

/// An amount that each name may use at once.
pub struct Quota {
    pub limit: usize,
    used: Mutex<HashMap<Arc<str>, usize>>,
}

/// Gives its amount back when dropped.
pub struct Permit {
    quota: Arc<Quota>,
    name: Arc<str>,
    amount: usize,
}

impl Quota {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, used: Mutex::default() })
    }

    pub fn take(self: &Arc<Self>, name: &Arc<str>, amount: usize) -> Option<Permit> {
        let mut used = self.used.lock();
        let total = used.get(name).unwrap_or(&0) + amount;
        (total <= self.limit).then(|| {
            used.insert(name.clone(), total);
            Permit { quota: self.clone(), name: name.clone(), amount }
        })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut used = self.quota.used.lock();
        match used.get_mut(&self.name) {
            Some(total) if *total > self.amount => *total -= self.amount,
            _ => _ = used.remove(&self.name),
        }
    }
}
