//! A slice of real agents and the real state machine, with hosted leases, jobs and gangs, under every kind of fault.
//!
//! Assignments and views are delayed, repeated and lost with their sessions. Daemons and leaders come and go, and hosts
//! reboot and vanish. No chip may be open twice and no outcome may lie; and once the faults stop, all must settle.

mod clients;
mod host;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::SystemTime,
};

use fastrand::Rng;
use itertools::Itertools;
use tpud_api::error::Result;

use self::{
    clients::{Client, Launches, Stage},
    host::{CHIPS, SimulatedHost},
};
use super::*;
use crate::lease::{Agent, Assignment, Effect, Greeting, Lease, Now, Outbox, Phase, Recollection, Record, boot_of};

const HOSTS: usize = 4;
const STEPS_A_SEED: usize = 2500;

#[derive(Default)]
struct Session {
    assignments: VecDeque<Assignment>,
    views: VecDeque<Arc<View>>,
}

#[derive(Default)]
struct Member {
    machine: SimulatedHost,
    /// While its daemon runs.
    agent: Option<Agent>,
    memory: Recollection,
    session: Option<Session>,
    is_cut_off: bool,
}

impl Member {
    fn remember(&mut self) {
        if let Some(agent) = &self.agent {
            self.memory = agent.recollection();
        }
    }
}

struct World {
    rng: Rng,
    now: Now,
    leader: Option<Machine>,
    etcd: BTreeMap<(u8, LeaseId), Record>,
    hosts: Vec<Member>,
    clients: BTreeMap<u32, Client>,
    launches: Launches,
    grants: BTreeMap<LeaseId, Arc<Lease>>,
    last_pid: u32,
    last_fence: u64,
    tally: BTreeSet<String>,
}

impl World {
    fn new(seed: u64) -> Self {
        Self {
            rng: Rng::with_seed(seed),
            now: Now { time: Duration::ZERO, wall: SystemTime::UNIX_EPOCH },
            leader: None,
            etcd: BTreeMap::new(),
            hosts: (0..HOSTS).map(|_| Member::default()).collect(),
            clients: BTreeMap::new(),
            launches: Launches::new(),
            grants: BTreeMap::new(),
            last_pid: 0,
            last_fence: 0,
            tally: BTreeSet::new(),
        }
    }

    fn boot_id(&self, host: usize) -> Arc<str> {
        boot_of(&format!("host-{host}"), &self.hosts[host].machine.boot.to_string()).into()
    }

    fn is_served(&self, host: usize) -> bool {
        self.hosts[host].session.is_some()
    }

    fn send(&mut self, event: Event) -> Result<Option<Arc<Lease>>> {
        let mut out = Outbox::default();
        let answer = self.leader.as_mut().unwrap().apply(self.now, &event, &mut out);
        assert!(answer.is_ok() || (out.records.is_empty() && out.effects.is_empty()));
        self.conclude(out);
        answer
    }

    /// For an event that cannot be refused, and is lost if there is no leader.
    fn tell_leader(&mut self, event: Event) {
        if self.leader.is_some() {
            self.send(event).unwrap();
        }
    }

    fn conclude(&mut self, out: Outbox) {
        for record in out.records {
            match &record {
                Record::Lease(lease) => self.etcd.insert((0, lease.id), record),
                Record::Gone(id) => self.etcd.remove(&(0, *id)),
                Record::PastGang(lease) => self.etcd.insert((1, lease.id), record),
                Record::GangForgotten(id) => self.etcd.remove(&(1, *id)),
                Record::Share(owner, _) => self.etcd.insert((4, owner.as_bytes()[0].into()), record),
                Record::History(_) => None,
                Record::Counters(_) => self.etcd.insert((2, 0), record),
                Record::SkippedFences(_) | Record::Cordon { .. } => self.etcd.insert((3, 0), record),
            };
        }
        for effect in out.effects {
            match effect {
                Effect::Granted { lease, .. } => self.granted(&lease),
                Effect::Ended { lease, ending } => self.ended(&lease, ending.cause),
                Effect::Adopted(lease) => panic!("lease {} has ended, and is taken for lost", lease.id),
                _ => {}
            }
        }
        let leader = self.leader.as_ref().unwrap();
        assert!(leader.holders().flat_map(|lease| lease.chips.iter()).all_unique(), "a chip is in two leases");
        for host in out.reassigned {
            if let Some(session) = &mut self.hosts[host].session {
                session.assignments.push_back(leader.assignment(host));
            }
        }
    }

    /// The calls that went by its session are cut, and their clients forget any id that was not stored.
    fn end_session(&mut self, host: usize) {
        if self.hosts[host].session.take().is_none() {
            return;
        }
        let cut =
            self.clients.iter().filter(|(_, it)| it.host == host && it.is_attached).map(|(&pid, _)| pid).collect_vec();
        for pid in cut {
            let seat = self.seat(pid);
            let client = self.clients.get_mut(&pid).unwrap();
            client.is_attached = false;
            let id = client.lease.unwrap();
            // The reply that named its lease may have been lost too.
            if client.stage == Stage::Asking && (!self.etcd.contains_key(&(0, id)) || self.rng.bool()) {
                client.lease = None;
            }
            self.tell_leader(Event::Stranded(id, seat));
        }
        self.tell_leader(Event::HostSilent(host));
    }

    fn lose_leader(&mut self) {
        self.leader = None;
        for host in 0..HOSTS {
            self.end_session(host);
        }
    }

    fn lose_daemon(&mut self, host: usize) {
        self.end_session(host);
        self.hosts[host].agent = None;
        self.hosts[host].machine.lose_daemon();
    }

    fn pids_on(&self, host: usize) -> Vec<u32> {
        self.clients.iter().filter(|(_, client)| client.host == host).map(|(&pid, _)| pid).collect()
    }

    fn reboot(&mut self, host: usize) {
        self.lose_daemon(host);
        for pid in self.pids_on(host) {
            self.kill(pid);
        }
        self.hosts[host].machine.boot += 1;
        self.hosts[host].machine.foreign.clear();
    }

    fn elect(&mut self) {
        self.now.wall += Duration::from_secs(1);
        let names = Hosts::Slice((0..HOSTS).map(|host| format!("host-{host}")).collect());
        let first_revision = self.now.wall.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_micros() as u64;
        let mut leader = machine_on(names, "v4-32", None, first_revision);
        let mut out = Outbox::default();
        leader.restore(self.now, self.etcd.values().cloned().collect(), "", &mut out);
        self.leader = Some(leader);
        self.conclude(out);
    }

    /// Takes a host one step towards having a daemon with a session, or lets that do its work.
    fn run_daemon(&mut self, host: usize) {
        let boot_id = self.boot_id(host);
        let member = &mut self.hosts[host];
        let agent = member
            .agent
            .get_or_insert_with(|| Agent::new(host, host * CHIPS..(host + 1) * CHIPS, member.memory.clone()));
        if let Some(session) = &mut member.session {
            // Each replaces the one before it, so any but the last may be skipped.
            let count = self.rng.usize(..=session.assignments.len());
            if let Some(assignment) = session.assignments.drain(..count).next_back() {
                agent.assign(assignment);
            }
        }
        let view = Arc::new(agent.work(&mut member.machine, false));
        assert!((0..CHIPS).all(|index| member.machine.openers(index) <= 1), "a chip is open twice");
        match &mut member.session {
            Some(session) => session.views.push_back(view),
            None if self.leader.is_some() && !member.is_cut_off => {
                let greeting = Arc::new(Greeting { session: 0, boot_id, held: agent.held() });
                member.session = Some(Session::default());
                self.send(Event::HostJoined { host, greeting }).unwrap();
                self.send(Event::Viewed { host, view }).unwrap();
            }
            None => {}
        }
    }

    fn deliver_views(&mut self, host: usize) {
        let Some(session) = &mut self.hosts[host].session else { return };
        let count = self.rng.usize(..=session.views.len());
        let last = session.views.drain(..count).next_back();
        if let Some(view) = last {
            for _ in 0..self.rng.u8(1..3) {
                self.send(Event::Viewed { host, view: view.clone() }).unwrap();
            }
        }
    }

    fn pass(&mut self, time: Duration) {
        // The leader asks after the keepers on silent hosts far more often than this.
        for pid in self.clients.keys().copied().collect_vec() {
            let Client { host, lease, launch, .. } = self.clients[&pid];
            let (Some(id), Some(launch), Some(_)) = (lease, launch, &self.leader) else { continue };
            if self.hosts[host].is_cut_off {
                self.launches.get_mut(&launch).unwrap().is_harmed = true;
            } else {
                self.tell_leader(Event::KeeperHeard { id, host });
            }
        }
        self.now.time += time;
        self.now.wall += time;
        self.tell_leader(Event::Tick);
    }

    /// What happens where nothing goes wrong.
    fn go_on(&mut self) {
        let host = self.rng.usize(..HOSTS);
        let pid = self.rng.choice(self.clients.keys().copied());
        match (self.rng.u8(..100), pid) {
            (0..2, _) if self.leader.is_none() => self.elect(),
            (2..25, _) if self.hosts[host].agent.is_some() || self.rng.u8(..10) == 0 => self.run_daemon(host),
            (25..45, _) => self.deliver_views(host),
            (45..60, _) => self.hosts[host].machine.catch_up(false),
            (60..63, _) => self.hosts[host].remember(),
            (63..92, Some(pid)) => self.act(pid, false),
            (92..98, Some(pid)) => self.act(pid, true),
            (98.., _) => self.pass(Duration::from_millis(500)),
            _ => {}
        }
    }

    fn step(&mut self) {
        let host = self.rng.usize(..HOSTS);
        let pid = self.rng.choice(self.clients.keys().copied());
        match (self.rng.u16(..1500), pid) {
            (0..40, _) if self.clients.len() < 8 => self.start_something(),
            (40..42, _) => self.lose_leader(),
            (42..46, _) => self.end_session(host),
            (46..49, _) => self.lose_daemon(host),
            (49, _) => self.reboot(host),
            (50, _) => {
                self.end_session(host);
                self.hosts[host].is_cut_off = true;
            }
            (51..58, _) => self.hosts[host].is_cut_off = false,
            (58, Some(pid)) => self.kill(pid),
            (59..62, _) => self.hosts[host].machine.catch_up(true),
            (62, _) if self.hosts[host].machine.openers(0) == 0 => {
                self.hosts[host].machine.foreign.insert(0);
            }
            (63..73, _) => self.hosts[host].machine.foreign.clear(),
            (73..76, _) => {
                for _ in 0..self.rng.u8(..5) {
                    self.pass(Duration::from_secs(31));
                }
            }
            _ => self.go_on(),
        }
    }

    fn go_on_until(&mut self, what: &str, is_reached: impl Fn(&Self) -> bool) {
        let has_reached = |_| {
            self.go_on();
            is_reached(self)
        };
        assert!((0..200_000).any(has_reached), "never: {what}");
    }

    fn settle(&mut self) {
        for member in &mut self.hosts {
            member.is_cut_off = false;
            member.machine.foreign.clear();
        }
        self.go_on_until("every lease has ended, and every chip is free", |world| {
            let is_empty =
                |leader: &Machine| leader.leases_after(0).next().is_none() && leader.grantable().len() == HOSTS * CHIPS;
            world.clients.is_empty() && world.leader.as_ref().is_some_and(is_empty)
        });
        let id = self.send(acquire(request("c", HOSTS * CHIPS), Duration::from_secs(60), None)).unwrap().unwrap().id;
        self.go_on_until("the whole slice is granted", |world| {
            world.leader.as_ref().unwrap().lease(id).unwrap().phase == Phase::Active
        });
        assert!(self.hosts.iter().all(|member| member.machine.drivers.is_empty()), "a driver process is left");
        // A launch id is remembered for an hour.
        for _ in 0..150 {
            self.pass(Duration::from_secs(31));
        }
        assert_eq!(self.etcd.keys().filter(|(kind, _)| *kind < 2).count(), 1, "a record is left");
    }
}

#[test]
fn a_slice_keeps_every_promise_through_faults_and_settles_once_they_stop() {
    let mut tally = BTreeSet::new();
    for seed in 0..(2 * steps()).div_ceil(STEPS_A_SEED) {
        let mut world = World::new(seed as u64);
        let run = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            (0..STEPS_A_SEED).for_each(|_| world.step());
            world.settle();
        }));
        assert!(run.is_ok(), "seed {seed} failed");
        tally.append(&mut world.tally);
    }
    let wanted =
        ["DaemonStopped", "DriverFailed", "HostLost", "RankFailed", "Rebooted", "Released", "kept", "not needed"];
    assert!(wanted.iter().all(|&it| tally.contains(it)), "the run must reach every outcome: {tally:?}");
}
