//! How leases begin, and what keeps them alive.

use std::{sync::Arc, time::Duration};

use tpud_api::error::{Error, Result, fail};

use super::{RESTART_GRACE, Step, restore::time_to_come_back};
use crate::lease::{Cause, Ending, Lease, LeaseId, Phase, Place, Rank, Request, Scope, Seat, Secret, Volatile};

impl Step<'_> {
    pub(super) fn acquire(
        &mut self,
        request: &Arc<Request>,
        wait: Duration,
        secret: &Secret,
        boot_id: &Option<Arc<str>>,
    ) -> Result<LeaseId> {
        let machine = &*self.machine;
        if let Some(earlier) = machine.ledger.repeat_of(request).cloned() {
            if !earlier.request.is_repeated_by(request) {
                let id = earlier.id;
                fail!(
                    INVALID_ARGUMENT,
                    "this request_id made lease {id} with other arguments; use a new one for each request"
                );
            }
            self.follow(&earlier, wait);
            return Ok(earlier.id);
        }

        machine.check_possible(request)?;
        let time_limit = machine.time_limit_for(request)?;
        let owner = &request.owner;
        let policy = &machine.policy;
        if machine.ledger.usage(owner).leases >= policy.leases_per_user {
            let limit = policy.leases_per_user;
            fail!(
                RESOURCE_EXHAUSTED,
                "{owner} has {limit} leases and waiters, the limit (limits.leases_per_user); release some"
            );
        }
        let place = machine.place_now(request, time_limit, self.now.time);
        if place.is_none() && wait.is_zero() {
            let obstacle = machine.obstacle(request);
            return Err(Error { message: format!("{obstacle}; try later, or wait in the queue"), ..obstacle });
        }
        if place.is_none() && machine.ledger.queue().waiters().len() >= policy.waiters {
            fail!(RESOURCE_EXHAUSTED, "the queue is full, at {} waiters (limits.waiters); try later", policy.waiters);
        }

        self.machine.counters.last_lease_id += 1;
        let lease = Lease {
            id: self.machine.counters.last_lease_id,
            secret: secret.clone(),
            request: request.clone(),
            boot_id: boot_id.clone(),
            wait,
            phase: Phase::Waiting,
            chips: Place::default(),
            fence: 0,
            since: self.now.wall,
            revocation: None,
            ranks: Default::default(),
            time_limit,
            turn: None,
            guests: Default::default(),
            account: Default::default(),
            volatile: Volatile {
                followers: 1 + u32::from(request.unattended),
                wait_until: self.after(wait),
                ..Volatile::default()
            },
        };
        let id = lease.id;
        match place {
            Some(place) => self.assign(lease, place),
            None => {
                // Behind an earmark and others like it, a newcomer changes the plan only if it can take chips back.
                // Those others may all have claims, though, and then the earmark may be due to it.
                let ledger = &self.machine.ledger;
                let leased = ledger.chips();
                let may_claim = !leased.idle.is_empty() || (!request.preemptible && !leased.preemptible.is_empty());
                let plan = &self.machine.plan;
                let is_behind = plan.earmark.is_some() && plan.claims.is_empty() && ledger.queue().has_line_for(&lease);
                self.reschedule = may_claim || !is_behind;
                self.save(lease);
            }
        }
        Ok(id)
    }

    /// Gives a waiter or a newcomer its chips.
    pub(super) fn assign(&mut self, mut lease: Lease, chips: Place) {
        // These chips may be all that a waiter needs to preempt, or may take the owner's own waiters over the cap.
        self.reschedule |= lease.request.preemptible || self.machine.policy.chips_per_user.is_some();
        // An earmark that an admin's priority has displaced must be made afresh.
        self.reschedule |= lease.request.priority.overall != 0;
        let longest_start = self.machine.longest_start(&lease.request);
        lease.volatile.time_up_at = lease.time_limit.map(|limit| self.after(longest_start.saturating_add(limit)));
        self.prepare(Lease { chips, ..lease });
    }

    pub(super) fn attach(&mut self, id: LeaseId, wait: Duration, rank: Option<&(usize, Rank)>) -> Result<()> {
        if let Some(&(host, _)) = rank
            && let Some(past) = self.machine.past_gang(id)
        {
            return Err(self.machine.answer_from_the_past(past, host));
        }
        let lease = self.machine.live_lease(id)?.clone();
        if !matches!(lease.request.scope, Scope::Stream { .. }) {
            fail!(FAILED_PRECONDITION, "lease {id} came from Acquire, so it has no stream; keep it with Renew");
        }
        if lease.request.gang.is_some() != rank.is_some() {
            fail!(FAILED_PRECONDITION, "give gang and local_job for a gang's lease, and for no other");
        }
        if rank.is_some_and(|(host, rank)| lease.ranks.get(host).is_some_and(|other| other.job != rank.job)) {
            fail!(FAILED_PRECONDITION, "another process is this host's rank of lease {id}");
        }
        let lease = self.follow(&lease, wait);
        if let Some((host, rank)) = rank {
            self.take_part(&lease, *host, rank);
        }
        Ok(())
    }

    pub(super) fn follow(&mut self, lease: &Lease, wait: Duration) -> Arc<Lease> {
        let mut lease = lease.clone();
        let Volatile { followers, is_out_of_touch, expires, wait_until, .. } = &mut lease.volatile;
        *is_out_of_touch = false;
        *followers = followers.saturating_add(1);
        *expires = match (&lease.phase, lease.request.scope) {
            (Phase::Active, Scope::Renewed { ttl }) => Some(self.after(ttl)),
            _ => None,
        };
        if !wait.is_zero() {
            *wait_until = self.after(wait);
        }
        self.reschedule |= *followers == 1 && lease.is_waiting();
        self.update(lease)
    }

    /// A follower has hung up.
    pub(super) fn detach(&mut self, id: LeaseId, seat: Option<Seat>) {
        let Ok(lease) = self.machine.live_lease(id).cloned() else { return };
        let mut lease = self.unfollow(&lease, seat);
        // Before the start, a rank that hangs up leaves its gang. Later, that says nothing of how it has fared.
        if let Some(seat) = seat
            && lease.fence == 0
            && lease.seats(seat)
            && !lease.volatile.attached.contains_key(&seat.host)
        {
            lease = self.leave(&lease, seat.host);
        }
        if lease.volatile.followers > 0 {
            return;
        }
        if !lease.ranks.is_empty() {
            return self.await_return(&lease);
        }
        let hung_up = || Ending::new(Cause::HungUp, "its holder hung up");
        let linger = match lease.request.scope {
            Scope::Stream { linger } if lease.is_waiting() => linger.min(RESTART_GRACE),
            Scope::Stream { linger } => linger,
            // The caller never saw the grant. Only a repeat of its request could still learn the secret.
            _ if lease.phase == Phase::Active && lease.request.request_id.is_some() => return,
            Scope::UntilReleased if !lease.request.hosted => return self.vacated(&lease, hung_up()),
            _ => Duration::ZERO,
        };
        if linger.is_zero() {
            self.end(&lease, hung_up());
        } else {
            self.update(lease.with(|it| it.volatile.expires = Some(self.after(linger))));
        }
    }

    pub(super) fn stranded(&mut self, id: LeaseId, seat: Option<Seat>) {
        let Ok(lease) = self.machine.live_lease(id).cloned() else { return };
        let mut lease = self.unfollow(&lease, seat);
        if lease.volatile.followers > 0 {
            return;
        }
        if lease.has_a_job_that_runs() && !lease.volatile.is_out_of_touch {
            // It is known to have run until now.
            let mut charged = Arc::unwrap_or_clone(lease);
            self.charge(&mut charged);
            charged.volatile.is_out_of_touch = true;
            lease = self.save(charged);
        }
        self.await_return(&lease);
    }

    fn unfollow(&mut self, lease: &Lease, seat: Option<Seat>) -> Arc<Lease> {
        let mut lease = lease.clone();
        lease.volatile.followers = lease.volatile.followers.saturating_sub(1);
        if let Some(seat) = seat
            && lease.seats(seat)
            && let Some(calls) = lease.volatile.attached.remove(&seat.host)
            && calls > 1
        {
            lease.volatile.attached.insert(seat.host, calls - 1);
        }
        self.update(lease)
    }

    pub(super) fn await_return(&mut self, lease: &Lease) {
        self.update(lease.with(|it| it.volatile.expires = time_to_come_back(lease).map(|time| self.after(time))));
    }

    pub(super) fn renew(&mut self, id: LeaseId) -> Result<()> {
        let lease = self.machine.live_lease(id)?;
        let ttl = match lease.request.scope {
            Scope::Stream { .. } => fail!(
                FAILED_PRECONDITION,
                "lease {id} lasts for as long as its job or its Hold does; it needs no renewal"
            ),
            Scope::UntilReleased => {
                fail!(FAILED_PRECONDITION, "lease {id} lasts until it is released; it needs no renewal")
            }
            _ if lease.phase != Phase::Active => fail!(FAILED_PRECONDITION, "lease {id} has not been granted yet"),
            Scope::Renewed { ttl } => ttl,
        };
        self.update(lease.with(|it| it.volatile.expires = Some(self.after(ttl))));
        Ok(())
    }

    pub(super) fn set_ttl(&mut self, id: LeaseId, ttl: Duration) -> Result<()> {
        self.renew(id)?;
        let mut lease = Lease::clone(self.machine.live_lease(id)?);
        Arc::make_mut(&mut lease.request).scope = Scope::Renewed { ttl };
        lease.volatile.expires = Some(self.after(ttl));
        self.save(lease);
        Ok(())
    }
}
