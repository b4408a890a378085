//! Picking each sequence's next token.

use core::array::from_fn;
use core::ops::Add;

use bytemuck::{Pod, Zeroable};
use tidegate_device::block::Get;
use tidegate_device::prelude::*;
use tidegate_device::{fast, overlap};

use crate::PADDING;

/// The threads that each of these kernels takes in each block.
pub const THREADS: u32 = 1024;
/// How many loads each has under way.
const LOADS: usize = 4;

/// How tokens are picked. The default is greedy.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C, packed(4))]
pub struct Sampling {
    /// With the sequence and the position, it fixes each draw.
    pub seed: u64,
    /// Zero always picks the likeliest.
    pub temperature: f32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Candidate {
    score: f32,
    token: u32,
}

impl Candidate {
    const NONE: Self = Self { score: f32::NEG_INFINITY, token: 0 };

    /// On a tie, it is the lower token.
    #[inline(always)]
    fn better(self, other: Self) -> Self {
        if other.score > self.score || other.score == self.score && other.token < self.token { other } else { self }
    }
}

/// Where a token's bit is in [`sample()`]'s `seen`: the index of a word, and a mask.
#[inline(always)]
pub fn seen_bit(vocabulary: u32, sequence: usize, token: u32) -> (usize, u32) {
    (sequence * seen_words(vocabulary) + token as usize / 32, 1 << (token % 32))
}

/// The words that each sequence has in [`sample()`]'s `seen`, which is padded as the logits are.
#[inline(always)]
pub fn seen_words(vocabulary: u32) -> usize {
    (vocabulary as usize).next_multiple_of(PADDING) / 32
}

/// Sets each sequence's token, and moves its position on. It takes a block for each sequence.
///
/// The highest logit after adding Gumbel noise is a draw from their softmax, so one pass serves any temperature.
///
/// If it `PENALIZES`, `seen` has a bit for each token that a sequence has had, and it adds the one that it picks. Such a token's
/// logit is divided by `penalty`, or multiplied if it is negative. The other instance uses neither argument.
#[kernel(max_threads = THREADS, unroll, instances(<false>, <true>))]
pub fn sample<const PENALIZES: bool>(
    sampling: Sampling,
    penalty: f32,
    vocabulary: u32,
    logits: Late<&[ReadCell<f32>]>,
    seen: Late<&[Cell<u32>]>,
    tokens: Late<&[Cell<u32>]>,
    positions: Late<&[Cell<u32>]>,
) {
    overlap::let_next_begin();
    let waited = overlap::wait_for_earlier();
    let (logits, [seen, tokens, positions]) =
        (logits.open(waited), [seen, tokens, positions].map(|it| it.open(waited)));
    let (sequence, me) = (thread::block_idx_x() as usize, thread::index_in_block());
    let width = (vocabulary as usize).next_multiple_of(PADDING);
    let (logits, position) = (logits[sequence * width..][..width].as_wide(), positions[sequence].get());
    let draw = Draw::new(sampling, sequence, position);

    let best_with = |noise: &dyn Fn(u32) -> f32| {
        let (mut best, mut i) = (Candidate::NONE, me);
        while i < logits.len() {
            // Loads that are past the end repeat the last.
            let places: [_; LOADS] = from_fn(|nth| (i + nth * THREADS as usize).min(logits.len() - 1));
            let fours = places.map(|place| logits[place].get().get());
            for (token, logit) in (0..4 * LOADS).map(|n| ((4 * places[n / 4] + n % 4) as u32, fours[n / 4][n % 4])) {
                let is_seen = PENALIZES && is_seen(seen, vocabulary, sequence, token);
                let score = if is_seen { penalized(logit, penalty) } else { logit } + noise(token);
                if token < vocabulary && score > best.score {
                    best = Candidate { score, token };
                }
            }
            i += LOADS * THREADS as usize;
        }
        best
    };
    let best = match sampling.temperature {
        0.0 => best_with(&|_| 0.0),
        _ => best_with(&|token| draw.noise(token)),
    };

    pick(best, vocabulary, PENALIZES.then_some(seen), tokens, positions);
}

/// Writes each sequence's logits after any penalty, with no padding between, for finding the highest. `seen` is as for [`sample()`], or empty.
#[kernel(max_threads = THREADS)]
pub fn score(penalty: f32, vocabulary: u32, logits: &[f32], seen: &[ReadCell<u32>], scores: PerThread<f32>) {
    let width = (vocabulary as usize).next_multiple_of(PADDING);
    for (i, score) in scores {
        let (sequence, token) = (i / vocabulary as usize, i % vocabulary as usize);
        let logit = logits[sequence * width + token];
        let is_seen = !seen.is_empty() && is_seen(seen, vocabulary, sequence, token as u32);
        // A NaN could sort first, so it becomes the least.
        *score = if is_seen { penalized(logit, penalty) } else { logit }.max(f32::NEG_INFINITY);
    }
}

/// As [`sample()`], among some `candidates` of each sequence, whose `scores` fall from the highest.
///
/// A candidate is left out if those before it have `top_p` of the probability of all. The first never is.
#[kernel(max_threads = THREADS)]
pub fn sample_among(
    sampling: Sampling,
    top_p: f32,
    vocabulary: u32,
    scores: &[f32],
    candidates: &[u64],
    seen: &[Cell<u32>],
    tokens: &[Cell<u32>],
    positions: &[Cell<u32>],
) {
    let (block, sequence) = (Block::<{ THREADS as usize }>::along_x(), thread::block_idx_x() as usize);
    let (len, draw) = (scores.len() / tokens.len(), Draw::new(sampling, sequence, positions[sequence].get()));
    let (scores, candidates) = (&scores[sequence * len..][..len], &candidates[sequence * len..][..len]);
    let weight = |i: usize| scores.get(i).map_or(0.0, |score| fast::exp((score - scores[0]) / sampling.temperature));
    let mine = (block.thread()..len).step_by(THREADS as usize);
    let enough = if top_p < 1.0 { top_p * block.reduce(mine.map(weight).sum(), f32::add) } else { f32::INFINITY };

    let (mut best, mut first, mut before_first) = (Candidate::NONE, 0, 0.0);
    while first == 0 || first < len && before_first < enough {
        let i = first + block.thread();
        let weights = block.exclusive_scan(weight(i), 0.0, f32::add);
        if i == 0 || i < len && before_first + weights.before < enough {
            let token = candidates[i] as u32;
            best = best.better(Candidate { score: scores[i] + draw.noise(token), token });
        }
        (first, before_first) = (first + THREADS as usize, before_first + weights.total);
    }
    pick(best, vocabulary, Some(seen).filter(|seen| !seen.is_empty()), tokens, positions);
}

/// Gives the block's sequence the best of its threads' candidates.
#[inline(always)]
fn pick(mine: Candidate, vocabulary: u32, seen: Option<&[Cell<u32>]>, tokens: &[Cell<u32>], positions: &[Cell<u32>]) {
    let (block, sequence) = (Block::<{ THREADS as usize }>::along_x(), thread::block_idx_x() as usize);
    let Candidate { token, .. } = block.reduce(mine, Candidate::better);
    // Every thread has read the position and the bits by now.
    thread::sync_threads();
    if block.thread() == 0 {
        tokens[sequence].set(token);
        positions[sequence].update(|position| position + 1);
        if let Some(seen) = seen {
            let (word, bit) = seen_bit(vocabulary, sequence, token);
            seen[word].update(|word| word | bit);
        }
    }
}

#[inline(always)]
fn is_seen(seen: &[impl Get<u32>], vocabulary: u32, sequence: usize, token: u32) -> bool {
    let (word, bit) = seen_bit(vocabulary, sequence, token);
    seen[word].value() & bit != 0
}

#[inline(always)]
fn penalized(logit: f32, penalty: f32) -> f32 {
    if logit < 0.0 { logit * penalty } else { logit / penalty }
}

/// The noise of one pick.
#[derive(Clone, Copy)]
struct Draw {
    bits: u64,
    temperature: f32,
}

impl Draw {
    #[inline(always)]
    fn new(Sampling { seed, temperature }: Sampling, sequence: usize, position: u32) -> Self {
        Self { bits: mix(mix(seed) ^ (sequence as u64) << 32 ^ u64::from(position)), temperature }
    }

    #[inline(always)]
    fn noise(self, token: u32) -> f32 {
        self.temperature * gumbel(mix(self.bits.wrapping_add(token.into())))
    }
}

/// One step of SplitMix64.
#[inline(always)]
fn mix(bits: u64) -> u64 {
    let bits = bits.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

#[inline(always)]
fn gumbel(bits: u64) -> f32 {
    let u = ((bits >> 32) as u32 as f32 + 0.5) / 4_294_967_296.0;
    // The winners are the least of these, where the fast logarithm of `1 - u` has few right digits.
    let exponential = if u < 0.01 { u * (1.0 + u * (0.5 + u * (1.0 / 3.0))) } else { -fast::ln(1.0 - u) };
    -fast::ln(exponential)
}
