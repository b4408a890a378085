//! How PyTorch's memory lay when a snapshot was taken: its segments, and the holes in them.

use serde::Serialize;

use crate::units::{Bytes, count};

/// A stretch of a segment that no live block covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hole {
    /// From the start of the segment.
    pub offset: Bytes,
    /// Never zero.
    pub size: Bytes,
}

/// Memory that PyTorch got from the driver as one range. An expandable segment is one for each mapped part.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    pub size: Bytes,
    /// Lowest first. They lie within the segment, and do not overlap.
    pub holes: Vec<Hole>,
}

impl Segment {
    /// `live` is the offset and the size of each live block. They may overlap, or pass the end.
    pub(super) fn around(size: Bytes, mut live: Vec<(Bytes, Bytes)>) -> Self {
        live.sort_unstable();
        let (mut holes, mut covered) = (Vec::new(), 0);
        for (offset, length) in live.into_iter().chain([(size, Bytes(0))]) {
            let start = offset.min(size).0;
            if start > covered {
                holes.push(Hole { offset: Bytes(covered), size: Bytes(start - covered) });
            }
            covered = covered.max(start.saturating_add(length.0));
        }
        Self { size, holes }
    }

    /// The sum of its holes.
    pub fn free(&self) -> Bytes {
        self.holes.iter().map(|hole| hole.size).sum()
    }

    /// Whether nothing in it is live, so that PyTorch could have given it back.
    pub fn is_empty(&self) -> bool {
        self.free() == self.size
    }
}

/// One GPU's segments. Their sizes never overflow a `u64`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    /// In the order of the file.
    pub segments: Vec<Segment>,
    /// The sum of the segments.
    pub held: Bytes,
    /// What the live blocks requested, before any rounding.
    pub live: Bytes,
}

impl Layout {
    pub fn holes(&self) -> impl Iterator<Item = &Hole> {
        self.segments.iter().flat_map(|segment| &segment.holes)
    }
}

/// The figures of a layout. Scripts rely on these keys, so none may change its name or its meaning.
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
