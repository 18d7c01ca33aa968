//! A member's round: find the leader or become it, keep a session with it, and start again when that ends.

use std::{sync::Arc, time::Duration};

use anyhow::bail;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status};

use super::{Cluster, MemberState, directory::Leader, forward::LeaderStatus, leader, member_session};

/// Only members without a leader ask etcd anything: this often, plus a little for each host that may be asking too.
const POLL_EVERY: Duration = Duration::from_millis(60);
const POLL_EVERY_PER_HOST: Duration = Duration::from_micros(500);

/// Returns when told to stop. An error means that this daemon cannot be a member.
pub async fn run(cluster: Arc<Cluster>, member: Arc<MemberState>, stop: CancellationToken) -> anyhow::Result<()> {
    let pause = POLL_EVERY + POLL_EVERY_PER_HOST * member.shared.platform.topology.hosts().len() as u32;
    // Our own session ends before our term does, so that we can say goodbye.
    let end_term = CancellationToken::new();
    let mut term = JoinSet::new();
    let outcome = loop {
        if let Some(ended) = term.try_join_next() {
            ended??;
        }
        let Some(found) = stop.run_until_cancelled(find_leader(&cluster, &member, &mut term, &end_term)).await else {
            break Ok(());
        };
        if let Err(status) = &found {
            let why = status.message();
            let before = member.set_leader_status(LeaderStatus::NoQuorum(why.to_owned()));
            if !matches!(before, LeaderStatus::NoQuorum(_)) {
                tracing::warn!(why, "no quorum; running jobs go on, and nothing is granted");
            }
        } else {
            member.set_leader_status(LeaderStatus::Searching);
        }

        if let Ok(Some(Leader { address, .. })) = found
            && let Some(Ok(channel)) = stop.run_until_cancelled(cluster.keys.endpoint(address)?.connect()).await
        {
            match member_session::run(&cluster, &member, address, channel, &stop).await {
                Ok(()) => break Ok(()),
                Err(status) if matches!(status.code(), Code::AlreadyExists | Code::FailedPrecondition) => {
                    break Err(status);
                }
                Err(status) => tracing::debug!(%address, why = status.message(), "no session with the leader"),
            }
        }
        let jitter = f64::from(getrandom::u32()?) / f64::from(u32::MAX);
        stop.run_until_cancelled(tokio::time::sleep(pause.mul_f64(0.5 + jitter))).await;
    };
    end_term.cancel();
    term.join_all().await.into_iter().collect::<anyhow::Result<()>>()?;
    outcome.or_else(|status| bail!("{}", status.message()))
}

async fn find_leader(
    cluster: &Arc<Cluster>,
    member: &Arc<MemberState>,
    term: &mut JoinSet<anyhow::Result<()>>,
    end_term: &CancellationToken,
) -> Result<Option<Leader>, Status> {
    let election = cluster.directory.election().await?;
    if election.measured_at != member.measured_at {
        cluster.discovery.announce_remeasured();
        return std::future::pending().await;
    }
    // A key in our own name, from before a restart or an outage, need not be waited out. And a leader of 0.1.0, which
    // cannot hear us, would take our ranks for gone.
    let is_void = |leader: &Leader| leader.instance == cluster.us.instance || leader.version == 0;
    let is_open = election.leader.as_ref().is_none_or(is_void);
    if !is_open || !term.is_empty() {
        return Ok(election.leader);
    }
    let Some((won, leader_lease)) = cluster.directory.campaign(&election, &cluster.us).await? else { return Ok(None) };
    term.spawn(leader::lead(cluster.clone(), member.clone(), won, leader_lease, end_term.child_token()));
    let mut leading = member.leading.subscribe();
    let _else_on_the_next_round = tokio::time::timeout(Duration::from_secs(1), leading.wait_for(Option::is_some)).await;
    Ok(Some(cluster.us.clone()))
}
