//! A value that one block writes and later blocks of the same launch wait for.
//!
//! Each word has 4 bytes of the value, and a bit that says it is written. So it needs no fence, and must start as zero.
//!
//! A block waits only for lower ones. As CUB's scan does, that counts on the GPU starting blocks in rising order.

use core::marker::PhantomData;

use bytemuck::{bytes_of, bytes_of_mut};
use tidegate_device::prelude::*;

const IS_WRITTEN: u64 = 1 << 32;

/// How long a thread sleeps between polls, and how many take longer than another block's work on one tile can.
const POLL_NANOS: u32 = 100;
const MOST_POLLS: usize = 1 << 26;

/// The words of one `T`.
pub(super) const fn words<T>() -> usize {
    size_of::<T>().div_ceil(4)
}

pub(super) struct Published<'a, T>(&'a [Atomic<u64>], PhantomData<T>);

impl<'a, T: Pod> Published<'a, T> {
    /// The `nth` of those that `all` holds.
    #[inline(always)]
    pub fn at(all: &'a [Atomic<u64>], nth: usize) -> Self {
        Self(&all[nth * words::<T>()..][..words::<T>()], PhantomData)
    }

    #[inline(always)]
    pub fn write(&self, value: T) {
        for (nth, piece) in bytes_of(&value).chunks(4).enumerate() {
            let mut word = IS_WRITTEN.to_le_bytes();
            word[..piece.len()].copy_from_slice(piece);
            self.0[nth].store(u64::from_le_bytes(word), Ordering::Relaxed);
        }
    }

    #[inline(always)]
    pub fn read(&self) -> Option<T> {
        let (mut value, mut is_written) = (T::zeroed(), true);
        for (nth, piece) in bytes_of_mut(&mut value).chunks_mut(4).enumerate() {
            let word = self.0[nth].load(Ordering::Relaxed);
            piece.copy_from_slice(&word.to_le_bytes()[..piece.len()]);
            is_written &= word & IS_WRITTEN != 0;
        }
        is_written.then_some(value)
    }

    /// Readies it for another launch.
    #[inline(always)]
    pub fn clear(&self) {
        self.0.iter().for_each(|word| word.store(0, Ordering::Relaxed));
    }
}

/// Waits for what an earlier block writes after so many `tiles`. If that never comes, the launch faults instead of hanging.
#[inline(always)]
pub(super) fn poll<T>(tiles: usize, look: impl Fn() -> Option<T>) -> T {
    let mut polls = 0;
    loop {
        if let Some(found) = look() {
            return found;
        }
        polls += 1;
        assert!(polls < tiles * MOST_POLLS, "an earlier block has not written its total");
        thread::nanosleep(POLL_NANOS);
    }
}
