//! PyTorch's memory snapshots, as `torch.cuda.memory._dump_snapshot` writes them.
//!
//! A snapshot is a dict. `device_traces[device]` lists what the allocator did ([`entries`]), and
//! `segments` is its state at the end ([`segments`]). The trace often starts late or has lost its
//! oldest entries, so the state at its start is worked out backwards from those two ([`history`]).
//! With no trace at all, the two states are the same.
//!
//! Keys come and go between versions. Unknown keys and actions are passed over, and only what a
//! replay cannot do without is required.

mod devices;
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

/// The two lists of a snapshot, for all its GPUs.
#[derive(Clone, Copy)]
struct Parts<'a> {
    segments: &'a [Value],
    traces: &'a [Value],
}

pub fn read(pickle: Pickle, device: Option<TraceDevice>) -> Result<Trace> {
    let Pickle { heap, root } = pickle;
    let parts = open(&heap, root)?;
    let (device, trace) = devices::choose(&heap, parts, device)?;

    let mut stacks = StackReader::new(&heap);
    let end = segments::read(&heap, parts.segments, device, &mut stacks)?;
    let entries = entries::read(&heap, trace, &mut stacks)?;
    let stacks = stacks.finish();
    // The pickle is larger than all that is made from it; do not hold both.
    drop(heap);
    history::rebuild(device, entries, end, stacks)
}

/// The parts of `root`, if it is a snapshot.
fn open(heap: &Heap, root: Value) -> Result<Parts<'_>> {
    let has = |value, keys: [&str; 2]| {
        Record::new(heap, value, "the snapshot").ok().filter(|record| keys.iter().any(|key| record.get(key).is_some()))
    };
    match root {
        Value::Dict(_) => match has(root, ["segments", "device_traces"]) {
            Some(snapshot) => {
                Ok(Parts { segments: snapshot.list("segments")?, traces: snapshot.list("device_traces")? })
            }
            None => Err(Problem::NotSnapshot("a dict of something else")),
        },
        // `torch.cuda.memory_snapshot()` and old versions give the list of segments alone.
        Value::List(list) => match heap.items(list) {
            &[first, ..] if has(first, ["blocks", "total_size"]).is_none() => {
                Err(Problem::NotSnapshot("a list of something else"))
            }
            segments => Ok(Parts { segments, traces: &[] }),
        },
        _ => Err(Problem::NotSnapshot(root.kind())),
    }
}
