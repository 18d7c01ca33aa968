//! What every client command starts with: a connection, and a way of printing.

use std::{path::PathBuf, process::ExitCode};

use anyhow::Context;
use prost::{Message, Name};

use super::output;
use crate::client::{Address, Client, Identity};

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Client options")]
pub struct Options {
    /// The daemon, as HOST:PORT or unix:PATH [default: the one on this host]
    #[arg(long, env = "TPUD_ADDRESS", global = true, value_name = "ADDR")]
    pub address: Option<Address>,

    /// Your folder from `tpud credentials`, for a daemon that has them
    #[arg(long, env = "TPUD_IDENTITY", global = true, value_name = "DIR")]
    identity: Option<PathBuf>,

    /// Print the daemon's reply as proto3 JSON
    #[arg(long, global = true)]
    pub json: bool,
}

pub struct Session {
    pub client: Client,
    pub json: bool,
}

impl Options {
    pub fn run(self, command: impl AsyncFnOnce(&Session) -> anyhow::Result<ExitCode>) -> anyhow::Result<ExitCode> {
        runtime()?.block_on(async { command(&self.connect().await?).await })
    }

    pub async fn connect(&self) -> anyhow::Result<Session> {
        let client = match &self.address {
            Some(address) => {
                Client::connect(address.clone(), self.identity.as_deref().map(Identity::load).transpose()?).await?
            }
            None => Client::local().await?,
        };
        Ok(Session { client, json: self.json })
    }
}

pub fn runtime() -> anyhow::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build().context("cannot start")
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
