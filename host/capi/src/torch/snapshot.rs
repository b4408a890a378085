//! A device's segments, each cut into its blocks and the holes between them.

#![forbid(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr;

use tidegate::__private::{Extent, SizeClass};
use tidegate::{Device, DeviceAddress, RawStream};

use super::history::{self, Action, Event, Events};
use super::state::{BlockInfo, State};
use super::types::{PoolId, default_stream};
use crate::tensor::Context;

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Segment {
    device: c_int,
    address: DeviceAddress,
    bytes: usize,
    stream: RawStream,
    pool: PoolId,
    /// Its number among the segments from custom allocators, or -1.
    custom: i32,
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

/// The adapter's functions that a snapshot is given to, each with `target` and, last, a context.
#[repr(C)]
pub struct Sink {
    target: *mut c_void,
    segment: extern "C" fn(*mut c_void, &Segment),
    /// The next part of the latest segment.
    part: extern "C" fn(*mut c_void, &Part, *const c_void),
    event: extern "C" fn(*mut c_void, &Event, *const c_void),
    annotation: extern "C" fn(*mut c_void, *const c_void),
}

impl State {
    /// Gives `sink` the segments. Returns the history up to the same moment, which is too long to give it under the lock.
    pub fn snapshot(&self, pool: PoolId, with_history: bool, device: &Device, sink: &Sink) -> Events {
        let mut live = self.live(device);
        live.retain(|block| !self.is_asleep(block.kind.group));
        let pending = self.pending.values().map(|pending| (&pending.block, false));
        let mut blocks: Vec<_> = live.iter().map(|block| (block, true)).chain(pending).collect();
        blocks.sort_unstable_by_key(|(block, _)| block.memory.start);
        let count_below = |address| blocks.partition_point(|(block, _)| block.memory.start < address);

        for (memory, label) in self.segments.iter().filter(|(_, label)| pool.selects(label.pool)) {
            let segment = Segment {
                device: self.device,
                address: memory.start,
                bytes: memory.bytes,
                stream: label.kind.stream,
                pool: label.pool,
                is_large: label.kind.class == SizeClass::Large,
                custom: label.custom.unwrap_or(-1),
            };
            (sink.segment)(sink.target, &segment);
            sink.take_parts(memory, &blocks[count_below(memory.start)..count_below(memory.end())]);
        }
        let events = if with_history { history::events_of(self.device) } else { Events::new() };
        let active = Extent { start: DeviceAddress::NULL, bytes: self.stats.active.bytes.all.current as usize };
        history::record(Action::Snapshot, self.device, active, default_stream(), pool, &Context::current());
        events
    }
}

impl Sink {
    fn take_parts(&self, segment: Extent, blocks: &[(&BlockInfo, bool)]) {
        let take_hole = |start, end| {
            if start < end {
                let hole = Part { bytes: Extent::between(start, end).bytes, ..Part::default() };
                (self.part)(self.target, &hole, ptr::null());
            }
        };
        let mut reached = segment.start;
        for &(BlockInfo { memory, requested, context, .. }, is_allocated) in blocks {
            take_hole(reached, memory.start);
            let part = Part { bytes: memory.bytes, requested: requested.get(), is_allocated, is_active: true };
            (self.part)(self.target, &part, context.as_ptr());
            reached = memory.end();
        }
        take_hole(reached, segment.end());
    }

    pub fn take_events(&self, events: &Events) {
        events.iter().for_each(|(event, context)| (self.event)(self.target, event, context.as_ptr()));
    }

    pub fn take_annotations(&self) {
        history::annotations().iter().for_each(|annotation| (self.annotation)(self.target, annotation.as_ptr()));
    }
}
