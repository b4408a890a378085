//! For each run of bytes, the accesses that a new one could conflict with: the last write, and the last
//! read on each stream since. Anything older comes before one of those.

use std::collections::BTreeMap;
use std::panic::Location;
use std::sync::Arc;

use super::buffers::BufferId;
use super::order::{Order, Step};
use crate::driver::{Access, Extent, Origin};
use crate::error::MemoryAccess;
use crate::id::DeviceAddress;

/// A history of fewer runs than this is not worth sweeping.
const FEW_RUNS: usize = 64;

/// Whatever touches memory.
pub enum Actor {
    Kernel(String, Origin),
    Copy(Origin),
    Host(&'static Location<'static>),
    PoolAllocation,
    Free,
    Unmap,
}

#[derive(Clone)]
pub struct Use {
    pub step: Step,
    pub access: Access,
    pub actor: Arc<Actor>,
    /// None if the driver made it, which knows no buffers.
    pub buffer: Option<BufferId>,
}

#[derive(Clone)]
struct Run {
    end: DeviceAddress,
    /// Oldest first.
    uses: Vec<Use>,
}

#[derive(Default)]
pub struct History {
    /// Disjoint, by first address.
    runs: BTreeMap<DeviceAddress, Run>,
    runs_after_sweep: usize,
}

impl History {
    /// The lowest bytes of `extent` with a use that `conflicts`, and the latest such use.
    pub fn find(&self, extent: Extent, conflicts: impl Fn(&Use) -> bool) -> Option<(Extent, &Use)> {
        let first = self.runs.range(..=extent.start).next_back().map_or(extent.start, |(&start, _)| start);
        let runs = self.runs.range(first..extent.end());
        let mut runs = runs.filter_map(|(&at, run)| Some((Extent::between(at, run.end).overlap(extent)?, &run.uses)));
        let (mut bytes, found) =
            runs.find_map(|(bytes, uses)| Some((bytes, uses.iter().rfind(|old| conflicts(old))?)))?;
        // Other accesses may have cut the use's bytes into several runs.
        for (next, uses) in runs {
            if next.start != bytes.end() || uses.iter().all(|old| old.step != found.step) {
                break;
            }
            bytes.bytes += next.bytes;
        }
        Some((bytes, found))
    }

    /// Adds a use that comes after all those that it conflicts with.
    pub fn add(&mut self, extent: Extent, new: Use, order: &Order) {
        self.sweep(order);
        if new.access == Access::Write {
            self.forget(extent);
        } else {
            self.cut_around(extent);
        }
        let mut next = extent.start;
        while next < extent.end() {
            let end = self.runs.range(next..extent.end()).next().map_or(extent.end(), |(&start, _)| start);
            let run = self.runs.entry(next).or_insert(Run { end, uses: Vec::new() });
            let is_superseded = |old: &Use| old.access == Access::Read && old.step.stream == new.step.stream;
            run.uses.retain(|old| !is_superseded(old) && !order.is_seen(old.step));
            run.uses.push(new.clone());
            next = run.end;
        }
    }

    pub fn forget(&mut self, extent: Extent) {
        self.cut_around(extent);
        self.runs.extract_if(extent.start..extent.end(), |_, _| true).for_each(drop);
    }

    /// Drops the runs that the host has seen all the uses of finish, whenever the history has doubled.
    fn sweep(&mut self, order: &Order) {
        if self.runs.len() >= FEW_RUNS.max(2 * self.runs_after_sweep) {
            self.runs.retain(|_, run| run.uses.iter().any(|old| !order.is_seen(old.step)));
            self.runs_after_sweep = self.runs.len();
        }
    }

    fn cut_around(&mut self, extent: Extent) {
        for at in [extent.start, extent.end()] {
            if let Some((_, run)) = self.runs.range_mut(..at).next_back().filter(|(_, run)| run.end > at) {
                let upper = run.clone();
                run.end = at;
                self.runs.insert(at, upper);
            }
        }
    }
}

impl Actor {
    pub fn describe(&self, access: Access) -> MemoryAccess {
        let (operation, stream, caller) = match self {
            Self::Kernel(name, origin) => (format!("kernel `{name}`"), Some(origin.stream), Some(origin.caller)),
            Self::Copy(origin) => ("a copy".into(), Some(origin.stream), Some(origin.caller)),
            Self::Host(caller) => ("the host".into(), None, Some(*caller)),
            Self::PoolAllocation => ("its allocation from a driver pool".into(), None, None),
            Self::Free => ("freeing it".into(), None, None),
            Self::Unmap => ("unmapping it".into(), None, None),
        };
        MemoryAccess { operation, writes: access == Access::Write, stream, caller }
    }
}
