//! Real `tpud run --gang` jobs on four daemons and etcd, while hosts vanish and reboot, and daemons and etcd go away.
//! `TPUD_LAUNCHES` makes the run longer.

mod judge;

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use futures_util::future::join_all;
use itertools::Itertools;
use nix::sys::signal::Signal;
use tokio::{
    sync::{RwLock, watch},
    time::{sleep, timeout},
};

use self::judge::Run;
use crate::support::{slice::*, *};

/// Its ranks open their chips, work, meet as in an all-reduce, and save. So one that goes missing hangs the rest.
const JOB: &str = r#"
trap 'exit 0' TERM
exec 7<"$NODES/accel0"
flock -n 7 || echo clash
echo started $TPUD_LEASE $RANK $WORLD_SIZE
touch "$MEETING/started-$RANK"
[ $HELPER = true ] && { sleep 1000 >/dev/null 2>&1 & }
until [ -e "$MEETING/go" ]; do sleep 0.05; done
sleep $WORK
[ $RANK = $FAILING ] && { echo finished 3; exit 3; }
touch "$MEETING/done-$RANK"
until [ $(ls "$MEETING" | grep -c done) = $WORLD_SIZE ]; do sleep 0.05; done
sleep $SAVE
echo finished 0
"#;

const LAUNCHES_FOR_EACH_FAULT: usize = 12;
/// Longer than a host may be silent.
const DOWN_TIME: Duration = Duration::from_secs(6);
/// Longer than any client tries by itself.
const LONG_OUTAGE: Duration = Duration::from_secs(38);
const HANG: Duration = Duration::from_secs(100);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    LeaderRestarts,
    DaemonIsDown,
    HostVanishes,
    HostReboots,
    EtcdIsDown,
}

#[derive(Clone)]
struct Plan {
    number: usize,
    demand: &'static str,
    failing_rank: Option<usize>,
    /// Otherwise only its command tells it from the others.
    has_launch_id: bool,
    barrier: &'static str,
}

struct World {
    /// Held for writing while a daemon is down, so that nothing is started meanwhile.
    pod: RwLock<Pod>,
    meetings: tempfile::TempDir,
    rng: RefCell<fastrand::Rng>,
    /// Each `tpud run` by pid: its host, and whether that has vanished under it.
    running: RefCell<HashMap<u32, (usize, bool)>>,
    daemons_lost: Cell<usize>,
    planned: watch::Sender<usize>,
    launches: RefCell<Vec<judge::Launch>>,
}

impl World {
    fn plan(&self, demand: &'static str) -> Plan {
        self.planned.send_modify(|count| *count += 1);
        let number = *self.planned.borrow();
        let mut rng = self.rng.borrow_mut();
        std::fs::create_dir(self.meetings.path().join(number.to_string())).unwrap();
        let failing_rank = (rng.u8(..4) == 0).then(|| rng.usize(..2));
        Plan { number, demand, failing_rank, has_launch_id: rng.u8(..3) == 0, barrier: "10s" }
    }

    fn meeting(&self, plan: &Plan, name: &str) -> std::path::PathBuf {
        self.meetings.path().join(format!("{}/{name}", plan.number))
    }

    fn let_work(&self, plan: &Plan) {
        std::fs::write(self.meeting(plan, "go"), "").unwrap();
    }

    fn start(&self, daemon: &Daemon, host: usize, plan: &Plan) -> Running {
        let Plan { number, demand, barrier, .. } = plan;
        let (id, word) = if plan.has_launch_id { (format!("--launch {number}"), 0) } else { (String::new(), *number) };
        let mut command =
            daemon.command(&format!("run --gang job-{} {demand} --barrier {barrier} {id} -- sh -c", number % 2));
        let mut rng = self.rng.borrow_mut();
        command
            .args([JOB, &word.to_string()])
            .env("NODES", daemon.launch.path("state/dev"))
            .env("MEETING", self.meeting(plan, ""));
        command.env("FAILING", plan.failing_rank.map_or("none".to_owned(), |rank| rank.to_string()));
        command
            .env("HELPER", rng.bool().to_string())
            .envs(["WORK", "SAVE"].map(|time| (time, format!("0.{:03}", rng.u16(..250)))));
        let running = Running::start(command.env("PATH", "/usr/bin:/bin"));
        self.running.borrow_mut().insert(running.pid, (host, false));
        running
    }

    async fn outcome(&self, host: usize, mut running: Running) -> Run {
        let status = timeout(HANG, running.child.wait()).await.ok().map(Result::unwrap);
        let (_, has_vanished) = self.running.borrow_mut().remove(&running.pid).unwrap();
        if status.is_none() {
            wipe_out(running.pid);
        }
        let Finished { stdout, stderr, .. } = running.finish().await;
        Run { host, status, has_vanished, stdout, stderr }
    }

    /// Its hosts arrive in any order.
    async fn run_on(&self, hosts: &[usize], plan: &Plan) -> Vec<Run> {
        let pod = self.pod.read().await;
        let mut hosts = hosts.to_vec();
        let mut started = Vec::new();
        self.rng.borrow_mut().shuffle(&mut hosts);
        for host in hosts {
            started.push(self.outcome(host, self.start(&pod.daemons[host], host, plan)));
            let delay = self.rng.borrow_mut().choice([0, 0, 0, 20, 200]).unwrap();
            sleep(Duration::from_millis(delay)).await;
        }
        drop(pod);
        join_all(started).await
    }

    async fn launch_at_random(&self) {
        let (demand, only) = {
            let mut rng = self.rng.borrow_mut();
            let demand = rng.choice(["--chips 4", "--chips 4", "--chips 8", "--shape 2x2x2", "--chips 16"]).unwrap();
            (demand, (demand == "--chips 4" && rng.u8(..3) == 0).then(|| rng.usize(..4)))
        };
        let plan = self.plan(demand);
        let daemons_lost = self.daemons_lost.get();
        self.let_work(&plan);
        let runs = self.run_on(&only.map_or(vec![0, 1, 2, 3], |host| vec![host]), &plan).await;
        let may_not_start = only.is_some() || self.daemons_lost.get() > daemons_lost;
        self.launches.borrow_mut().push(judge::Launch { number: plan.number, runs, may_not_start });
    }

    /// One launch is over on its chosen hosts before the fault, and reaches the others after it. Another runs through it.
    async fn strike(&self, fault: Fault, outage: Duration) {
        let straggling = Plan { barrier: "1h", ..self.plan("--chip-ids 0-7") };
        self.let_work(&straggling);
        let mut early = self.run_on(&[0, 1], &straggling).await;

        let failing_rank = (fault == Fault::EtcdIsDown).then_some(1);
        let struck = Plan { failing_rank, ..self.plan("--chip-ids 8-15") };
        let victim = self.rng.borrow_mut().usize(2..4);
        let inject = async {
            let has_started = || ["started-0", "started-1"].iter().all(|name| self.meeting(&struck, name).exists());
            let _else_the_judge_objects = timeout(HANG, async {
                while !has_started() {
                    sleep(Duration::from_millis(20)).await
                }
            })
            .await;
            self.inject(fault, victim, outage, || self.let_work(&struck)).await;
        };
        let (runs, ()) = tokio::join!(self.run_on(&[0, 1, 2, 3], &struck), inject);
        early.extend(self.run_on(&[2, 3], &Plan { barrier: "10s", ..straggling.clone() }).await);
        let launches = [(struck, runs), (straggling, early)];
        let judged = launches.map(|(plan, runs)| judge::Launch { number: plan.number, runs, may_not_start: false });
        self.launches.borrow_mut().extend(judged);
    }

    /// How long a fault lasts is an input.
    async fn inject(&self, fault: Fault, mut victim: usize, outage: Duration, meanwhile: impl Fn()) {
        let mut pod = self.pod.write().await;
        println!("{fault:?} after {} launches", *self.planned.borrow());
        if fault == Fault::EtcdIsDown {
            pod.etcd_process.child.kill().await.unwrap();
            drop(pod);
            meanwhile();
            sleep(outage).await;
            let mut pod = self.pod.write().await;
            pod.etcd_process = Running::start(&mut pod.etcd.command(0));
            return;
        }
        if fault == Fault::LeaderRestarts {
            victim = last_to_lead(&pod.daemons);
        }
        let daemon = &mut pod.daemons[victim];
        let is_whole_host = matches!(fault, Fault::HostVanishes | Fault::HostReboots);
        self.daemons_lost.set(self.daemons_lost.get() + 1);
        daemon.stop(Signal::SIGKILL).await;
        for (&pid, (host, has_vanished)) in self.running.borrow_mut().iter_mut() {
            if is_whole_host && *host == victim {
                *has_vanished = true;
                wipe_out(pid);
            }
        }
        let down_time =
            if matches!(fault, Fault::DaemonIsDown | Fault::HostVanishes) { DOWN_TIME } else { Duration::ZERO };
        sleep(down_time).await;
        meanwhile();
        sleep(down_time / 4).await;
        if is_whole_host {
            daemon.start_after_a_reboot().await
        } else {
            daemon.start_again().await
        }
        self.daemons_lost.set(self.daemons_lost.get() + 1);
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn each_launch_runs_once_or_fails_everywhere_and_no_status_lies() {
    use Fault::*;
    let count: usize = std::env::var("TPUD_LAUNCHES").map_or(70, |count| count.parse().unwrap());
    let pod = Pod::start(4, |etcd, host| etcd.member("v4-32", host).config("[limits]\nhost_silence = '4s'")).await;
    pod.daemons[0].until_map("................").await;
    let world = World {
        pod: pod.into(),
        meetings: tempfile::tempdir().unwrap(),
        rng: fastrand::Rng::with_seed(1).into(),
        running: RefCell::default(),
        daemons_lost: Cell::new(0),
        planned: watch::Sender::new(0),
        launches: RefCell::default(),
    };

    let kinds = [LeaderRestarts, DaemonIsDown, HostVanishes, HostReboots, EtcdIsDown];
    let faults = Cell::new(0);
    let spacing = LAUNCHES_FOR_EACH_FAULT.max(count / 40);
    let is_over = || *world.planned.borrow() >= count && faults.get() >= kinds.len();
    let users = (0..3).map(async |_| {
        while !is_over() {
            world.launch_at_random().await;
        }
    });
    let trouble = async {
        for fault in kinds.into_iter().cycle() {
            let due = (faults.get() + 1) * spacing;
            world.planned.subscribe().wait_for(|&planned| planned >= due.min(count)).await.unwrap();
            world.strike(fault, if faults.get() % 20 < kinds.len() { LONG_OUTAGE } else { DOWN_TIME }).await;
            faults.set(faults.get() + 1);
            if is_over() {
                break;
            }
        }
    };
    tokio::join!(join_all(users), trouble);

    let (launches, mut found) = (world.launches.take(), BTreeMap::<_, Vec<_>>::new());
    for launch in &launches {
        let shares_a_lease =
            launches.iter().any(|it| it.number != launch.number && !it.leases().is_disjoint(&launch.leases()));
        for fault in launch.faults().into_iter().chain(shares_a_lease.then_some("two commands were one gang")) {
            found.entry(fault).or_default().push(launch);
        }
    }
    let failed = launches.iter().filter(|it| it.has_failed()).count();
    let unstarted = launches.iter().filter(|it| it.leases().is_empty()).count();
    println!(
        "{} launches and {} faults; {failed} failed, of which {unstarted} never started",
        launches.len(),
        faults.get()
    );
    let summary = found
        .iter()
        .map(|(fault, launches)| format!("{fault} ({} times), as in {:?}", launches.len(), launches[0]))
        .join("\n");
    assert!(found.is_empty(), "{summary}");
    assert!(failed > 0 && unstarted < launches.len() / 4);
    world.pod.read().await.daemons[0].until_map("................").await;
}
