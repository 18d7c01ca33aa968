//! A simulated machine, for the real agent to act on.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use tpud_api::error::error;

use crate::lease::{Driver, Host, Lease, LeaseId, LeaseKey, Load, Observation, Process, Warnings};

pub const CHIPS: usize = 4;

pub struct DriverProcess {
    pub lease: Arc<Lease>,
    state: Driver,
    is_stopping: bool,
}

#[derive(Default)]
pub struct SimulatedHost {
    pub boot: u32,
    /// Each job that has processes, with the indices of the chips that it has open.
    pub jobs: BTreeMap<u32, Vec<usize>>,
    pub foreign: BTreeSet<usize>,
    pub drivers: BTreeMap<LeaseId, DriverProcess>,
    pub killed: BTreeSet<u32>,
    /// As a real watch does, it presumes a chip open while that is in use, and until it has been looked at afterwards.
    in_use: [bool; CHIPS],
    unchecked: [bool; CHIPS],
    is_trying: bool,
}

impl SimulatedHost {
    pub fn is_idle(lease: &Lease) -> bool {
        lease.id.is_multiple_of(3)
    }

    /// Who has a chip open, apart from any foreign process.
    pub fn openers(&self, index: usize) -> usize {
        let has_it = |driver: &&DriverProcess| {
            !matches!(driver.state, Driver::Gone(_)) && driver.lease.chips.iter().any(|slot| slot % CHIPS == index)
        };
        self.jobs.values().filter(|chips| chips.contains(&index)).count() + self.drivers.values().filter(has_it).count()
    }

    /// Lets whatever takes time come to its end.
    pub fn catch_up(&mut self, drivers_crash: bool) {
        self.unchecked = [false; CHIPS];
        self.is_trying = false;
        for driver in self.drivers.values_mut().filter(|driver| !matches!(driver.state, Driver::Gone(_))) {
            driver.state = match (driver.is_stopping, drivers_crash) {
                (true, _) => Driver::Gone(None),
                (_, true) => Driver::Gone(Some(error!(ABORTED, "died"))),
                _ => Driver::Open,
            };
        }
    }

    pub fn lose_daemon(&mut self) {
        self.drivers.clear();
        self.in_use = [false; CHIPS];
        self.unchecked = [false; CHIPS];
        self.is_trying = false;
    }
}

impl Host for SimulatedHost {
    fn look(&mut self, is_in_use: &dyn Fn(usize) -> bool, afresh: bool) {
        for index in 0..CHIPS {
            self.unchecked[index] |= self.in_use[index] && !is_in_use(index);
            self.in_use[index] = is_in_use(index);
        }
        self.is_trying |= afresh;
    }

    fn is_trying_chips(&self) -> bool {
        self.is_trying
    }

    fn chips(&self) -> Vec<Observation> {
        let observe = |index| {
            let checking = self.in_use[index] || self.unchecked[index];
            let open = checking || self.foreign.contains(&index) || self.openers(index) > 0;
            Observation { open, checking, ..Observation::default() }
        };
        (0..CHIPS).map(observe).collect()
    }

    fn drivers(&self) -> BTreeMap<LeaseKey, Driver> {
        self.drivers.values().map(|driver| (driver.lease.key(), driver.state.clone())).collect()
    }

    fn start_driver(&mut self, lease: &Arc<Lease>) {
        let driver = DriverProcess { lease: lease.clone(), state: Driver::Starting, is_stopping: false };
        assert!(self.drivers.insert(lease.id, driver).is_none(), "a second driver process for one lease");
    }

    fn stop_driver(&mut self, id: LeaseId) {
        self.drivers.get_mut(&id).unwrap().is_stopping = true;
    }

    fn forget_driver(&mut self, id: LeaseId) {
        assert!(matches!(self.drivers.remove(&id).unwrap().state, Driver::Gone(_)));
    }

    fn watch_jobs(&mut self, jobs: &[Process]) -> Vec<Process> {
        jobs.iter().copied().filter(|job| !self.jobs.contains_key(&job.pid)).collect()
    }

    fn kill_job(&mut self, job: Process) {
        self.killed.insert(job.pid);
    }

    fn guard(&mut self, _: &[Option<&Lease>]) -> bool {
        true
    }

    fn watch_load(&mut self, leases: &[&Arc<Lease>]) -> BTreeMap<LeaseKey, Load> {
        leases.iter().map(|lease| (lease.key(), Load { is_idle: Self::is_idle(lease), ..Load::default() })).collect()
    }

    fn warnings(&self) -> Warnings {
        Warnings::default()
    }
}
