//! What the suites share.

pub mod bare;
pub mod measure;
mod server;

use std::time::Duration;

pub use server::Server;
use tpud::api::{self, v1};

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
