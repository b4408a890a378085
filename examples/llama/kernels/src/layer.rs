//! The embedding, and the four kinds of product. Each product differs only in what it does with a pair of results.
//!
//! Each has a narrow instance, which streams the weights past a few tokens, and a wide one for a prompt.

use core::f32::consts::LOG2_E;
use core::f64::consts::TAU;

use tidegate_device::prelude::*;
use tidegate_device::{fast, overlap};

use crate::attention::{Layout, PAGE_TOKENS};
use crate::matrix::{self, Pair, max_threads, product};
use crate::norm::{Norm, Residual};

/// Starts each token's residual as its row of `embedding`. It takes a block for each token.
#[kernel]
pub fn embed(
    embedding: &[bf16],
    tokens: Late<&[ReadCell<u32>]>,
    gain: &[bf16],
    values: Late<&[Cell<f32>]>,
    gained: Late<&[Cell<bf16>]>,
    squares: Late<&[Cell<f32>]>,
) {
    overlap::let_next_begin();
    let (waited, token) = (overlap::wait_for_earlier(), thread::block_idx_x() as usize);
    let (residual, row) =
        (Residual::open(waited, values, gain, gained, squares), tokens.open(waited)[token].get() as usize);
    for index in (thread::index_in_block()..gain.len() / 2).step_by(thread::block_dim_x() as usize) {
        let values = [0, 1].map(|side| embedding[matrix::place(gain.len(), row, 2 * index + side)].widen());
        residual.set(Pair { token, index, values });
    }
}

/// Makes each token's queries, and puts its keys and values in the cache.
///
/// The weights are those of the queries, the keys and the values, in turn. The two rows that rotate together are a pair,
/// and stay side by side: a dot product does not mind, since queries and keys agree.
#[kernel(max_threads = max_threads(TOKENS), unroll, instances(<1, 1, 4>, <4, 4, 1>))]
pub fn project_heads<const ROWS: usize, const TOKENS: usize, const STEPS: usize>(
    weights: &[bf16],
    norm: Norm,
    gained: Late<&[ReadCell<bf16>]>,
    squares: Late<&[ReadCell<f32>]>,
    layout: Layout,
    frequencies: &[f32],
    positions: Late<&[ReadCell<u32>]>,
    tables: &[u32],
    queries: Late<&[Cell<bf16>]>,
    cache: Late<Paged<bf16>>,
) {
    let finish = |waited, Pair { token, index, values }| {
        let (head, dimension) = (2 * index as u32 / layout.head_size, 2 * index as u32 % layout.head_size);
        let position = positions.open(waited)[token].get();
        let rotated = rotate(values, position as f32 * frequencies[dimension as usize / 2]);
        let Some(head) = head.checked_sub(layout.heads) else {
            // With this in it, a score is ready for `exp2`.
            let scale = LOG2_E * fast::rsqrt(layout.head_size as f32);
            let pair = &queries.open(waited)[token * layout.queries_len() + 2 * index..][..2];
            return (0..2).for_each(|side| pair[side].set(bf16::narrow(rotated[side] * scale)));
        };
        let page = layout.table(tables, token as u32 / layout.new_tokens)[(position / PAGE_TOKENS) as usize];
        let (page, slot) = (cache.open(waited).page_mut(page as usize), position % PAGE_TOKENS);
        for side in 0..2 {
            let dimension = dimension + side as u32;
            if head < layout.kv_heads {
                page[layout.key(head, slot, dimension)].set(bf16::narrow(rotated[side]));
            } else if head < 2 * layout.kv_heads {
                page[layout.value(head - layout.kv_heads, slot, dimension)].set(bf16::narrow(values[side]));
            }
        }
    };
    product::<ROWS, TOKENS, STEPS>(
        weights,
        gained,
        norm.columns(),
        |waited, token| norm.scale(squares.open(waited), token),
        finish,
    );
}

#[inline(always)]
fn rotate([x, y]: [f32; 2], angle: f32) -> [f32; 2] {
    // The fast functions are good for only one turn.
    let turns = f64::from(angle) * (1.0 / TAU);
    let angle = ((turns - turns.round_ties_even()) * TAU) as f32;
    let (sin, cos) = (fast::sin(angle), fast::cos(angle));
    [x * cos - y * sin, y * cos + x * sin]
}

/// Adds the product to the residual, and readies that for the norm whose gain is given.
#[kernel(max_threads = max_threads(TOKENS), unroll, instances(<1, 1, 4>, <4, 4, 1>))]
pub fn project_back<const ROWS: usize, const TOKENS: usize, const STEPS: usize>(
    weights: &[bf16],
    x: Late<&[ReadCell<bf16>]>,
    columns: u32,
    gain: &[bf16],
    values: Late<&[Cell<f32>]>,
    gained: Late<&[Cell<bf16>]>,
    squares: Late<&[Cell<f32>]>,
) {
    let finish = |waited, pair| Residual::open(waited, values, gain, gained, squares).add(pair);
    product::<ROWS, TOKENS, STEPS>(weights, x, columns, |_, _| 1.0, finish);
}

/// `silu(gate) * up`, where each pair is a row of the gate and then a row of the up projection.
#[kernel(max_threads = max_threads(TOKENS), unroll, instances(<1, 1, 4>, <4, 4, 1>))]
pub fn gate<const ROWS: usize, const TOKENS: usize, const STEPS: usize>(
    weights: &[bf16],
    norm: Norm,
    gained: Late<&[ReadCell<bf16>]>,
    squares: Late<&[ReadCell<f32>]>,
    row_len: usize,
    hidden: Late<&[Cell<bf16>]>,
) {
    let finish = |waited, Pair { token, index, values: [gate, up] }| {
        hidden.open(waited)[token * row_len + index].set(bf16::narrow(fast::div(gate * up, 1.0 + fast::exp(-gate))));
    };
    product::<ROWS, TOKENS, STEPS>(
        weights,
        gained,
        norm.columns(),
        |waited, token| norm.scale(squares.open(waited), token),
        finish,
    );
}

/// The last norm, and each token's logits.
#[kernel(max_threads = max_threads(TOKENS), unroll, instances(<1, 1, 4>, <4, 4, 1>))]
pub fn unembed<const ROWS: usize, const TOKENS: usize, const STEPS: usize>(
    weights: &[bf16],
    norm: Norm,
    gained: Late<&[ReadCell<bf16>]>,
    squares: Late<&[ReadCell<f32>]>,
    row_len: usize,
    logits: Late<&[Cell<f32>]>,
) {
    let finish = |waited, Pair { token, index, values }| {
        (0..2).for_each(|side| logits.open(waited)[token * row_len + 2 * index + side].set(values[side]));
    };
    product::<ROWS, TOKENS, STEPS>(
        weights,
        gained,
        norm.columns(),
        |waited, token| norm.scale(squares.open(waited), token),
        finish,
    );
}
