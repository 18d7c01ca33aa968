//! What a gang and its ranks are.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use super::{Lease, Process, Request};

#[derive(Clone, Debug, PartialEq)]
pub struct Gang {
    pub name: Arc<str>,
    /// A digest of its command.
    pub command: Arc<str>,
    /// Tells launches of one command apart. It may be empty.
    pub launch: Arc<str>,
    /// How long the chosen hosts have to join.
    pub barrier: Duration,
    /// False for one that 0.1.0 stored, whose ranks may end well without a word.
    pub reports_success: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RankState {
    Joined,
    /// The gang has started without this host.
    NotNeeded,
    Running,
    Succeeded,
    Failed,
    /// It ended, or its host vanished, without a word.
    Lost,
}

/// One host's part in a gang.
#[derive(Clone, Debug, PartialEq)]
pub struct Rank {
    pub job: Process,
    /// Tells a repeat of its request from another by the same process.
    pub attempt: u64,
    pub boot_id: Option<Arc<str>>,
    /// Where its keeper answers while its host's daemon does not.
    pub beacon: Option<SocketAddr>,
    pub state: RankState,
    pub exit_status: Option<i32>,
    /// None of its processes is left, or none was ever started.
    pub is_gone: bool,
}

/// Which rank of a gang a call comes from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Seat {
    pub host: usize,
    pub job: Process,
}

impl Rank {
    pub fn joining(job: Process) -> Self {
        Self {
            job,
            attempt: 0,
            boot_id: None,
            beacon: None,
            state: RankState::Joined,
            exit_status: None,
            is_gone: false,
        }
    }

    pub fn has_started(&self) -> bool {
        !matches!(self.state, RankState::Joined | RankState::NotNeeded)
    }
}

impl Lease {
    /// Whether its gang has this request's owner, name, command and launch id.
    pub(super) fn is_gang_of(&self, request: &Request) -> bool {
        let (Some(ours), Some(theirs)) = (&self.request.gang, &request.gang) else { return false };
        (&ours.name, &ours.command, &ours.launch) == (&theirs.name, &theirs.command, &theirs.launch)
            && self.request.owner.is(&request.owner)
    }

    pub(super) fn seats(&self, Seat { host, job }: Seat) -> bool {
        self.ranks.get(&host).is_some_and(|rank| rank.job == job)
    }

    /// The hosts where its gang has started, with each rank. A rank's number is its place in this order.
    pub fn started_ranks(&self) -> impl Iterator<Item = (usize, &Rank)> {
        self.ranks.iter().filter(|(_, rank)| rank.has_started()).map(|(&host, rank)| (host, rank))
    }
}
