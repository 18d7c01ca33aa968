//! This host's agent: [the logic](lease::Agent), on the real chips, driver processes and jobs.

use std::{
    collections::{BTreeMap, HashMap},
    io,
    pin::Pin,
    sync::Arc,
    task::Poll,
};

use futures_util::future::OptionFuture;
use tokio::{
    sync::{futures::Notified, watch},
    task::{AbortHandle, JoinError, JoinSet},
};
use tpud_core::lease::{
    self, Assignment, Driver, Lease, LeaseId, LeaseKey, Load, Observation, Process, Recollection, View, Warnings,
};

use crate::{
    driver::HostedLeases,
    host::{Facilities, guard::Guard, jobs, load::LoadWatch, users, watch::ChipWatch},
    platform::Platform,
};

pub struct Agent {
    pub logic: lease::Agent,
    host: ThisHost,
    view: Arc<View>,
}

struct ThisHost {
    platform: Arc<Platform>,
    chips: ChipWatch,
    hosted: Arc<HostedLeases>,
    driver_changes: watch::Receiver<()>,
    /// The task that awaits each job, until that has ended.
    jobs: HashMap<Process, Option<AbortHandle>>,
    job_ends: JoinSet<Process>,
    loads: LoadWatch,
    warnings: watch::Receiver<Warnings>,
    guard: Option<Guard>,
    /// By index: why a chip cannot be guarded.
    unguarded: BTreeMap<usize, Arc<str>>,
    /// Set while the guard awaits a look-up of a user.
    uid_found: Option<Pin<Box<Notified<'static>>>>,
}

impl Agent {
    pub fn new(
        platform: Arc<Platform>,
        Facilities { chips, guard, warnings }: Facilities,
        hosted: Arc<HostedLeases>,
        recollection: Recollection,
    ) -> Self {
        let local = platform.topology.local_host();
        let logic = lease::Agent::new(platform.rank_of(local), local.slots.clone(), recollection);
        let view = Arc::new(View {
            chips: chips.observations(),
            leases: BTreeMap::new(),
            warnings: warnings.borrow().clone(),
        });
        let host = ThisHost {
            driver_changes: hosted.changes(),
            jobs: HashMap::new(),
            job_ends: JoinSet::new(),
            loads: LoadWatch::start(platform.clone()),
            unguarded: BTreeMap::new(),
            uid_found: None,
            platform,
            chips,
            hosted,
            warnings,
            guard,
        };
        Self { logic, host, view }
    }

    /// A guarded chip is open to its new holder when this returns.
    pub fn assign(&mut self, assignment: Assignment) {
        self.logic.assign(assignment);
        self.logic.guard(&mut self.host);
    }

    /// By its rank of position.
    pub fn host(&self) -> usize {
        self.host.platform.local_rank()
    }

    pub fn view(&self) -> Arc<View> {
        self.view.clone()
    }

    /// Returns the view, if that is new. It never waits. `afresh` has every idle chip looked at.
    pub fn work(&mut self, afresh: bool) -> Option<Arc<View>> {
        let view = self.logic.work(&mut self.host, afresh);
        if view == *self.view {
            return None;
        }
        self.view = Arc::new(view);
        Some(self.view())
    }

    /// Waits until no chip is being tried, and returns whether any was. Safe to cancel and call again.
    pub async fn finish_trials(&mut self) -> bool {
        self.host.chips.finish_trials().await
    }

    /// Returns when there may be more work.
    pub async fn changed(&mut self) {
        let ThisHost { chips, driver_changes, job_ends, loads, warnings, uid_found, .. } = &mut self.host;
        tokio::select! {
            () = chips.changed() => {}
            _ = driver_changes.changed() => {}
            () = loads.changed() => {}
            Ok(()) = warnings.changed() => {}
            Some(()) = OptionFuture::from(uid_found.as_mut()) => *uid_found = None,
            Some(joined) = job_ends.join_next() => self.host.note_job_end(joined),
        }
    }
}

impl ThisHost {
    /// An error is from the task of a job that is no longer watched.
    fn note_job_end(&mut self, joined: Result<Process, JoinError>) {
        if let Ok(job) = joined
            && let Some(task) = self.jobs.get_mut(&job)
        {
            *task = None;
        }
    }
}

impl lease::Host for ThisHost {
    fn look(&mut self, is_in_use: &dyn Fn(usize) -> bool, afresh: bool) {
        self.chips.look(is_in_use, afresh);
    }

    fn is_trying_chips(&self) -> bool {
        self.chips.is_trying()
    }

    fn chips(&self) -> Vec<Observation> {
        let mut chips = self.chips.observations();
        for (&index, why) in &self.unguarded {
            chips[index].unavailable.get_or_insert_with(|| why.clone());
        }
        chips
    }

    fn drivers(&self) -> BTreeMap<LeaseKey, Driver> {
        self.hosted.states()
    }

    fn start_driver(&mut self, lease: &Arc<Lease>) {
        let chips = self.chips();
        let local = &self.platform.topology.local_host().slots;
        // A simulator may play other hosts too.
        let seen = |slot: usize| {
            if local.contains(&slot) { chips[slot - local.start].clone() } else { Observation::default() }
        };
        self.hosted.start(self.platform.clone(), lease.clone(), &seen);
    }

    fn stop_driver(&mut self, id: LeaseId) {
        self.hosted.stop(id);
    }

    fn forget_driver(&mut self, id: LeaseId) {
        self.hosted.forget(id);
    }

    fn watch_jobs(&mut self, wanted: &[Process]) -> Vec<Process> {
        for (_, task) in self.jobs.extract_if(|job, _| !wanted.contains(job)) {
            if let Some(task) = task {
                task.abort();
            }
        }
        // A daemon that is never idle must not gather the tasks that it has aborted.
        while let Some(joined) = self.job_ends.try_join_next() {
            self.note_job_end(joined);
        }
        for &job in wanted {
            let end = async move {
                jobs::ended(job).await;
                job
            };
            self.jobs.entry(job).or_insert_with(|| Some(self.job_ends.spawn(end)));
        }
        wanted.iter().copied().filter(|job| self.jobs[job].is_none()).collect()
    }

    fn kill_job(&mut self, job: Process) {
        jobs::kill(job);
    }

    fn guard(&mut self, leases_by_index: &[Option<&Lease>]) -> bool {
        let Some(guard) = &self.guard else { return true };
        let here = self.platform.local_rank();
        let next_found = users::next_uid_found();
        let mut is_done = true;
        for (index, lease) in leases_by_index.iter().enumerate() {
            // A hosted lease's chips are opened by the daemon's own user.
            let owner = lease.filter(|lease| !lease.request.hosted).map(|lease| &lease.request.owner);
            let Poll::Ready(holder) = owner.map_or(Poll::Ready(None), |owner| users::uid_of(owner, here)) else {
                is_done = false;
                continue;
            };
            let mut failures =
                self.chips.nodes_of(index).filter_map(|node| Some((node, guard.admit(node, holder).err()?)));
            match failures.find(|(_, error)| error.kind() != io::ErrorKind::NotFound) {
                Some((node, error)) => {
                    self.unguarded.insert(index, format!("cannot guard {}: {error}", node.display()).into())
                }
                None => self.unguarded.remove(&index),
            };
        }
        self.uid_found = (!is_done).then(|| Box::pin(next_found));
        is_done
    }

    fn watch_load(&mut self, leases: &[&Arc<Lease>]) -> BTreeMap<LeaseKey, Load> {
        self.loads.watch(leases)
    }

    fn warnings(&self) -> Warnings {
        self.warnings.borrow().clone()
    }
}
