//! Amounts that are borrowed and given back.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;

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

    pub fn used(&self, name: &str) -> usize {
        self.used.lock().get(name).copied().unwrap_or(0)
    }

    pub fn take(self: &Arc<Self>, name: &Arc<str>, amount: usize) -> Option<Permit> {
        let mut used = self.used.lock();
        let total = used.get(name).unwrap_or(&0).saturating_add(amount);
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
