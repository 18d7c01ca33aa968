//! The driver process, where vendor code runs, and its supervision from the daemon.
//!
//! Device libraries abort, hang, take over signals and cannot be unloaded. Ending a process is the only sure way
//! to free a chip, so each survey and each hosted lease gets one: this executable, run again, speaking gRPC over
//! a socket pair on its standard input.

mod hosted;
mod output;
mod process;
mod session;
mod supervisor;

pub use hosted::HostedLeases;
pub use process::main;
pub use supervisor::{inspect, survey};

/// The hidden subcommand that makes this executable a driver process.
pub const SUBCOMMAND: &str = "driver";
