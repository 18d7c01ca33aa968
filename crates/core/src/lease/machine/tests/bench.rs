//! A machine to try single rules on.

use std::time::SystemTime;

use super::*;
use crate::lease::{Confirmation, Now, Outbox, Phase};

pub struct Bench {
    pub machine: Machine,
    pub now: Now,
}

impl Bench {
    pub fn new(slice: &str, cap: Option<usize>) -> Self {
        Self { machine: machine(slice, cap), now: Now { time: Duration::ZERO, wall: SystemTime::UNIX_EPOCH } }
    }

    pub fn send(&mut self, event: Event) -> Option<LeaseId> {
        self.machine.apply(self.now, &event, &mut Outbox::default()).unwrap().map(|lease| lease.id)
    }

    pub fn ask(&mut self, request: Request) -> LeaseId {
        self.send(acquire(request, Duration::MAX, None)).unwrap()
    }

    pub fn pass(&mut self, time: Duration) {
        self.now = Now { time: self.now.time + time, wall: self.now.wall + time };
        self.send(Event::Tick);
    }

    pub fn open(&mut self, chip: usize, open: bool) {
        self.send(seeing(&self.machine, chip, Observation { open, ..Default::default() }));
    }

    pub fn say(&mut self, id: LeaseId, status: Status) {
        self.send(saying(&self.machine, 0, id, status));
    }

    pub fn confirm(&mut self, id: LeaseId, refusal: Option<&str>) {
        let round = self.machine.lease(id).unwrap().volatile.round;
        self.say(
            id,
            Status {
                confirmation: Some(Confirmation { round, refusal: refusal.map(Into::into) }),
                ..Status::default()
            },
        );
    }

    pub fn of_one_host_slice() -> Self {
        Self {
            machine: machine_on(Hosts::Slice(["host-0".to_owned()].into()), "v4-8", None, 1),
            ..Self::new("v4-8", None)
        }
    }

    pub fn is_active(&self, id: LeaseId) -> bool {
        self.machine.lease(id).is_ok_and(|lease| lease.phase == Phase::Active)
    }

    pub fn noticed(&self) -> Vec<LeaseId> {
        self.machine.holders().filter(|lease| lease.notice().is_some()).map(|lease| lease.id).collect()
    }
}
