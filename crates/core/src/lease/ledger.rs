//! Every lease, with the indexes over them. All changes go through `put` and `remove`, so the indexes cannot drift.

use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use itertools::Itertools;

use super::{ChipSet, Grid, Lease, LeaseId, Principal, Request, Secret, Time, UnixUser, queue::Queue};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    /// Waiters count too.
    pub leases: usize,
    /// Those that count toward the cap.
    pub chips: usize,
}

#[derive(Clone, Debug)]
pub struct LeasedChips {
    pub all: ChipSet,
    /// Held by a live preemptible lease.
    pub preemptible: ChipSet,
    /// Held by a live lease that has been idle for longer than the limit.
    pub idle: ChipSet,
    pub draining: ChipSet,
    /// Draining for so long that no waiter should count on them.
    pub stuck: ChipSet,
}

/// Cloning is cheap: clones share their structure.
#[derive(Clone, Debug)]
pub struct Ledger {
    per_host: usize,
    /// The one host that has an agent, unless each has.
    only_agent: Option<usize>,
    /// Each host's agent's leases.
    duties: OrdSet<(usize, LeaseId)>,
    holders: OrdMap<LeaseId, Arc<Lease>>,
    queue: Queue,
    chips: Arc<LeasedChips>,
    deadlines: OrdSet<(Time, LeaseId)>,
    request_ids: OrdSet<(Secret, LeaseId)>,
    usage_by_name: OrdMap<Arc<str>, Usage>,
    usage_by_user: OrdMap<UnixUser, Usage>,
}

fn set_membership<T: Ord + Clone>(set: &mut OrdSet<T>, item: T, present: bool) {
    if present {
        set.insert(item);
    } else {
        set.remove(&item);
    }
}

fn count<K: Ord + Clone>(usage: &mut OrdMap<K, Usage>, owner: K, lease: &Lease, present: bool) {
    let Usage { leases, chips } = usage.get(&owner).copied().unwrap_or_default();
    let own = if lease.request.is_sure_to_yield() { 0 } else { lease.chips.len() };
    match (present, leases) {
        (true, _) => usage.insert(owner, Usage { leases: leases + 1, chips: chips + own }),
        (false, 1) => usage.remove(&owner),
        (false, _) => usage.insert(owner, Usage { leases: leases - 1, chips: chips - own }),
    };
}

/// All that the indexes take from it, apart from its owner, chips and deadline.
fn standing(lease: &Lease) -> impl PartialEq {
    let phase = (lease.is_waiting(), lease.ending().is_some(), lease.is_stuck());
    (phase, lease.volatile.activity.is_overdue, lease.turn, lease.request.is_sure_to_yield())
}

impl Ledger {
    pub fn new(grid: &Grid, only_agent: Option<usize>) -> Self {
        let none = || ChipSet::empty(grid.chip_count());
        Self {
            per_host: grid.per_host(),
            only_agent,
            duties: OrdSet::new(),
            holders: OrdMap::new(),
            queue: Queue::default(),
            chips: Arc::new(LeasedChips {
                all: none(),
                preemptible: none(),
                idle: none(),
                draining: none(),
                stuck: none(),
            }),
            deadlines: OrdSet::new(),
            request_ids: OrdSet::new(),
            usage_by_name: OrdMap::new(),
            usage_by_user: OrdMap::new(),
        }
    }

    pub fn get(&self, id: LeaseId) -> Option<&Arc<Lease>> {
        self.holders.get(&id).or_else(|| self.queue.waiters().get(&id))
    }

    /// The leases that have chips.
    pub fn holders(&self) -> &OrdMap<LeaseId, Arc<Lease>> {
        &self.holders
    }

    pub fn queue(&self) -> &Queue {
        &self.queue
    }

    pub fn reorder_queue(&mut self, recent_use: impl Fn(&str) -> f64) {
        self.queue.reorder(recent_use);
    }

    pub fn chips(&self) -> &LeasedChips {
        &self.chips
    }

    /// The hosts whose agents have a part in a lease. A simulator that plays every host runs all their driver processes.
    pub fn agents_of(&self, lease: &Lease) -> Vec<usize> {
        let is_on = |host: usize| lease.has_chip_among(&(host * self.per_host..(host + 1) * self.per_host));
        match self.only_agent {
            Some(only) if is_on(only) || (lease.request.hosted && !lease.chips.is_empty()) => vec![only],
            Some(_) => Vec::new(),
            None => lease.chips.iter().map(|chip| chip / self.per_host).dedup().collect(),
        }
    }

    pub fn duties_of(&self, host: usize) -> impl Iterator<Item = &Arc<Lease>> {
        self.duties.range((host, 0)..=(host, LeaseId::MAX)).map(|(_, id)| &self.holders[id])
    }

    pub fn next_deadline(&self) -> Option<(Time, LeaseId)> {
        self.deadlines.get_min().copied()
    }

    /// The live lease that the same caller made with the same request id.
    pub fn repeat_of(&self, request: &Request) -> Option<&Arc<Lease>> {
        let request_id = request.request_id.as_ref()?;
        let namesakes = self.request_ids.range((request_id.clone(), 0)..=(request_id.clone(), LeaseId::MAX));
        namesakes.filter_map(|&(_, id)| self.get(id)).find(|lease| lease.request.caller.is(&request.caller))
    }

    /// An owner counts both by name and by uid, so that a failed look-up gives nobody a second allowance.
    pub fn usage(&self, owner: &Principal) -> Usage {
        let by_name = self.usage_by_name.get(owner.name()).copied().unwrap_or_default();
        let by_user = owner.unix_user().and_then(|user| self.usage_by_user.get(&user)).copied().unwrap_or_default();
        Usage { leases: by_name.leases.max(by_user.leases), chips: by_name.chips.max(by_user.chips) }
    }

    /// Adds a lease, or replaces the one with its id.
    pub fn put(&mut self, lease: Lease) -> Arc<Lease> {
        let lease = Arc::new(lease);
        match self.get(lease.id).cloned() {
            // A renewal, which must not cost time for each chip.
            Some(old) if standing(&old) == standing(&lease) && Arc::ptr_eq(&old.chips, &lease.chips) => {
                self.index_deadline(&old, false);
            }
            _ => {
                self.remove(lease.id);
                self.index_holdings(&lease, true);
            }
        }
        self.index_deadline(&lease, true);
        if lease.is_waiting() {
            self.queue.insert(lease.clone());
        } else {
            self.holders.insert(lease.id, lease.clone());
        }
        lease
    }

    pub fn remove(&mut self, id: LeaseId) {
        let Some(lease) = self.get(id).cloned() else { return };
        if lease.is_waiting() {
            self.queue.remove(&lease);
        } else {
            self.holders.remove(&id);
        }
        self.index_deadline(&lease, false);
        self.index_holdings(&lease, false);
    }

    fn index_deadline(&mut self, lease: &Lease, present: bool) {
        if let Some(at) = lease.next_deadline() {
            set_membership(&mut self.deadlines, (at, lease.id), present);
        }
    }

    fn index_holdings(&mut self, lease: &Lease, present: bool) {
        let draining = lease.ending().is_some();
        if !draining && let Some(request_id) = &lease.request.request_id {
            set_membership(&mut self.request_ids, (request_id.clone(), lease.id), present);
        }

        let owner = &lease.request.owner;
        count(&mut self.usage_by_name, owner.name().into(), lease, present);
        if let Some(user) = owner.unix_user() {
            count(&mut self.usage_by_user, user, lease, present);
        }

        for host in self.agents_of(lease) {
            set_membership(&mut self.duties, (host, lease.id), present);
        }
        if !lease.chips.is_empty() {
            let sets = Arc::make_mut(&mut self.chips);
            for (set, belongs) in [
                (&mut sets.all, true),
                (&mut sets.preemptible, lease.request.preemptible && !draining),
                (&mut sets.idle, lease.volatile.activity.is_overdue),
                (&mut sets.draining, draining),
                (&mut sets.stuck, lease.is_stuck()),
            ] {
                if belongs {
                    set.set_all(&lease.chips, present);
                }
            }
        }
    }
}
