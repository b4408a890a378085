//! Random graphs, in which each end of each edge is any node with the same chance.
//!
//! Every word of the graph is a function of the seed and its own position. So threads need no sort, scan
//! or atomics, and the host gets the same graph by calling the same function.

use tidegate_device::prelude::*;

use super::Size;
use crate::share::for_share_of;

/// Up to this many trials are drawn one by one. More are close to a normal distribution.
const EXACT_TRIALS: u32 = 32;

/// Writes the valid graph that `seed` picks, given [`words`](super::words) of `size`.
#[kernel]
pub fn random_graph(graph: &[Cell<u32>], size: Size, seed: u64) {
    for_share_of(graph.len(), |index| graph[index].set(random_word(size, seed, index)));
}

/// Word `index` of the graph that `seed` picks. A graph that has edges must have a node.
#[inline]
pub fn random_word(size @ [nodes, _]: Size, seed: u64, index: usize) -> u32 {
    if index <= nodes as usize { offset(size, seed, index as u32) } else { Draws::at(seed, index).below(nodes) }
}

/// Halves the nodes until `node` is at a boundary, each time dealing their edges between the halves.
/// Every node of a range sees the same deal, so the offsets rise.
#[inline(always)]
fn offset([nodes, edges]: Size, seed: u64, node: u32) -> u32 {
    let (mut nodes, mut edges) = (0..nodes, 0..edges);
    while nodes.start < node && node < nodes.end {
        let middle = nodes.start.midpoint(nodes.end);
        let mut draws = Draws::at(seed, middle as usize);
        let cut = edges.start + draws.binomial(edges.end - edges.start, middle - nodes.start, nodes.end - nodes.start);
        if node < middle {
            (nodes.end, edges.end) = (middle, cut);
        } else {
            (nodes.start, edges.start) = (middle, cut);
        }
    }
    if node == nodes.start { edges.start } else { edges.end }
}

/// The SplitMix64 generator.
struct Draws(u64);

impl Draws {
    /// The draws that decide word `index`.
    #[inline(always)]
    fn at(seed: u64, index: usize) -> Self {
        Self(Self(Self(seed).next() ^ index as u64).next())
    }

    #[inline(always)]
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let bits = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^ bits >> 31
    }

    #[inline(always)]
    fn below(&mut self, bound: u32) -> u32 {
        ((u128::from(self.next()) * u128::from(bound)) >> 64) as u32
    }

    /// How many of `trials` succeed, when each has `ways` in `total` to.
    #[inline(always)]
    fn binomial(&mut self, trials: u32, ways: u32, total: u32) -> u32 {
        if trials <= EXACT_TRIALS {
            return (0..trials).map(|_| u32::from(self.below(total) < ways)).sum();
        }
        // Only operations that IEEE 754 defines exactly, so that a GPU and the host agree to the bit.
        let chance = f64::from(ways) / f64::from(total);
        let mean = f64::from(trials) * chance;
        let deviation = ((mean * (1.0 - chance) * 65_536.0) as u64).isqrt() as f64 / 256.0;
        ((mean + deviation * self.normal() + 0.5) as u32).min(trials)
    }

    /// Nearly normal, with mean 0 and variance 1: the sum of three uniform draws from -1 to 1.
    #[inline(always)]
    fn normal(&mut self) -> f64 {
        let bits = self.next();
        let uniform = |shift: u32| (f64::from((bits >> shift) as i16) + 0.5) / 32_768.0;
        uniform(0) + uniform(16) + uniform(32)
    }
}
