//! Tells the daemon how a job has ended, even if the daemon is away for a while.

use std::time::Duration;

use tokio::time::timeout;
use tonic::{Code, Status};
use tpud_api::v1;
use tpud_client::Client;

use crate::cli::session::Options;

const PATIENCE: Duration = Duration::from_secs(600);

/// `release` is the first try, and `again` is for any others.
pub async fn deliver(
    client: &Client,
    release: impl Future<Output = Result<(), Status>>,
    again: &v1::ReleaseRequest,
) -> anyhow::Result<()> {
    let tell = async {
        let mut told = release.await;
        while told.as_ref().is_err_and(tpud_api::is_outage) {
            told = client.send_release(again.clone()).await;
        }
        told.or_else(|status| if status.code() == Code::NotFound { Ok(()) } else { Err(status) })
    };
    Ok(timeout(PATIENCE, tell).await??)
}

/// On a connection of its own, once the job's has been closed.
pub async fn deliver_later(options: &Options, release: v1::ReleaseRequest) -> anyhow::Result<()> {
    let tell = async |client: &Client| Ok(client.send_release(release.clone()).await?);
    timeout(PATIENCE, options.through_outages(PATIENCE, tell)).await?
}
