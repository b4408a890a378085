//! What a replay reports, as text and as JSON.

use std::fmt;
use std::path::Path;

use serde_json::{Value, json};
use tidegate::Device;

use super::marks::Coverage;
use super::player::Outcome;
use crate::output::row;
use crate::trace::{Summary, Trace};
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

impl Report<'_> {
    /// Scripts rely on these keys, so none may change its name or its meaning.
    pub fn json(&self) -> Value {
        let mut report = json!({
            "device": self.device.id().to_string(),
            "simulated": self.device.id().is_simulated(),
            "allocations": self.trace.allocations,
            "peak_live_bytes": self.outcome.peak_live,
            "peak_held_bytes": self.outcome.peak_held,
        });
        if let Some(recording) = &self.trace.recording {
            report["trace_device"] = json!(recording.device);
            report["recorded_peak_held_bytes"] = json!(recording.peak_held);
            report["recorded_end"] = json!(Summary::of(&recording.end));
            report["groups"] = json!(recording.groups);
            report["warnings"] = self.trace.warnings().iter().map(ToString::to_string).collect();
        }
        report
    }

    /// Prints as `437 allocations on 1 stream of GPU 0, after 2 earlier blocks`, or with no history as
    /// `2 live blocks of GPU 0`.
    pub fn requests(&self) -> String {
        let trace = self.trace;
        let gpu = trace.recording.as_ref().map_or(String::new(), |recording| format!(" of GPU {}", recording.device));
        if !trace.has_history() {
            return count(trace.blocks.len(), "live block") + &gpu;
        }
        let text =
            format!("{} on {}{gpu}", count(trace.allocations, "allocation"), count(trace.stream_count, "stream"));
        match trace.blocks.len() - trace.allocations {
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
        if let Some(recording) = &self.trace.recording {
            row(f, "PyTorch held", self.footprint(recording.peak_held))?;
            let end = Summary::of(&recording.end);
            row(f, "  segments", end.segments())?;
            row(f, "  holes", end.holes())?;
            for group in &recording.groups {
                let (sleeps, most) = (count(group.sleeps, "sleep"), group.peak_sleeping_bytes);
                let now = if group.sleeping_bytes == Bytes(0) { "awake" } else { "asleep" };
                row(f, "  group", format_args!("{:?}: {sleeps} of up to {most}; {now} at the end", group.name))?;
            }
        }
        row(f, "pages", format_args!("{pages_mapped} mapped, {pages_unmapped} unmapped"))?;
        if let Some(coverage) = self.coverage {
            row(f, "verified", format_args!("{coverage} of {}", count(self.trace.blocks.len(), "block")))?;
        }
        Ok(())
    }
}
