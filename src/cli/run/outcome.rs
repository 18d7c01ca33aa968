//! Tells the daemon how a job has ended, even if the daemon is away for a while.

use std::time::Duration;

use tokio::time::timeout;
use tonic::Code;
use tpud_api::v1;
use tpud_client::Client;

use crate::cli::session::Options;

const PATIENCE: Duration = Duration::from_secs(600);

/// For a release whose first try has met an outage.
pub async fn deliver(options: &Options, release: &v1::ReleaseRequest) -> anyhow::Result<()> {
    let tell = async |client: &Client| match client.send_release(release.clone()).await {
        Err(status) if status.code() != Code::NotFound => Err(status.into()),
        _ => Ok(()),
    };
    timeout(PATIENCE, options.through_outages(Duration::MAX, tell)).await?
}
