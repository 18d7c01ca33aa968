//! Reads each job's memory and duty cycle from the metrics service that libtpu runs inside it.

mod port;
mod wire;

use std::{collections::BTreeMap, sync::Arc, task::Poll, time::Duration};

use futures_util::future::join_all;
use itertools::Itertools;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use tpud_core::lease::{Lease, LeaseKey, Load};

use super::{environment, users};
use crate::platform::Platform;

/// libtpu takes a sample every five seconds.
const READ_EVERY: Duration = Duration::from_secs(2);

pub struct LoadWatch {
    leases: watch::Sender<Vec<Arc<Lease>>>,
    loads: watch::Receiver<BTreeMap<LeaseKey, Load>>,
    _task: AbortOnDropHandle<()>,
}

impl LoadWatch {
    pub fn start(platform: Arc<Platform>) -> Self {
        let (leases, mut wanted) = watch::channel(Vec::<Arc<Lease>>::new());
        let (publish, loads) = watch::channel(BTreeMap::new());
        let task = tokio::spawn(async move {
            // A flat platform's jobs are given no ports.
            while !platform.topology.flat && wanted.wait_for(|leases| !leases.is_empty()).await.is_ok() {
                tokio::time::sleep(READ_EVERY).await;
                let leases = wanted.borrow().clone();
                let read =
                    join_all(leases.iter().map(async |lease| Some((lease.key(), read(&platform, lease).await?))));
                let now: BTreeMap<_, _> = read.await.into_iter().flatten().collect();
                publish.send_if_modified(|before| std::mem::replace(before, now.clone()) != now);
            }
        });
        Self { leases, loads, _task: AbortOnDropHandle::new(task) }
    }

    /// Reads these from now on, and returns what is known of them.
    pub fn watch(&self, leases: &[&Arc<Lease>]) -> BTreeMap<LeaseKey, Load> {
        self.leases.send_modify(|wanted| *wanted = leases.iter().map(|&lease| lease.clone()).collect());
        let loads = self.loads.borrow();
        leases.iter().filter_map(|lease| Some((lease.key(), *loads.get(&lease.key())?))).collect()
    }

    pub async fn changed(&mut self) {
        if self.loads.changed().await.is_err() {
            std::future::pending().await
        }
    }
}

async fn read(platform: &Platform, lease: &Lease) -> Option<Load> {
    let here = platform.topology.local_host();
    let indices =
        lease.chips.iter().filter(|slot| here.slots.contains(slot)).map(|slot| slot - here.slots.start).collect_vec();
    let ports = indices.iter().flat_map(|&index| environment::metrics_ports(platform, index));
    // Any user can take a port, and must not get another's job ended by calling it idle.
    let is_believed = |uid| {
        uid == 0
            || uid == nix::unistd::geteuid().as_raw()
            || users::uid_of(&lease.request.owner, platform.rank_of(here)) == Poll::Ready(Some(uid))
    };
    let answers = join_all(ports.map(port::ask)).await.into_iter().flatten();
    let answers = answers.filter(|&(uid, _)| is_believed(uid)).map(|(_, rows)| rows).collect_vec();
    let all = |figure: fn(&port::Rows) -> &[f64]| answers.iter().flat_map(figure).copied();
    let bytes = |figure| all(figure).sum1::<f64>().map(|bytes| bytes as u64);
    let duty_cycles = all(|rows| &rows.duty_cycle).map(|percent| percent.min(100.0)).collect_vec();
    let load = Load {
        memory_used_bytes: bytes(|rows| &rows.memory_used),
        memory_total_bytes: bytes(|rows| &rows.memory_total),
        duty_cycle: duty_cycles.iter().sum1::<f64>().map(|sum| sum / duty_cycles.len() as f64),
        is_idle: duty_cycles.len() >= indices.len().max(1) && duty_cycles.iter().all(|&percent| percent == 0.0),
    };
    (load != Load::default()).then_some(load)
}
