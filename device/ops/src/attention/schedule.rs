//! Which block takes which queries.

use core::ops::Range;

use bytemuck::{Pod, Zeroable};
use tidegate_device::thread;

/// What a launch of attention does, and how its work is shared out. `tidegate-ops` makes it.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Schedule {
    /// How many sequences there are.
    pub sequences: u32,
    /// The heads of queries.
    pub heads: u32,
    /// How many of those share a head of keys.
    pub heads_per_key: u32,
    /// What the scores are multiplied by. It is above zero.
    pub scale: f32,
    /// 1 if a sequence's last query sees all its keys, and each query before that one fewer.
    pub is_causal: u32,
    /// 1 if each block takes a long job together with a short one, so that causal shares are alike. Otherwise a sequence's longest go first.
    pub is_paired: u32,
}

/// Some queries of one head.
#[derive(Clone)]
pub(super) struct Job {
    pub sequence: u32,
    pub head: u32,
    /// Those of all the sequence's queries.
    pub rows: Range<u32>,
    /// Which of those is the job's first.
    pub first: u32,
    keys: u32,
    /// How many keys are hidden from that query.
    hidden: u32,
}

impl Job {
    #[inline(always)]
    pub fn keys_seen_by(&self, query: u32) -> u32 {
        self.keys.saturating_sub(self.hidden.saturating_sub(query))
    }

    /// Even a job with no keys has a step.
    #[inline(always)]
    pub fn steps<const QUERIES: u32, const KEYS: u32>(&self) -> u32 {
        self.keys_seen_by(QUERIES - 1).div_ceil(KEYS).max(1)
    }
}

/// A sequence's rows, in matrices of `all` rows that are ragged if there are any `starts`.
#[inline(always)]
pub(super) fn rows_of(sequence: u32, starts: &[u32], all: u32) -> Range<u32> {
    if starts.is_empty() {
        return 0..all;
    }
    let (start, end) = (starts[sequence as usize], starts[sequence as usize + 1]);
    assert!(start <= end && end <= all, "a ragged batch's starts must rise, and stay within its rows");
    start..end
}

impl Schedule {
    /// This block's jobs, given each sequence's rows of queries and its count of keys.
    #[inline(always)]
    pub(super) fn jobs<const QUERIES: u32>(
        self,
        rows: impl Fn(u32) -> Range<u32>,
        keys: impl Fn(u32) -> u32,
    ) -> impl Iterator<Item = Job> {
        // Shares are dealt to the blocks back and forth. `share` counts from the first of `sequence`.
        let (mut sequence, mut share, mut stride) = (0, thread::block_idx_x(), 2 * thread::block_idx_x() + 1);
        let (mut is_second, heads) = (false, self.heads.max(1));
        core::iter::from_fn(
            #[inline(always)]
            move || loop {
                let rows = rows(Some(sequence).filter(|&sequence| sequence < self.sequences)?);
                let tiles = (rows.end - rows.start).div_ceil(QUERIES);
                let of_head = if self.is_paired == 1 { tiles.div_ceil(2) } else { tiles };
                if share >= of_head * heads {
                    (sequence, share) = (sequence + 1, share - of_head * heads);
                    continue;
                }
                let is_longest_first = self.is_causal > self.is_paired;
                let divisor = if is_longest_first { heads } else { of_head.max(1) };
                let (head, short) = if is_longest_first {
                    (share % divisor, share / divisor)
                } else {
                    (share / divisor, share % divisor)
                };
                let first = QUERIES * if is_second { short } else { tiles - 1 - short };
                is_second = !is_second && self.is_paired == 1 && 2 * short + 1 < tiles;
                if !is_second {
                    stride = 2 * thread::grid_dim_x() - stride;
                    share += stride;
                }
                let hidden = if self.is_causal == 1 { rows.end - rows.start - 1 - first } else { 0 };
                return Some(Job { sequence, head, rows, first, keys: keys(sequence), hidden });
            },
        )
    }
}
