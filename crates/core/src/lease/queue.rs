//! The waiters, grouped so that scheduling costs time for each kind of request and not for each waiter.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    ops::Bound,
    sync::Arc,
    time::Duration,
};

use imbl::{OrdMap, OrdSet};
use itertools::Itertools;

use super::{Demand, Lease, LeaseId, Principal, Priority};

/// Waiters that differ in nothing that scheduling looks at. They go by arrival, and if the first cannot run, neither can
/// the rest.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Line {
    owner: Principal,
    priority: Priority,
    turn: Option<u64>,
    demand: Demand,
    preemptible: bool,
    /// `None` if it cannot be held to a time limit.
    terms_of_loan: Option<TermsOfLoan>,
}

/// All that says for how long a waiter would keep borrowed chips: its time limit, and how long it could take to start.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct TermsOfLoan {
    time_limit: Option<Duration>,
    hosted: bool,
    barrier: Option<Duration>,
}

impl Line {
    fn of(waiter: &Lease) -> Self {
        let request = &waiter.request;
        let terms = TermsOfLoan {
            time_limit: waiter.time_limit,
            hosted: request.hosted,
            barrier: request.gang.as_ref().map(|gang| gang.barrier),
        };
        Self {
            owner: request.owner.clone(),
            priority: request.priority,
            turn: waiter.turn,
            demand: request.demand.clone(),
            preemptible: request.preemptible,
            terms_of_loan: request.can_be_taken_back().then_some(terms),
        }
    }
}

/// A waiter's place in the order. The least goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    overall_priority: Reverse<i32>,
    turn: u64,
    recent_chip_micros: u64,
    pub seniority: Seniority,
}

/// An owner's priority moves their other waiters back, and none forward. So it costs other owners nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Seniority {
    /// Its own, or that of the newest waiter to which its owner has given a higher priority.
    arrival: LeaseId,
    own_priority: Reverse<i32>,
    pub id: LeaseId,
}

#[derive(Debug, Default)]
struct Standing {
    recent_chip_micros: u64,
    /// For each of the owner's priorities, the newest waiter that has at least that.
    newest: BTreeMap<i32, LeaseId>,
}

#[derive(Clone, Debug, Default)]
pub struct Queue {
    waiters: OrdMap<LeaseId, Arc<Lease>>,
    lines: OrdMap<Line, OrdSet<LeaseId>>,
    /// By the owner's name, as of the last [`Self::reorder`].
    standings: Arc<HashMap<String, Standing>>,
}

impl Queue {
    /// Oldest first.
    pub fn waiters(&self) -> &OrdMap<LeaseId, Arc<Lease>> {
        &self.waiters
    }

    pub fn insert(&mut self, waiter: Arc<Lease>) {
        self.lines.entry(Line::of(&waiter)).or_default().insert(waiter.id);
        self.waiters.insert(waiter.id, waiter);
    }

    pub fn remove(&mut self, waiter: &Lease) {
        self.waiters.remove(&waiter.id);
        let line = Line::of(waiter);
        if let Some(members) = self.lines.get_mut(&line) {
            members.remove(&waiter.id);
            if members.is_empty() {
                self.lines.remove(&line);
            }
        }
    }

    pub fn has_several_owners(&self) -> bool {
        !self.lines.keys().map(|line| line.owner.name()).all_equal()
    }

    /// `recent_use` is in chip-seconds, by the owner's name.
    pub fn reorder(&mut self, recent_use: impl Fn(&str) -> f64) {
        let mut standings = HashMap::<String, Standing>::new();
        for (line, members) in &self.lines {
            let standing = standings.entry(line.owner.name().to_owned()).or_default();
            let newest = standing.newest.entry(line.priority.own).or_default();
            *newest = members.get_max().map_or(*newest, |&id| id.max(*newest));
        }
        for (owner, standing) in &mut standings {
            standing.recent_chip_micros = (recent_use(owner) * 1e6) as u64;
            let mut newest_so_far = 0;
            for newest in standing.newest.values_mut().rev() {
                newest_so_far = newest_so_far.max(*newest);
                *newest = newest_so_far;
            }
        }
        self.standings = Arc::new(standings);
    }

    pub fn key(&self, waiter: &Lease) -> Key {
        self.keys_in(&Line::of(waiter))(waiter.id)
    }

    fn keys_in(&self, line: &Line) -> impl Fn(LeaseId) -> Key + use<> {
        let Priority { overall, own } = line.priority;
        let turn = line.turn.unwrap_or(u64::MAX);
        let standing = self.standings.get(line.owner.name());
        let recent_chip_micros = standing.map_or(0, |it| it.recent_chip_micros);
        let preferred = standing.and_then(|it| it.newest.range((Bound::Excluded(own), Bound::Unbounded)).next());
        let not_before = preferred.map_or(0, |(_, &id)| id);
        move |id| {
            let seniority = Seniority { arrival: id.max(not_before), own_priority: Reverse(own), id };
            Key { overall_priority: Reverse(overall), turn, recent_chip_micros, seniority }
        }
    }

    pub fn in_order(&self) -> impl Iterator<Item = &Arc<Lease>> {
        let lines = self.lines.iter().map(|(line, members)| members.iter().copied().map(self.keys_in(line)));
        lines.kmerge().map(|key| &self.waiters[&key.seniority.id])
    }

    pub fn heads_of_lines(&self) -> impl Iterator<Item = &Arc<Lease>> {
        self.lines.values().filter_map(|members| self.waiters.get(members.get_min()?))
    }

    /// Whether there are others like it.
    pub fn has_line_for(&self, newcomer: &Lease) -> bool {
        self.lines.contains_key(&Line::of(newcomer))
    }

    /// Who stands, or stood, behind this waiter in its line.
    pub fn next_in_line(&self, waiter: &Lease) -> Option<&Arc<Lease>> {
        let mut later = self.lines.get(&Line::of(waiter))?.range((Bound::Excluded(waiter.id), Bound::Unbounded));
        self.waiters.get(later.next()?)
    }

    /// Later than any waiter's.
    pub fn next_turn(&self) -> u64 {
        self.lines.keys().filter_map(|line| line.turn).max().unwrap_or(0) + 1
    }

    /// 1 for the first in the order.
    pub fn position(&self, waiter: &Lease) -> usize {
        let ours = self.key(waiter);
        let behind = self.lines.iter().map(|(line, members)| {
            let key_of = self.keys_in(line);
            match members.get_min() {
                Some(&first) if key_of(first) > ours => members.len(),
                // Counted from the back, because it is nearly always the newest of a line who asks.
                _ => members.iter().rev().take_while(|&&id| key_of(id) > ours).count(),
            }
        });
        (self.waiters.len() - behind.sum::<usize>()).max(1)
    }
}
