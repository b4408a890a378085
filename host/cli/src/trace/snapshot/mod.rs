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
mod groups;
mod history;
mod segments;
#[cfg(test)]
mod tests;

use anyhow::{Result, anyhow, bail};

use super::pickle::{Heap, Pickle, Record, Value};
use super::types::Trace;

pub const HOW_TO_RECORD: &str = "call `torch.cuda.memory._record_memory_history()` before the work, \
    and `torch.cuda.memory._dump_snapshot(FILE)` after it, while recording is still on";

pub fn read(Pickle { heap, root }: Pickle, asked: Option<usize>) -> Result<Trace> {
    let (segments, traces) = open(&heap, root)?;
    let Some((device, trace)) = devices::choose(&heap, segments, traces, asked)? else {
        bail!("the snapshot has no segments and no trace of allocations; to record one, {HOW_TO_RECORD}");
    };
    let end = segments::read(&heap, segments, device)?;
    let entries = entries::read(&heap, trace)?;
    let groups = groups::read(&heap, trace, &entries);
    history::rebuild(device, entries, end, groups, heap)
}

/// The segments and the traces of all the GPUs, if `root` is a snapshot.
fn open(heap: &Heap, root: Value) -> Result<(&[Value], &[Value])> {
    let has = |value, keys: [&str; 2]| {
        Record::new(heap, value, "the snapshot").ok().filter(|record| keys.iter().any(|key| record.get(key).is_some()))
    };
    let holds =
        |what| anyhow!("the pickle holds {what}, not a PyTorch memory snapshot; to record one, {HOW_TO_RECORD}");
    match root {
        Value::Dict(_) => {
            let snapshot = has(root, ["segments", "device_traces"]).ok_or_else(|| holds("a dict of something else"))?;
            Ok((snapshot.list("segments")?, snapshot.list("device_traces")?))
        }
        // `torch.cuda.memory_snapshot()` and old versions give the list of segments alone.
        Value::List(list) => match heap.items(list) {
            &[first, ..] if has(first, ["blocks", "total_size"]).is_none() => Err(holds("a list of something else")),
            segments => Ok((segments, &[])),
        },
        _ => Err(holds(root.kind())),
    }
}
