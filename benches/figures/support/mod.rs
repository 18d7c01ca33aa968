//! What the suites share.

pub mod bare;
pub mod etcd;
pub mod measure;
mod python;
mod server;
mod slurm;

use std::time::Duration;

pub use python::{Python, Team};
pub use server::{Server, free_address};
pub use slurm::Slurm;
use tpud::api::{self, v1};

pub use crate::common::tools::{CPU_PLUGIN, installed};

pub fn chips(count: i32) -> v1::AcquireRequest {
    v1::AcquireRequest { chips: Some(count), ttl: hour(), ..Default::default() }
}

pub fn hour() -> Option<prost_types::Duration> {
    Some(api::duration(Duration::from_secs(3600)))
}

/// Starts a Markdown table. Its rows are printed as they are measured.
pub fn table(headings: &str) {
    println!("\n| {headings} |\n|{}", "---|".repeat(headings.split('|').count()));
}
