//! All of the API but its error type.

mod address;
pub mod array;
mod codec;
pub mod files;
mod pipe;
mod requests;
pub mod secret;
mod status;
pub mod variables;

use std::time::Duration;

pub use address::{Address, DEFAULT_PORT, SHARED_SOCKET, SYSTEM_SOCKET, is_default_socket, socket_address};
pub use codec::{Codec, HEADER_BYTES, frame, frame_into};
pub use pipe::Pipe;
pub use status::{is_broken_connection, is_outage, reason_of, root_cause, with_reason};

/// The messages and clients of `proto/tpud/v1`, and with the feature `server` its servers.
#[allow(clippy::all, unused_qualifications)]
pub mod v1 {
    tonic::include_proto!("tpud.v1");
}

#[allow(clippy::all, unused_qualifications)]
mod plugin_protocol {
    pub mod v1 {
        tonic::include_proto!("tpud.stream.v1");
    }
}
/// What the PJRT plugin and a driver process say to each other. It may change in any release.
#[doc(hidden)]
pub use plugin_protocol::v1 as stream;

/// The largest message in a pipe, which is a program with its constants.
pub const LARGEST_COMMAND_BYTES: usize = 1 << 30;
/// What is left of that for a program or an array, after the fields around it.
pub const LARGEST_PAYLOAD_BYTES: usize = LARGEST_COMMAND_BYTES - 1024;
/// How much one call over a network may have on its way: enough for 400 MB/s at a round trip of 20 ms.
pub const FLOW_WINDOW_BYTES: u32 = 8 << 20;
/// At HTTP/2's default of 16 KiB, a transfer spends more time on frames than on bytes.
pub const LARGEST_FRAME_BYTES: u32 = 256 << 10;

/// A `FileDescriptorSet` of the API, with its comments.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// Saturates at the 10,000 years that the type allows.
pub fn duration(duration: Duration) -> prost_types::Duration {
    prost_types::Duration {
        seconds: duration.as_secs().min(315_576_000_000) as i64,
        nanos: duration.subsec_nanos() as i32,
    }
}
