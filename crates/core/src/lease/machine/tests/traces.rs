//! Seeded days in a lab, played on the machine and on a model of release 0.1.0's queue.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use itertools::Itertools;

use super::{bench::Bench, *};
use crate::lease::{Effect, Outbox, Place};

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

    fn note_start(&mut self, job: &Job, waited: Duration) {
        if job.owner != "sweep" {
            self.light_waits.push(waited);
        }
        self.used_chip_seconds += job.chips as f64 * job.runs_for.as_secs_f64();
    }

    /// By arrival, with backfill. The first job that does not fit keeps the place with most free chips until it starts.
    fn play_as_released(&mut self, jobs: &[Job]) {
        let machine = Bench::new("v6e-8", None).machine;
        let grid = machine.grid();
        let whole_host = machine.free();
        let mut free = machine.free();
        let mut queue = (0..jobs.len()).collect_vec();
        let mut ends = BTreeSet::<(Duration, usize, Place)>::new();
        let mut now = Duration::ZERO;
        let mut arrived = 0;
        let mut earmark: Option<(usize, Place)> = None;
        while let Some(next) =
            jobs.get(arrived).map(|job| job.arrives).into_iter().chain(ends.first().map(|end| end.0)).min()
        {
            now = next;
            match jobs.get(arrived) {
                Some(job) if job.arrives == now => arrived += 1,
                _ => free.set_all(&ends.pop_first().unwrap().2, true),
            }
            let mut offer = free.clone();
            let earlier = earmark.take();
            queue.retain(|&number| {
                let job = &jobs[number];
                let demand = Demand::Any { size: Size::Count(job.chips), host: None };
                if number >= arrived {
                    return true;
                }
                let Some(place) = grid.place(&demand, &offer) else {
                    let fullest =
                        || (number, grid.cheapest(&demand, &whole_host, |it| (!free.contains(it)).into()).unwrap());
                    let kept = || earlier.clone().filter(|(waiter, _)| *waiter == number);
                    offer.set_all(&earmark.get_or_insert_with(|| kept().unwrap_or_else(fullest)).1, false);
                    return true;
                };
                offer.set_all(&place, false);
                free.set_all(&place, false);
                ends.insert((now + job.runs_for, number, place));
                self.note_start(job, now - job.arrives);
                false
            });
        }
        self.offered_chip_seconds += 8.0 * now.as_secs_f64();
    }

    /// With `gives_limits`, each job asks for half as much time again as it needs.
    fn play(&mut self, jobs: &[Job], gives_limits: bool) {
        let mut bench = Bench::new("v6e-8", None);
        let policy = &mut bench.machine.policy;
        policy.half_life = Some(WEEK);
        policy.waiters = jobs.len();
        policy.leases_per_user = jobs.len();
        let mut arrivals = jobs.iter().peekable();
        let mut by_id = BTreeMap::new();
        let mut ends = BTreeSet::new();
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
                self.note_start(job, waited);
            }
        }
        assert_eq!(bench.machine.waiter_count(), 0);
        self.offered_chip_seconds += 8.0 * bench.now.time.as_secs_f64();
    }
}

/// As released, with fair turns, and with those and time limits.
fn compare(sizes: [&[usize]; 2]) -> [Outcome; 3] {
    let mut outcomes = <[Outcome; 3]>::default();
    for seed in 0..(steps() as u64 / 10_000).max(20) {
        let [released, fair, limited] = &mut outcomes;
        let jobs = trace(1000 + seed, sizes);
        released.play_as_released(&jobs);
        fair.play(&jobs, false);
        limited.play(&jobs, true);
    }
    let figures = outcomes.each_ref().map(|it| format!("{:?} at {:.2}%", it.median_wait(), it.utilisation() * 100.0));
    println!("{sizes:?}: median light wait and utilisation {figures:?}");
    outcomes
}

const SMALL: &[usize] = &[1, 1, 2, 4];
const ANY: &[usize] = &[1, 1, 2, 4, 8];

#[test]
fn fair_turns_shorten_a_light_users_wait_at_no_cost_in_utilisation_and_time_limits_raise_it() {
    for sizes in [SMALL, ANY] {
        let [released, fair, limited] = compare([sizes, sizes]);
        assert!(fair.median_wait() * 10 <= released.median_wait());
        assert!(fair.utilisation() >= released.utilisation());
        assert!(limited.utilisation() > fair.utilisation());
    }
}

/// Such a sweep leaves no chip idle if it goes first. Any job of another size that goes in the middle of it does.
#[test]
fn a_sweep_of_one_size_gives_way_at_a_small_cost() {
    for sizes in [[&[1][..], &[1]], [&[1], SMALL], [&[1], ANY], [&[4], SMALL]] {
        let [released, fair, limited] = compare(sizes);
        assert!(fair.median_wait() * 10 <= released.median_wait());
        assert!(fair.utilisation() >= released.utilisation() - 0.08);
        assert!(limited.utilisation() >= released.utilisation() - 0.02);
    }
}
