//! Random events, crashes, failed commits and clock jumps, with the auditor judging every step.

use std::{collections::BTreeMap, time::SystemTime};

use fastrand::Rng;
use itertools::Itertools;
use tpud_api::error::error;

use super::{auditor::Auditor, *};
use crate::{
    lease::{Driver, JobReport, Lease, Now, Outbox, Phase, Record},
    topology::Shape,
};

const STEPS_A_SEED: usize = 2500;

struct World {
    rng: Rng,
    blank: Machine,
    machine: Machine,
    now: Now,
    boot: u32,
    disk: BTreeMap<(u8, u64), Record>,
    auditor: Auditor,
}

impl World {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut blank = machine(
            rng.choice(["v4-8", "v6e-8", "v4-32", "v6e-16", "v4-64"]).unwrap(),
            rng.choice([None, None, Some(4), Some(8)]).unwrap(),
        );
        blank.policy.half_life = rng.choice([None, Some(NOTICE), Some(WEEK), Some(WEEK)]).unwrap();
        blank.policy.max_time = rng.choice([None, None, Some(Duration::from_secs(300))]).unwrap();
        let now = Now { time: Duration::ZERO, wall: SystemTime::UNIX_EPOCH + Duration::from_secs(1 << 31) };
        Self { rng, machine: blank.clone(), blank, now, boot: 0, disk: BTreeMap::new(), auditor: Auditor::default() }
    }

    fn span(&mut self) -> Duration {
        Duration::from_secs(self.rng.choice([0, 1, 10, 45, 300, 3000]).unwrap())
    }

    fn some_lease(&mut self, wanted: impl Fn(&Lease) -> bool) -> LeaseId {
        let ids: Vec<_> = self.machine.leases_after(0).filter(|lease| wanted(lease)).map(|lease| lease.id).collect();
        self.rng.choice(ids).unwrap_or(1)
    }

    /// What an agent says of some lease's driver process or, for one that is not hosted, that its job has ended.
    fn news(&mut self, wanted: impl Fn(&Lease) -> bool, driver: Driver) -> Event {
        let id = self.some_lease(&wanted);
        let status = match self.machine.lease(id).ok().filter(|lease| wanted(lease)) {
            Some(lease) if lease.request.hosted => Status { driver: Some(driver), ..Status::default() },
            Some(lease) => Status { ended_job: lease.job_on(0), ..Status::default() },
            None => return Event::Tick,
        };
        saying(&self.machine, 0, id, status)
    }

    fn some_request(&mut self) -> Event {
        let own = self.span();
        let wait = self.span();
        let limit = self.span();
        let rng = &mut self.rng;
        let mut request =
            request(rng.choice(["a", "b", "c"]).unwrap(), rng.choice([1, 1, 1, 2, 2, 3, 4, 4, 8, 16]).unwrap());
        match rng.u8(..10) {
            0 => request.demand = Demand::Exactly([rng.usize(self.machine.reach())].into()),
            1 => request.demand = Demand::Any { size: Size::Shape(Shape([2, 2, rng.usize(1..4)])), host: None },
            2 => request.demand = Demand::Any { size: Size::Count(2), host: Some(0) },
            _ => {}
        }
        request.scope = if rng.bool() {
            Scope::Stream { linger: own }
        } else {
            Scope::Renewed { ttl: own + Duration::from_secs(1) }
        };
        request.request_id = rng.bool().then(|| Secret::new(&rng.u8(..40).to_string()));
        request.hosted = rng.u8(..5) == 0;
        request.preemptible = rng.u8(..3) == 0;
        request.job = (!request.hosted && rng.u8(..5) == 0).then_some(JOB);
        request.supervised = request.job.is_some() || rng.bool();
        request.time_limit = (!limit.is_zero() && rng.u8(..3) > 0).then_some(limit);
        match rng.u8(..20) {
            0 => request.priority.overall = rng.i32(-1..3),
            1..4 => request.priority.own = rng.i32(-1..3),
            4 if request.job.is_none() => request.scope = Scope::UntilReleased,
            _ => {}
        }
        let is_local = request.job.is_some() || rng.bool();
        acquire(request, wait, is_local.then(|| self.boot.to_string()).as_deref())
    }

    fn some_event(&mut self) -> Event {
        let chip = self.rng.usize(self.machine.reach());
        match self.rng.u8(..112) {
            100..107 => {
                let id = self.some_lease(|lease| lease.phase == Phase::Active && lease.chips[0] == 0);
                let status = if self.rng.u8(..8) == 0 { Status::default() } else { load(self.rng.u8(..5) > 0) };
                saying(&self.machine, 0, id, status)
            }
            107 => Event::Cancel { id: self.some_lease(|_| true), by: Principal::Named("a".into()) },
            108 => Event::GuestCame { id: self.some_lease(|lease| !lease.is_waiting()), host: 0, job: JOB },
            109 => {
                Event::GuestLeft { id: self.some_lease(|lease| !lease.guests.is_empty()), host: 0, exit_status: None }
            }
            110 | 111 => {
                warning(&self.machine, Warnings { is_preempted: self.rng.u8(..30) == 0, ..Warnings::default() })
            }
            0..28 => self.some_request(),
            28..32 => {
                let id = self.some_lease(|lease| lease.request.request_id.is_some());
                match self.machine.lease(id) {
                    Ok(lease) => {
                        acquire(Request::clone(&lease.request), Duration::from_secs(100), Some(&self.boot.to_string()))
                    }
                    Err(_) => Event::Tick,
                }
            }
            32..38 => Event::Attach {
                id: self.some_lease(|lease| lease.volatile.followers == 0),
                wait: self.span(),
                rank: None,
            },
            38..45 => self.rng.choice(self.auditor.followers.keys()).map_or(Event::Tick, |&id| Event::Detach(id, None)),
            45..52 => Event::Renew(self.some_lease(|_| true)),
            52..60 => Event::release(self.some_lease(|_| true)),
            60 => {
                let report = JobReport {
                    is_gone: self.rng.bool(),
                    failure: Some("how".into()),
                    exit_status: Some(1),
                    gone_at: self.rng.bool().then(|| self.now.wall - Duration::from_secs(self.rng.u64(..100))),
                    was_preempted: false,
                };
                Event::Release { id: self.some_lease(|_| true), by: None, report }
            }
            61 => Event::RevokeByForce { id: self.some_lease(|_| true), message: "why".into() },
            62..64 => Event::Revoke { id: self.some_lease(|_| true), message: "why".into(), grace: Some(self.span()) },
            64..66 => Event::Cordon { chips: vec![chip], reason: (self.rng.u8(..8) == 0).then(|| "why".into()) },
            66..72 => {
                let open = self.rng.u8(..8) == 0;
                let unavailable = (self.rng.u8(..20) == 0).then(|| "gone".into());
                seeing(&self.machine, chip, Observation { open, unavailable, ..Default::default() })
            }
            72..77 => self.news(|lease| lease.phase == Phase::Preparing, Driver::Open),
            // A driver process or job that exits quietly has been asked to.
            77..84 => self.news(|lease| lease.ending().is_some(), Driver::Gone(None)),
            84 => self
                .news(|lease| lease.request.hosted && !lease.is_waiting(), Driver::Gone(Some(error!(ABORTED, "died")))),
            85 if self.rng.u8(..4) == 0 => Event::Resumed,
            _ => {
                let passed = Duration::from_millis(self.rng.choice([1, 500, 3000, 3000, 29_999]).unwrap());
                self.now = Now { time: self.now.time + passed, wall: self.now.wall + passed };
                Event::Tick
            }
        }
    }

    fn step(&mut self) {
        match self.rng.u16(..400) {
            0 | 1 => return self.crash(),
            2 => self.now.wall = SystemTime::UNIX_EPOCH + Duration::from_secs(self.rng.u64(..1 << 32)),
            3 => self.now.time += Duration::from_secs(3600),
            _ => {}
        }
        let event = self.some_event();
        let before = self.machine.clone();
        let mut out = Outbox::default();
        let Ok(answer) = self.machine.apply(self.now, &event, &mut out) else {
            assert!(out.records.is_empty() && out.effects.is_empty() && self.machine.revision == before.revision);
            return self.auditor.count("refused");
        };
        if self.rng.u8(..100) == 0 {
            self.machine = before;
            return self.auditor.count("commit failed");
        }
        self.auditor.saw(self.now.time, &event, answer.as_ref());
        self.conclude(&before, out);
        if matches!(event, Event::Tick) {
            self.auditor.check_time_limits(self.now.time, &self.machine);
        }

        let looks = |machine: &Machine| {
            (machine.reach().map(|chip| machine.chip_state(chip)).collect::<Vec<_>>(), machine.grantable())
        };
        assert!(
            self.machine.revision > before.revision || looks(&self.machine) == looks(&before),
            "a change without a revision"
        );
    }

    fn conclude(&mut self, before: &Machine, out: Outbox) {
        for record in out.records {
            match &record {
                Record::Counters(_) => self.disk.insert((0, 0), record),
                Record::Cordon { chip, .. } => self.disk.insert((1, *chip as u64), record),
                Record::Lease(lease) => self.disk.insert((2, lease.id), record),
                Record::Gone(id) => self.disk.remove(&(2, *id)),
                Record::Share(owner, _) => self.disk.insert((3, owner.as_bytes()[0].into()), record),
                Record::History(lease) => {
                    assert!(self.auditor.history.insert(lease.id), "in the history twice");
                    None
                }
                _ => unreachable!("that is for a slice, or a gang"),
            };
        }
        self.auditor.judge(self.now.time, before, &self.machine, &out.effects);
        self.auditor.inspect(self.now.time, &self.machine);
    }

    fn crash(&mut self) {
        let rebooted = self.rng.u8(..4) == 0;
        self.boot += u32::from(rebooted);
        self.now.time = Duration::ZERO;
        self.auditor.crashed(self.now.time, rebooted);
        let queue: Vec<_> =
            self.machine.waiters().filter(|it| !(rebooted && it.boot_id.is_some())).map(|it| it.id).sorted().collect();

        let mut out = Outbox::default();
        self.machine = self.blank.clone();
        for chip in self.machine.reach() {
            let open = self.auditor.open.contains(&chip);
            let unavailable = self.auditor.missing.contains(&chip).then(|| "gone".into());
            let observation = Observation { open, unavailable, ..Default::default() };
            self.machine.apply(self.now, &seeing(&self.machine, chip, observation), &mut out).unwrap();
        }
        self.machine.restore(self.now, self.disk.values().cloned().collect(), &self.boot.to_string(), &mut out);
        assert!(self.machine.waiters().map(|waiter| waiter.id).sorted().eq(queue), "waiters must be kept");
        self.conclude(&self.machine.clone(), out);
        self.auditor.count("crash");
    }
}

#[test]
fn every_promise_holds_through_crashes_and_clock_jumps() {
    let steps = steps();
    let mut tally = BTreeMap::<String, usize>::new();
    for seed in 0..steps.div_ceil(STEPS_A_SEED) {
        let mut world = World::new(seed as u64);
        let run =
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| (0..STEPS_A_SEED).for_each(|_| world.step())));
        assert!(run.is_ok(), "seed {seed} failed");
        for (what, count) in world.auditor.tally {
            *tally.entry(what).or_default() += count;
        }
    }
    println!("{steps} steps: {tally:?}");
    assert!(
        tally.len() == 19 && tally.values().all(|&count| count >= 20),
        "the run must reach every outcome: {tally:?}"
    );
}
