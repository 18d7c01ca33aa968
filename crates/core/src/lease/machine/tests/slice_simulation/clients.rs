//! What users start on the hosts, and a judge of what becomes of it.

use std::collections::BTreeMap;

use super::{World, host::CHIPS, *};
use crate::lease::{Cause, Gang, JobReport, Lease, Phase, Rank, RankState, Seat};

/// One `tpud run`, or a holder of a hosted lease.
pub struct Client {
    pub host: usize,
    pub request: Arc<Request>,
    /// Which launch it is a rank of.
    pub launch: Option<u32>,
    pub lease: Option<LeaseId>,
    pub is_attached: bool,
    pub stage: Stage,
}

#[derive(Clone, PartialEq)]
pub enum Stage {
    Asking,
    Running,
    /// Its job is over, and it has yet to say how.
    Telling(JobReport),
}

/// What has really happened to a launch.
#[derive(Default)]
pub struct Launch {
    pub granted: Option<Arc<Lease>>,
    ran_on: BTreeSet<usize>,
    succeeded_on: BTreeSet<usize>,
    /// Where a rank has left its outcome with its own daemon.
    kept_on: BTreeSet<usize>,
    /// A rank has failed, been killed or been out of reach.
    pub is_harmed: bool,
}

pub type Launches = BTreeMap<u32, Launch>;

fn process(pid: u32) -> Process {
    Process { pid, start_ticks: 0 }
}

impl World {
    pub(super) fn start_something(&mut self) {
        let host = self.rng.usize(..HOSTS);
        let pid = self.next_pid();
        let on_host = Demand::Any { size: Size::Count(self.rng.choice([1, 2, 4]).unwrap()), host: Some(host) };
        let plain = Request { demand: on_host, request_id: Some(Secret::new(&pid.to_string())), ..request("a", 1) };
        match self.rng.u8(..4) {
            0 => self.start(pid, host, Request { hosted: true, ..plain }, None),
            1 => self.start(pid, host, Request { job: Some(process(pid)), ..plain }, None),
            _ => {
                let launch = pid.to_string().into();
                let barrier = Duration::from_secs(600);
                let gang = Gang { name: "g".into(), command: "c".into(), launch, barrier, reports_success: true };
                let request = Request { gang: Some(gang), ..request("b", self.rng.choice([4, 8, 8, 16]).unwrap()) };
                self.launches.insert(pid, Launch::default());
                for host in 0..HOSTS {
                    let rank = self.next_pid();
                    self.start(rank, host, request.clone(), Some(pid));
                }
            }
        }
    }

    fn next_pid(&mut self) -> u32 {
        self.last_pid += 1;
        self.last_pid
    }

    fn start(&mut self, pid: u32, host: usize, request: Request, launch: Option<u32>) {
        self.hosts[host].machine.jobs.insert(pid, Vec::new());
        let client =
            Client { host, request: Arc::new(request), launch, lease: None, is_attached: false, stage: Stage::Asking };
        self.clients.insert(pid, client);
    }

    pub(super) fn seat(&self, pid: u32) -> Option<Seat> {
        self.clients[&pid].launch.map(|_| Seat { host: self.clients[&pid].host, job: process(pid) })
    }

    /// Its process ends, and says nothing more.
    pub(super) fn exit(&mut self, pid: u32) {
        let seat = self.seat(pid);
        let client = self.clients.remove(&pid).unwrap();
        self.hosts[client.host].machine.jobs.remove(&pid);
        if client.is_attached
            && let Some(id) = client.lease
        {
            self.send(Event::Detach(id, seat)).unwrap();
        }
    }

    pub(super) fn kill(&mut self, pid: u32) {
        if let Some(launch) = self.clients[&pid].launch {
            self.launches.get_mut(&launch).unwrap().is_harmed = true;
        }
        self.exit(pid);
    }

    /// Does whatever this client would do next. `may_finish` lets a job that runs come to its end.
    pub(super) fn act(&mut self, pid: u32, may_finish: bool) {
        let Client { host, is_attached, ref stage, .. } = self.clients[&pid];
        match stage.clone() {
            _ if self.hosts[host].machine.killed.contains(&pid) => self.kill(pid),
            Stage::Telling(report) => self.tell(pid, report),
            Stage::Running if may_finish => self.finish(pid),
            _ if !self.is_served(host) => {}
            _ if is_attached => self.hear(pid),
            _ => self.call(pid),
        }
    }

    fn call(&mut self, pid: u32) {
        let Client { host, ref request, lease, launch, .. } = self.clients[&pid];
        let request = request.clone();
        let wait = Duration::from_secs(300);
        let boot_id = Some(self.boot_id(host));
        let beacon = Some(([10, 0, 0, host as u8], 1).into());
        let rank = launch.map(|_| Rank {
            attempt: pid.into(),
            boot_id: boot_id.clone(),
            beacon,
            ..Rank::joining(process(pid))
        });
        let secret = Secret::new(&self.rng.u64(..).to_string());
        let answer = self.send(match (lease, rank) {
            (Some(id), rank) => Event::Attach { id, wait: Duration::ZERO, rank: rank.map(|rank| (host, rank)) },
            (None, Some(rank)) => Event::Join { request, wait, secret, host, rank },
            (None, None) => Event::Acquire { request, wait, secret, boot_id },
        });
        let client = self.clients.get_mut(&pid).unwrap();
        match answer {
            Ok(Some(lease)) if lease.ending().is_none() => {
                client.lease = Some(lease.id);
                client.is_attached = true;
            }
            Ok(None) => self.leave_as_not_needed(pid),
            Err(error) if error.reason == Some(tpud_api::error::Reason::HostNotNeeded) => self.leave_as_not_needed(pid),
            _ => self.give_up(pid),
        }
    }

    fn hear(&mut self, pid: u32) {
        let Client { host, lease, launch, stage, request, .. } = &self.clients[&pid];
        let host = *host;
        let machine = self.leader.as_ref().unwrap();
        let Ok(lease) = machine.live_lease(lease.unwrap()).cloned() else {
            self.clients.get_mut(&pid).unwrap().is_attached = false;
            return self.call(pid);
        };
        if lease.phase != Phase::Active || *stage != Stage::Asking {
            return;
        }
        if launch.is_some() && !machine.is_chosen(&lease, host) {
            return self.leave_as_not_needed(pid);
        }
        if let Some(launch) = launch {
            assert!(self.launches.get_mut(launch).unwrap().ran_on.insert(host), "a rank has run twice");
        }
        let here = lease.chips.iter().filter(|&chip| chip / CHIPS == host && !request.hosted);
        self.hosts[host].machine.jobs.insert(pid, here.map(|chip| chip % CHIPS).collect());
        self.clients.get_mut(&pid).unwrap().stage = Stage::Running;
    }

    fn leave_as_not_needed(&mut self, pid: u32) {
        let client = &self.clients[&pid];
        let granted =
            self.launches[&client.launch.unwrap()].granted.as_ref().expect("it exits with 0, and nothing has run");
        assert!(
            granted.chips.iter().all(|chip| chip / CHIPS != client.host),
            "a chosen host is told that it is not needed"
        );
        self.tally.insert("not needed".to_owned());
        self.exit(pid);
    }

    /// Its lease has ended, or was refused.
    fn give_up(&mut self, pid: u32) {
        let client = &self.clients[&pid];
        if client.stage == Stage::Running
            && let Some(launch) = client.launch
        {
            assert!(self.launches[&launch].is_harmed, "a rank is ended, and nothing has gone wrong");
        }
        self.kill(pid);
    }

    fn finish(&mut self, pid: u32) {
        let client = self.clients.get_mut(&pid).unwrap();
        let has_failed = self.rng.u8(..8) == 0;
        if let Some(launch) = client.launch.and_then(|launch| self.launches.get_mut(&launch)) {
            if has_failed {
                launch.is_harmed = true;
            } else {
                launch.succeeded_on.insert(client.host);
            }
        }
        self.hosts[client.host].machine.jobs.insert(pid, Vec::new());
        let failure = has_failed.then(|| "exit status 1".into());
        client.stage = Stage::Telling(JobReport { is_gone: self.rng.bool(), failure, ..JobReport::default() });
    }

    fn tell(&mut self, pid: u32, report: JobReport) {
        let Client { host, lease, launch, .. } = self.clients[&pid];
        let id = lease.unwrap();
        let is_served = self.is_served(host);
        let event = match (launch, &mut self.hosts[host].agent) {
            (Some(_), _) if is_served => Event::RankEnded { id, host, report },
            (None, _) if is_served => Event::Release { id, by: None, report },
            (None, _) => return self.exit(pid),
            (Some(launch), agent) => {
                if let Some(agent) = agent
                    && let Some(lease) = agent.held().leases.into_iter().find(|lease| lease.id == id)
                {
                    agent.keep_outcome(lease.key(), report);
                    self.hosts[host].remember();
                    self.launches.get_mut(&launch).unwrap().kept_on.insert(host);
                    self.tally.insert("kept".to_owned());
                    self.exit(pid);
                }
                return;
            }
        };
        let _it_may_have_ended = self.send(event);
        self.exit(pid);
    }

    pub(super) fn granted(&mut self, lease: &Arc<Lease>) {
        assert!(lease.fence > self.last_fence, "fences must rise");
        self.last_fence = lease.fence;
        assert_eq!(lease.chips.len(), lease.request.demand.chip_count());
        let others = self.clients.values().filter(|client| client.stage == Stage::Running && !client.request.hosted);
        for client in others {
            let Some(earlier) = client.lease.and_then(|id| self.grants.get(&id)) else { continue };
            let is_shared = |chip| chip / CHIPS == client.host && earlier.chips.contains(chip);
            assert!(!lease.chips.iter().any(is_shared), "a job still runs there");
        }
        self.grants.insert(lease.id, lease.clone());
        if let Some(gang) = &lease.request.gang {
            let launch = self.launches.get_mut(&gang.launch.parse().unwrap()).unwrap();
            assert!(launch.granted.replace(lease.clone()).is_none(), "a launch has been granted twice");
            assert_eq!(lease.started_ranks().count() * CHIPS, lease.chips.len(), "a partial gang");
        }
    }

    pub(super) fn ended(&mut self, lease: &Lease, cause: Cause) {
        self.tally.insert(format!("{cause:?}").split('(').next().unwrap().to_owned());
        let Some(gang) = lease.request.gang.as_ref().filter(|_| lease.fence > 0) else { return };
        let launch = self.launches.get_mut(&gang.launch.parse().unwrap()).unwrap();
        // A keeper signs with its lease's secret, so one that never heard of its lease is out of reach. So is one that
        // has left its outcome with a daemon which is now silent.
        let is_out_of_reach = |(&host, rank): (&usize, &Rank)| {
            let is_untold = self.clients.get(&rank.job.pid).is_some_and(|client| client.lease.is_none());
            let is_silent = launch.kept_on.contains(&host) && self.hosts[host].session.is_none();
            rank.state == RankState::Lost && (is_untold || is_silent)
        };
        launch.is_harmed |= cause == Cause::HostLost && lease.ranks.iter().any(is_out_of_reach);
        match cause {
            Cause::Released => assert_eq!(launch.succeeded_on.len() * CHIPS, lease.chips.len(), "it counts as done"),
            Cause::Idle => launch.is_harmed |= SimulatedHost::is_idle(lease),
            _ => assert!(launch.is_harmed, "a gang ends as {cause:?}, and nothing has gone wrong"),
        }
    }
}
