//! What a driver process holds for its lease.

use std::sync::Arc;

use crate::{
    api::{driver::OpenRequest, v1},
    backend::{self, NodeContext, Source},
    error::{Result, error, fail},
    resource::{Resource, ResourceManager},
};

struct DeviceContext {
    device_id: i32,
    context: Box<dyn NodeContext>,
}

impl Resource for DeviceContext {
    const TYPE: &'static str = "node_context";

    fn describe(&self) -> String {
        format!("device {}", self.device_id)
    }
}

/// Dropping it frees everything in the lease's container.
pub struct Session {
    resources: ResourceManager,
    container: String,
    device_count: usize,
    simulated: bool,
}

impl Session {
    /// Opens every device or none.
    pub fn open(source: &Source, request: &OpenRequest) -> Result<Self> {
        let backend = backend::load(source)?;
        let (visible, leased) = (backend.device_count(), request.devices.len());
        // libtpu shows just the visible chips, numbered from 0; the CPU plugin shows them all.
        let renumbered = visible == leased;
        if !renumbered && visible != request.devices_on_host as usize {
            let on_host = request.devices_on_host;
            fail!(
                FAILED_PRECONDITION,
                "the library shows {visible} devices, neither the lease's {leased} nor the host's {on_host}"
            );
        }
        let session = Self {
            resources: ResourceManager::default(),
            container: request.container.clone(),
            device_count: leased,
            simulated: matches!(source, Source::Simulator { .. }),
        };
        for (ordinal, device) in request.devices.iter().enumerate() {
            let context = backend.open(if renumbered { ordinal } else { device.host_ordinal as usize })?;
            session.resources.create(
                &session.container,
                &ordinal.to_string(),
                DeviceContext { device_id: device.id, context },
            )?;
        }
        Ok(session)
    }

    fn device(&self, ordinal: i32) -> Result<Arc<DeviceContext>> {
        self.resources.lookup(&self.container, &ordinal.to_string()).map_err(|_| {
            error!(NOT_FOUND, "this lease has no ordinal {ordinal}; its ordinals run 0 to {}", self.device_count - 1)
        })
    }

    pub fn list_resources(&self) -> v1::ListResourcesResponse {
        let resources = self.resources.list(&self.container).into_iter().map(|listing| v1::Resource {
            container: self.container.clone(),
            r#type: listing.type_name.to_owned(),
            name: listing.name,
            description: listing.description,
        });
        v1::ListResourcesResponse { resources: resources.collect() }
    }

    pub fn memory_stats(&self, only: Option<i32>) -> Result<v1::GetMemoryStatsResponse> {
        let stats_of = |ordinal| {
            let device = self.device(ordinal)?;
            let stats = device.context.memory_stats()?;
            Ok(v1::MemoryStats {
                ordinal: Some(ordinal),
                device_id: Some(device.device_id),
                bytes_in_use: stats.bytes_in_use,
                peak_bytes_in_use: stats.peak_bytes_in_use,
                bytes_limit: stats.bytes_limit,
                num_allocs: stats.num_allocs,
                largest_alloc_size: stats.largest_alloc_size,
                largest_free_block_bytes: stats.largest_free_block_bytes,
            })
        };
        let ordinals = only.map_or(0..=self.device_count as i32 - 1, |ordinal| ordinal..=ordinal);
        Ok(v1::GetMemoryStatsResponse {
            devices: ordinals.map(stats_of).collect::<Result<_>>()?,
            simulated: self.simulated,
        })
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.resources.clean_up(&self.container);
    }
}
