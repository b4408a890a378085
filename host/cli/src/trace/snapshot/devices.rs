//! Picks which of a snapshot's GPUs to read.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result, bail};

use super::{entries, segments};
use crate::trace::pickle::{self, Heap, Record, Value};
use crate::units::Bytes;

/// How many devices a message names at most.
const LISTED: usize = 64;

/// What a snapshot has of one GPU.
#[derive(Default)]
struct Candidate<'a> {
    trace: &'a [Value],
    has_requests: bool,
    /// The sum of its segments, if it has any.
    held: Option<Bytes>,
}

/// The GPU that was asked for, or else the first with the most entries and then the most memory; and its entries.
///
/// None if the snapshot has nothing of any GPU.
pub fn choose<'a>(
    heap: &'a Heap,
    segments: &[Value],
    traces: &[Value],
    asked: Option<usize>,
) -> Result<Option<(usize, &'a [Value])>> {
    let gpus = survey(heap, segments, traces)?;
    // With no history, a trace's length tells only how many snapshots were taken.
    let has_history = gpus.values().any(|gpu| gpu.has_requests);
    let busiest = gpus.iter().min_by_key(|(_, gpu)| Reverse((has_history.then_some(gpu.trace.len()), gpu.held)));
    let Some(device) = busiest.map(|(&busiest, _)| asked.unwrap_or(busiest)) else { return Ok(None) };
    let Some(gpu) = gpus.get(&device) else {
        let choices = Vec::from_iter(gpus.keys().take(LISTED).map(usize::to_string)).join(" or ");
        bail!("the snapshot has no segments and no trace for device {device}; --trace-device can be {choices}");
    };
    Ok(Some((device, gpu.trace)))
}

/// The GPUs that have requests or segments.
fn survey<'a>(heap: &'a Heap, segments: &[Value], traces: &[Value]) -> Result<BTreeMap<usize, Candidate<'a>>> {
    let mut gpus = BTreeMap::<_, Candidate>::new();
    for (index, &segment) in segments.iter().enumerate() {
        let read = Record::new(heap, segment, "the segment").and_then(|it| Ok((segments::device_of(it)?, it)));
        let (device, segment) = read.with_context(|| format!("segment {index}"))?;
        // A bad size is refused only if its GPU is chosen.
        let size = segment.size("total_size").ok().flatten().unwrap_or_default();
        let held = gpus.entry(device).or_default().held.get_or_insert_default();
        *held = held.saturating_add(size);
    }

    // GPUs could share one long list, which must not be searched once for each.
    let mut searched = HashMap::new();
    for (device, &trace) in traces.iter().enumerate() {
        let trace = pickle::list(heap, trace, "a device's trace")?;
        let has_requests = *searched.entry(trace.as_ptr()).or_insert_with(|| entries::has_requests(heap, trace));
        if has_requests || gpus.contains_key(&device) {
            let gpu = gpus.entry(device).or_default();
            (gpu.trace, gpu.has_requests) = (trace, has_requests);
        }
    }
    Ok(gpus)
}
