//! What a replay reports, as text and as JSON.

use std::fmt;
use std::path::Path;

use serde::Serialize;
use tidegate::Device;

use super::marks::Coverage;
use super::player::Outcome;
use super::segments::Summary;
use crate::output::row;
use crate::trace::{Trace, Warning};
use crate::units::{Bytes, count};

/// What the figures mean for a snapshot that has only its final state.
pub const NO_HISTORY: &str =
    "no allocations were recorded, so the live blocks are placed afresh; a real run may hold more";

pub struct Report<'a> {
    pub file: &'a Path,
    pub trace: &'a Trace,
    pub device: &'a Device,
    pub limit: Option<Bytes>,
    /// How much of each block was verified, if any was.
    pub coverage: Option<Coverage>,
    pub outcome: Outcome,
}

/// Scripts rely on these keys, so none may change its name or its meaning.
#[derive(Serialize)]
pub struct Json {
    device: String,
    simulated: bool,
    allocations: usize,
    peak_live_bytes: Bytes,
    peak_held_bytes: Bytes,
    #[serde(flatten)]
    snapshot: Option<SnapshotJson>,
}

/// The keys that only a snapshot has.
#[derive(Serialize)]
struct SnapshotJson {
    trace_device: usize,
    recorded_peak_held_bytes: Bytes,
    recorded_end: Summary,
    warnings: Vec<String>,
}

impl Report<'_> {
    pub fn json(&self) -> Json {
        Json {
            device: self.device.id().to_string(),
            simulated: self.device.id().is_simulated(),
            allocations: self.trace.allocations(),
            peak_live_bytes: self.outcome.peak_live,
            peak_held_bytes: self.outcome.peak_held,
            snapshot: self.trace.recording().map(|recording| SnapshotJson {
                trace_device: recording.device.0,
                recorded_peak_held_bytes: recording.peak_held,
                recorded_end: Summary::of(&recording.end),
                warnings: self.trace.warnings().iter().map(Warning::to_string).collect(),
            }),
        }
    }

    /// Prints as `437 allocations on 1 stream of GPU 0, after 2 earlier blocks`, or with no history as
    /// `2 live blocks of GPU 0`.
    pub fn requests(&self) -> String {
        let trace = self.trace;
        let gpu = trace.recording().map_or(String::new(), |recording| format!(" of GPU {}", recording.device.0));
        if !trace.has_history() {
            return count(trace.blocks().len(), "live block") + &gpu;
        }
        let text =
            format!("{} on {}{gpu}", count(trace.allocations(), "allocation"), count(trace.stream_count(), "stream"));
        match trace.blocks().len() - trace.allocations() {
            0 => text,
            earlier => format!("{text}, after {}", count(earlier, "earlier block")),
        }
    }

    fn footprint(&self, held: Bytes) -> String {
        match held.over(self.outcome.peak_live) {
            Some(ratio) => format!("{}, {ratio:.3} times peak live", held.in_full()),
            None => held.in_full(),
        }
    }
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Outcome { peak_live, peak_held, pages_mapped, pages_unmapped, .. } = self.outcome;
        row(f, "device", self.device)?;
        row(f, "trace", self.file.display())?;
        row(f, "requests", self.requests())?;
        if !self.trace.has_history() {
            row(f, "history", NO_HISTORY)?;
        }
        if let Some(limit) = self.limit {
            row(f, "limit", limit.in_full())?;
        }
        row(f, "peak live", peak_live.in_full())?;
        row(f, "peak held", self.footprint(peak_held))?;
        if let Some(recording) = self.trace.recording() {
            row(f, "PyTorch held", self.footprint(recording.peak_held))?;
            let end = Summary::of(&recording.end);
            row(f, "  segments", end.segments())?;
            row(f, "  holes", end.holes())?;
        }
        row(f, "pages", format_args!("{pages_mapped} mapped, {pages_unmapped} unmapped"))?;
        if let Some(coverage) = self.coverage {
            row(f, "verified", format_args!("{coverage} of {}", count(self.trace.blocks().len(), "block")))?;
        }
        Ok(())
    }
}
