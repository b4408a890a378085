//! A device's segments, each cut into its blocks and the holes between them.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};

use tidegate::__private::{Extent, SizeClass};
use tidegate::{DeviceAddress, RawStream};

use super::books::{Block, Books};
use super::history::{self, Action, Event, Note};
use super::types::{PoolId, default_stream};

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Segment {
    device: c_int,
    address: DeviceAddress,
    bytes: usize,
    stream: RawStream,
    pool: PoolId,
    /// As the label has it, or -1.
    supplied: i32,
    is_large: bool,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Part {
    bytes: usize,
    requested: usize,
    is_allocated: bool,
    is_active: bool,
}

/// The adapter's functions that a snapshot is given to, each with `target` and, last, a note.
#[repr(C)]
pub struct Sink {
    target: *mut c_void,
    segment: extern "C" fn(*mut c_void, &Segment),
    /// The next part of the latest segment.
    part: extern "C" fn(*mut c_void, &Part, *const c_void),
    event: extern "C" fn(*mut c_void, &Event, *const c_void),
    annotation: extern "C" fn(*mut c_void, *const c_void),
}

#[derive(Default)]
pub struct Snapshot {
    segments: Vec<(Segment, Vec<(Part, Note)>)>,
    events: VecDeque<(Event, Note)>,
}

impl Books {
    pub fn snapshot(&self, pool: PoolId, with_history: bool) -> Snapshot {
        let live = self.live.values().map(|live| (&live.block, true));
        let mut blocks: Vec<_> = live.chain(self.waiting.values().map(|waiting| (&waiting.block, false))).collect();
        blocks.sort_unstable_by_key(|(block, _)| block.memory.start);

        let segments = self.segments.iter().filter(|(_, label)| pool.selects(label.pool)).map(|(memory, label)| {
            let [first, end] =
                [memory.start, memory.end()].map(|at| blocks.partition_point(|(block, _)| block.memory.start < at));
            let segment = Segment {
                device: self.device,
                address: memory.start,
                bytes: memory.bytes,
                stream: label.kind.stream,
                pool: label.pool,
                is_large: label.kind.class == SizeClass::Large,
                supplied: label.supplied.unwrap_or(-1),
            };
            (segment, parts_of(memory, &blocks[first..end]))
        });
        let events = if with_history { history::events_of(self.device) } else { VecDeque::new() };
        let active = Extent { start: DeviceAddress::NULL, bytes: self.stats.active.bytes.all.current as usize };
        history::record(Action::Snapshot, self.device, active, default_stream(), pool, &Note::current());
        Snapshot { segments: segments.collect(), events }
    }
}

fn parts_of(segment: Extent, blocks: &[(&Block, bool)]) -> Vec<(Part, Note)> {
    let hole = |start, end| {
        (start < end).then(|| (Part { bytes: Extent::between(start, end).bytes, ..Part::default() }, Note::default()))
    };
    let (mut parts, mut reached) = (Vec::new(), segment.start);
    for &(&Block { memory, requested, ref note, .. }, is_allocated) in blocks {
        parts.extend(hole(reached, memory.start));
        parts.push((Part { bytes: memory.bytes, requested, is_allocated, is_active: true }, note.clone()));
        reached = memory.end();
    }
    parts.extend(hole(reached, segment.end()));
    parts
}

impl Sink {
    pub fn take(&self, snapshot: &Snapshot) {
        for (segment, parts) in &snapshot.segments {
            (self.segment)(self.target, segment);
            parts.iter().for_each(|(part, note)| (self.part)(self.target, part, note.as_ptr()));
        }
        snapshot.events.iter().for_each(|(event, note)| (self.event)(self.target, event, note.as_ptr()));
    }

    pub fn take_annotations(&self) {
        history::annotations().iter().for_each(|annotation| (self.annotation)(self.target, annotation.as_ptr()));
    }
}
