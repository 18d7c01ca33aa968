//! Adds to the history, and keeps it within its bound.

use prost::Message;
use tpud_api::error::Result;

use super::{
    Archive, BLOCK_BYTES, Filing, Shelf, is_failure, keys_of,
    tags::{FILTER_BYTES, tags_of},
};
use crate::store::record::{decode_ending, stored};

#[derive(Clone)]
pub struct Writer {
    most_blocks: u64,
    /// The last, which has no digest yet.
    block: u64,
    next_key: u64,
    bytes: usize,
    digest: stored::HistoryDigest,
}

impl Writer {
    pub async fn open(archive: &Archive, most_mib: usize) -> Result<Self> {
        let most_blocks = (most_mib.saturating_mul(1 << 20) / BLOCK_BYTES) as u64;
        let mut this = Self::at(archive.last_block().await?, most_blocks);
        for (key, entry) in archive.read(Shelf::Entries, keys_of(this.block)).await? {
            this.count(&entry);
            this.next_key = key + 1;
        }
        Ok(this)
    }

    fn at(block: u64, most_blocks: u64) -> Self {
        let digest = stored::HistoryDigest {
            least_id: u64::MAX,
            first_unix_nanos: u64::MAX,
            tags: vec![0; FILTER_BYTES],
            ..Default::default()
        };
        Self { most_blocks, block, next_key: keys_of(block).start, bytes: 0, digest }
    }

    /// What to commit. If that fails, go back to a clone from before.
    pub fn append(&mut self, entry: &stored::HistoryEntry) -> Vec<Filing> {
        let mut filings = vec![Filing::Put(Shelf::Entries, self.next_key, entry.encode_to_vec())];
        self.count(entry);
        self.next_key += 1;
        if self.bytes >= BLOCK_BYTES {
            let oldest = (self.block + 1).saturating_sub(self.most_blocks);
            filings.extend([
                Filing::Put(Shelf::Digests, self.block, self.digest.encode_to_vec()),
                Filing::DropBelow(Shelf::Digests, oldest),
                Filing::DropBelow(Shelf::Entries, keys_of(oldest).start),
            ]);
            *self = Self::at(self.block + 1, self.most_blocks);
        }
        filings
    }

    fn count(&mut self, entry: &stored::HistoryEntry) {
        self.bytes += entry.encoded_len();
        for tag in tags_of(Some(&entry.name), &entry.labels) {
            tag.add_to(&mut self.digest.tags);
        }
        let (Some(account), digest) = (&entry.account, &mut self.digest) else { return };
        let times = [Some(entry.since_unix_nanos), account.ended_unix_nanos, account.charged_until_unix_nanos];
        for time in times.into_iter().flatten() {
            digest.first_unix_nanos = digest.first_unix_nanos.min(time);
            digest.last_unix_nanos = digest.last_unix_nanos.max(time);
        }
        (digest.least_id, digest.greatest_id) = (digest.least_id.min(entry.id), digest.greatest_id.max(entry.id));
        digest.has_failures |= entry.ending.clone().and_then(decode_ending).is_some_and(|ending| is_failure(&ending));
        let owner = digest.owners.entry(entry.owner.clone()).or_default();
        owner.chip_seconds += account.chip_seconds;
        owner.leases += u64::from(entry.fence > 0);
    }
}
