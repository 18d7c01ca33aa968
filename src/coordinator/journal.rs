//! The latest grants, notices and ends, for those who watch leases.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use tpud_core::lease::{Effect, Ending, Lease, LeaseId, Machine, Notice};

use super::Snapshot;

const MOST_KEPT: usize = 4096;

#[derive(Clone)]
pub enum Happening {
    Granted,
    Notice,
    Ended(Ending),
}

#[derive(Default)]
pub struct Journal {
    /// The number of the first that is kept.
    first: u64,
    happenings: VecDeque<(Happening, Arc<Lease>)>,
    notices: HashMap<LeaseId, Notice>,
    /// The state after the last of them. It is not set, and nothing is kept, until someone watches.
    state: Option<Snapshot>,
}

impl Journal {
    /// The state, and the number of the next happening.
    pub fn begin(&mut self, latest: Snapshot) -> (Snapshot, u64) {
        if self.state.is_none() {
            self.notices = latest.holders().filter_map(|lease| Some((lease.id, lease.notice()?))).collect();
        }
        (self.state.get_or_insert(latest).clone(), self.end())
    }

    pub fn end(&self) -> u64 {
        self.first + self.happenings.len() as u64
    }

    /// `None` if some from there on have been dropped.
    pub fn since(&self, number: u64) -> Option<impl Iterator<Item = &(Happening, Arc<Lease>)>> {
        (self.first..=self.end()).contains(&number).then(|| self.happenings.range((number - self.first) as usize..))
    }

    /// Returns whether anything has happened.
    pub(super) fn record(&mut self, after: &Snapshot, effects: &[Effect]) -> bool {
        let Some(state) = &mut self.state else { return false };
        *state = after.clone();
        let before = self.end();
        for effect in effects {
            let happening = match effect {
                Effect::Granted { lease, .. } => Some((Happening::Granted, lease.clone())),
                Effect::Ended { lease, ending } => {
                    self.notices.remove(&lease.id);
                    Some((Happening::Ended(ending.clone()), lease.clone()))
                }
                Effect::Changed(id) => self.new_notice(after, *id),
                _ => None,
            };
            self.happenings.extend(happening);
        }
        let excess = self.happenings.len().saturating_sub(MOST_KEPT);
        self.happenings.drain(..excess);
        self.first += excess as u64;
        self.end() > before
    }

    fn new_notice(&mut self, machine: &Machine, id: LeaseId) -> Option<(Happening, Arc<Lease>)> {
        let lease = machine.live_lease(id).ok()?;
        let earlier = match lease.notice() {
            Some(notice) => self.notices.insert(id, notice),
            None => self.notices.remove(&id),
        };
        (earlier != lease.notice()).then(|| (Happening::Notice, lease.clone()))
    }
}
