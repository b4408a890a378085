//! The table of the largest blocks at the peak, with the Python frames that allocated them.

use std::cmp::Reverse;

use maud::{Markup, html};

use crate::replay::player::Placed;
use crate::trace::{Frame, Origin, Trace};
use crate::units::count;

const MOST_BLOCKS: usize = 12;
/// The frames that show at first, and those that show when the rest are unfolded.
const OPEN_FRAMES: usize = 2;
const MOST_FRAMES: usize = 40;
const MOST_CHARS: usize = 120;

/// The largest first, and among equals the oldest.
pub fn largest(blocks: &[Placed]) -> Vec<Placed> {
    let mut blocks = blocks.to_vec();
    blocks.sort_unstable_by_key(|block| (Reverse(block.size), block.index));
    blocks.truncate(MOST_BLOCKS);
    blocks
}

pub fn render(trace: &Trace, largest: &[Placed]) -> Markup {
    let has_frames = trace.recording.is_some();
    html! {
        table {
            tr {
                th { "#" } th { "Size" } th { "Of the peak" } th { "Allocated at" }
                th { @if has_frames { "Python frames, innermost first" } }
            }
            @for (rank, block) in (1..).zip(largest) {
                tr {
                    td { (rank) }
                    td title=(block.size.in_full()) { (block.size) }
                    td { (format!("{:.1}%", 100.0 * block.size.over(trace.peak_live).unwrap_or_default())) }
                    td { @if block.allocated == Origin::BeforeTrace { "before the trace" } @else { (block.allocated) } }
                    td { @if has_frames { (stack(trace, block.index)) } }
                }
            }
        }
    }
}

fn stack(trace: &Trace, block: u32) -> Markup {
    let frames = trace.frames(block);
    let depth = frames.len();
    let mut frames = frames.iter().take(MOST_FRAMES).map(frame);
    html! {
        @if depth == 0 { span.note { "none recorded" } }
        @for frame in frames.by_ref().take(OPEN_FRAMES) { (frame) }
        @if depth > OPEN_FRAMES {
            details {
                summary { (count(depth - OPEN_FRAMES, "more frame")) }
                @for frame in frames { (frame) }
                @if depth > MOST_FRAMES { div.frame { "… and " (count(depth - MOST_FRAMES, "outer frame")) } }
            }
        }
    }
}

/// `bdi` keeps right-to-left text from reordering what is around it.
fn frame(Frame { function, file, line }: &Frame) -> Markup {
    html! { div.frame { b { bdi { (clipped(function)) } } " " bdi { (clipped(file)) } ":" (line) } }
}

/// The end of `text`, which is the telling part of a path, with its control characters made visible.
fn clipped(text: &str) -> String {
    let start = text.char_indices().nth_back(MOST_CHARS - 1).map_or(0, |(start, _)| start);
    let shown = text[start..].replace(char::is_control, "\u{fffd}");
    if start > 0 { format!("…{shown}") } else { shown }
}
