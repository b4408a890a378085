//! Kernels on directed graphs.
//!
//! A graph is one run of `u32`s: `nodes + 1` offsets, and then the source of each edge. The edges into
//! node `v` are those from `offsets[v]` up to `offsets[v + 1]`. It is *valid* if the offsets rise from
//! zero to the number of edges, and every source is a node.

mod random;
mod sum;
#[cfg(test)]
mod tests;

pub use random::{random_graph, random_word};
pub use sum::{Level, floats_per_access, sum_nodes, sum_tiles};

/// `[nodes, edges]`.
pub type Size = [u32; 2];

/// How many `u32`s a graph of this size is.
#[inline(always)]
pub fn words([nodes, edges]: Size) -> usize {
    nodes as usize + 1 + edges as usize
}
