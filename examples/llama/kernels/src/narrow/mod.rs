//! A layer for a few tokens: the embedding, and four kinds of product, which differ only in what they do with a pair of results. They run on
//! any card.

pub mod matrix;
mod norm;

use tidegate_device::overlap;
use tidegate_device::prelude::*;

use self::matrix::{MAX_WARPS, Pair, product};
use self::norm::Residual;
use crate::attention::{Layout, PAGE_TOKENS};
use crate::maths::{GATE_RUN, Norm, gated, query_scale, rotate};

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
        let values = [0, 1].map(|side| embedding[row * gain.len() + 2 * index + side].widen());
        residual.set(Pair { token, index, values });
    }
}

/// Makes each token's queries, and puts its keys and values in the cache.
///
/// The weights are those of the queries, the keys and the values, in turn. The two rows that rotate together are a pair,
/// and stay side by side: a dot product does not mind, since queries and keys agree.
#[kernel(max_threads = 32 * MAX_WARPS, unroll, instances(<1, 2>, <2, 1>))]
pub fn project_heads<const TILES: usize, const LINES: usize>(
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
            let pair = &queries.open(waited)[token * layout.queries_len() + 2 * index..][..2];
            return (0..2).for_each(|side| pair[side].set(bf16::narrow(rotated[side] * query_scale(layout.head_size))));
        };
        if head < 2 * layout.kv_heads {
            let page = layout.table(tables, token as u32 / layout.new_tokens)[(position / PAGE_TOKENS) as usize];
            let pair = &cache.open(waited).page_mut(page as usize)
                [layout.place(head, position % PAGE_TOKENS, dimension)..][..2];
            (0..2).for_each(|side| {
                pair[side].set(bf16::narrow(if head < layout.kv_heads { rotated } else { values }[side]))
            });
        }
    };
    product::<TILES, LINES, 1>(
        weights,
        gained,
        norm.columns(),
        |waited, token| norm.scale(squares.open(waited), token),
        finish,
    );
}

/// Adds the product to the residual, and readies that for the norm whose gain is given.
#[kernel(max_threads = 32 * MAX_WARPS, unroll, instances(<1, 2>, <2, 1>))]
pub fn project_back<const TILES: usize, const LINES: usize>(
    weights: &[bf16],
    x: Late<&[ReadCell<bf16>]>,
    columns: u32,
    gain: &[bf16],
    values: Late<&[Cell<f32>]>,
    gained: Late<&[Cell<bf16>]>,
    squares: Late<&[Cell<f32>]>,
) {
    let finish = |waited, pair| Residual::open(waited, values, gain, gained, squares).add(pair);
    product::<TILES, LINES, 1>(weights, x, columns as usize, |_, _| 1.0, finish);
}

/// `silu(gate) * up`.
#[kernel(max_threads = 32 * MAX_WARPS, unroll, instances(<1, 2>, <2, 1>))]
pub fn gate<const TILES: usize, const LINES: usize>(
    weights: &[bf16],
    norm: Norm,
    gained: Late<&[ReadCell<bf16>]>,
    squares: Late<&[ReadCell<f32>]>,
    row_len: usize,
    hidden: Late<&[Cell<bf16>]>,
) {
    let finish = |waited, Pair { token, index, values: [gate, up] }| {
        hidden.open(waited)[token * row_len + index].set(bf16::narrow(gated(gate, up)));
    };
    product::<TILES, LINES, GATE_RUN>(
        weights,
        gained,
        norm.columns(),
        |waited, token| norm.scale(squares.open(waited), token),
        finish,
    );
}

/// The last norm, and each token's logits.
#[kernel(max_threads = 32 * MAX_WARPS, unroll, instances(<1, 2>, <2, 1>))]
pub fn unembed<const TILES: usize, const LINES: usize>(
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
    product::<TILES, LINES, 1>(
        weights,
        gained,
        norm.columns(),
        |waited, token| norm.scale(squares.open(waited), token),
        finish,
    );
}
