//! Takes back from the hosts the leases that the store has lost, as when etcd is restored from a snapshot.
//!
//! A lease that a host has and the store lacks has usually just ended. What tells a lost one is its fence: each leader
//! begins by skipping to the clock's, so a fence among those skipped was given by a history that the store lacks.

use std::sync::Arc;

use itertools::Itertools;

use super::Step;
use crate::lease::{Assignment, Cause, Effect, Ending, JobReport, Lease, Phase, Place, RankState, Record};

/// A host that stays away for more changes of leader than this is not believed.
const MOST_SKIPS_KEPT: usize = 64;

impl Step<'_> {
    pub(super) fn skip_fences_to(&mut self, fence: u64) {
        let machine = &mut *self.machine;
        let skipped = machine.counters.last_fence + 1..=fence;
        machine.counters.last_fence = machine.counters.last_fence.max(fence);
        if !skipped.is_empty() && machine.spans_daemons() {
            machine.skipped_fences.push_back(skipped);
            if machine.skipped_fences.len() > MOST_SKIPS_KEPT {
                machine.skipped_fences.pop_front();
            }
            self.out.records.push(Record::SkippedFences(machine.skipped_fences.iter().cloned().collect()));
        }
    }

    pub(super) fn adopt(&mut self, host: usize, held: &Assignment) {
        self.skip_fences_to(held.last_fence);
        self.machine.counters.last_lease_id = self.machine.counters.last_lease_id.max(held.last_lease_id);
        for part in &held.leases {
            let known = self.machine.ledger.get(part.id).filter(|it| it.key() == part.key() && it.fence == part.fence);
            match known.cloned() {
                Some(known) if self.machine.is_chosen(&known, host) => self.take_success(&known, part, host),
                known if self.machine.skipped_fences.iter().any(|skipped| skipped.contains(&part.fence)) => {
                    self.take_part_back(known, part);
                }
                _ => {}
            }
        }
    }

    fn take_success(&mut self, known: &Arc<Lease>, part: &Lease, host: usize) {
        if let Some(rank) = part.ranks.get(&host).filter(|rank| rank.state == RankState::Succeeded)
            && known.is_running_on(host)
        {
            let report = JobReport { is_gone: rank.is_gone, exit_status: rank.exit_status, ..JobReport::default() };
            self.settle(known, host, RankState::Succeeded, &report, Cause::RankFailed);
        }
    }

    /// `known` has the parts that other hosts have reported.
    fn take_part_back(&mut self, known: Option<Arc<Lease>>, part: &Lease) {
        let shares_a_chip = |other: &&Arc<Lease>| part.chips.iter().any(|chip| other.chips.binary_search(chip).is_ok());
        let in_the_way = self.machine.holders().filter(|other| other.key() != part.key()).filter(shares_a_chip);
        let in_the_way = in_the_way.cloned().collect_vec();
        if in_the_way.iter().any(|other| other.fence > part.fence) {
            return;
        }
        let superseded = || Ending::new(Cause::Released, "it had ended before the slice's state was restored");
        for other in in_the_way {
            let chips: Place = other.chips.iter().copied().filter(|chip| !part.chips.contains(chip)).collect();
            let rest = Lease { chips, ..Lease::clone(&other) };
            if rest.ending().is_some() {
                self.drain(rest);
            } else {
                self.end(&Arc::new(rest), superseded());
            }
        }

        let mut lease = match known {
            Some(known) => known.with(|it| {
                it.chips = it.chips.iter().merge(part.chips.iter()).copied().collect();
                it.ranks.extend(part.ranks.clone());
                it.guests.extend(part.guests.clone());
                if let Phase::Draining { occupied, .. } = &mut it.phase {
                    *occupied = true;
                }
            }),
            None => part.clone(),
        };
        match self.machine.ledger.get(lease.id) {
            // The store may have it from when it was waiting, and its holder may be back already.
            Some(stored) if stored.secret == lease.secret => {
                lease.volatile.followers = stored.volatile.followers;
                lease.volatile.attached = stored.volatile.attached.clone();
            }
            // Another lease has its id. Its holder can no longer name it, but its chips must still wait for its job.
            Some(_) => {
                self.machine.counters.last_lease_id += 1;
                let ending = Ending::new(Cause::Revoked, "its id was given again after the slice's state was restored");
                let occupied = lease.request.job.is_some() || !lease.ranks.is_empty() || !lease.guests.is_empty();
                lease.id = self.machine.counters.last_lease_id;
                lease.phase = Phase::Draining { ending, occupied };
            }
            None => {}
        }
        let lease = self.save(lease);
        self.out.effects.extend([Effect::Changed(lease.id), Effect::Adopted(lease.clone())]);
        self.take_up(&lease);
        self.reschedule = true;
    }
}
