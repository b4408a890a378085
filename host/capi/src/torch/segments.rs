//! The memory that is held, as PyTorch's segments: runs of addresses that have the same label.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::c_int;

use rangemap::RangeMap;
use tidegate::__private::{Extent, SizeClass};
use tidegate::DeviceAddress;

use super::history::{self, Action};
use super::pool::Kind;
use super::stats::{BySize, Stats};
use super::types::{PoolId, default_stream};
use crate::tensor::Context;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    pub pool: PoolId,
    pub kind: Kind,
    /// If it is from a pool's custom allocator and not from the cache, its number among all such.
    pub custom: Option<i32>,
}

impl Label {
    /// Such memory serves any stream.
    pub fn shared(class: SizeClass) -> Self {
        Self {
            pool: PoolId::SHARED,
            kind: Kind { stream: default_stream(), class, piece: None, group: None },
            custom: None,
        }
    }
}

#[derive(Default)]
pub struct Segments {
    labels: RangeMap<DeviceAddress, Label>,
    /// The bytes of each private pool that has ever had any.
    pub by_pool: BTreeMap<PoolId, BySize>,
}

impl Segments {
    pub fn iter(&self) -> impl Iterator<Item = (Extent, Label)> {
        self.labels.iter().map(|(run, label)| (Extent::between(run.start, run.end), *label))
    }

    pub fn around(&self, address: DeviceAddress) -> Option<(Extent, Label)> {
        self.labels.get_key_value(&address).map(|(run, label)| (Extent::between(run.start, run.end), *label))
    }

    /// Gives memory another label, or with none, forgets it. The history shows memory that moves between the cache and a
    /// pool as unmapped and mapped again, since PyTorch's viewer replays it against the segments of the snapshot.
    pub fn relabel(&mut self, device: c_int, memory: Extent, label: Option<Label>, stats: &mut Stats) {
        let record = |action, part, label: Label| {
            history::record(action, device, part, label.kind.stream, label.pool, &Context::current())
        };
        let (runs_before, bytes_before) = self.count(memory);
        for (part, old) in Vec::from_iter(self.within(memory)) {
            self.count_for_pool(old, -(part.bytes as i64));
            record(if old.custom.is_some() { Action::SegmentFree } else { Action::SegmentUnmap }, part, old);
        }
        match label {
            Some(new) => {
                record(if new.custom.is_some() { Action::SegmentAlloc } else { Action::SegmentMap }, memory, new);
                self.count_for_pool(new, memory.bytes as i64);
                self.labels.insert(memory.addresses(), new);
            }
            None => self.labels.remove(memory.addresses()),
        }
        let (runs, bytes) = self.count(memory);
        stats.reserved.count.change_both([0, 1].map(|class| runs[class] - runs_before[class]));
        stats.reserved.bytes.change_both([0, 1].map(|class| bytes[class] - bytes_before[class]));
        stats.counters.driver_allocations += i64::from(bytes_before == [0; 2] && label.is_some());
        stats.counters.driver_frees += i64::from(label.is_none());
    }

    fn count_for_pool(&mut self, Label { pool, kind, .. }: Label, bytes: i64) {
        if pool != PoolId::SHARED {
            self.by_pool.entry(pool).or_default().change(kind.class, bytes);
        }
    }

    fn within(&self, memory: Extent) -> impl Iterator<Item = (Extent, Label)> {
        let runs = self.labels.overlapping(memory.addresses());
        runs.filter_map(move |(run, label)| Some((Extent::between(run.start, run.end).overlap(memory)?, *label)))
    }

    /// For small and for large: the runs that overlap or touch `memory`, and their bytes.
    fn count(&self, memory: Extent) -> ([i64; 2], [i64; 2]) {
        let (mut runs, mut bytes) = ([0; 2], [0; 2]);
        self.within(memory.widened(1)).for_each(|(_, label)| runs[label.kind.class as usize] += 1);
        self.within(memory).for_each(|(part, label)| bytes[label.kind.class as usize] += part.bytes as i64);
        (runs, bytes)
    }
}
