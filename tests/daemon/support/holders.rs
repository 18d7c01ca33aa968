//! Opening a chip behind the daemon's back, and seeing it notice.

use std::process::Stdio;

use tpud::api::v1;

use super::{Daemon, Launch, Running, eventually, shell};

/// Has a node open until its input is closed.
pub async fn holding(launch: &Launch, node: &str) -> Running {
    let script = launch.expand(&format!("exec 7<$DIR/{node}; echo open; exec cat"));
    let holder = Running::start(shell(&script).stdin(Stdio::piped()));
    holder.prints("open").await;
    holder
}

pub async fn until_chip(daemon: &Daemon, id: usize, wanted: impl Fn(&v1::ChipStatus) -> bool) -> v1::ChipStatus {
    eventually("the chip looks as wanted", async || Some(daemon.inventory().await.chips.remove(id)).filter(&wanted))
        .await
}
