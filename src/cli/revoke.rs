//! `tpud revoke`.

use std::{process::ExitCode, time::Duration};

use tpud_api::v1;
use tpud_core::text;

use super::{arguments::duration, render, session::Session};
use crate::span::Span;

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
    /// End it now, have a `tpud run` job killed, and free every chip that is not open without waiting for the job
    #[arg(long, conflicts_with = "grace")]
    force: bool,
}

pub async fn run(session: &Session, Arguments { lease, reason, grace, force }: Arguments) -> anyhow::Result<ExitCode> {
    let id = text::printable(lease.trim());
    let reason = reason.unwrap_or_default();
    // A daemon that does not know of force then ends the lease at once all the same.
    let grace = if force { Some(Span(Duration::ZERO)) } else { grace };
    let request = v1::RevokeRequest { lease_id: lease, reason, grace: duration(grace), force };
    session.print(session.client.leases().revoke(request).await?.get_ref(), |reply| {
        let chips = render::overview::chip_groups(reply.draining.iter());
        match &reply.notice {
            Some(notice) => format!("Lease {id} ends in {}.", render::span(notice.remaining)),
            None if reply.draining.is_empty() => format!("Lease {id} has ended."),
            None if force => {
                format!("Lease {id} has ended. These chips are not free yet:\n{chips}")
            }
            None => {
                format!("Lease {id} has ended. These chips drain until its job ends; --force does not wait:\n{chips}")
            }
        }
    })
}
