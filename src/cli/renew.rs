//! `tpud renew`.

use std::process::ExitCode;

use tpud_api::v1;

use super::{
    arguments::{Held, duration},
    render,
    session::Session,
};
use crate::span::Span;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    held: Held,
    /// How long the lease lasts from now on, unless renewed [default: as before]
    #[arg(long, value_name = "TIME")]
    ttl: Option<Span>,
}

pub async fn run(
    session: &Session,
    Arguments { held: Held { lease, secret }, ttl }: Arguments,
) -> anyhow::Result<ExitCode> {
    let reply =
        session.client.leases().renew(v1::RenewRequest { lease_id: lease.clone(), secret, ttl: duration(ttl) }).await?;
    session.print(reply.get_ref(), |reply| {
        let notice =
            reply.notice.as_ref().map(|notice| format!(" Notice: {}.", render::notice(notice))).unwrap_or_default();
        format!("Lease {} expires in {}.{notice}", lease.trim(), render::span(reply.expires_in))
    })
}
