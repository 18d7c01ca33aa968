//! The gRPC API: generated messages, and conversions to and from them.

pub(crate) mod array;
pub(crate) mod inventory;
pub(crate) mod lease;
pub(crate) mod request;
pub(crate) mod topology;

use std::{
    error::Error as _,
    marker::PhantomData,
    path::{Path, PathBuf},
    time::Duration,
};

use bytes::{BufMut, Bytes};
use prost::Message;
use tonic::{Status, codec::BufferSettings};
use tonic_prost::{ProstDecoder, ProstEncoder};

use crate::error::{Code, Error};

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
pub(crate) use internal::{driver, peer};

/// A `FileDescriptorSet` of the public API, with its comments.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/public_descriptors.bin"));

pub const DEFAULT_PORT: u16 = 8460;
/// The daemon's Unix socket if it may create that, and otherwise [`SHARED_SOCKET`].
pub const SYSTEM_SOCKET: &str = "/run/tpud/tpud.sock";
/// In Linux's abstract namespace, where any user's daemon can listen and every user's client can look.
pub const SHARED_SOCKET: &str = "@tpud";

pub(crate) fn is_default_socket(name: &Path) -> bool {
    [SYSTEM_SOCKET, SHARED_SOCKET].map(Path::new).contains(&name)
}

/// A socket's name as the kernel takes it: there a leading NUL, and not `@`, marks the abstract namespace.
pub(crate) fn socket_address(name: &Path) -> PathBuf {
    name.to_str()
        .and_then(|name| name.strip_prefix('@'))
        .map_or_else(|| name.to_owned(), |name| format!("\0{name}").into())
}

/// Marks an error as the daemon's answer, so that a library's UNAVAILABLE is not mistaken for an outage.
const REFUSAL: &str = "tpud-refusal";

pub(crate) type Reply<T> = Result<tonic::Response<T>, Status>;

pub(crate) fn stopping() -> Status {
    Status::unavailable("the daemon is stopping; direct leases live on, so try again shortly")
}

/// Marks an outage in which the call was never passed on, and so has certainly had no effect.
const UNLED: &str = "tpud-unled";

pub(crate) fn unled(why: &str) -> Status {
    let mut status =
        Status::unavailable(format!("the slice has no leader, so nothing can be granted or changed: {why}"));
    status.metadata_mut().insert(UNLED, 1.into());
    status
}

pub(crate) fn is_unled(status: &Status) -> bool {
    status.metadata().contains_key(UNLED)
}

pub(crate) fn interrupted() -> Status {
    Status::unavailable("the daemon that this call was passed to has been lost; leases live on, so try again shortly")
}

/// The outer layers of a transport error all say "transport error".
pub(crate) fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string()
}

/// Whether the status was made by the transport, and is no answer from the other end.
pub(crate) fn is_broken_connection(status: &Status) -> bool {
    status.source().is_some()
}

/// Whether the same call may work once the daemon is back.
pub(crate) fn is_outage(status: &Status) -> bool {
    is_broken_connection(status)
        || (status.code() == tonic::Code::Unavailable && !status.metadata().contains_key(REFUSAL))
}

impl From<Error> for Status {
    fn from(Error { code, mut message }: Error) -> Self {
        // The message travels in a header, where clients allow 8 KiB and a byte may take three.
        const LONGEST: usize = 2000;
        if let Some(cut) = message.char_indices().map(|(at, _)| at).find(|&at| at >= LONGEST) {
            message.replace_range(cut.., "...");
        }
        let mut status = Self::new(code.0.into(), message);
        status.metadata_mut().insert(REFUSAL, 1.into());
        status
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        Self { code: Code(status.code().into()), message: status.message().to_owned() }
    }
}

/// A message as gRPC frames it: not compressed, then its length.
pub(crate) fn frame(message: &impl Message) -> Bytes {
    let length = message.encoded_len();
    let mut frame = Vec::with_capacity(5 + length);
    frame.put_u8(0);
    frame.put_u32(length as u32);
    message.encode(&mut frame).expect("a vector has room for anything");
    frame.into()
}

/// Saturates at the 10,000 years that the type allows.
pub fn duration(duration: Duration) -> prost_types::Duration {
    prost_types::Duration {
        seconds: duration.as_secs().min(315_576_000_000) as i64,
        nanos: duration.subsec_nanos() as i32,
    }
}

/// Prost's codec with small first buffers: its usual 16 KiB a call would be most of what a waiter costs.
pub struct Codec<T, U>(PhantomData<(T, U)>);

impl<T, U> Default for Codec<T, U> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

fn buffers() -> BufferSettings {
    BufferSettings::new(1000, 32 * 1024)
}

impl<T: Message + 'static, U: Message + Default + 'static> tonic::codec::Codec for Codec<T, U> {
    type Encode = T;
    type Decode = U;
    type Encoder = ProstEncoder<T>;
    type Decoder = ProstDecoder<U>;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::new(buffers())
    }

    fn decoder(&mut self) -> Self::Decoder {
        ProstDecoder::new(buffers())
    }
}
