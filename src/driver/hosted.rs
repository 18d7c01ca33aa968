//! The driver processes of hosted leases, one each.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic::transport::Channel;

use super::supervisor::{self, DriverProcess, Fault};
use crate::{
    api::driver::{OpenRequest, driver_service_client::DriverServiceClient, open_request},
    error::Result,
    host::environment::{JobEnvironment, Split},
    lease::{Event, Lease, LeaseId},
    platform::Platform,
};

struct Running {
    stop: CancellationToken,
    /// Set once its devices are open.
    channel: Option<Channel>,
}

pub struct HostedLeases {
    platform: Arc<Platform>,
    open_deadline: Duration,
    running: Mutex<HashMap<LeaseId, Running>>,
    stop_all: CancellationToken,
    tasks: TaskTracker,
}

impl HostedLeases {
    pub fn new(platform: Arc<Platform>, open_deadline: Duration) -> Arc<Self> {
        let (running, stop_all, tasks) = Default::default();
        Arc::new(Self { platform, open_deadline, running, stop_all, tasks })
    }

    /// Starts a lease's driver process. Reports `Opened` if that works, and always, in the end, `Vacated`.
    pub fn start(self: &Arc<Self>, lease: Arc<Lease>, report: impl Fn(Event) + Send + Sync + 'static) {
        let (this, stop) = (self.clone(), self.stop_all.child_token());
        self.running.lock().insert(lease.id, Running { stop: stop.clone(), channel: None });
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

    pub fn channel(&self, id: LeaseId) -> Option<Channel> {
        self.running.lock().get(&id)?.channel.clone()
    }

    async fn supervise(&self, lease: &Lease, stop: &CancellationToken, opened: impl FnOnce()) -> Result<()> {
        let request = self.open_request(lease)?;
        let mut process =
            DriverProcess::start(&JobEnvironment::new(&self.platform, &lease.chips, Split::ByHost).shared)?;
        let life = async {
            let mut client = DriverServiceClient::new(process.channel.clone());
            if let Err(fault) = supervisor::call(self.open_deadline, client.open(request)).await {
                return fault;
            }
            self.running.lock().entry(lease.id).and_modify(|running| running.channel = Some(process.channel.clone()));
            opened();
            process.exited().await;
            Fault::Died
        };
        match stop.run_until_cancelled(life).await {
            Some(fault) => return Err(process.explain(fault).await),
            None => process.stop().await,
        }
        Ok(())
    }

    fn open_request(&self, lease: &Lease) -> Result<OpenRequest> {
        let topology = &self.platform.topology;
        let (cores, host_id) = (topology.tensor_cores(), topology.chip_in(lease.chips[0]).host_id);
        Ok(OpenRequest {
            source_json: supervisor::to_json(&self.platform.source)?,
            container: format!("lease/{}", lease.id),
            devices: (topology.devices_within(cores, host_id, &lease.chips))
                .map(|device| open_request::Device { id: device.id, host_ordinal: device.ordinal as u32 })
                .collect(),
            devices_on_host: cores.per_host as u32,
        })
    }
}
