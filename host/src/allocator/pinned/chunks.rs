//! The chunks that blocking copies have in hand. Each comes back by itself, so to a request for memory it is a pending free,
//! and no live buffer.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use crate::primitives::Mutex;

/// Nothing is locked under it.
#[derive(Clone, Default)]
pub struct Chunks(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    issued: u64,
    in_hand: BTreeSet<u64>,
    bytes: usize,
}

/// Counts a chunk until it is dropped, which must be after its memory is back in the pool.
pub struct InHand {
    chunks: Chunks,
    number: u64,
    bytes: usize,
}

impl Chunks {
    pub fn count(&self, bytes: usize) -> InHand {
        let mut state = self.0.lock();
        let number = state.issued;
        (state.issued, state.bytes) = (number + 1, state.bytes + bytes);
        state.in_hand.insert(number);
        InHand { chunks: self.clone(), number, bytes }
    }

    pub fn bytes(&self) -> usize {
        self.0.lock().bytes
    }

    /// From the oldest that is in hand, up to the next to be taken.
    pub fn numbers(&self) -> Range<u64> {
        let state = self.0.lock();
        state.in_hand.first().map_or(state.issued, |&oldest| oldest)..state.issued
    }
}

impl Drop for InHand {
    fn drop(&mut self) {
        let mut state = self.chunks.0.lock();
        state.in_hand.remove(&self.number);
        state.bytes -= self.bytes;
    }
}
