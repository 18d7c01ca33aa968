//! The one error type that reaches callers: a gRPC code, and a sentence naming the cause and the way out.

use serde::{Deserialize, Serialize};

/// gRPC's status codes, which device libraries use too. Declared here so that pure modules need no gRPC crate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Code(pub i32);

impl Code {
    pub const UNKNOWN: Self = Self(2);
    pub const INVALID_ARGUMENT: Self = Self(3);
    pub const DEADLINE_EXCEEDED: Self = Self(4);
    pub const NOT_FOUND: Self = Self(5);
    pub const ALREADY_EXISTS: Self = Self(6);
    pub const PERMISSION_DENIED: Self = Self(7);
    pub const RESOURCE_EXHAUSTED: Self = Self(8);
    pub const FAILED_PRECONDITION: Self = Self(9);
    pub const ABORTED: Self = Self(10);
    pub const UNIMPLEMENTED: Self = Self(12);
    pub const INTERNAL: Self = Self(13);
    pub const UNAVAILABLE: Self = Self(14);
    pub const UNAUTHENTICATED: Self = Self(16);
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[error("{message}")]
pub struct Error {
    pub code: Code,
    pub message: String,
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// `error!(NOT_FOUND, "no chip {id}")` makes an [`Error`].
macro_rules! error {
    ($code:ident, $($message:tt)+) => {
        $crate::error::Error { code: $crate::error::Code::$code, message: format!($($message)+) }
    };
}

/// Returns early with an [`Error`].
macro_rules! fail {
    ($($error:tt)+) => {
        return Err($crate::error::error!($($error)+).into())
    };
}

pub(crate) use {error, fail};
