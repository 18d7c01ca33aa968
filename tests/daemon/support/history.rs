//! What concurrent clients saw, and a checker for it.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use itertools::Itertools;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tonic::Code;
use tpud::{api::v1, client::Client};

use super::{Daemon, chips, eventually, ids_of, seconds};

/// Orders what all the clients do.
pub type Clock = Arc<AtomicU64>;

/// One lease, as its client saw it.
#[derive(Clone, Debug)]
pub struct Tenure {
    pub lease: v1::Lease,
    pub asked: u64,
    pub granted: u64,
    pub releasing: u64,
    pub released: u64,
    /// The daemon denied all knowledge of it while it was held.
    pub was_lost: bool,
}

/// The leases that the daemon listed between two moments.
pub struct Census {
    asked: u64,
    answered: u64,
    fences: BTreeSet<u64>,
}

#[derive(Default)]
pub struct History {
    pub tenures: Vec<Tenure>,
    pub censuses: Vec<Census>,
    pub left_over: Vec<v1::Lease>,
}

impl History {
    pub async fn take_census(&mut self, daemon: &Daemon, clock: &Clock) {
        let asked = clock.fetch_add(1, SeqCst);
        let leases =
            eventually("the daemon lists", async || daemon.client.list_leases(Default::default()).await.ok()).await;
        let fences =
            leases.iter().filter(|lease| lease.state() == v1::LeaseState::Active).map(|lease| lease.fence).collect();
        self.censuses.push(Census { asked, answered: clock.fetch_add(1, SeqCst), fences });
    }

    pub fn faults(&self) -> BTreeSet<&'static str> {
        let mut faults = BTreeSet::new();
        let mut check = |fault, is_present: bool| {
            if is_present {
                faults.insert(fault);
            }
        };

        let by_chip = self
            .tenures
            .iter()
            .flat_map(|tenure| ids_of(&tenure.lease).into_iter().map(move |id| (id, tenure)))
            .into_group_map();
        for tenures in by_chip.values() {
            for (earlier, later) in tenures.iter().sorted_by_key(|tenure| tenure.granted).tuple_windows() {
                check("double grant", later.granted < earlier.releasing);
                check("fences out of order", later.lease.fence <= earlier.lease.fence);
            }
        }
        // Walking down the fences: nothing with a higher one may have been granted before this was asked for.
        let mut first_higher_grant = u64::MAX;
        for tenure in self.tenures.iter().sorted_by_key(|tenure| tenure.lease.fence).rev() {
            check("fences out of order", first_higher_grant < tenure.asked);
            first_higher_grant = first_higher_grant.min(tenure.granted);
        }
        check("fences out of order", !self.tenures.iter().map(|tenure| tenure.lease.fence).all_unique());

        for tenure in &self.tenures {
            check("partial grant", !tenure.lease.demand.starts_with(&format!("{} chip", tenure.lease.chips.len())));
            check("lost acknowledgement", tenure.was_lost);
            for census in &self.censuses {
                let is_listed = census.fences.contains(&tenure.lease.fence);
                check(
                    "lost acknowledgement",
                    !is_listed && tenure.granted < census.asked && census.answered < tenure.releasing,
                );
                check("lost acknowledgement", is_listed && tenure.released < census.asked);
            }
        }
        check("leaked lease", !self.left_over.is_empty());
        faults
    }
}

pub async fn work(
    client: Client,
    seed: u64,
    sizes: &'static [i32],
    clock: Clock,
    grants: watch::Sender<usize>,
    stop: CancellationToken,
) -> Vec<Tenure> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut tenures = Vec::new();
    let now = || clock.fetch_add(1, SeqCst);
    while !stop.is_cancelled() {
        let wait = seconds(if rng.bool() { 20.0 } else { 0.0 });
        let asked = now();
        let reply = match client.acquire(v1::AcquireRequest { wait, ..chips(*rng.choice(sizes).unwrap()) }).await {
            Err(status) if matches!(status.code(), Code::ResourceExhausted | Code::DeadlineExceeded) => continue,
            // In a slice: there is no leader, or a host did not confirm.
            Err(status) if status.code() == Code::Unavailable => {
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            }
            outcome => outcome.unwrap(),
        };
        let lease = reply.lease.unwrap();
        let granted = now();
        grants.send_modify(|count| *count += 1);
        let mut was_lost = false;
        for _ in 0..rng.usize(1..4) {
            let renewal = client
                .leases()
                .renew(v1::RenewRequest { lease_id: lease.id.clone(), secret: reply.secret.clone(), ttl: None })
                .await;
            was_lost |= renewal.is_err_and(|status| matches!(status.code(), Code::NotFound | Code::PermissionDenied));
        }
        let releasing = now();
        was_lost |= client.release(&lease.id, &reply.secret).await.is_err();
        tenures.push(Tenure { lease, asked, granted, releasing, released: now(), was_lost });
    }
    tenures
}
