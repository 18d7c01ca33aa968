//! Gangs, as the API spells them.

use tpud_api::v1;
use tpud_core::lease::{Lease, RankState};

use super::topology;
use crate::platform::Platform;

pub fn rank_state(state: RankState) -> v1::RankState {
    match state {
        RankState::Joined => v1::RankState::Joined,
        RankState::NotNeeded => v1::RankState::NotNeeded,
        RankState::Running => v1::RankState::Running,
        RankState::Succeeded => v1::RankState::Succeeded,
        RankState::Failed => v1::RankState::Failed,
        RankState::Lost => v1::RankState::Lost,
    }
}

pub fn state_of_rank(state: v1::RankState) -> Option<RankState> {
    Some(match state {
        v1::RankState::Unspecified => return None,
        v1::RankState::Joined => RankState::Joined,
        v1::RankState::NotNeeded => RankState::NotNeeded,
        v1::RankState::Running => RankState::Running,
        v1::RankState::Succeeded => RankState::Succeeded,
        v1::RankState::Failed => RankState::Failed,
        v1::RankState::Lost => RankState::Lost,
    })
}

pub fn members(platform: &Platform, lease: &Lease) -> Vec<v1::GangMember> {
    let hardware = &platform.topology;
    let mut numbers = 0..;
    let members = lease.ranks.iter().map(|(&host, rank)| {
        let host = &hardware.hosts()[hardware.chip_in(host * hardware.chips_per_host()).host_id];
        v1::GangMember {
            host_id: topology::number(host.id),
            host_name: platform.host_name(host),
            rank: if rank.has_started() { numbers.next() } else { None },
            state: rank_state(rank.state).into(),
            exit_status: rank.exit_status,
        }
    });
    members.collect()
}
