//! What `tpud run --gang` does besides: it says who runs where, and sees that its rank's outcome is heard.

use std::time::Duration;

use futures_util::future::OptionFuture;
use itertools::Itertools;
use tokio::sync::watch;
use tonic::Status;
use tpud_api::v1;
use tpud_client::Client;
use tpud_core::{lease::JobReport, text};

use super::outcome::deliver;
use crate::{
    beacon::Beacon,
    cli::{output::note_without_blocking as note, session::Options},
    convert::request::job_report,
};

const QUICK_ANSWER: Duration = Duration::from_secs(2);

/// `None` where the daemon runs alone, or its address is not ours, as in a container with a network of its own.
pub async fn light_beacon(client: &Client) -> Option<Beacon> {
    let host = client.topology().get_host(v1::GetHostRequest::default()).await.ok()?.into_inner();
    Beacon::bind(host.address.parse().ok()?).await.ok()
}

/// "rank 1 on host-3".
fn title(member: &v1::GangMember) -> String {
    format!("rank {} on {}", member.rank(), text::printable(&member.host_name))
}

pub struct Rank {
    title: String,
    outcome: watch::Sender<Option<JobReport>>,
    /// Ends when a leader has fetched the outcome.
    beacon: Option<tokio::task::JoinHandle<()>>,
}

impl Rank {
    pub async fn start(lease: &v1::Lease, secret: String, beacon: Option<Beacon>) -> Self {
        let is_ours = |member: &&v1::GangMember| lease.chips.first().is_some_and(|chip| chip.host_id == member.host_id);
        let started = lease.members.iter().filter(|member| member.rank.is_some());
        let roll = started.map(|it| title(it) + if is_ours(&it) { " (this host)" } else { "" }).join(", ");
        if !roll.is_empty() {
            note(format!(
                "the gang {} starts, as lease {}: {roll}",
                text::printable(&lease.gang),
                text::printable(&lease.id)
            ))
            .await;
        }
        let (outcome, shown) = watch::channel(None);
        let beacon = beacon.map(|beacon| tokio::spawn(async move { beacon.serve(&secret, shown).await }));
        Self { title: lease.members.iter().find(is_ours).map_or("rank here".to_owned(), title), outcome, beacon }
    }

    pub async fn tell_of_failure(&self, how: &str) {
        note(format!("the gang's {} failed: {how}", self.title)).await;
    }

    /// Returns whether this host's daemon has heard. `release` is the first try, and `again` is for any others.
    pub async fn report(
        self,
        options: &Options,
        release: impl Future<Output = Result<(), Status>>,
        again: v1::ReleaseRequest,
    ) -> bool {
        self.outcome.send_replace(job_report(&again).ok());
        let say_why = async {
            tokio::time::sleep(QUICK_ANSWER).await;
            note("waiting for the daemon, to tell it how this rank has ended".to_owned()).await;
            std::future::pending().await
        };
        let tell = async {
            match release.await {
                Err(status) if tpud_api::is_outage(&status) => deliver(options, &again).await.is_ok(),
                told => told.is_ok(),
            }
        };
        tokio::select! {
            is_told = tell => {
                if !is_told {
                    note("could not tell the daemon how this rank has ended, so it will count as lost".to_owned()).await;
                }
                is_told
            }
            Some(_) = OptionFuture::from(self.beacon) => false,
            never = say_why => never,
        }
    }
}
