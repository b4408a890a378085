//! Memory over time, in a bounded number of slices. Each slice keeps its peak, so none is lost.

use tidegate::Device;

use crate::trace::{Recording, Trace};
use crate::units::Bytes;

/// About one for each pixel of a chart.
const MOST_SLICES: usize = 880;

/// The peaks of the allocator's figures within each slice of a trace's steps.
pub struct History {
    steps: usize,
    pub live: Vec<Bytes>,
    pub held: Vec<Bytes>,
}

impl History {
    pub fn new(trace: &Trace) -> Self {
        Self { steps: trace.steps.len(), live: Vec::new(), held: Vec::new() }
    }

    /// To be called after each step. The allocator keeps the peaks, so only a slice's end costs anything.
    pub fn note(&mut self, played: usize, device: &Device) {
        if played == self.end_of(self.live.len()) {
            let stats = device.memory_stats();
            self.live.push(Bytes::of(stats.peak_live_bytes));
            self.held.push(Bytes::of(stats.peak_held_bytes));
            device.reset_peaks();
        }
    }

    /// How many steps have been played when `slice` ends.
    pub fn end_of(&self, slice: usize) -> usize {
        (slice + 1) * self.steps / self.slices()
    }

    /// The peaks of what PyTorch held, in the same slices.
    pub fn recorded(&self, recording: &Recording) -> Vec<Bytes> {
        let (mut changes, mut held) = (recording.held.iter().peekable(), Bytes(0));
        let peak_of = |slice| {
            let (end, mut peak) = (self.end_of(slice), held);
            // The last slice also takes what changed after the last step.
            while let Some(change) = changes.next_if(|change| change.before < end || end == self.steps) {
                held = change.bytes;
                peak = peak.max(held);
            }
            peak
        };
        (0..self.slices()).map(peak_of).collect()
    }

    fn slices(&self) -> usize {
        self.steps.min(MOST_SLICES)
    }
}

pub fn peak(slices: &[Bytes]) -> Bytes {
    slices.iter().copied().max().unwrap_or_default()
}
