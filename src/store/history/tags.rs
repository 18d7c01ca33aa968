//! The Bloom filter by which a search for a name or a label passes over most blocks of the history.

use std::collections::BTreeMap;

pub const FILTER_BYTES: usize = 256;

/// A name or a label, hashed.
#[derive(Clone, Copy)]
pub struct Tag(u32);

pub fn tags_of(name: Option<&str>, labels: &BTreeMap<String, String>) -> impl Iterator<Item = Tag> {
    let hash = |text: &str| Tag(crc32fast::hash(text.as_bytes()));
    let labels = labels.iter().map(move |(key, value)| hash(&format!("{key}={value}")));
    name.map(hash).into_iter().chain(labels)
}

impl Tag {
    /// The index of a byte, and the mask of a bit in it.
    fn place_in(self, filter: &[u8]) -> (usize, u8) {
        (self.0 as usize / 8 % filter.len(), 1 << (self.0 % 8))
    }

    pub fn add_to(self, filter: &mut [u8]) {
        let (index, mask) = self.place_in(filter);
        filter[index] |= mask;
    }

    pub fn may_be_in(self, filter: &[u8]) -> bool {
        if filter.is_empty() {
            return true;
        }
        let (index, mask) = self.place_in(filter);
        filter[index] & mask != 0
    }
}
