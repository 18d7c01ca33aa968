//! Errors as gRPC statuses, and how a client tells an answer from an outage.

use std::error::Error as _;

use tonic::Status;

use crate::error::{Code, Error};

/// Marks an error as the daemon's answer, so that a library's UNAVAILABLE is not mistaken for an outage.
const REFUSAL: &str = "tpud-refusal";

pub type Reply<T> = Result<tonic::Response<T>, Status>;

pub fn stopping() -> Status {
    Status::unavailable("the daemon is stopping; direct leases live on, so try again shortly")
}

/// Marks an outage in which the call was never passed on, and so has certainly had no effect.
const UNLED: &str = "tpud-unled";

pub fn unled(why: &str) -> Status {
    let mut status =
        Status::unavailable(format!("the slice has no leader, so nothing can be granted or changed: {why}"));
    status.metadata_mut().insert(UNLED, 1.into());
    status
}

pub fn is_unled(status: &Status) -> bool {
    status.metadata().contains_key(UNLED)
}

pub fn interrupted() -> Status {
    Status::unavailable("the daemon that this call was passed to has been lost; leases live on, so try again shortly")
}

/// The outer layers of a transport error all say "transport error".
pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string()
}

/// Whether the status was made by the transport, and is no answer from the other end.
pub fn is_broken_connection(status: &Status) -> bool {
    status.source().is_some()
}

/// Whether the same call may work once the daemon is back.
pub fn is_outage(status: &Status) -> bool {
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
