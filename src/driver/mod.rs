//! The driver process, where vendor code runs, and its supervision from the daemon.
//!
//! Device libraries abort, hang, take over signals and cannot be unloaded. Ending a process is the only sure way
//! to free a chip, so each survey and each hosted lease gets one: this executable, run again, with a socket on
//! its standard input. [`lane`] says what passes through that.

mod confine;
mod hosted;
mod lane;
mod link;
mod output;
mod process;
mod session;
mod supervisor;

pub use hosted::HostedLeases;
pub use lane::HEADER_BYTES;
pub use link::Link;
pub use process::main;
pub use supervisor::{inspect, survey};

/// The hidden subcommand that makes this executable a driver process.
pub const SUBCOMMAND: &str = "driver";
