//! Seeded days in a lab, played on the queue by arrival and on the fair one.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use itertools::Itertools;

use super::{bench::Bench, *};
use crate::lease::{Effect, Outbox};

struct Job {
    arrives: Duration,
    owner: String,
    chips: usize,
    runs_for: Duration,
}

/// One user queues a sweep at the start. Five others each come with a job now and then while that lasts.
fn trace(seed: u64, [sweep_sizes, light_sizes]: [&[usize]; 2]) -> Vec<Job> {
    let mut rng = Rng::with_seed(seed);
    let mut job = |owner: &str, within: u64, sizes: &[usize]| Job {
        arrives: Duration::from_secs(rng.u64(0..=within)),
        owner: owner.to_owned(),
        chips: *rng.choice(sizes).unwrap(),
        runs_for: Duration::from_secs((300.0 * 24_f64.powf(rng.f64())) as u64),
    };
    let mut jobs = (0..300).map(|_| job("sweep", 0, sweep_sizes)).collect_vec();
    jobs.extend((0..20).map(|number| job(&format!("light {}", number % 5), 16 * 3600, light_sizes)));
    jobs.sort_by_key(|job| job.arrives);
    jobs
}

#[derive(Debug, Default)]
struct Outcome {
    light_waits: Vec<Duration>,
    used_chip_seconds: f64,
    offered_chip_seconds: f64,
}

impl Outcome {
    fn median_wait(&self) -> Duration {
        *self.light_waits.iter().sorted().nth(self.light_waits.len() / 2).unwrap()
    }

    fn utilisation(&self) -> f64 {
        self.used_chip_seconds / self.offered_chip_seconds
    }

    /// With `gives_limits`, each job asks for half as much time again as it needs.
    fn play(&mut self, jobs: &[Job], half_life: Option<Duration>, gives_limits: bool) {
        let mut bench = Bench::new("v6e-8", None);
        let policy = &mut bench.machine.policy;
        (policy.half_life, policy.waiters, policy.leases_per_user) = (half_life, jobs.len(), jobs.len());
        let (mut arrivals, mut by_id, mut ends) = (jobs.iter().peekable(), BTreeMap::new(), BTreeSet::new());
        while let Some(next) =
            arrivals.peek().map(|job| job.arrives).into_iter().chain(ends.first().map(|&(at, _)| at)).min()
        {
            bench.pass(next - bench.now.time);
            let event = match arrivals.next_if(|job| job.arrives == next) {
                Some(job) => {
                    by_id.insert(by_id.len() as LeaseId + 1, job);
                    let time_limit = gives_limits.then(|| job.runs_for * 3 / 2);
                    acquire(
                        Request { supervised: true, time_limit, ..request(&job.owner, job.chips) },
                        Duration::MAX,
                        None,
                    )
                }
                None => Event::release(ends.pop_first().unwrap().1),
            };
            let mut out = Outbox::default();
            bench.machine.apply(bench.now, &event, &mut out).unwrap();
            for effect in out.effects {
                let Effect::Granted { lease, waited } = effect else { continue };
                let job = by_id[&lease.id];
                ends.insert((next + job.runs_for, lease.id));
                self.light_waits.extend((job.owner != "sweep").then_some(waited));
                self.used_chip_seconds += job.chips as f64 * job.runs_for.as_secs_f64();
            }
        }
        assert_eq!(bench.machine.waiter_count(), 0);
        self.offered_chip_seconds += 8.0 * bench.now.time.as_secs_f64();
    }
}

/// By arrival, with fair turns, and with those and time limits.
fn compare(sizes: [&[usize]; 2]) -> [Outcome; 3] {
    let seeds = (steps() as u64 / 50_000).max(3);
    [(None, false), (Some(WEEK), false), (Some(WEEK), true)].map(|(half_life, limits)| {
        let mut outcome = Outcome::default();
        (0..seeds).for_each(|seed| outcome.play(&trace(seed, sizes), half_life, limits));
        let (wait, utilisation) = (outcome.median_wait(), outcome.utilisation());
        println!("{sizes:?}, {half_life:?}, limits {limits}: median wait {wait:?}, utilisation {utilisation:.4}");
        outcome
    })
}

#[test]
fn fair_turns_shorten_a_light_users_wait_and_time_limits_raise_utilisation() {
    let (small, any): (&[usize], &[usize]) = (&[1, 1, 2, 4], &[1, 1, 2, 4, 8]);
    // Each whole-host job that goes ahead of a sweep of single chips has the host emptied for it, which costs more.
    for (sizes, most_lost) in [([small, small], 0.02), ([any, any], 0.02), ([&[1], any], 0.08)] {
        let [by_arrival, fair, limited] = compare(sizes);
        assert!(fair.median_wait() * 10 <= by_arrival.median_wait());
        assert!(fair.utilisation() >= by_arrival.utilisation() - most_lost);
        assert!(limited.utilisation() > by_arrival.utilisation());
    }
}
