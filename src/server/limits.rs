//! The limits that keep one caller from exhausting the daemon.

use std::time::Duration;

use serde::Deserialize;
use serde_with::serde_as;

use crate::{span::Span, toml_file::Parsed};

/// Enough to name every chip of the largest slice, with every label.
pub const LARGEST_REQUEST_BYTES: usize = 64 * 1024;

/// For programs, and arguments that are sent inline.
pub const LARGEST_PROGRAM_REQUEST_BYTES: usize = 64 << 20;

/// The `[limits]` table of the config file.
#[serde_as]
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// Also the longest `linger` and the longest grace of a revocation.
    pub ttl: Span,
    /// How long a gang goes on when neither a rank's daemon nor its keeper can be reached.
    pub host_silence: Span,
    #[serde_as(as = "Parsed")]
    pub waiters: usize,
    #[serde_as(as = "Parsed")]
    pub leases_per_user: usize,
    #[serde_as(as = "Parsed")]
    pub connections: usize,
    /// For each Unix user, and each IP address.
    #[serde_as(as = "Parsed")]
    pub connections_per_peer: usize,
    #[serde_as(as = "Parsed")]
    pub streams_per_connection: u32,
    #[serde_as(as = "Parsed")]
    pub calls_per_user: usize,
    /// Large replies that have been prepared and not yet read.
    #[serde_as(as = "Parsed")]
    pub unread_mib_per_user: usize,
    /// The oldest of the history is dropped beyond this. On a slice it is at most 16.
    #[serde_as(as = "Parsed")]
    pub history_mib: usize,
    /// The host memory that a hosted lease gets for each of its chips. By default, half of it all is shared out.
    #[serde_as(as = "Option<Parsed>")]
    pub hosted_mib_per_chip: Option<u64>,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            ttl: Span(Duration::from_secs(7 * 24 * 3600)),
            // JAX gives up on a silent process after as long.
            host_silence: Span(Duration::from_secs(100)),
            waiters: 50_000,
            leases_per_user: 20_000,
            connections: 16_384,
            connections_per_peer: 4096,
            streams_per_connection: 16_384,
            calls_per_user: 25_000,
            unread_mib_per_user: 512,
            history_mib: 256,
            hosted_mib_per_chip: None,
        }
    }
}
