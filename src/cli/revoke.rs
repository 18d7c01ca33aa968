//! `tpud revoke`.

use std::process::ExitCode;

use super::{arguments::duration, render, session::Session};
use crate::{api::v1, text::Span};

#[derive(clap::Args)]
pub struct Arguments {
    /// The lease's id
    lease: String,
    /// Shown to the holder
    #[arg(long)]
    reason: Option<String>,
    /// How long the holder has to finish; 0 ends the lease now [default: the daemon's --notice]
    #[arg(long, value_name = "TIME")]
    grace: Option<Span>,
}

pub async fn run(session: &Session, Arguments { lease, reason, grace }: Arguments) -> anyhow::Result<ExitCode> {
    let request =
        v1::RevokeRequest { lease_id: lease.clone(), reason: reason.unwrap_or_default(), grace: duration(grace) };
    session.print(session.client.leases().revoke(request).await?.get_ref(), |reply| match &reply.notice {
        Some(notice) => format!("Lease {} ends in {}.", lease.trim(), render::span(notice.remaining)),
        None => format!("Lease {} has ended.", lease.trim()),
    })
}
