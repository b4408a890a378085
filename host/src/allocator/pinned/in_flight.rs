//! Counts the staging chunks that copies have, for the bound on staging and for the requests that wait for them.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use crate::timeline::TimelineIndex;

/// Whose share of the bound a chunk counts against.
#[derive(Clone, Copy)]
pub enum Account {
    Stream(TimelineIndex),
    /// A future keeps its chunk until it is polled, which may be never. So no other copy is to wait for those.
    Futures,
}

/// The staging whose copy is not known to have finished, or that has not been dropped.
#[derive(Default)]
pub struct InFlight {
    /// On all the streams' accounts.
    pub bytes: usize,
    chunks_on: HashMap<TimelineIndex, usize>,
    pub futures_bytes: usize,
    /// The bytes of each chunk that a blocking copy has not dropped yet, by its number. It comes back by itself, so to a
    /// request for memory it is a pending free, and no live buffer.
    pub in_copies: BTreeMap<u64, usize>,
    next_number: u64,
}

/// One chunk's share of that.
pub struct Staged {
    account: Account,
    pub bytes: usize,
}

impl InFlight {
    pub fn begin(&mut self, account: Account, bytes: usize) -> Staged {
        match account {
            Account::Stream(timeline) => {
                self.bytes += bytes;
                *self.chunks_on.entry(timeline).or_default() += 1;
            }
            Account::Futures => self.futures_bytes += bytes,
        }
        Staged { account, bytes }
    }

    pub fn end(&mut self, Staged { account, bytes }: Staged) {
        match account {
            Account::Stream(timeline) => {
                self.bytes -= bytes;
                *self.chunks_on.entry(timeline).or_default() -= 1;
            }
            Account::Futures => self.futures_bytes -= bytes,
        }
    }

    pub fn has_none_on(&self, timeline: TimelineIndex) -> bool {
        self.chunks_on.get(&timeline).is_none_or(|&chunks| chunks == 0)
    }

    /// Notes that a blocking copy has taken a chunk, and returns its number.
    pub fn add_to_copies(&mut self, bytes: usize) -> u64 {
        self.in_copies.insert(self.next_number, bytes);
        self.next_number += 1;
        self.next_number - 1
    }

    /// From the oldest that a copy has, up to the next to be taken.
    pub fn numbers_in_copies(&self) -> Range<u64> {
        self.in_copies.keys().next().map_or(self.next_number, |&oldest| oldest)..self.next_number
    }
}
