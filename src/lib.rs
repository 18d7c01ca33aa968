//! A daemon that owns a TPU host's library, answers topology queries and leases chips.
//!
//! Programs need only [`client`] and the messages in [`api::v1`], which the crate `tpud-client` has without the
//! daemon. `cli` is public only for the binary. `docs/architecture.md` maps the modules.

pub use tpud_api as api;
pub use tpud_client as client;

mod agent;
mod backend;
mod beacon;
mod blocking;
#[doc(hidden)]
pub mod cli;
mod cluster;
mod convert;
mod coordinator;
mod credentials;
mod daemon;
mod discovery;
mod driver;
mod durable_file;
mod etcd;
mod host;
mod job;
mod log;
mod metrics;
mod outage;
mod platform;
mod quota;
mod resource;
mod server;
mod span;
mod store;
mod takeover;
mod toml_file;
mod wire;
