//! One host's work, alone or in a slice.
//!
//! The coordinator gives an agent an [`Assignment`]: all the leases that its host should have. The agent makes that so,
//! and answers with a [`View`]: all that is so. Either may be lost, repeated or sent again after any restart, since
//! each replaces the one before it, and a view has only facts that stay true. There is no other recovery.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
};

use tpud_api::error::Error;

use super::{JobReport, Lease, LeaseId, Load, Observation, Phase, Process, Secret};
use crate::topology::Slot;

/// An id alone could be another lease's, after the store has been put back to an older copy.
pub type LeaseKey = (LeaseId, Secret);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Assignment {
    /// This host's part of each: its chips, and its rank.
    pub leases: Vec<Arc<Lease>>,
    pub last_lease_id: LeaseId,
    pub last_fence: u64,
}

/// What an agent must not lose with its daemon.
#[derive(Clone, Debug, Default)]
pub struct Recollection {
    pub held: Assignment,
    pub outcomes: BTreeMap<LeaseKey, JobReport>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct View {
    /// By index.
    pub chips: Vec<Observation>,
    pub leases: BTreeMap<LeaseKey, Status>,
    pub warnings: Warnings,
}

/// What the cloud has said of a host.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Warnings {
    /// It is a spot VM, and is being taken back.
    pub is_preempted: bool,
    /// For people to read.
    pub maintenance: Option<Arc<str>>,
    /// The maintenance has begun or is about to, so a new job would be cut off.
    pub is_maintenance_due: bool,
}

/// What a host has to say of one lease.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Status {
    pub confirmation: Option<Confirmation>,
    pub driver: Option<Driver>,
    /// Its job, if nothing is left of that.
    pub ended_job: Option<Process>,
    /// What its rank has said while there was no leader to hear it.
    pub outcome: Option<JobReport>,
    pub load: Option<Load>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Confirmation {
    pub round: u64,
    /// What is wrong with the chips.
    pub refusal: Option<Arc<str>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Driver {
    Starting,
    Open,
    /// With an error if it was not asked to go.
    Gone(Option<Error>),
}

/// What an agent acts on. No call waits, and whatever changes later leads to another [`Agent::work`].
pub trait Host {
    /// Begins whatever looking is due or, if `afresh`, at every chip that is not in use.
    fn look(&mut self, is_in_use: &dyn Fn(usize) -> bool, afresh: bool);
    /// Whether a chip is being opened to see that it can be. A job would find it busy.
    fn is_trying_chips(&self) -> bool;
    /// By index.
    fn chips(&self) -> Vec<Observation>;

    /// Those that have been started and not forgotten.
    fn drivers(&self) -> BTreeMap<LeaseKey, Driver>;
    fn start_driver(&mut self, lease: &Arc<Lease>);
    fn stop_driver(&mut self, id: LeaseId);
    fn forget_driver(&mut self, id: LeaseId);

    /// Watches these jobs and no others, and returns those that have been seen to end.
    fn watch_jobs(&mut self, jobs: &[Process]) -> Vec<Process>;
    fn kill_job(&mut self, job: Process);

    /// If chips are guarded, lets each be opened by just its lease's owner. Returns false until that is so.
    fn guard(&mut self, leases_by_index: &[Option<&Lease>]) -> bool;
    /// Reads the load of these leases from now on, and returns what is known of it.
    fn watch_load(&mut self, leases: &[&Arc<Lease>]) -> BTreeMap<LeaseKey, Load>;
    fn warnings(&self) -> Warnings;
}

pub struct Agent {
    host: usize,
    slots: Range<Slot>,
    /// Until a coordinator has spoken this is only what was remembered, and any chip may be in use.
    assignment: Assignment,
    is_assigned: bool,
    /// The rounds for which a look has begun, with the answer once it has ended.
    rounds: BTreeMap<u64, Option<Confirmation>>,
    killed: BTreeSet<LeaseKey>,
    outcomes: BTreeMap<LeaseKey, JobReport>,
}

impl Lease {
    pub fn key(&self) -> LeaseKey {
        (self.id, self.secret.clone())
    }
}

impl Agent {
    pub fn new(host: usize, slots: Range<Slot>, Recollection { held, outcomes }: Recollection) -> Self {
        Self {
            host,
            slots,
            assignment: held,
            is_assigned: false,
            rounds: BTreeMap::new(),
            killed: BTreeSet::new(),
            outcomes,
        }
    }

    pub fn assign(&mut self, assignment: Assignment) {
        let leases = &assignment.leases;
        self.rounds
            .retain(|&round, _| leases.iter().any(|it| it.phase == Phase::Confirming && it.volatile.round == round));
        self.killed.retain(|key| leases.iter().any(|lease| lease.key() == *key));
        self.outcomes.retain(|key, _| leases.iter().any(|lease| lease.key() == *key && lease.is_running_on(self.host)));
        self.assignment = assignment;
        self.is_assigned = true;
    }

    /// What a coordinator with an older copy of the state would need to be told: the leases that have been granted.
    pub fn held(&self) -> Assignment {
        let leases = self.assignment.leases.iter().filter(|lease| lease.fence > 0 && lease.is_in_use());
        Assignment { leases: leases.cloned().collect(), ..self.assignment }
    }

    /// Whether it is sure that no lease has any of its chips.
    pub fn is_idle(&self) -> bool {
        self.is_assigned && self.assignment.leases.iter().all(|lease| lease.ending().is_some() && !lease.is_in_use())
    }

    /// Keeps a running rank's outcome until a coordinator has it. Only the first report counts.
    pub fn keep_outcome(&mut self, key: LeaseKey, outcome: JobReport) {
        self.outcomes.entry(key).or_insert(outcome);
    }

    pub fn recollection(&self) -> Recollection {
        Recollection { held: self.held(), outcomes: self.outcomes.clone() }
    }

    /// Does whatever is needed next, and says how things stand. `afresh` has every idle chip looked at.
    pub fn work(&mut self, host: &mut impl Host, afresh: bool) -> View {
        let mut leases = BTreeMap::<LeaseKey, Status>::new();
        let has_stray_drivers = self.tend_drivers(host, &mut leases);
        self.tend_jobs(host, &mut leases);
        let is_guarded = self.guard(host);
        // Chips are looked at after processes, so that one left open is known no later than its process's end.
        let has_new_rounds = self.begin_rounds();
        host.look(&|index| self.is_in_use(index), afresh || has_new_rounds);
        if is_guarded && !has_stray_drivers && !host.is_trying_chips() && self.confirm(&host.chips()) {
            host.look(&|index| self.is_in_use(index), false);
        }

        for lease in &self.assignment.leases {
            if let Some(confirmation) = self.confirmation_of(lease) {
                leases.entry(lease.key()).or_default().confirmation = Some(confirmation.clone());
            }
        }
        for (key, outcome) in &self.outcomes {
            leases.entry(key.clone()).or_default().outcome = Some(outcome.clone());
        }
        let active: Vec<_> = self.assignment.leases.iter().filter(|lease| lease.phase == Phase::Active).collect();
        for (key, load) in host.watch_load(&active) {
            leases.entry(key).or_default().load = Some(load);
        }
        View { chips: host.chips(), leases, warnings: host.warnings() }
    }

    /// Until a coordinator has spoken the nodes stay as they are, so that a restart locks no holder out.
    pub fn guard(&self, host: &mut impl Host) -> bool {
        let live = || self.assignment.leases.iter().filter(|it| it.ending().is_none() && it.phase != Phase::Gathering);
        let lease_of = |slot| live().find(|lease| lease.chips.contains(&slot)).map(|lease| &**lease);
        self.is_assigned && host.guard(&self.slots.clone().map(lease_of).collect::<Vec<_>>())
    }

    /// Takes note of each request for confirmation, and returns whether any is new.
    fn begin_rounds(&mut self) -> bool {
        let known_rounds = self.rounds.len();
        for lease in self.assignment.leases.iter().filter(|lease| lease.phase == Phase::Confirming) {
            self.rounds.entry(lease.volatile.round).or_default();
        }
        self.rounds.len() > known_rounds
    }

    fn confirmation_of(&self, lease: &Lease) -> Option<&Confirmation> {
        if lease.phase != Phase::Confirming {
            return None;
        }
        self.rounds.get(&lease.volatile.round)?.as_ref()
    }

    /// A job may start as soon as its chips are confirmed, before we hear of the grant.
    fn is_in_use(&self, index: usize) -> bool {
        let is_confirmed = |lease| self.confirmation_of(lease).is_some_and(|it| it.refusal.is_none());
        let mut holders =
            self.assignment.leases.iter().filter(|lease| lease.chips.contains(&(self.slots.start + index)));
        !self.is_assigned || holders.any(|lease| lease.is_in_use() || is_confirmed(lease))
    }

    /// Answers the rounds whose chips have been seen clearly, and returns whether there were any.
    fn confirm(&mut self, chips: &[Observation]) -> bool {
        let mut has_answered = false;
        for lease in self.assignment.leases.iter().filter(|lease| lease.phase == Phase::Confirming) {
            let seen = || lease.chips.iter().map(|slot| slot - self.slots.start).map(|index| (index, &chips[index]));
            let round = lease.volatile.round;
            let answer = self.rounds.entry(round).or_default();
            if answer.is_none() && seen().all(|(_, chip)| !chip.checking) {
                let refusal = seen().find_map(|(index, chip)| {
                    let fault = chip.unavailable.as_deref().or(chip.open.then_some("open"))?;
                    Some(format!("chip index {index} is {fault}").into())
                });
                *answer = Some(Confirmation { round, refusal });
                has_answered = true;
            }
        }
        has_answered
    }

    /// Returns whether a driver process that belongs to no lease may still have chips open.
    fn tend_drivers(&self, host: &mut impl Host, statuses: &mut BTreeMap<LeaseKey, Status>) -> bool {
        if !self.is_assigned {
            return false;
        }
        let mut drivers = host.drivers();
        let hosted = self.assignment.leases.iter().filter(|lease| lease.request.hosted);
        let hosted: Vec<_> = hosted.map(|lease| (lease, drivers.remove(&lease.key()))).collect();
        let mut has_strays = false;
        for ((id, _), stray) in drivers {
            match stray {
                Driver::Gone(_) => host.forget_driver(id),
                _ => {
                    host.stop_driver(id);
                    has_strays = true;
                }
            }
        }
        for (lease, driver) in hosted {
            let driver = match (&lease.phase, driver) {
                (Phase::Preparing, None) if !has_strays => {
                    host.start_driver(lease);
                    continue;
                }
                (Phase::Active | Phase::Draining { .. }, None) => Driver::Gone(None),
                (Phase::Draining { .. }, Some(Driver::Starting | Driver::Open)) => {
                    host.stop_driver(lease.id);
                    continue;
                }
                (_, None | Some(Driver::Starting)) => continue,
                (_, Some(driver)) => driver,
            };
            statuses.entry(lease.key()).or_default().driver = Some(driver);
        }
        has_strays
    }

    fn tend_jobs(&mut self, host: &mut impl Host, statuses: &mut BTreeMap<LeaseKey, Status>) {
        let live = self.assignment.leases.iter().filter(|lease| lease.ending().is_none() || lease.is_in_use());
        let jobs: Vec<_> = live.filter_map(|lease| Some((lease, lease.job_on(self.host)?))).collect();
        let ended = host.watch_jobs(&jobs.iter().map(|&(_, job)| job).collect::<Vec<_>>());
        for (lease, job) in jobs {
            if ended.contains(&job) {
                statuses.entry(lease.key()).or_default().ended_job = Some(job);
            } else if lease.ending().is_some_and(|ending| ending.forced) && self.killed.insert(lease.key()) {
                host.kill_job(job);
            }
        }
    }
}
