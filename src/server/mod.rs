//! The gRPC server: thin services over the coordinator, and the connections that carry them.

mod access;
mod admission;
mod connection;
mod context;
mod feed;
mod gate;
pub mod health;
mod history;
mod inventory;
mod lease;
mod lease_watch;
mod limits;
pub mod listen;
mod prepared;
mod route;
pub mod scrape;
mod stream;
mod topology;

use std::{
    net::IpAddr,
    sync::{Arc, atomic::AtomicBool},
};

pub use access::{Caller, Origin, Via};
pub use connection::Connections;
pub use context::check_hosted;
pub use gate::{Gate, Payer, PeerConnection, Router};
pub use limits::{LARGEST_PROGRAM_REQUEST_BYTES, LARGEST_REQUEST_BYTES, Limits};
pub use prepared::trailers;
pub use route::Route;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use tonic_health::server::HealthReporter;
use tpud_api::v1::{context_service_server, inventory_service_server, lease_service_server, topology_service_server};

use crate::{
    coordinator::Coordinator,
    discovery::Prober,
    driver::HostedLeases,
    platform::{Platform, Registry},
    store::Uncompacted,
};

pub type Reply<T> = Result<tonic::Response<T>, tonic::Status>;

/// What the services share.
#[derive(Clone)]
pub struct Shared {
    pub registry: Arc<Registry>,
    /// The one whose chips are leased.
    pub platform: Arc<Platform>,
    pub coordinator: Coordinator,
    pub hosted: Arc<HostedLeases>,
    pub prober: Arc<dyn Prober>,
    pub limits: Limits,
    /// Who may run programs, besides admins.
    pub compute_users: Vec<String>,
    pub guards_chips: bool,
    pub boot_id: Arc<str>,
    /// Where the other hosts of its slice reach this one.
    pub peer_address: Option<IpAddr>,
    pub slice_name: Option<String>,
    pub lacks_quorum: Arc<AtomicBool>,
    /// While this daemon leads.
    pub uncompacted: watch::Sender<Option<Uncompacted>>,
    pub stop: CancellationToken,
}

/// The names that health checks may ask about. The empty one is the daemon as a whole.
pub const SERVICE_NAMES: [&str; 5] = [
    "",
    topology_service_server::SERVICE_NAME,
    lease_service_server::SERVICE_NAME,
    inventory_service_server::SERVICE_NAME,
    context_service_server::SERVICE_NAME,
];

pub fn routes(shared: Arc<Shared>) -> anyhow::Result<(Routes, HealthReporter)> {
    let (reporter, health) = tonic_health::server::health_reporter();
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(tpud_api::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            // So that grpcurl can show an error's reason.
            .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
    };
    macro_rules! routes {
        ($($service:expr),+ $(,)?) => {
            Routes::default()$(.add_service($service.max_decoding_message_size(LARGEST_REQUEST_BYTES)))+
        };
    }
    let routes = routes![
        topology_service_server::TopologyServiceServer::new(topology::Service::new(shared.clone())),
        lease_service_server::LeaseServiceServer::new(lease::Service(shared.clone())),
        inventory_service_server::InventoryServiceServer::new(inventory::Service::new(shared.clone())),
        health,
        reflection().build_v1()?,
        reflection().build_v1alpha()?,
    ];
    Ok((routes.add_service(stream::server(shared.clone())).add_service(context::Server::new(shared)), reporter))
}
