//! A daemon that owns a TPU host's library, answers topology queries and leases chips, and its Rust [`client`].
//!
//! Programs need only [`client`] and the messages in [`api::v1`]. The other public modules are there for the
//! binary, its tests and its benchmarks, and may change in any release. `docs/architecture.md` maps them.

pub mod api;
#[doc(hidden)]
pub mod backend;
#[doc(hidden)]
pub mod cli;
pub mod client;
mod cluster;
mod coordinator;
mod credentials;
mod daemon;
mod discovery;
mod driver;
#[doc(hidden)]
pub mod error;
#[doc(hidden)]
pub mod etcd;
mod host;
mod job;
#[doc(hidden)]
pub mod lease;
mod metrics;
mod platform;
mod quota;
#[doc(hidden)]
pub mod resource;
mod secret;
mod server;
mod store;
mod text;
mod toml_file;
#[doc(hidden)]
pub mod topology;
mod wire;
