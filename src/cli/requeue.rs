//! How the leases of a `tpud run --requeue` job are known for one job.
//!
//! Between two of them the job has no lease to cancel. So `tpud cancel` looks for the next after cancelling the last,
//! and the job looks at the last after asking for the next. Whichever is later sees what the other has done.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use itertools::Itertools;
use tonic::Status;
use tpud_api::v1;
use tpud_client::Client;

use crate::job::EarlierLeases;

/// On each lease of such a job.
const MARK: (&str, &str) = ("tpud.requeue", "true");
/// On each of its later leases: the id of its first.
pub const JOB_LABEL: &str = "tpud.job";

/// A job that has not asked again by then has gone.
const RECENT: Duration = Duration::from_mins(10);
const MOST_RECENT_LEASES: usize = 1000;

type Labels = BTreeMap<String, String>;

pub fn marked(mut labels: Labels) -> Labels {
    labels.insert(MARK.0.to_owned(), MARK.1.to_owned());
    labels
}

/// Anyone can write these labels, so they tie together only leases of one owner.
#[derive(PartialEq, Eq, Hash)]
pub struct Job {
    owner: String,
    pub first_lease: u64,
}

impl Job {
    fn new(id: &str, owner: &str, labels: &Labels) -> Option<Self> {
        let first_lease = labels.get(JOB_LABEL).map_or(id, String::as_str).parse().ok()?;
        labels.contains_key(MARK.0).then(|| Self { owner: owner.to_owned(), first_lease })
    }

    pub fn of(lease: &v1::Lease) -> Option<Self> {
        Self::new(&lease.id, &lease.owner, &lease.labels)
    }

    pub fn of_past(lease: &v1::PastLease) -> Option<Self> {
        Self::new(&lease.id, &lease.owner, &lease.labels)
    }
}

fn has_ended_as(lease: &v1::PastLease, cause: v1::EndCause) -> bool {
    lease.ending.as_ref().is_some_and(|ending| ending.cause() == cause)
}

/// The last lease to end of each such job, where that was preempted a short while ago.
pub async fn lately_preempted(client: &Client, among: v1::ListHistoryRequest) -> Result<Vec<v1::PastLease>, Status> {
    let since = Some((SystemTime::now() - RECENT).into());
    let request = v1::ListHistoryRequest { labels: marked(among.labels), since, ..among };
    let last_of_each = client.history(request, MOST_RECENT_LEASES).await?.into_iter().unique_by(Job::of_past);
    Ok(last_of_each.filter(|lease| has_ended_as(lease, v1::EndCause::Preempted)).collect())
}

async fn is_latest_cancelled(client: &Client, among: v1::ListHistoryRequest) -> Result<bool, Status> {
    Ok(client.history(among, 1).await?.iter().any(|lease| has_ended_as(lease, v1::EndCause::Cancelled)))
}

pub async fn is_lease_cancelled(client: &Client, lease_id: &str) -> Result<bool, Status> {
    is_latest_cancelled(client, v1::ListHistoryRequest { lease_id: lease_id.to_owned(), ..Default::default() }).await
}

/// Another rank of its gang may have had a later lease than the last that this one knows of.
pub async fn is_job_cancelled(client: &Client, owner: &str, earlier: EarlierLeases) -> Result<bool, Status> {
    let labels = marked([(JOB_LABEL.to_owned(), earlier.first.to_string())].into());
    let later = v1::ListHistoryRequest { owner: owner.to_owned(), labels, ..Default::default() };
    Ok(is_lease_cancelled(client, &earlier.last.to_string()).await? || is_latest_cancelled(client, later).await?)
}
