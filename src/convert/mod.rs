//! Conversions between the daemon's own types and the API's messages.

pub mod gang;
pub mod inventory;
pub mod lease;
pub mod peer;
pub mod request;
pub mod time;
pub mod topology;
