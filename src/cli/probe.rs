//! `tpud probe`.

use std::{process::ExitCode, time::Duration};

use tpud_api::v1;

use super::{
    arguments::{FOR_EVER, duration},
    session::Session,
};
use crate::span::Span;

#[derive(clap::Args)]
pub struct Arguments {
    /// Wait in the queue until all of this host's chips are free, for this long or for ever
    #[arg(long, value_name = "TIME")]
    wait: Option<Option<Span>>,
}

pub async fn run(session: &Session, Arguments { wait }: Arguments) -> anyhow::Result<ExitCode> {
    let request = v1::ProbeRequest { wait: duration(wait.map(|span| span.unwrap_or(FOR_EVER))) };
    let mut topology = session.client.topology();
    let reply = session.client.unless_silent(Duration::ZERO, topology.probe(request)).await?;
    session.print(reply.get_ref(), |reply| {
        if reply.changed() {
            "Measured a new topology; `tpud topology` shows it.".to_owned()
        } else {
            "Measured the same topology as before.".to_owned()
        }
    })
}
