//! Answers questions from the history, a block at a time and off the coordinator's thread.

use std::{
    collections::{BTreeMap, HashSet},
    fmt::Display,
    ops::Range,
    sync::{Arc, Weak},
    time::SystemTime,
};

use itertools::Itertools;
use parking_lot::Mutex;
use prost::Message;
use tpud_api::error::{Error, Result, error};
use tpud_core::{
    lease::{Lease, LeaseId, Machine},
    topology::Slot,
};

use super::{Entry, Shelf, block_of, is_failure, keys_of, tags::tags_of};
use crate::{
    blocking::Worker,
    convert::time::time_of,
    etcd::Etcd,
    store::{RecordCodec, embedded::Embedded, record::stored, shared::history_key},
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

/// With one thread for all reading, the allocator keeps the memory of one block, and not of one for each thread.
async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    static READER: Worker = Worker::new("tpud-history");
    let answer = READER.run(work).map_err(unreadable)?;
    answer.await.map_err(unreadable)
}

fn unreadable(cause: impl Display) -> Error {
    error!(Reason::StoreFailed, "cannot read the history: {cause}")
}

fn ask<T>(embedded: &Weak<Mutex<Embedded>>, question: impl FnOnce(&Embedded) -> rusqlite::Result<T>) -> Result<T> {
    let embedded = embedded.upgrade().ok_or_else(|| error!(Reason::DaemonStopping, "the daemon is stopping"))?;
    question(&embedded.lock()).map_err(unreadable)
}

/// Keys and encoded values, in order.
type Rows = Vec<(u64, Vec<u8>)>;

/// A value that is damaged is left out, so that it does not take the rest with it.
fn decoded<M: Message + Default>(rows: Rows) -> impl DoubleEndedIterator<Item = (u64, M)> {
    rows.into_iter().filter_map(|(key, bytes)| {
        let decoded = M::decode(&bytes[..]).inspect_err(|_| tracing::warn!(key, "part of the history is damaged"));
        Some((key, decoded.ok()?))
    })
}

impl Archive {
    /// Returns what `work` makes of the rows.
    async fn scan<T: Send + 'static>(
        &self,
        shelf: Shelf,
        keys: Range<u64>,
        work: impl FnOnce(Rows) -> T + Send + 'static,
    ) -> Result<T> {
        match self {
            Self::Embedded(embedded) => {
                let embedded = embedded.clone();
                off_thread(move || ask(&embedded, |it| it.read_history(shelf, keys)).map(work)).await?
            }
            Self::Shared { etcd, prefix } => {
                let [first, end] = [keys.start, keys.end].map(|key| history_key(prefix, shelf, key));
                let number = |key: &str| u64::from_str_radix(key.rsplit('/').next()?, 16).ok();
                let rows = etcd.range(first, end).await?.into_iter();
                let rows = rows.filter_map(|row| Some((number(&row.key)?, row.value))).collect();
                off_thread(|| work(rows)).await
            }
        }
    }

    pub(super) async fn read<M: Message + Default + 'static>(
        &self,
        shelf: Shelf,
        keys: Range<u64>,
    ) -> Result<Vec<(u64, M)>> {
        self.scan(shelf, keys, |rows| decoded(rows).collect()).await
    }

    /// The one that has no digest yet.
    pub(super) async fn last_block(&self) -> Result<u64> {
        let last_full = match self {
            Self::Embedded(embedded) => {
                let embedded = embedded.clone();
                off_thread(move || ask(&embedded, |it| it.last_in_history(Shelf::Digests))).await??
            }
            Self::Shared { .. } => self.read::<()>(Shelf::Digests, ALL_KEYS).await?.last().map(|(block, ())| *block),
        };
        Ok(last_full.map_or(0, |block| block + 1))
    }
}

/// Each part that is set narrows a list.
#[derive(Clone, Default)]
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

    /// Returns what `work` makes of these entries, which it is given latest first. They are decoded only as it takes
    /// them, and are without those that have left the machine since this snapshot of it.
    async fn with_entries<T: Send + 'static>(
        &self,
        keys: Range<u64>,
        machine: &Machine,
        work: impl FnOnce(&mut dyn Iterator<Item = (u64, Entry)>) -> T + Send + 'static,
    ) -> Result<T> {
        let _turn = self.reading.lock().await;
        let codec = self.codec.clone();
        let live: HashSet<_> = machine.holders().map(|lease| (lease.id, lease.fence)).collect();
        let decode = move |(key, entry)| {
            let entry = codec.decode_entry(entry)?;
            (!live.contains(&(entry.id, entry.fence))).then_some((key, entry))
        };
        self.archive.scan(Shelf::Entries, keys, |rows| work(&mut decoded(rows).rev().filter_map(decode))).await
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
            let keys = keys.start..keys.end.min(before).max(keys.start);
            // One more than the page holds shows that there is another page.
            let (query, wanted) = (query.clone(), most + 1);
            let matches = self.with_entries(keys, machine, move |entries| {
                entries.filter(|(_, entry)| query.matches(entry)).take(wanted).collect_vec()
            });
            found.extend(matches.await?);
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
        let uncharged = lease.uncharged(now);
        if uncharged > 0.0 {
            entry.account.chip_seconds += uncharged;
            entry.account.charged_until = Some(now);
        }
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
                    let period = period.clone();
                    let counted = self.with_entries(keys_of(block), machine, move |entries| {
                        for (_, entry) in entries.filter(|(_, entry)| entry.fence > 0) {
                            usage.add(&entry.owner, entry.account.chip_seconds, entry.since..entry.freed(), &period);
                        }
                        usage
                    });
                    usage = counted.await?;
                }
            }
        }
        Ok(usage)
    }
}
