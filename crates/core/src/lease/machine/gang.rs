//! How processes join a gang: one lease, with a rank on each of several hosts.
//!
//! A gang is known by its owner, name, command and launch id. Without that id, all that tells launches apart is that a
//! host takes part in each once. So a process joins the oldest such gang that its host has not been in: first one that
//! has yet to start and may need it, then one that runs, then one that is over.

use std::{sync::Arc, time::Duration};

use tpud_api::error::{Result, fail};

use super::Step;
use crate::lease::{Lease, LeaseId, Rank, RankState, Request, Secret};

fn asks_alike(lease: &Lease, request: &Request) -> bool {
    let terms = |it: &Request| (it.demand.clone(), it.preemptible, it.time_limit);
    terms(&lease.request) == terms(request)
}

impl Step<'_> {
    /// Returns no lease if the gang has already run without this host.
    pub(super) fn join(
        &mut self,
        request: &Arc<Request>,
        wait: Duration,
        secret: &Secret,
        host: usize,
        rank: &Rank,
    ) -> Result<Option<LeaseId>> {
        let machine = &*self.machine;
        let live = || machine.leases_after(0).filter(|lease| lease.ending().is_none() && lease.is_gang_of(request));
        let past = || machine.past_gangs.all().filter(|past| past.lease.is_gang_of(request));
        let is_repeat =
            |lease: &Lease| lease.ranks.get(&host).is_some_and(|it| (it.job, it.attempt) == (rank.job, rank.attempt));
        let is_new_to = |lease: &Lease| !lease.ranks.contains_key(&host);
        let launch = request.gang.as_ref().map(|gang| &*gang.launch).filter(|launch| !launch.is_empty());

        // A launch id leaves no doubt. Without one, a gang that never started is simply tried again.
        let is_over_for_it = |past: &Lease| is_repeat(past) || (launch.is_some() && past.fence == 0);
        if let Some(past) = past().find(|past| is_over_for_it(&past.lease)) {
            return Err(machine.answer_from_the_past(&past.lease, host));
        }
        let taken = live().chain(past().map(|past| &past.lease)).find(|lease| !is_new_to(lease) && !is_repeat(lease));
        if let Some(launch) = launch
            && let Some(lease) = taken
        {
            let id = lease.id;
            fail!(
                FAILED_PRECONDITION,
                "this host has joined the launch {launch} already (lease {id}); give a new launch id"
            );
        }

        let found = (live().find(|lease| is_repeat(lease)))
            .or_else(|| live().find(|lease| lease.fence == 0 && is_new_to(lease)))
            .or_else(|| {
                live().find(|lease| is_new_to(lease) && !machine.is_chosen(lease, host) && asks_alike(lease, request))
            });
        let is_late_for = |lease: &Lease| lease.fence > 0 && is_new_to(lease) && asks_alike(lease, request);
        let missed = past().find(|past| past.late_until > self.now.time && is_late_for(&past.lease)).cloned();
        let lease = match (found.cloned(), missed) {
            (Some(lease), _) if !asks_alike(&lease, request) => {
                let (id, demand) = (lease.id, &lease.request.demand);
                fail!(INVALID_ARGUMENT, "this gang's lease {id} is for {demand}; every host must ask for the same")
            }
            (Some(lease), _) => self.follow(&lease, Duration::ZERO),
            (None, Some(mut missed)) => {
                Arc::make_mut(&mut missed.lease).ranks.insert(host, not_needed(rank));
                self.keep_past_gang(missed);
                return Ok(None);
            }
            (None, None) => {
                let id = self.acquire(request, wait, secret, &None)?;
                self.machine.lease(id)?.clone()
            }
        };
        self.take_part(&lease, host, rank);
        Ok(Some(lease.id))
    }

    /// For a call that has just attached.
    pub(super) fn take_part(&mut self, lease: &Lease, host: usize, rank: &Rank) {
        let mut lease = lease.clone();
        *lease.volatile.attached.entry(host).or_default() += 1;
        let lease = if lease.ranks.contains_key(&host) {
            self.update(lease)
        } else {
            lease.ranks.insert(host, if lease.fence > 0 { not_needed(rank) } else { rank.clone() });
            self.save(lease)
        };
        self.regather(&lease);
    }

    /// Before the start, a host that has left may join again.
    pub(super) fn leave(&mut self, lease: &Lease, host: usize) -> Arc<Lease> {
        let lease = self.save(lease.with(|it| {
            it.ranks.remove(&host);
            it.volatile.attached.remove(&host);
        }));
        self.regather(&lease);
        self.machine.ledger.get(lease.id).cloned().unwrap_or(lease)
    }
}

pub(super) fn not_needed(rank: &Rank) -> Rank {
    Rank { state: RankState::NotNeeded, is_gone: true, ..rank.clone() }
}
