//! The code generated from `proto/`, and how its messages are encoded.

pub mod array;
mod codec;

pub use codec::{Codec, frame};

/// The messages, clients and servers of `proto/tpud/v1`.
#[allow(clippy::all, unused_qualifications)]
pub mod v1 {
    tonic::include_proto!("tpud.v1");
}

#[allow(clippy::all, unused_qualifications)]
mod internal {
    pub mod driver {
        tonic::include_proto!("tpud.driver.v1");
    }

    pub mod peer {
        tonic::include_proto!("tpud.peer.v1");
    }
}
pub use internal::{driver, peer};

/// A `FileDescriptorSet` of the public API, with its comments.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/public_descriptors.bin"));
