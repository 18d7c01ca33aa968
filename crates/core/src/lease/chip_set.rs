//! A set of chips, one bit each.

use std::ops::Range;

use crate::topology::Slot;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ChipSet {
    words: Vec<u64>,
}

impl ChipSet {
    pub fn empty(capacity: usize) -> Self {
        Self { words: vec![0; capacity.div_ceil(64)] }
    }

    pub fn of_range(capacity: usize, slots: Range<Slot>) -> Self {
        let mut set = Self::empty(capacity);
        for (place, word) in set.words.iter_mut().enumerate() {
            let bits_below = |end: Slot| match end.saturating_sub(place * 64) {
                count @ 0..64 => (1 << count) - 1,
                _ => u64::MAX,
            };
            *word = bits_below(slots.end) & !bits_below(slots.start);
        }
        set
    }

    pub fn contains(&self, slot: Slot) -> bool {
        self.words[slot / 64] >> (slot % 64) & 1 == 1
    }

    pub fn contains_all(&self, slots: &[Slot]) -> bool {
        slots.iter().all(|&slot| self.contains(slot))
    }

    pub fn contains_any(&self, slots: &[Slot]) -> bool {
        slots.iter().any(|&slot| self.contains(slot))
    }

    pub fn set(&mut self, slot: Slot, member: bool) {
        let word = &mut self.words[slot / 64];
        *word = *word & !(1 << (slot % 64)) | u64::from(member) << (slot % 64);
    }

    pub fn set_all(&mut self, slots: &[Slot], member: bool) {
        for &slot in slots {
            self.set(slot, member);
        }
    }

    /// The `width` bits from `first` on. `width` is 1, 2, 4 or 8, and divides `first`.
    pub fn group(&self, first: Slot, width: usize) -> u8 {
        (self.words[first / 64] >> (first % 64)) as u8 & (u8::MAX >> (8 - width))
    }

    /// The parts of a range that are left after skipping long runs of members, and of non-members. Each part is made of
    /// whole groups if the range is.
    pub fn mixed_parts(&self, slots: Range<Slot>) -> impl Iterator<Item = Range<Slot>> {
        let places =
            (slots.start / 64..slots.end.div_ceil(64)).filter(|&place| !matches!(self.words[place], 0 | u64::MAX));
        places.map(move |place| slots.start.max(place * 64)..slots.end.min(place * 64 + 64))
    }

    pub fn len(&self) -> usize {
        self.words.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.words.iter().all(|&word| word == 0)
    }

    pub fn iter(&self) -> impl Iterator<Item = Slot> {
        self.words.iter().enumerate().flat_map(|(place, &word)| ones(word).map(move |bit| place * 64 + bit))
    }

    pub fn with(self, other: &Self) -> Self {
        self.combine(other, |ours, theirs| ours | theirs)
    }

    pub fn without(self, other: &Self) -> Self {
        self.combine(other, |ours, theirs| ours & !theirs)
    }

    pub fn within(self, other: &Self) -> Self {
        self.combine(other, |ours, theirs| ours & theirs)
    }

    fn combine(mut self, other: &Self, operation: impl Fn(u64, u64) -> u64) -> Self {
        for (ours, &theirs) in self.words.iter_mut().zip(&other.words) {
            *ours = operation(*ours, theirs);
        }
        self
    }
}

/// The places of a word's set bits, lowest first.
pub(super) fn ones(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        if word == 0 {
            return None;
        }
        let lowest = word.trailing_zeros() as usize;
        word &= word - 1;
        Some(lowest)
    })
}
