//! The driver processes of hosted leases, one each.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use procfs::{Current, Meminfo};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    Link,
    supervisor::{self, DriverProcess, Fault},
};
use crate::{
    api::driver::{Open, call::Kind, open},
    error::{Result, error},
    host::environment::{JobEnvironment, Split},
    lease::{Event, Lease, LeaseId},
    platform::Platform,
};

struct Running {
    stop: CancellationToken,
    /// Set once its devices are open.
    link: Option<Arc<Link>>,
}

pub struct HostedLeases {
    platform: Arc<Platform>,
    open_deadline: Duration,
    memory_per_chip: u64,
    running: Mutex<HashMap<LeaseId, Running>>,
    stop_all: CancellationToken,
    tasks: TaskTracker,
}

impl HostedLeases {
    pub fn new(
        platform: Arc<Platform>,
        open_deadline: Duration,
        mib_per_chip: Option<u64>,
    ) -> anyhow::Result<Arc<Self>> {
        let memory_per_chip = match mib_per_chip {
            Some(mib) => mib.saturating_mul(1 << 20),
            None => Meminfo::current()?.mem_total / 2 / platform.topology.chips_per_host().max(1) as u64,
        };
        let (running, stop_all, tasks) = Default::default();
        Ok(Arc::new(Self { platform, open_deadline, memory_per_chip, running, stop_all, tasks }))
    }

    /// Starts a lease's driver process. Reports `Opened` if that works, and always, in the end, `Vacated`.
    pub fn start(self: &Arc<Self>, lease: Arc<Lease>, report: impl Fn(Event) + Send + Sync + 'static) {
        let (this, stop) = (self.clone(), self.stop_all.child_token());
        self.running.lock().insert(lease.id, Running { stop: stop.clone(), link: None });
        self.tasks.spawn(async move {
            let error = this.supervise(&lease, &stop, || report(Event::Opened(lease.id))).await.err();
            this.running.lock().remove(&lease.id);
            report(Event::Vacated { id: lease.id, error });
        });
    }

    /// Does nothing if the process has gone, and so has reported that already.
    pub fn stop(&self, id: LeaseId) {
        if let Some(running) = self.running.lock().get(&id) {
            running.stop.cancel();
        }
    }

    pub async fn stop_all(&self) {
        self.stop_all.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    pub fn link(&self, id: LeaseId) -> Option<Arc<Link>> {
        self.running.lock().get(&id)?.link.clone()
    }

    async fn supervise(&self, lease: &Lease, stop: &CancellationToken, opened: impl FnOnce()) -> Result<()> {
        let request = self.open_request(lease)?;
        let mut process =
            DriverProcess::start(&JobEnvironment::new(&self.platform, &lease.chips, Split::ByHost).shared)?;
        let link = Link::new(process.control.clone());
        let life = async {
            if let Err(fault) = process.call(Kind::Open(request), self.open_deadline).await {
                return fault;
            }
            self.running.lock().entry(lease.id).and_modify(|running| running.link = Some(link.clone()));
            opened();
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
        link.fate.set(error!(ABORTED, "lease {} has ended{why}", lease.id)).expect("only we set it");
        outcome
    }

    fn open_request(&self, lease: &Lease) -> Result<Open> {
        let topology = &self.platform.topology;
        let (cores, host_id) = (topology.tensor_cores(), topology.chip_in(lease.chips[0]).host_id);
        Ok(Open {
            source_json: supervisor::to_json(&self.platform.source)?,
            lease_id: lease.id,
            host_memory_bytes: self.memory_per_chip.saturating_mul(lease.chips.len() as u64),
            devices: (topology.devices_within(cores, host_id, &lease.chips))
                .map(|device| open::Device { id: device.id, host_ordinal: device.ordinal as u32 })
                .collect(),
            devices_on_host: cores.per_host as u32,
        })
    }
}
