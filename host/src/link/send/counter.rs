//! One stream's progress, as a number in shared memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::error::{Error, Result};
use crate::link::transport::shared_memory::{HEADER_WORDS, Header};
use crate::sync::{COUNTER_WORDS, Threshold, Words};
use crate::timeline::{Mirror, WHOLE_TICK};
use crate::wait::reactor::Rank;

/// A counter's value is a tick, with this many bits below it for how far into that tick a graph has got.
const PART_BITS: u32 = 20;
pub const LAST_PART: usize = (1 << PART_BITS) - 1;

pub fn value_of((tick, part): Rank) -> u64 {
    tick << PART_BITS | part.min(LAST_PART) as u64
}

pub struct Counter {
    words: Arc<Words>,
    /// Its first word, which the stream writes. The host raises the second.
    pub start: usize,
    /// The highest value that it is sure to reach while the device works.
    promised: AtomicU64,
}

impl Counter {
    pub fn new(words: &Arc<Words>, index: usize) -> Result<Arc<Self>> {
        let start = HEADER_WORDS + index * COUNTER_WORDS;
        if start + COUNTER_WORDS > words.all().len() {
            return Err(Error::unavailable("another stream for the link", "over 8,000 use it; open another link"));
        }
        Ok(Arc::new(Self { words: words.clone(), start, promised: AtomicU64::new(0) }))
    }

    pub fn promised(&self) -> u64 {
        self.promised.load(SeqCst)
    }

    /// How far it has yet to rise for a peer that waits for `value`. A peer that has been told of a failure waits for nothing.
    pub fn distance_to(&self, value: u64) -> u64 {
        if Header::of(&self.words).is_failed() { 0 } else { value.saturating_sub(self.words.counter(self.start)) }
    }

    pub fn threshold(&self, rank: Rank) -> Threshold {
        Threshold { counter: self.start, value: value_of(rank) }
    }

    /// As `threshold`, for a value that an exit is to wait for.
    pub fn promise(&self, rank: Rank) -> Threshold {
        self.promised.fetch_max(value_of(rank), SeqCst);
        self.threshold(rank)
    }
}

impl Mirror for Counter {
    fn raise(&self, (tick, part): Rank) {
        // The last value of a tick stands for all of it, which no part proves.
        let part = if part == WHOLE_TICK { part } else { part.min(LAST_PART - 1) };
        self.words.all()[self.start + 1].fetch_max(value_of((tick, part)), SeqCst);
    }
}
