//! Free pieces by size, for an exact best fit in nearly constant time.
//!
//! Sizes fall into bins, sixteen to each power of two, and a bitmap finds the first bin in use. That
//! bin is searched, so the fit is exact: a merely good fit holds several percent more memory.

use std::collections::BTreeSet;

use super::ALIGNMENT;
use super::piece::PieceId;
use crate::id::DeviceAddress;

const STEPS_LOG2: u32 = 4;
const BINS: usize = (usize::BITS as usize) << STEPS_LOG2;

/// A bin longer than this becomes a tree.
const FEW: usize = 64;

/// Ordered as best fit prefers them: the smallest, and then the lowest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    pub bytes: usize,
    pub start: DeviceAddress,
    pub piece: PieceId,
}

impl Entry {
    fn least(bytes: usize) -> Self {
        Self { bytes, start: DeviceAddress::NULL, piece: PieceId::FIRST }
    }

    /// The same order as one number, which compares with no branch.
    #[inline(always)]
    fn rank(self) -> u128 {
        (self.bytes as u128) << u64::BITS | u128::from(self.start.get())
    }
}

#[derive(Default)]
pub struct SizeIndex {
    /// A bit for each word of `in_use` that is not zero.
    summary: u32,
    /// A bit for each bin that is not empty.
    in_use: [u64; BINS / 64],
    bins: Vec<Bin>,
}

enum Bin {
    /// In no order, since pieces are listed and unlisted far more often than a bin is searched.
    Few(Vec<Entry>),
    Many(BTreeSet<Entry>),
}

#[inline(always)]
fn bin_of(bytes: usize) -> usize {
    let units = bytes / ALIGNMENT;
    let shift = (units | 1 << STEPS_LOG2).ilog2() - STEPS_LOG2;
    ((shift as usize) << STEPS_LOG2) + (units >> shift)
}

impl SizeIndex {
    #[inline(always)]
    pub fn insert(&mut self, entry: Entry) {
        let bin = bin_of(entry.bytes);
        if bin >= self.bins.len() {
            self.bins.resize_with(bin + 1, || Bin::Few(Vec::new()));
        }
        self.bins[bin].insert(entry);
        self.in_use[bin / 64] |= 1 << (bin % 64);
        self.summary |= 1 << (bin / 64);
    }

    #[inline(always)]
    pub fn remove(&mut self, entry: Entry) {
        let bin = bin_of(entry.bytes);
        if self.bins[bin].remove(entry) == 0 {
            self.in_use[bin / 64] &= !(1 << (bin % 64));
            if self.in_use[bin / 64] == 0 {
                self.summary &= !(1 << (bin / 64));
            }
        }
    }

    #[inline(always)]
    pub fn best_fit(&self, bytes: usize) -> Option<Entry> {
        let first = self.first_in_use(bin_of(bytes))?;
        // Only the request's own bin can hold pieces that are too small.
        match self.bins[first].best_fit(bytes) {
            None => self.bins[self.first_in_use(first + 1)?].best_fit(bytes),
            found => found,
        }
    }

    /// The pieces of at least `bytes`, smallest first.
    pub fn rising_from(&self, bytes: usize) -> impl Iterator<Item = Entry> {
        let bins = std::iter::successors(self.first_in_use(bin_of(bytes)), |bin| self.first_in_use(bin + 1));
        bins.flat_map(move |bin| self.bins[bin].between(bytes, usize::MAX))
    }

    /// The pieces of less than `bytes`, largest first.
    pub fn falling_below(&self, bytes: usize) -> impl Iterator<Item = Entry> {
        let bins = (0..self.bins.len().min(bin_of(bytes) + 1)).rev();
        let in_use = bins.filter(|bin| self.in_use[bin / 64] >> (bin % 64) & 1 == 1);
        in_use.flat_map(move |bin| self.bins[bin].between(0, bytes).rev())
    }

    #[inline(always)]
    fn first_in_use(&self, from: usize) -> Option<usize> {
        let here = self.in_use[from / 64] >> (from % 64);
        if here != 0 {
            return Some(from + here.trailing_zeros() as usize);
        }
        let word = from / 64 + 1 + (self.summary >> (from / 64 + 1)).trailing_zeros() as usize;
        self.in_use.get(word).map(|bits| word * 64 + bits.trailing_zeros() as usize)
    }
}

impl Bin {
    #[inline(always)]
    fn insert(&mut self, entry: Entry) {
        match self {
            Self::Few(entries) if entries.len() < FEW => entries.push(entry),
            Self::Few(entries) => *self = Self::Many(entries.iter().copied().chain([entry]).collect()),
            Self::Many(entries) => _ = entries.insert(entry),
        }
    }

    /// Returns how many are left.
    #[inline(always)]
    fn remove(&mut self, entry: Entry) -> usize {
        match self {
            Self::Few(entries) => {
                entries
                    .swap_remove(entries.iter().rposition(|other| other.piece == entry.piece).expect("it is listed"));
                entries.len()
            }
            Self::Many(entries) => {
                entries.remove(&entry);
                let left = entries.len();
                if left < FEW / 4 {
                    *self = Self::Few(entries.iter().copied().collect());
                }
                left
            }
        }
    }

    #[inline(always)]
    fn best_fit(&self, bytes: usize) -> Option<Entry> {
        match self {
            Self::Few(entries) => {
                entries.iter().filter(|entry| entry.bytes >= bytes).min_by_key(|it| it.rank()).copied()
            }
            Self::Many(entries) => entries.range(Entry::least(bytes)..).next().copied(),
        }
    }

    /// The pieces of at least `low` bytes and less than `high`, in rising order.
    fn between(&self, low: usize, high: usize) -> impl DoubleEndedIterator<Item = Entry> {
        let (few, many) = match self {
            Self::Few(entries) => (&entries[..], None),
            Self::Many(entries) => (&[][..], Some(entries.range(Entry::least(low)..Entry::least(high)))),
        };
        let mut few: Vec<_> = few.iter().filter(|entry| (low..high).contains(&entry.bytes)).copied().collect();
        few.sort_unstable();
        few.into_iter().chain(many.into_iter().flatten().copied())
    }
}
