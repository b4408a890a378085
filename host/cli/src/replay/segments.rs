//! The figures of the segments that PyTorch held when a snapshot was taken.

use serde::Serialize;

use crate::trace::Layout;
use crate::units::{Bytes, count};

/// Scripts rely on these keys, so none may change its name or its meaning.
#[derive(Serialize)]
pub struct Summary {
    segments: usize,
    held_bytes: Bytes,
    live_bytes: Bytes,
    holes: usize,
    hole_bytes: Bytes,
    largest_hole_bytes: Bytes,
    empty_segments: usize,
    empty_segment_bytes: Bytes,
}

impl Summary {
    pub fn of(layout: &Layout) -> Self {
        let holes = || layout.holes().map(|hole| hole.size);
        let empty = || layout.segments.iter().filter(|segment| segment.is_empty()).map(|segment| segment.size);
        Self {
            segments: layout.segments.len(),
            held_bytes: layout.held,
            live_bytes: layout.live,
            holes: holes().count(),
            hole_bytes: holes().sum(),
            largest_hole_bytes: holes().max().unwrap_or_default(),
            empty_segments: empty().count(),
            empty_segment_bytes: empty().sum(),
        }
    }

    /// Prints as `5.18 GiB in 40 segments at the end, with 519.24 MiB live`.
    pub fn segments(&self) -> String {
        format!("{} in {} at the end, with {} live", self.held_bytes, count(self.segments, "segment"), self.live_bytes)
    }

    /// Prints as `3.00 MiB in 2 holes, the largest 2.00 MiB; 2.00 MiB of that is in 1 empty segment`.
    pub fn holes(&self) -> String {
        if self.holes == 0 {
            return "none".into();
        }
        let all =
            format!("{} in {}, the largest {}", self.hole_bytes, count(self.holes, "hole"), self.largest_hole_bytes);
        match self.empty_segments {
            0 => all,
            empty => format!("{all}; {} of that is in {}", self.empty_segment_bytes, count(empty, "empty segment")),
        }
    }
}
