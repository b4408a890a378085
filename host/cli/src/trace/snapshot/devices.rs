//! Picks which of a snapshot's GPUs to read.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use super::record::{self, Record};
use super::{Parts, entries, segments};
use crate::trace::error::{Problem, Result};
use crate::trace::origin::Place;
use crate::trace::pickle::{Heap, Value};
use crate::trace::types::TraceDevice;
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
pub fn choose<'a>(heap: &'a Heap, parts: Parts<'a>, asked: Option<TraceDevice>) -> Result<(TraceDevice, &'a [Value])> {
    let gpus = survey(heap, parts)?;
    // With no history, a trace's length tells only how many snapshots were taken.
    let has_history = gpus.values().any(|gpu| gpu.has_requests);
    let busiest = gpus.iter().min_by_key(|(_, gpu)| Reverse((has_history.then_some(gpu.trace.len()), gpu.held)));
    let (&busiest, _) = busiest.ok_or(Problem::EmptySnapshot)?;

    let device = asked.unwrap_or(busiest);
    let gpu = gpus.get(&device).ok_or_else(|| {
        let devices: Vec<_> = gpus.keys().take(LISTED).map(|device| device.0.to_string()).collect();
        Problem::NoSuchDevice { asked: device, choices: devices.join(" or ") }
    })?;
    Ok((device, gpu.trace))
}

/// The GPUs that have requests or segments.
fn survey<'a>(heap: &'a Heap, parts: Parts<'a>) -> Result<BTreeMap<TraceDevice, Candidate<'a>>> {
    let mut gpus = BTreeMap::<_, Candidate>::new();
    for (index, &segment) in parts.segments.iter().enumerate() {
        let read = Record::new(heap, segment, "the segment").and_then(|it| Ok((segments::device_of(it)?, it)));
        let (device, segment) = read.map_err(|problem| problem.at(Place::Segment(index)))?;
        // A bad size is refused only if its GPU is chosen.
        let size = segment.size("total_size").ok().flatten().unwrap_or_default();
        let held = gpus.entry(device).or_default().held.get_or_insert_default();
        *held = held.saturating_add(size);
    }

    // GPUs could share one long list, which must not be searched once for each.
    let mut searched = HashMap::new();
    for (device, &trace) in (0..).map(TraceDevice).zip(parts.traces) {
        let trace = record::list(heap, trace, "a device's trace")?;
        let has_requests = *searched.entry(trace.as_ptr()).or_insert_with(|| entries::has_requests(heap, trace));
        if has_requests || gpus.contains_key(&device) {
            let gpu = gpus.entry(device).or_default();
            (gpu.trace, gpu.has_requests) = (trace, has_requests);
        }
    }
    Ok(gpus)
}
