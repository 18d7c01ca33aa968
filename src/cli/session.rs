//! What every client command starts with: a connection, and a way of printing.

use std::{ffi::OsString, path::Path, process::ExitCode, time::Duration};

use anyhow::{Context, ensure};
use itertools::Itertools;
use prost::{Message, Name};
use tpud_client::{Backoff, Client, ConnectError, Identity};
use tpud_core::text;

use super::output;

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Client options")]
pub struct Options {
    /// The daemon, as HOST:PORT or unix:PATH. `status`, `top` and `usage` take several [default: the one on this host]
    #[arg(long, env = "TPUD_ADDRESS", global = true, value_name = "ADDR")]
    address: Vec<String>,

    /// Your folder from `tpud credentials`, for a daemon that has them. It is for TCP, by default 127.0.0.1:8460
    #[arg(long, env = "TPUD_IDENTITY", global = true, value_name = "DIR")]
    identity: Option<OsString>,

    /// Print the daemon's reply as proto3 JSON
    #[arg(long, global = true)]
    pub json: bool,
}

pub struct Session {
    pub client: Client,
    pub json: bool,
}

impl Options {
    // Inlined, every command's future would be on the stack of each waiting job.
    #[inline(never)]
    pub fn run(self, command: impl AsyncFnOnce(&Session) -> anyhow::Result<ExitCode>) -> anyhow::Result<ExitCode> {
        block_on(async { command(&self.connect().await?).await })?
    }

    /// One for each address.
    pub fn each_daemon(&self) -> Vec<Self> {
        let addresses = self.address.iter().flat_map(|written| split_addresses(written)).unique();
        let each = addresses.map(|address| Self { address: vec![address.to_owned()], ..self.clone() }).collect_vec();
        if each.is_empty() { vec![self.clone()] } else { each }
    }

    /// Its address, as it was written.
    pub fn label(&self) -> String {
        text::printable(&self.address.join(","))
    }

    /// Connects and does some work, and tries again for as long as the daemon is away, up to `patience`.
    pub async fn through_outages<T>(
        &self,
        patience: Duration,
        work: impl AsyncFn(&Client) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let mut backoff = Backoff::default();
        loop {
            match async { work(&self.connect().await?.client).await }.await {
                Err(error) if is_outage(&error) && !patience.is_zero() && !backoff.has_failed_for(patience) => {
                    backoff.pause().await
                }
                outcome => return outcome,
            }
        }
    }

    pub async fn connect(&self) -> anyhow::Result<Session> {
        ensure!(self.each_daemon().len() == 1, "only status, top and usage take several addresses");
        // A variable that is set to nothing is as good as unset.
        let address =
            self.address.first().filter(|written| !written.is_empty()).map(|written| written.parse()).transpose();
        let identity =
            self.identity.as_deref().filter(|folder| !folder.is_empty()).map(|it| Identity::load(Path::new(it)));
        let client = Client::find(address.map_err(anyhow::Error::msg)?, identity.transpose()?).await?;
        Ok(Session { client, json: self.json })
    }
}

/// Commas separate addresses. But a socket's path may have one in it, so it is split only if another socket follows.
fn split_addresses(written: &str) -> Vec<&str> {
    let parts = || written.split(',').map(str::trim);
    let starts_with_socket = written.starts_with("unix:") || written.starts_with(['/', '.', '@']);
    let has_later_socket = parts().skip(1).any(|part| part.starts_with("unix:") || part.starts_with('/'));
    if starts_with_socket && !has_later_socket {
        return vec![written];
    }
    parts().filter(|part| !part.is_empty()).collect()
}

pub fn is_outage(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(tpud_api::is_outage)
        || matches!(error.downcast_ref(), Some(ConnectError::Unreachable { .. } | ConnectError::NoLocalDaemon))
}

pub fn runtime() -> anyhow::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build().context("cannot start")
}

/// It does not wait for a thread that is stuck, such as one that resolves a host's name.
#[inline(never)]
pub fn block_on<T>(work: impl Future<Output = T>) -> anyhow::Result<T> {
    let runtime = runtime()?;
    let outcome = runtime.block_on(Box::pin(work));
    runtime.shutdown_background();
    Ok(outcome)
}

impl Session {
    /// Prints a reply as JSON, or as `for_people` renders it.
    pub fn print<M: Message + Name>(
        &self,
        reply: &M,
        for_people: impl FnOnce(&M) -> String,
    ) -> anyhow::Result<ExitCode> {
        output::print(&if self.json { output::json(reply)? } else { for_people(reply) })?;
        Ok(ExitCode::SUCCESS)
    }
}
