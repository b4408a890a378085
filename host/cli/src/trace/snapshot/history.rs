//! Rebuilds a whole history from the entries that survive and the state at the end.

use std::collections::HashSet;

use super::entries::{Entry, Request};
use super::segments::FinalState;
use crate::trace::builder::{Builder, Free};
use crate::trace::error::{Name, Problem, Result};
use crate::trace::stacks::Stacks;
use crate::trace::types::{Held, Origin, Recording, StepIndex, Trace, TraceDevice};
use crate::units::Bytes;

pub fn rebuild(device: TraceDevice, mut entries: Vec<Entry>, end: &FinalState, stacks: Stacks) -> Result<Trace> {
    complete_frees_if_skipped(&mut entries, end);
    let is_step = |entry: &Entry| matches!(entry, Entry::Alloc(_) | Entry::FreeCompleted(_));
    if !entries.iter().any(is_step) {
        return Err(Problem::NoTrace);
    }

    let mut replay = Replay {
        builder: Builder::new(),
        held: vec![Held { before: StepIndex(0), bytes: held_at_start(&entries, end)? }],
    };
    for request in live_at_start(&entries, end) {
        replay.apply(Entry::Alloc(request), Origin::BeforeTrace)?;
    }
    for (index, entry) in (0..).zip(entries) {
        replay.apply(entry, Origin::Entry(index))?;
    }

    let Replay { builder, held } = replay;
    let recording = Recording { device, peak_held: held.iter().map(|held| held.bytes).max().unwrap_or_default(), held };
    let trace = builder.finish(stacks, Some(recording));
    trace.ok_or(Problem::NoTrace)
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
fn held_at_start(entries: &[Entry], end: &FinalState) -> Result<Bytes> {
    let (mut change, mut lowest) = (0_i128, 0_i128);
    for entry in entries {
        match *entry {
            Entry::Grow(size) => change += i128::from(size.0),
            Entry::Shrink(size) => change -= i128::from(size.0),
            _ => continue,
        }
        lowest = lowest.min(change);
    }
    // Even with the segments stripped from the file, it held at least what it later gave back.
    let start = (i128::from(end.held.0) - change).max(-lowest);
    start.try_into().map(Bytes).map_err(|_| Problem::Overflow)
}

struct Replay {
    builder: Builder,
    /// Never empty, and starts high enough that no change takes it below zero.
    held: Vec<Held>,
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

    fn change_held(&mut self, change: impl FnOnce(u64) -> Option<u64>) -> Result<()> {
        let changed = self.held.last().and_then(|held| change(held.bytes.0));
        self.held.push(Held { before: self.builder.next_step(), bytes: Bytes(changed.ok_or(Problem::Overflow)?) });
        Ok(())
    }
}
