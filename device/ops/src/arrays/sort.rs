//! A stable radix sort of each row, a byte at a time, by the method called Onesweep (Adinets and Merrill, 2022).
//!
//! One launch counts the digits of every pass. Then each pass is one launch, with a block for each tile. That sorts its keys by the digit, learns
//! from the earlier blocks where each digit's go, and writes them in runs. A row that fits in one block takes one launch in all.
//!
//! A value is moved as some *pieces* of one type, so that few instances serve values of every size.

use core::array::from_fn;

use bytemuck::{Pod, Zeroable};
use tidegate_device::block::unrolled;
use tidegate_device::prelude::*;
use tidegate_device::{Order, SortKey};

use super::histogram::count_in_block;
use super::published::poll;
use super::shares::{Shares, THREADS};

pub const DIGITS: usize = 256;

/// How many keys of this size each thread of [`pass`] has. A tile of them all but fills shared memory, since long runs are written fastest.
pub const fn keys_per_thread(key_bytes: usize) -> usize {
    if key_bytes <= 4 { 36 } else { 18 }
}

/// The threads of a block of [`sort_short`] and the keys for each, from the smallest block to the largest.
pub const SHORT_SHAPES: [[usize; 2]; 2] = [[32, 5], [256, 9]];

/// In place of a number of pieces, for the instance that takes any.
pub const ANY: u32 = u32::MAX;

/// How many earlier blocks' states a thread reads at once.
const WINDOW: usize = 4;

/// An unsigned integer.
pub trait Bits: SortKey + Ord + Into<u64> + Send {
    /// The lowest bits of these.
    fn truncate(bits: u64) -> Self;

    /// As another type, which drops or adds high bits.
    #[inline(always)]
    fn resize<U: Bits>(self) -> U {
        U::truncate(self.into())
    }
}

macro_rules! bits {
    ($($unsigned:ty),*) => {$(
        impl Bits for $unsigned {
            #[inline(always)]
            fn truncate(bits: u64) -> Self {
                bits as Self
            }
        }
    )*};
}
bits!(u8, u16, u32, u64);

/// What is sorted from and to.
#[derive(Clone, Copy, Debug)]
pub struct Pairs<'a, K, P> {
    pub keys: &'a [K],
    pub values: &'a [P],
}

/// What one launch of [`pass`] does.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Pass {
    pub order: Order,
    pub shares: Shares,
    /// The byte that it sorts by, from the lowest.
    pub byte: u32,
    /// How many pieces each value has.
    pub pieces: u32,
}

/// Adds to `counts`, which has one for each digit of each byte of each row.
#[inline(always)]
pub fn count_digits<K: Bits>(order: Order, shares: Shares, keys: &[K], counts: &[Atomic<u64>]) {
    let (share, own) = (shares.mine(), &shared![u32; 8 * DIGITS][..size_of::<K>() * DIGITS]);
    count_in_block(Block::along_x(), &keys[share.items], own, &counts[share.row * own.len()..], |key, count| {
        (0..size_of::<K>()).for_each(|byte| count(byte * DIGITS + digit(order, key, byte as u32)));
    });
}

#[inline(always)]
pub(super) fn digit<K: Bits>(order: Order, key: K, byte: u32) -> usize {
    usize::from((order.key(key) >> (8 * byte)) as u8)
}

/// Sorts by one byte. Keys and pieces share one tile of shared memory, as `W`s. `states` has a word for each digit of each block, and is zeros
/// before the first pass.
#[inline(always)]
pub fn pass<K: Bits, P: Bits, W: Bits, const N: usize, const PIECES: u32>(
    pass: Pass,
    from: Pairs<'_, K, P>,
    counts: &[u64],
    states: &[Atomic<u64>],
    to: Pairs<'_, Cell<K>, Cell<P>>,
) {
    let (block, share, order, shift) = (Block::<THREADS>::along_x(), pass.shares.mine(), pass.order, 8 * pass.byte);
    let (my_digit, is_first) = (block.thread(), share.nth == 0);
    let states = &states.as_chunks().0[share.row * pass.shares.per_row..][..=share.nth];
    let states = States { blocks: states, digit: my_digit, byte: pass.byte };
    let mut start = 0;
    if is_first {
        let count = counts[(share.row * size_of::<K>() + pass.byte as usize) * DIGITS + my_digit];
        start = share.items.start as u64 + block.exclusive_scan(count, 0, u64::wrapping_add).before;
    }

    // A short tile is filled with the last key there is, so that stays at its end.
    let keys: [K; N] = block.load_striped(&from.keys[share.items.clone()], order.number(u64::MAX));
    let keys: [W; N] = from_fn(|nth| W::truncate(order.key(keys[nth])));
    let sorted = block.sort_by_digit(keys, W::into, shift, |count| states.write(is_first, start + u64::from(count)));

    // For each digit, what to add to a key's place in the tile to get its place in the array.
    let offsets = shared![u64; DIGITS];
    if !is_first {
        start = states.look_back();
        states.write(true, start + u64::from(sorted.count));
    }
    offsets[my_digit].set(start.wrapping_sub(sorted.start.into()));

    // A value that is known to be one piece moves with its key. For any other, its index in the tile moves.
    let pieces = if PIECES == ANY { pass.pieces } else { PIECES } as usize;
    let values = &from.values[share.items.start * pieces..share.items.end * pieces];
    let mut moved: [W; N] = from_fn(|nth| W::truncate(block.striped::<N>(nth) as u64));
    if PIECES == 1 {
        let values: [P; N] = block.load_striped(values, P::zeroed());
        moved = from_fn(|nth| values[nth].resize());
    }
    let moved = if PIECES == 0 { moved } else { block.scatter(moved, sorted.places) };
    thread::sync_threads();

    // What fills a short tile has its places past the end of the row.
    let end = (share.row + 1) * pass.shares.row_len;
    let (to_keys, to_values) = (&to.keys[..end], &to.values[..end * pieces]);
    unrolled::<N>(
        #[inline(always)]
        |nth| {
            let key: u64 = sorted.items[nth].into();
            let place =
                (offsets[(key >> shift) as usize % DIGITS].get() as usize).wrapping_add(block.striped::<N>(nth));
            if place < end {
                to_keys[place].set(order.number(key));
                match PIECES {
                    0 => {}
                    1 => to_values[place].set(moved[nth].resize()),
                    _ => copy(&values[moved[nth].into() as usize * pieces..][..pieces], &to_values[place * pieces..]),
                }
            }
        },
    );
}

#[inline(never)]
fn copy<P: Bits>(from: &[P], to: &[Cell<P>]) {
    from.iter().zip(to).for_each(|(from, to)| to.set(*from));
}

/// What the blocks of a pass tell later ones of one digit. First each gives its count, and then where its keys end in the array.
///
/// A word has that number above a byte for its stage. Stages rise from pass to pass, so the words need no clearing between.
struct States<'a> {
    /// From the row's first block to this one.
    blocks: &'a [[Atomic<u64>; DIGITS]],
    digit: usize,
    byte: u32,
}

impl States<'_> {
    #[inline(always)]
    fn stage(&self, is_end: bool) -> u8 {
        2 * self.byte as u8 + 1 + u8::from(is_end)
    }

    #[inline(always)]
    fn write(&self, is_end: bool, number: u64) {
        let word = &self.blocks[self.blocks.len() - 1][self.digit];
        word.store(number << 8 | u64::from(self.stage(is_end)), Ordering::Relaxed);
    }

    /// Adds up the earlier blocks' counts, back to one that knows its end. The first of a row always does.
    #[inline(always)]
    fn look_back(&self) -> u64 {
        let (mut start, mut unread, mut has_end) = (0, self.blocks.len() - 1, false);
        while !has_end {
            let states: [_; WINDOW] = from_fn(|back| &self.blocks[unread.saturating_sub(1 + back)][self.digit]);
            let is_written = |word: u64| word as u8 >= self.stage(false);
            let words = poll(
                1,
                #[inline(always)]
                || Some(states.map(|state| state.load(Ordering::Relaxed))).filter(|words| is_written(words[0])),
            );
            let mut is_next = true;
            for back in 0..WINDOW {
                is_next &= is_written(words[back]) & !has_end;
                if is_next {
                    (start, unread, has_end) =
                        (start + (words[back] >> 8), unread - 1, words[back] as u8 == self.stage(true));
                }
            }
        }
        start
    }
}

/// What [`sort_short`] does.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Short {
    pub order: Order,
    pub row_len: u32,
    /// How many of each row's first are written.
    pub kept: u32,
    /// How many pieces each value has.
    pub pieces: u64,
}

/// Sorts a row in each block. If there are no values to read, each is its key's index in the row, as the two halves of a `u64`.
#[inline(always)]
pub fn sort_short<K: Bits, P: Bits, const THREADS: usize, const N: usize>(
    short: Short,
    from: Pairs<'_, K, P>,
    to: Pairs<'_, Cell<K>, Cell<P>>,
) {
    let (block, row, order) = (Block::<THREADS>::along_x(), thread::block_idx_x() as usize, short.order);
    let (row_len, kept, pieces) = (short.row_len as usize, short.kept as usize, short.pieces as usize);

    let keys: [K; N] = block.load(&from.keys[row * row_len..][..row_len], order.number(u64::MAX));
    let indices = from_fn(|nth| (block.thread() * N + nth) as u16);
    let (keys, indices) = block.sort_pairs_by(keys, indices, 8 * size_of::<K>() as u32, |key| order.key(key));
    block.store(keys, &to.keys[row * kept..][..kept]);

    let (indices, count) = (block.stripe(indices), if pieces == 0 { 0 } else { block.count_striped::<N>(kept) });
    for nth in 0..N {
        let (index, place) = (usize::from(indices[nth]), (row * kept + block.striped::<N>(nth)) * pieces);
        if nth as u32 >= count {
            return;
        } else if from.values.is_empty() {
            to.values[place].set(P::truncate(index as u64));
            to.values[place + 1].set(P::zeroed());
        } else {
            copy(&from.values[(row * row_len + index) * pieces..][..pieces], &to.values[place..]);
        }
    }
}
