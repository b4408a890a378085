//! PyTorch's memory snapshots, as `torch.cuda.memory._dump_snapshot` writes them.
//!
//! A snapshot is a dict. `device_traces[device]` lists what the allocator did ([`entries`]), and
//! `segments` is its state at the end ([`segments`]). The trace often starts late or has lost its
//! oldest entries, so the state at its start is worked out backwards from those two ([`history`]).
//!
//! Keys come and go between versions. Unknown keys and actions are passed over, and only what a
//! replay cannot do without is required.

mod entries;
mod frames;
mod history;
mod record;
mod segments;
#[cfg(test)]
mod tests;

use self::frames::StackReader;
use self::record::Record;
use super::error::{Problem, Result};
use super::pickle::{Heap, Pickle, Value};
use super::types::{Trace, TraceDevice};

pub fn read(pickle: Pickle, device: Option<TraceDevice>) -> Result<Trace> {
    let Pickle { heap, root } = pickle;
    let snapshot = open(&heap, root)?;
    let (device, trace) = choose_trace(&heap, snapshot, device)?;

    let mut stacks = StackReader::new(&heap);
    let end = segments::read(&heap, snapshot.list("segments")?, device, &mut stacks)?;
    let entries = entries::read(&heap, trace, &mut stacks)?;
    let stacks = stacks.finish();
    // The pickle is larger than all that is made from it; do not hold both.
    drop(heap);
    history::rebuild(device, entries, &end, stacks)
}

/// The snapshot's own dict, if `root` is one.
fn open(heap: &Heap, root: Value) -> Result<Record<'_>> {
    let has = |value, keys: [&str; 2]| {
        Record::new(heap, value, "the snapshot").ok().filter(|record| keys.iter().any(|key| record.get(key).is_some()))
    };
    match root {
        Value::Dict(_) => {
            has(root, ["segments", "device_traces"]).ok_or(Problem::NotSnapshot("a dict of something else"))
        }
        // `torch.cuda.memory_snapshot()` and old versions give the list of segments alone.
        Value::List(list) => match heap.items(list).first() {
            Some(&first) if has(first, ["blocks", "total_size"]).is_none() => {
                Err(Problem::NotSnapshot("a list of something else"))
            }
            _ => Err(Problem::NoTrace),
        },
        _ => Err(Problem::NotSnapshot(root.kind())),
    }
}

/// The entries of the device that was asked for, or else of the first with the most.
fn choose_trace<'a>(
    heap: &'a Heap,
    snapshot: Record<'a>,
    asked: Option<TraceDevice>,
) -> Result<(TraceDevice, &'a [Value])> {
    /// How many devices a message names at most.
    const LISTED: usize = 64;

    let mut traces = Vec::new();
    for (device, &trace) in snapshot.list("device_traces")?.iter().enumerate() {
        let entries = record::list(heap, trace, "a device's trace")?;
        if !entries.is_empty() {
            traces.push((TraceDevice(device), entries));
        }
    }
    let busiest = traces.iter().rev().max_by_key(|(_, trace)| trace.len());
    let busiest = *busiest.ok_or(Problem::NoTrace)?;
    let Some(asked) = asked else {
        return Ok(busiest);
    };
    let chosen = traces.iter().find(|(device, _)| *device == asked);
    chosen.copied().ok_or_else(|| {
        let devices = traces.iter().take(LISTED);
        let devices: Vec<_> = devices.map(|(device, _)| device.0.to_string()).collect();
        let choices = devices.join(" or ");
        Problem::NoSuchDevice { asked, choices }
    })
}
