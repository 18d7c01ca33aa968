//! The driver process, where vendor code runs, and its supervision from the daemon.
//!
//! Device libraries abort, hang, take over signals and cannot be unloaded. Ending a process is the only sure way
//! to free a chip, so each survey and each hosted lease gets one: this executable, run again, with a socket on
//! its standard input. [`lane`] says what passes through that.

mod confine;
#[allow(unsafe_code)]
mod heap;
mod hosted;
mod lane;
mod link;
mod output;
mod pipes;
mod process;
mod sandbox;
mod session;
mod supervisor;

pub use hosted::HostedLeases;
pub use link::Link;
pub use process::main;
pub use sandbox::{Confinement, Sandbox};
pub use supervisor::{inspect, survey, work_directly};

/// The hidden subcommand that makes this executable a driver process.
pub const SUBCOMMAND: &str = "driver";

/// For each thread that may compile, since XLA's compiler recurses deeply.
const STACK_BYTES: usize = 16 << 20;
