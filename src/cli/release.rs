//! `tpud release`.

use std::process::ExitCode;

use super::{arguments::Held, session::Session};
use crate::api::v1;

pub async fn run(session: &Session, Held { lease, secret }: Held) -> anyhow::Result<ExitCode> {
    session.client.release(&lease, &secret).await?;
    session.print(&v1::ReleaseResponse {}, |_| format!("Released lease {}.", lease.trim()))
}
