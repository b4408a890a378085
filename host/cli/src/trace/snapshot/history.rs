//! Rebuilds a whole history from the entries that survive and the state at the end.

use std::collections::HashSet;

use anyhow::{Context, Result};

use super::entries::Entry;
use super::segments::FinalState;
use crate::trace::builder::{Builder, Request};
use crate::trace::limits::Limit;
use crate::trace::origin::Origin;
use crate::trace::pickle::Heap;
use crate::trace::types::{Group, Held, Recording, Trace};
use crate::trace::warning::Warning;
use crate::units::Bytes;

pub fn rebuild(
    device: usize,
    mut entries: Vec<Entry>,
    mut end: FinalState,
    groups: Vec<Group>,
    heap: Heap,
) -> Result<Trace> {
    complete_frees_if_skipped(&mut entries, &end);
    let has_allocs = entries.iter().any(|entry| matches!(entry, Entry::Alloc(_)));
    if !has_allocs {
        drop_frees_if_allocs_skipped(&mut entries, &end);
    }

    let mut now = held_at_start(&entries, &mut end)?;
    let mut held = vec![Held { before: 0, bytes: now }];
    let mut builder = Builder::default();
    for request in live_at_start(&entries, &end) {
        builder.alloc(request, Origin::BeforeTrace).context(Origin::BeforeTrace)?;
    }
    let live_at_start = builder.live;
    for (at, entry) in (0..).map(Origin::Entry).zip(entries) {
        match entry {
            Entry::Alloc(request) => builder.alloc(request, at).context(at)?,
            // The address says which block it is, and the alloc has said all the rest.
            Entry::FreeCompleted(request) => builder.free(request.name, None, None, at).context(at)?,
            Entry::Grow(size) => now.0 = now.0.checked_add(size.0).ok_or(Limit::Overflow).context(at)?,
            // It started high enough that no change takes it below zero.
            Entry::Shrink(size) => now.0 -= size.0,
            Entry::FreeRequested(_) | Entry::Other => {}
        }
        if let Entry::Grow(_) | Entry::Shrink(_) = entry {
            held.push(Held { before: builder.trace.steps.len(), bytes: now });
        }
        // With no allocs, a block may be younger than its segment, though it is put before the trace.
        if has_allocs && builder.live > now {
            end.warnings.add(Warning::MoreLiveThanHeld { at, live: builder.live, held: now });
        }
    }

    let peak_held = held.iter().map(|held| held.bytes).max().unwrap_or_default();
    if live_at_start > peak_held {
        end.warnings.add(Warning::MoreLiveThanHeld { at: Origin::BeforeTrace, live: live_at_start, held: peak_held });
    }
    let recording = Recording { device, held, peak_held, end: end.layout, groups, warnings: end.warnings, heap };
    Ok(Trace { recording: Some(recording), ..builder.trace })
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
    let mut seen: HashSet<_> = end.live.iter().map(|block| block.name).collect();
    if entries.iter().any(|entry| matches!(entry, Entry::FreeCompleted(block) if !seen.insert(block.name))) {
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
            Entry::Alloc(request) => _ = seen.insert(request.name),
            Entry::FreeCompleted(request) if seen.insert(request.name) => freed_later.push(request),
            _ => {}
        }
    }
    // Their true order is lost. Those that outlive the trace are likely the oldest: the weights.
    let never_freed = end.live.iter().filter(|block| seen.insert(block.name));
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
    let bytes = |sum: i128| sum.try_into().map(Bytes).map_err(|_| Limit::Overflow);
    // Even with the segments stripped from the file, it held at least what it later gave back.
    let (traced, held) = (bytes(change - lowest)?, end.layout.held);
    if traced > held {
        end.warnings.add(Warning::SegmentsMissing { traced, held });
    }
    Ok(bytes(i128::from(held.max(traced).0) - change)?)
}
