//! A real etcd, and the daemon's own client for it.

#[allow(dead_code, reason = "the daemon uses the rest")]
#[path = "../../src/etcd/mod.rs"]
mod client;

use std::{path::Path, process::Command};

pub use client::{Etcd, wire};
use itertools::Itertools;

use super::tools::installed;

/// Runs member `number` of the cluster that `peer_urls` make up, with default settings.
pub fn member_command(number: usize, client_url: &str, peer_urls: &[String], data: &Path) -> Command {
    let peer_url = &peer_urls[number];
    let cluster = peer_urls.iter().enumerate().map(|(member, url)| format!("{member}={url}")).join(",");
    let mut command = Command::new(installed("debian/usr/bin/etcd"));
    command.env_clear().args(["--name", &number.to_string(), "--initial-cluster", &cluster]);
    command.args(["--listen-client-urls", client_url, "--advertise-client-urls", client_url]);
    command.args(["--listen-peer-urls", peer_url, "--initial-advertise-peer-urls", peer_url]);
    command.arg("--data-dir").arg(data);
    command
}
