//! The driver processes of hosted leases, one each.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use procfs::{Current, Meminfo};
use tokio::sync::watch;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tpud_api::error::{Result, error};
use tpud_core::{
    lease::{Driver, Lease, LeaseId, LeaseKey, Observation},
    topology::Slot,
};

use super::{
    Confinement, Link, Sandbox, heap,
    supervisor::{self, DriverProcess, Fault},
};
use crate::{
    backend::Source,
    host::environment::{Changes, JobEnvironment, Peers, Split},
    platform::Platform,
    wire::driver::{Open, call::Kind, open},
};

struct Running {
    lease: Arc<Lease>,
    stop: CancellationToken,
    /// Set once its devices are open.
    link: Option<Arc<Link>>,
    state: Driver,
}

pub struct HostedLeases {
    open_deadline: Duration,
    mib_per_chip: Option<u64>,
    /// Or why there is none.
    pub confinement: Result<Confinement, String>,
    /// One that has gone stays until it is forgotten.
    running: Mutex<HashMap<LeaseId, Running>>,
    changes: watch::Sender<()>,
    stop_all: CancellationToken,
    tasks: TaskTracker,
}

impl HostedLeases {
    pub fn new(
        open_deadline: Duration,
        mib_per_chip: Option<u64>,
        confinement: Result<Confinement, String>,
    ) -> Arc<Self> {
        let (running, changes, stop_all, tasks) = Default::default();
        Arc::new(Self { open_deadline, mib_per_chip, confinement, running, changes, stop_all, tasks })
    }

    pub fn states(&self) -> BTreeMap<LeaseKey, Driver> {
        self.running.lock().values().map(|running| (running.lease.key(), running.state.clone())).collect()
    }

    /// Tells of each change to [`Self::states`].
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    pub fn start(self: &Arc<Self>, platform: Arc<Platform>, lease: Arc<Lease>, seen: &dyn Fn(Slot) -> Observation) {
        let (this, stop) = (self.clone(), self.stop_all.child_token());
        let running = Running { lease: lease.clone(), stop: stop.clone(), link: None, state: Driver::Starting };
        self.running.lock().insert(lease.id, running);
        let variables =
            JobEnvironment::new(&platform, &lease.chips, Split::PerHost, Peers::Untold, seen).map(|job| job.shared);
        self.tasks.spawn(async move {
            let error = this.supervise(&platform, &lease, variables, &stop).await.err();
            this.set(lease.id, Driver::Gone(error), None);
        });
    }

    fn set(&self, id: LeaseId, state: Driver, link: Option<Arc<Link>>) {
        self.running.lock().entry(id).and_modify(|running| (running.state, running.link) = (state, link));
        self.changes.send_replace(());
    }

    pub fn stop(&self, id: LeaseId) {
        if let Some(running) = self.running.lock().get(&id) {
            running.stop.cancel();
        }
    }

    pub fn forget(&self, id: LeaseId) {
        self.running.lock().remove(&id);
    }

    pub async fn stop_all(&self) {
        self.stop_all.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// For a lease whose devices are open here.
    pub fn link(&self, id: LeaseId) -> Option<(Arc<Lease>, Arc<Link>)> {
        let running = self.running.lock();
        let Running { lease, link, .. } = running.get(&id).filter(|running| !running.stop.is_cancelled())?;
        Some((lease.clone(), link.clone()?))
    }

    async fn supervise(
        &self,
        platform: &Platform,
        lease: &Lease,
        variables: Result<Changes>,
        stop: &CancellationToken,
    ) -> Result<()> {
        let request = self.open_request(platform, lease)?;
        if platform.can_compute() {
            heap::keep_freed_memory();
        }
        let mut process = DriverProcess::start(variables?, self.sandbox(platform)).await?;
        let link = Link::new(process.control.clone());
        let life = async {
            if let Err(fault) = process.call(Kind::Open(request), self.open_deadline).await {
                return fault;
            }
            self.set(lease.id, Driver::Open, Some(link.clone()));
            process.exited().await;
            Fault::Died
        };
        let outcome = match stop.run_until_cancelled(life).await {
            Some(fault) => Err(process.explain(fault).await),
            None => {
                process.stop().await;
                Ok(())
            }
        };
        let why = outcome.as_ref().err().map(|error| format!(": {error}")).unwrap_or_default();
        link.fate.set(error!(Reason::LeaseLost, "lease {} has ended{why}", lease.id)).expect("only we set it");
        outcome
    }

    fn sandbox(&self, platform: &Platform) -> Option<Sandbox> {
        let Source::Library(library) = &platform.source else { return None };
        let confinement = self.confinement.clone().ok().filter(|_| platform.can_compute())?;
        Some(Sandbox { confinement, library: library.path.clone() })
    }

    fn open_request(&self, platform: &Platform, lease: &Lease) -> Result<Open> {
        let topology = &platform.topology;
        let memory = || Meminfo::current().map_err(|cause| error!(INTERNAL, "cannot read /proc/meminfo: {cause}"));
        let memory_per_chip = match self.mib_per_chip {
            Some(mib) => mib.saturating_mul(1 << 20),
            None => memory()?.mem_total / 2 / topology.chips_per_host() as u64,
        };
        let (cores, host_id) = (topology.tensor_cores(), topology.chip_in(lease.chips[0]).host_id);
        Ok(Open {
            source_json: supervisor::to_json(&platform.source)?,
            lease_id: lease.id,
            host_memory_bytes: memory_per_chip.saturating_mul(lease.chips.len() as u64),
            devices: (topology.devices_within(cores, host_id, &lease.chips))
                .map(|device| open::Device { id: device.id, host_ordinal: device.ordinal as u32 })
                .collect(),
            devices_on_host: cores.per_host as u32,
        })
    }
}
