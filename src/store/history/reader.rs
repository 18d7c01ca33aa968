//! Answers questions from the history, a block at a time and off the coordinator's thread.

use std::{
    collections::{BTreeMap, HashSet},
    ops::Range,
    sync::{Arc, Weak},
    time::SystemTime,
};

use itertools::Itertools;
use parking_lot::Mutex;
use prost::Message;
use tpud_api::error::{Result, error};
use tpud_core::{
    lease::{Lease, LeaseId, Machine},
    topology::Slot,
};

use super::{Entry, Shelf, block_of, is_failure, keys_of, tags::tags_of};
use crate::{
    etcd::Etcd,
    store::{
        RecordCodec,
        embedded::Embedded,
        record::{stored, time_of},
        shared::history_key,
    },
};

/// One page reads no more than this, however little of it is wanted.
const MOST_BLOCKS_A_PAGE: usize = 64;
const LARGEST_PAGE_BYTES: usize = 1 << 20;
const ALL_KEYS: Range<u64> = 0..i64::MAX as u64;

#[derive(Clone)]
pub enum Archive {
    /// A reader must not keep the state folder locked.
    Embedded(Weak<Mutex<Embedded>>),
    Shared {
        etcd: Etcd,
        prefix: String,
    },
}

async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|_| error!(Reason::DaemonStopping, "the daemon is stopping"))
}

async fn ask<T: Send + 'static>(
    embedded: &Weak<Mutex<Embedded>>,
    question: impl FnOnce(&Embedded) -> rusqlite::Result<T> + Send + 'static,
) -> Result<T> {
    let embedded = embedded.clone();
    let answer = off_thread(move || embedded.upgrade().map(|embedded| question(&embedded.lock()))).await?;
    let answer = answer.ok_or_else(|| error!(Reason::DaemonStopping, "the daemon is stopping"))?;
    answer.map_err(|cause| error!(Reason::StoreFailed, "cannot read the history: {cause}"))
}

impl Archive {
    /// A value that is damaged is left out, so that it does not take the rest with it.
    pub(super) async fn read<M: Message + Default + 'static>(
        &self,
        shelf: Shelf,
        keys: Range<u64>,
    ) -> Result<Vec<(u64, M)>> {
        let rows = match self {
            Self::Embedded(embedded) => ask(embedded, move |it| it.read_history(shelf, keys)).await?,
            Self::Shared { etcd, prefix } => {
                let [first, end] = [keys.start, keys.end].map(|key| history_key(prefix, shelf, key));
                let number = |key: &str| u64::from_str_radix(key.rsplit('/').next()?, 16).ok();
                let rows = etcd.range(first, end).await?.into_iter();
                rows.filter_map(|row| Some((number(&row.key)?, row.value))).collect()
            }
        };
        let decode = |(key, bytes): (u64, Vec<u8>)| {
            let decoded = M::decode(&bytes[..]).inspect_err(|_| tracing::warn!(key, "part of the history is damaged"));
            Some((key, decoded.ok()?))
        };
        off_thread(move || rows.into_iter().filter_map(decode).collect()).await
    }

    /// The one that has no digest yet.
    pub(super) async fn last_block(&self) -> Result<u64> {
        let last_full = match self {
            Self::Embedded(embedded) => ask(embedded, |it| it.last_in_history(Shelf::Digests)).await?,
            Self::Shared { .. } => self.read::<()>(Shelf::Digests, ALL_KEYS).await?.last().map(|(block, ())| *block),
        };
        Ok(last_full.map_or(0, |block| block + 1))
    }
}

/// Each part that is set narrows a list.
#[derive(Default)]
pub struct Query {
    pub id: Option<LeaseId>,
    pub owner: Option<String>,
    pub name: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub chips: Vec<Slot>,
    pub since: Option<SystemTime>,
    pub failed: bool,
}

impl Query {
    fn may_match_in(&self, digest: &stored::HistoryDigest) -> bool {
        self.id.is_none_or(|id| (digest.least_id..=digest.greatest_id).contains(&id))
            && self.owner.as_ref().is_none_or(|owner| digest.owners.contains_key(owner))
            && self.since.is_none_or(|since| time_of(digest.last_unix_nanos) >= since)
            && (!self.failed || digest.has_failures)
            && tags_of(self.name.as_deref(), &self.labels).all(|tag| tag.may_be_in(&digest.tags))
    }

    fn matches(&self, entry: &Entry) -> bool {
        self.id.is_none_or(|id| id == entry.id)
            && self.owner.as_ref().is_none_or(|owner| *owner == entry.owner)
            && self.name.as_ref().is_none_or(|name| *name == entry.name)
            && self.labels.iter().all(|(key, value)| entry.labels.get(key) == Some(value))
            && (self.chips.is_empty() || entry.account.chips.iter().any(|chip| self.chips.binary_search(chip).is_ok()))
            && self.since.is_none_or(|since| entry.ended() >= since)
            && (!self.failed || is_failure(&entry.ending))
    }
}

pub struct Usage {
    pub by_owner: BTreeMap<String, stored::history_digest::Owner>,
    /// Set if older entries have been dropped.
    pub complete_since: Option<SystemTime>,
}

impl Usage {
    /// Counts as much of a lease's chip-time as lies in the period.
    fn add(&mut self, owner: &str, chip_seconds: f64, held: Range<SystemTime>, period: &Range<SystemTime>) {
        let Ok(within) = held.end.min(period.end).duration_since(held.start.max(period.start)) else { return };
        let whole = held.end.duration_since(held.start).ok().filter(|whole| !whole.is_zero());
        let total = self.by_owner.entry(owner.to_owned()).or_default();
        total.chip_seconds += chip_seconds * whole.map_or(1.0, |whole| within.div_duration_f64(whole));
        total.leases += 1;
    }
}

/// A lease is stored here when it gives back its last chip. Until then it is in the machine, so each query has both.
pub struct History {
    archive: Archive,
    codec: Arc<RecordCodec>,
    /// One block is read at a time, since a commit may have to wait for it.
    reading: tokio::sync::Mutex<()>,
}

impl History {
    pub(in crate::store) fn new(archive: Archive, codec: Arc<RecordCodec>) -> Self {
        Self { archive, codec, reading: Default::default() }
    }

    /// Oldest first. The last has no digest.
    async fn blocks(&self) -> Result<Vec<(u64, Option<stored::HistoryDigest>)>> {
        let _turn = self.reading.lock().await;
        let full = self.archive.read(Shelf::Digests, ALL_KEYS).await?;
        let last = full.last().map_or(0, |(block, _)| block + 1);
        Ok(full.into_iter().map(|(block, digest)| (block, Some(digest))).chain([(last, None)]).collect())
    }

    /// Without those that have left the machine since this snapshot of it.
    async fn entries(&self, keys: Range<u64>, machine: &Machine) -> Result<Vec<(u64, Entry)>> {
        let _turn = self.reading.lock().await;
        let (stored, codec) = (self.archive.read(Shelf::Entries, keys).await?, self.codec.clone());
        let live: HashSet<_> = machine.holders().map(|lease| (lease.id, lease.fence)).collect();
        let decode =
            move |(key, entry)| Some((key, codec.decode_entry(entry).filter(|it| !live.contains(&(it.id, it.fence)))?));
        off_thread(move || stored.into_iter().filter_map(decode).collect()).await
    }

    /// Latest first: those that still drain, and then those that are stored. `before` is what the last page gave.
    pub async fn list(
        &self,
        machine: &Machine,
        query: &Query,
        most: usize,
        before: Option<u64>,
    ) -> Result<(Vec<Entry>, Option<u64>)> {
        // So that one number says where a page ends, those that drain come after every key.
        let (before, now) = (before.unwrap_or(u64::MAX), SystemTime::now());
        let draining =
            machine.holders().rev().filter_map(|lease| Some((ALL_KEYS.end + lease.id, self.as_of(lease, now)?)));
        let mut found = draining.filter(|(key, entry)| *key < before && query.matches(entry)).collect_vec();

        let blocks = self.blocks().await?.into_iter().rev();
        let mut blocks = blocks
            .filter(|(block, digest)| {
                *block <= block_of(before) && digest.as_ref().is_none_or(|it| query.may_match_in(it))
            })
            .map(|(block, _)| keys_of(block));
        let mut read_down_to = None;
        for keys in blocks.by_ref().take(MOST_BLOCKS_A_PAGE) {
            read_down_to = Some(keys.start);
            let entries = self.entries(keys.start..keys.end.min(before).max(keys.start), machine).await?;
            found.extend(entries.into_iter().rev().filter(|(_, entry)| query.matches(entry)));
            if found.len() > most {
                break;
            }
        }

        let mut bytes = 0;
        let fits = |(_, entry): &&(u64, Entry)| {
            let labels: usize = entry.labels.iter().map(|(key, value)| key.len() + value.len()).sum();
            bytes += 512 + labels + entry.account.chips.len() * 32;
            bytes <= LARGEST_PAGE_BYTES
        };
        let length = found.iter().take(most).take_while(fits).count().max(1);
        let next = if found.len() > length { Some(found[length - 1].0) } else { blocks.next().and(read_down_to) };
        Ok((found.into_iter().take(length).map(|(_, entry)| entry).collect(), next))
    }

    fn as_of(&self, lease: &Lease, now: SystemTime) -> Option<Entry> {
        let mut entry = self.codec.decode_entry(self.codec.encode_entry(lease)?)?;
        entry.account.chip_seconds += lease.uncharged(now);
        entry.account.charged_until = Some(now);
        Some(entry)
    }

    pub async fn usage(&self, machine: &Machine, period: Range<SystemTime>) -> Result<Usage> {
        let (blocks, now) = (self.blocks().await?, SystemTime::now());
        let oldest = blocks.first().filter(|(block, _)| *block > 0).and_then(|(_, digest)| digest.as_ref());
        let complete_since = oldest.map(|digest| time_of(digest.last_unix_nanos)).filter(|&time| time > period.start);
        let mut usage = Usage { by_owner: BTreeMap::new(), complete_since };
        for lease in machine.holders().filter(|lease| lease.fence > 0) {
            usage.add(
                lease.request.owner.name(),
                lease.account.chip_seconds + lease.uncharged(now),
                lease.since..now,
                &period,
            );
        }
        for (block, digest) in blocks {
            let span = digest.as_ref().map(|it| (time_of(it.first_unix_nanos), time_of(it.last_unix_nanos)));
            match digest.zip(span) {
                Some((_, (first, last))) if last < period.start || first > period.end => {}
                Some((digest, (first, last))) if period.start <= first && last <= period.end => {
                    for (owner, part) in digest.owners.into_iter().filter(|(_, part)| part.leases > 0) {
                        let total = usage.by_owner.entry(owner).or_default();
                        total.chip_seconds += part.chip_seconds;
                        total.leases += part.leases;
                    }
                }
                _ => {
                    for (_, entry) in self.entries(keys_of(block), machine).await?.iter().filter(|(_, it)| it.fence > 0)
                    {
                        usage.add(&entry.owner, entry.account.chip_seconds, entry.since..entry.freed(), &period);
                    }
                }
            }
        }
        Ok(usage)
    }
}
