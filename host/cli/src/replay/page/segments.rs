//! PyTorch's segments when the snapshot was taken, one to a row, with their holes.

use std::cmp::Reverse;

use maud::{Markup, html};

use crate::html::{Axis, Pixels, WIDTH, drawing};
use crate::trace::{Layout, Segment, Summary};
use crate::units::count;

/// These two bound the page.
const MOST_SEGMENTS: usize = 16;
const MOST_HOLES: usize = 48;

const LABEL_WIDTH: Pixels = Pixels(200.0);
const ROW_HEIGHT: Pixels = Pixels(16.0);
const ROW_PITCH: Pixels = Pixels(19.0);

pub fn render(layout: &Layout) -> Markup {
    let summary = Summary::of(layout);
    // PyTorch can give an empty segment back, so it is the holes beside live blocks that strand memory.
    let mut shown = Vec::from_iter(&layout.segments);
    shown.sort_by_cached_key(|segment| Reverse((!segment.is_empty() && !segment.holes.is_empty(), segment.free())));
    shown.truncate(MOST_SEGMENTS);

    let shapes = html! {
        @for (index, segment) in shown.iter().enumerate() { (row(segment, ROW_PITCH * index)) }
    };
    html! {
        p.note { (summary.segments()) ". Holes: " (summary.holes()) "." }
        (drawing(ROW_PITCH * shown.len(), &summary.segments(), shapes))
        p.note {
            "Each row is a segment, to its own scale, and grey is a hole. Those with the most free beside live "
            "blocks come first."
            @if layout.segments.len() > shown.len() {
                " Not drawn: " (count(layout.segments.len() - shown.len(), "more segment")) "."
            }
            @if shown.iter().any(|segment| segment.holes.len() > MOST_HOLES) {
                " A row shows only its " (MOST_HOLES) " largest holes."
            }
        }
    }
}

fn row(segment: &Segment, y: Pixels) -> Markup {
    let axis = Axis::new(segment.size.0, LABEL_WIDTH..WIDTH);
    let mut holes = segment.holes.clone();
    holes.sort_by_key(|hole| Reverse(hole.size));
    html! {
        text y=(y + Pixels(12.0)) { (segment.free()) " free of " (segment.size) }
        rect.solid.recorded x=(LABEL_WIDTH) y=(y) width=(WIDTH - LABEL_WIDTH) height=(ROW_HEIGHT) {}
        @for hole in holes.iter().take(MOST_HOLES) {
            @let [left, right] = [hole.offset.0, hole.offset.0 + hole.size.0].map(|offset| axis.place(offset));
            rect.hole x=(left) y=(y) width=(right - left) height=(ROW_HEIGHT) { title { (hole.size) } }
        }
    }
}
