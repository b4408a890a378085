//! Rebuilds a whole history from the entries that survive and the state at the end.

use std::collections::HashSet;

use super::entries::{Entry, Request};
use super::segments::FinalState;
use crate::trace::builder::{Builder, Free};
use crate::trace::error::{Name, Problem, Result};
use crate::trace::origin::Origin;
use crate::trace::stacks::Stacks;
use crate::trace::types::{Held, Recording, StepIndex, Trace, TraceDevice};
use crate::trace::warning::{Warning, Warnings};
use crate::units::Bytes;

pub fn rebuild(device: TraceDevice, mut entries: Vec<Entry>, mut end: FinalState, stacks: Stacks) -> Result<Trace> {
    complete_frees_if_skipped(&mut entries, &end);
    let has_allocs = entries.iter().any(|entry| matches!(entry, Entry::Alloc(_)));
    if !has_allocs {
        drop_frees_if_allocs_skipped(&mut entries, &end);
    }

    let held = vec![Held { before: StepIndex(0), bytes: held_at_start(&entries, &mut end)? }];
    let earlier = live_at_start(&entries, &end);
    let mut replay = Replay { builder: Builder::new(), held, warnings: end.warnings };
    for request in earlier {
        replay.apply(Entry::Alloc(request), Origin::BeforeTrace)?;
    }
    let live_at_start = replay.builder.live();
    for (index, entry) in (0..).zip(entries) {
        replay.apply(entry, Origin::Entry(index))?;
        // With no allocs, a block may be younger than its segment, though it is put before the trace.
        if has_allocs {
            replay.check_held(Origin::Entry(index));
        }
    }

    let Replay { builder, held, mut warnings } = replay;
    let peak_held = held.iter().map(|held| held.bytes).max().unwrap_or_default();
    if live_at_start > peak_held {
        warnings.add(Warning::MoreLiveThanHeld { at: Origin::BeforeTrace, live: live_at_start, held: peak_held });
    }
    Ok(builder.finish(stacks, Some(Recording { device, held, peak_held, end: end.layout, warnings })))
}

/// Takes requests as frees in a trace that was recorded with `skip_actions=["free_completed"]`.
///
/// Such a trace completes no free, yet requests more of them than are still pending at the end.
fn complete_frees_if_skipped(entries: &mut [Entry], end: &FinalState) {
    let is_request = |entry: &&Entry| matches!(entry, Entry::FreeRequested(_));
    let is_completion = |entry: &Entry| matches!(entry, Entry::FreeCompleted(_));
    if entries.iter().any(is_completion) || entries.iter().filter(is_request).count() <= end.pending_frees {
        return;
    }
    for entry in entries {
        if let Entry::FreeRequested(request) = *entry {
            *entry = Entry::FreeCompleted(request);
        }
    }
}

/// Leaves only the final state of a trace that was recorded with `skip_actions=["alloc"]`.
///
/// Such a trace allocates nothing, yet frees an address twice, or one that is live at the end. When its
/// blocks began is lost, so its frees cannot be replayed.
fn drop_frees_if_allocs_skipped(entries: &mut [Entry], end: &FinalState) {
    let mut seen: HashSet<_> = end.live.iter().map(|block| block.address).collect();
    if entries.iter().any(|entry| matches!(entry, Entry::FreeCompleted(block) if !seen.insert(block.address))) {
        let frees = entries.iter_mut().filter(|entry| matches!(entry, Entry::FreeCompleted(_)));
        frees.for_each(|free| *free = Entry::Other);
    }
}

/// The blocks that were allocated before the first entry and still live at it.
///
/// Either the first that the trace says of their address is a free, or it says nothing and they
/// are still there at the end.
fn live_at_start(entries: &[Entry], end: &FinalState) -> Vec<Request> {
    let mut seen = HashSet::new();
    let mut freed_later = Vec::new();
    for entry in entries {
        match *entry {
            Entry::Alloc(request) => _ = seen.insert(request.address),
            Entry::FreeCompleted(request) if seen.insert(request.address) => {
                freed_later.push(request);
            }
            _ => {}
        }
    }
    // Their true order is lost. Those that outlive the trace are likely the oldest: the weights.
    let never_freed = end.live.iter().filter(|block| seen.insert(block.address));
    never_freed.copied().chain(freed_later).collect()
}

/// What PyTorch held before the first entry: what it held at the end, less every change since.
fn held_at_start(entries: &[Entry], end: &mut FinalState) -> Result<Bytes> {
    let (mut change, mut lowest) = (0_i128, 0_i128);
    for entry in entries {
        match *entry {
            Entry::Grow(size) => change += i128::from(size.0),
            Entry::Shrink(size) => change -= i128::from(size.0),
            _ => continue,
        }
        lowest = lowest.min(change);
    }
    let bytes = |sum: i128| sum.try_into().map(Bytes).map_err(|_| Problem::Overflow);
    // Even with the segments stripped from the file, it held at least what it later gave back.
    let (traced, held) = (bytes(change - lowest)?, end.layout.held);
    if traced > held {
        end.warnings.add(Warning::SegmentsMissing { traced, held });
    }
    bytes(i128::from(held.max(traced).0) - change)
}

struct Replay {
    builder: Builder,
    /// Never empty, and starts high enough that no change takes it below zero.
    held: Vec<Held>,
    warnings: Warnings,
}

impl Replay {
    fn apply(&mut self, entry: Entry, origin: Origin) -> Result<()> {
        let applied = match entry {
            Entry::Alloc(request) => self.builder.alloc(request.into(), origin),
            Entry::FreeCompleted(request) => {
                // The address says which block it is, and the alloc has said all the rest.
                let free = Free { name: Name::Address(request.address.0), size: None, stream: None };
                self.builder.free(free, origin)
            }
            Entry::Grow(size) => self.change_held(|held| held.checked_add(size.0)),
            Entry::Shrink(size) => self.change_held(|held| held.checked_sub(size.0)),
            Entry::FreeRequested(_) | Entry::Other => Ok(()),
        };
        applied.map_err(|problem| problem.at(origin))
    }

    fn check_held(&mut self, at: Origin) {
        let (live, held) = (self.builder.live(), self.held.last().map_or(Bytes(0), |held| held.bytes));
        if live > held {
            self.warnings.add(Warning::MoreLiveThanHeld { at, live, held });
        }
    }

    fn change_held(&mut self, change: impl FnOnce(u64) -> Option<u64>) -> Result<()> {
        let changed = self.held.last().and_then(|held| change(held.bytes.0));
        self.held.push(Held { before: self.builder.next_step(), bytes: Bytes(changed.ok_or(Problem::Overflow)?) });
        Ok(())
    }
}
