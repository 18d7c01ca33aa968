//! The gRPC API: its messages, and conversions to and from them.

mod address;
pub(crate) mod inventory;
pub(crate) mod lease;
pub(crate) mod request;
mod status;
pub(crate) mod topology;

use std::time::Duration;

pub use address::{DEFAULT_PORT, SHARED_SOCKET, SYSTEM_SOCKET};
pub(crate) use address::{is_default_socket, socket_address};
pub(crate) use status::*;

pub use crate::wire::{DESCRIPTORS, v1};

/// Saturates at the 10,000 years that the type allows.
pub fn duration(duration: Duration) -> prost_types::Duration {
    prost_types::Duration {
        seconds: duration.as_secs().min(315_576_000_000) as i64,
        nanos: duration.subsec_nanos() as i32,
    }
}
