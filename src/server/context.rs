//! `ContextService`: authorises each call, and relays it to the lease's driver process.

use std::sync::Arc;

use tonic::{Request, Response, Status, transport::Channel};

use super::Shared;
use crate::{
    api::{
        self, Reply,
        v1::{self, context_service_client::ContextServiceClient, context_service_server::ContextService},
    },
    error::{Result, error, fail},
};

pub struct Service(pub Arc<Shared>);

impl Service {
    fn driver<T>(&self, request: &Request<T>, lease_id: &str, secret: &str) -> Result<ContextServiceClient<Channel>> {
        let lease = self.0.held_lease(request, lease_id, secret)?;
        let id = lease.id;
        if !lease.request.hosted {
            fail!(
                FAILED_PRECONDITION,
                "lease {id} is direct, so the daemon has not opened its chips; acquire with hosted set"
            );
        }
        let channel =
            self.0.hosted.channel(id).ok_or_else(|| error!(FAILED_PRECONDITION, "lease {id} has no open devices"))?;
        Ok(ContextServiceClient::new(channel))
    }
}

/// Keeps the message, and drops the metadata of the inner call.
fn relay<T>(reply: Reply<T>) -> Reply<T> {
    reply.map(|response| Response::new(response.into_inner())).map_err(|status| {
        match api::is_broken_connection(&status) {
            true => Status::aborted("the lease's driver process has ended, and the lease with it"),
            false => Status::new(status.code(), status.message()),
        }
    })
}

#[tonic::async_trait]
impl ContextService for Service {
    async fn list_resources(&self, request: Request<v1::ListResourcesRequest>) -> Reply<v1::ListResourcesResponse> {
        let mut driver = self.driver(&request, &request.get_ref().lease_id, &request.get_ref().secret)?;
        relay(driver.list_resources(v1::ListResourcesRequest::default()).await)
    }

    async fn get_memory_stats(&self, request: Request<v1::GetMemoryStatsRequest>) -> Reply<v1::GetMemoryStatsResponse> {
        let asked = request.get_ref();
        let mut driver = self.driver(&request, &asked.lease_id, &asked.secret)?;
        relay(driver.get_memory_stats(v1::GetMemoryStatsRequest { ordinal: asked.ordinal, ..Default::default() }).await)
    }
}
