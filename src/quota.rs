//! Amounts that are borrowed and given back.

use std::{collections::HashMap, hash::Hash, sync::Arc};

use parking_lot::Mutex;

/// An amount that each name may use at once.
pub struct Quota<K = Arc<str>> {
    pub limit: usize,
    used: Mutex<HashMap<K, usize>>,
}

/// Gives its amount back when dropped.
pub struct Permit<K: Hash + Eq = Arc<str>> {
    quota: Arc<Quota<K>>,
    name: K,
    amount: usize,
}

impl<K: Hash + Eq + Clone> Quota<K> {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, used: Mutex::default() })
    }

    pub fn used(&self, name: &K) -> usize {
        self.used.lock().get(name).copied().unwrap_or(0)
    }

    pub fn take(self: &Arc<Self>, name: &K, amount: usize) -> Option<Permit<K>> {
        let mut used = self.used.lock();
        let total = used.get(name).unwrap_or(&0).saturating_add(amount);
        if total > self.limit {
            return None;
        }
        used.insert(name.clone(), total);
        Some(Permit { quota: self.clone(), name: name.clone(), amount })
    }
}

impl<K: Hash + Eq + Clone> Permit<K> {
    /// Returns whether there was room. There always is for less.
    pub fn resize(&mut self, amount: usize) -> bool {
        let mut used = self.quota.used.lock();
        let total = used.entry(self.name.clone()).or_default();
        let wanted = (*total - self.amount).saturating_add(amount);
        let fits = amount <= self.amount || wanted <= self.quota.limit;
        if fits {
            *total = wanted;
            self.amount = amount;
        }
        fits
    }
}

impl<K: Hash + Eq> Drop for Permit<K> {
    fn drop(&mut self) {
        let mut used = self.quota.used.lock();
        if let Some(total) = used.get_mut(&self.name)
            && *total > self.amount
        {
            *total -= self.amount;
        } else {
            used.remove(&self.name);
        }
    }
}
