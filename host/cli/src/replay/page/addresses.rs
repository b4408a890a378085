//! The map of where the live blocks lay at the peak. Addresses run along a row, and wrap as text does.

use std::cmp::Reverse;
use std::ops::Range;

use maud::{Markup, html};

use crate::html::{Axis, Pixels, WIDTH, drawing};
use crate::replay::player::{Outcome, Placed};
use crate::units::{Bytes, count};

/// The allocator keeps small blocks in addresses of their own, far from the large ones.
const MOST_REGIONS: usize = 4;
/// The rows that all the regions share, by their lengths. Each has at least one.
const ROWS: u64 = 6;
const ROW_HEIGHT: Pixels = Pixels(20.0);
const ROW_PITCH: Pixels = Pixels(23.0);
/// Blocks narrower than this are drawn together with their neighbours, which bounds the page.
const NARROWEST: Pixels = Pixels(3.0);
/// What is left blank at a block's end, to part it from the next.
const GAP: Pixels = Pixels(0.8);
const LABEL_WIDTH: Pixels = Pixels(18.0);

pub fn render(outcome: &Outcome, largest: &[Placed]) -> Markup {
    let regions = regions(&outcome.at_peak, outcome.peak_held);
    let all: u64 = regions.iter().map(|blocks| length(blocks)).sum();
    html! {
        p.note {
            "Live blocks are blue, and the largest are numbered. Grey is a hole, whose pages are cached or were "
            "moved elsewhere."
        }
        @for blocks in regions {
            (Region::new(blocks, (ROWS * length(blocks)).div_ceil(all) as usize).render(largest))
        }
    }
}

/// Cuts `blocks` at the widest of the gaps that are wider than all that was `held`. The longest comes first.
fn regions(blocks: &[Placed], held: Bytes) -> Vec<&[Placed]> {
    let gap = |left: &Placed, right: &Placed| right.start.get().saturating_sub(left.end().get());
    let mut wide: Vec<_> = blocks.windows(2).map(|pair| gap(&pair[0], &pair[1])).filter(|&gap| gap > held.0).collect();
    wide.sort_by_key(|&gap| Reverse(gap));
    let widest_kept = wide.get(MOST_REGIONS - 1).copied().unwrap_or(held.0);
    let mut regions: Vec<_> = blocks.chunk_by(|left, right| gap(left, right) <= widest_kept).collect();
    regions.sort_by_key(|blocks| Reverse(length(blocks)));
    regions
}

/// From the start of the first of some blocks to the end of the last.
fn length(blocks: &[Placed]) -> u64 {
    blocks[blocks.len() - 1].end().get() - blocks[0].start.get()
}

/// Blocks that lie near one another, lowest first.
struct Region<'a> {
    blocks: &'a [Placed],
    rows: usize,
    /// Lays the addresses along all the rows, end to end.
    axis: Axis,
}

impl<'a> Region<'a> {
    fn new(blocks: &'a [Placed], rows: usize) -> Self {
        Self { blocks, rows, axis: Axis::new(length(blocks), Pixels(0.0)..WIDTH * rows) }
    }

    fn render(&self, largest: &[Placed]) -> Markup {
        let rank = |block| largest.iter().position(|large| large == block).map(|index| index + 1);
        let shapes = html! {
            @for row in 0..self.rows {
                rect.hole y=(ROW_PITCH * row) width=(WIDTH) height=(ROW_HEIGHT) {}
            }
            @for run in self.blocks.chunk_by(|left, right| self.are_drawn_as_one(left, right)) {
                (self.run(run, if let [block] = run { rank(block) } else { None }))
            }
        };
        let caption = format!("{} within {} of addresses", summary(self.blocks), Bytes(length(self.blocks)));
        html! {
            (drawing(ROW_PITCH * self.rows, &caption, shapes))
            p.note { (caption) }
        }
    }

    /// Draws blocks as one shape, on as many rows as it crosses.
    fn run(&self, blocks: &[Placed], rank: Option<usize>) -> Markup {
        let Range { start, end } = self.span(&blocks[0]).start..self.span(&blocks[blocks.len() - 1]).end;
        let end = Pixels((end - GAP).0.max((start + GAP).0));
        let pieces = (0..self.rows).filter_map(|row| {
            let [left, right] = [start, end].map(|x| Pixels((x - WIDTH * row).0.clamp(0.0, WIDTH.0)));
            (left < right).then_some((left, ROW_PITCH * row, right - left))
        });
        html! {
            @for (x, y, width) in pieces {
                rect.solid.held[rank.is_some()].live[rank.is_none()] x=(x) y=(y) width=(width) height=(ROW_HEIGHT) {
                    title { @if let [block] = blocks { (block.size) ", " (block.allocated) } @else { (summary(blocks)) } }
                }
                @if let Some(rank) = rank.filter(|_| width > LABEL_WIDTH) {
                    text.inside x=(x + Pixels(width.0 / 2.0)) y=(y + Pixels(14.5)) { (rank) }
                }
            }
        }
    }

    fn span(&self, block: &Placed) -> Range<Pixels> {
        let [start, end] = [block.start, block.end()].map(|at| self.axis.place(at.get() - self.blocks[0].start.get()));
        start..end
    }

    /// Whether two neighbours are too narrow and too close to be told apart.
    fn are_drawn_as_one(&self, left: &Placed, right: &Placed) -> bool {
        let (left, right) = (self.span(left), self.span(right));
        left.end - left.start < NARROWEST && right.end - right.start < NARROWEST && right.start - left.end < GAP * 2
    }
}

fn summary(blocks: &[Placed]) -> String {
    format!("{} in {}", Bytes(blocks.iter().map(|block| block.size.0).sum()), count(blocks.len(), "block"))
}
