//! What the suites share.

pub mod bare;
pub mod etcd;
pub mod measure;
mod python;
mod server;
mod slurm;

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

pub use python::{Python, Team};
pub use server::{CPU_PLUGIN, Server, free_address};
pub use slurm::Slurm;
use tpud::api::{self, v1};

pub fn chips(count: i32) -> v1::AcquireRequest {
    v1::AcquireRequest { chips: Some(count), ttl: hour(), ..Default::default() }
}

pub fn hour() -> Option<prost_types::Duration> {
    Some(api::duration(Duration::from_secs(3600)))
}

/// Something that `scripts/install-tools` has installed.
pub fn installed(path: &str) -> PathBuf {
    let default = || Path::new(env!("CARGO_MANIFEST_DIR")).join(".tools");
    let path = std::env::var_os("TPUD_TOOLS").map_or_else(default, PathBuf::from).join(path);
    assert!(path.exists(), "{} is missing; run scripts/bench", path.display());
    path
}

/// Starts a Markdown table. Its rows are printed as they are measured.
pub fn table(headings: &str) {
    println!("\n| {headings} |\n|{}", "---|".repeat(headings.split('|').count()));
}
