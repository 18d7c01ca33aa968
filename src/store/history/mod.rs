//! The leases that have ended, kept apart from the rows that start-up loads.
//!
//! Entries are appended in *blocks* of about [`BLOCK_BYTES`]. A full block gets a *digest*, by which most queries can pass
//! over it or count it whole, and the oldest block is then dropped. SQLite and etcd both keep all this as numbered
//! values on two shelves.

mod reader;
mod tags;
mod writer;

use std::{ops::Range, time::SystemTime};

pub(super) use reader::Archive;
pub use reader::{History, Query};
use tpud_core::lease::{Account, Cause, Ending, Lease, LeaseId};
pub(super) use writer::Writer;

use super::{
    RecordCodec,
    record::{decode_ending, encode_ending, stored},
};
use crate::convert::time::{time_of, unix_nanos};

const BLOCK_BYTES: usize = 256 << 10;
/// etcd's usual quota is 2 GiB.
pub const MOST_MIB_IN_ETCD: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Shelf {
    /// By block, and then by place in it.
    Entries,
    /// By block.
    Digests,
}

impl Shelf {
    pub fn name(self) -> &'static str {
        match self {
            Self::Entries => "history_entries",
            Self::Digests => "history_digests",
        }
    }
}

/// A change to the history.
pub(super) enum Filing {
    Put(Shelf, u64, Vec<u8>),
    DropBelow(Shelf, u64),
}

fn keys_of(block: u64) -> Range<u64> {
    block << 32..(block + 1) << 32
}

fn block_of(key: u64) -> u64 {
    key >> 32
}

/// A lease or a waiter that has ended.
pub struct Entry {
    pub id: LeaseId,
    pub fence: u64,
    pub owner: String,
    pub name: String,
    pub labels: std::collections::BTreeMap<String, String>,
    pub demand: String,
    /// When it was granted or, if it never was, asked for.
    pub since: SystemTime,
    pub ending: Ending,
    pub account: Account,
    pub hosted: bool,
    pub preemptible: bool,
    pub gang: String,
}

fn is_failure(ending: &Ending) -> bool {
    matches!(
        ending.cause,
        Cause::JobFailed | Cause::DriverFailed(_) | Cause::RankFailed | Cause::HostLost | Cause::Rebooted
    )
}

impl Entry {
    pub fn ended(&self) -> SystemTime {
        self.account.ended.unwrap_or(self.since)
    }

    /// When it gave back its last chip.
    pub fn freed(&self) -> SystemTime {
        self.account.charged_until.unwrap_or(self.since).max(self.ended())
    }
}

impl RecordCodec {
    /// `None` if it has not ended.
    pub(super) fn encode_entry(&self, lease: &Lease) -> Option<stored::HistoryEntry> {
        let request = &lease.request;
        Some(stored::HistoryEntry {
            ending: Some(encode_ending(lease.ending()?)),
            id: lease.id,
            fence: lease.fence,
            owner: request.owner.to_string(),
            name: request.name.clone(),
            labels: request.labels.clone(),
            demand: request.demand.to_string(),
            since_unix_nanos: unix_nanos(lease.since),
            account: Some(self.encode_account(&lease.account)),
            hosted: request.hosted,
            preemptible: request.preemptible,
            gang: request.gang.as_ref().map(|gang| gang.name.to_string()).unwrap_or_default(),
        })
    }

    fn decode_entry(&self, entry: stored::HistoryEntry) -> Option<Entry> {
        let stored::HistoryEntry { id, fence, owner, name, labels, demand, hosted, preemptible, gang, .. } = entry;
        let (ending, account) = (decode_ending(entry.ending?)?, self.decode_account(entry.account?));
        let since = time_of(entry.since_unix_nanos);
        Some(Entry { id, fence, owner, name, labels, demand, since, ending, account, hosted, preemptible, gang })
    }
}
