//! Makes a trace's requests of a device, one step at a time, and notes what they cost.

use std::collections::BTreeMap;

use anyhow::{Error, Result, anyhow};
use tidegate::Error::{OutOfMemory, TooLarge};
use tidegate::{Device, DeviceAddress, DriverCall, Simulation, SimulationOptions, Stream};

use super::history::{History, peak};
use super::marks::{Coverage, LiveBlock, Verifier};
use crate::trace::{Op, Origin, Step, Trace};
use crate::units::Bytes;

/// A simulated device has this many times the peak live bytes, so that its size does not act as a limit.
const HEADROOM: u64 = 4;
/// The allocator reserves twice a device's memory in addresses, and a process has 128 TiB of them.
const LARGEST: Bytes = Bytes(16 << 40);

/// A new simulated device of the usual size, or a larger one if the trace needs it.
pub fn simulated_device_for(trace: &Trace) -> tidegate::Result<Device> {
    let usual = Device::simulated()?;
    let wanted = Bytes(trace.peak_live.0.saturating_mul(HEADROOM)).min(LARGEST).get();
    if wanted <= usual.info().total_bytes {
        return Ok(usual);
    }
    let larger = Simulation::new(SimulationOptions::new().memory(wanted.next_power_of_two()))?;
    Ok(larger.devices()[0].clone())
}

#[derive(Debug, thiserror::Error)]
#[error("{at}: the trace does not fit: {cause}; at its peak the trace has {} live", peak_live.in_full())]
pub struct DoesNotFit {
    at: Origin,
    cause: tidegate::Error,
    peak_live: Bytes,
}

/// What a replay needed.
pub struct Outcome {
    pub peak_live: Bytes,
    pub peak_held: Bytes,
    pub pages_mapped: u64,
    pub pages_unmapped: u64,
    pub history: History,
    /// The blocks that made up the peak of the live bytes, lowest address first. None is empty.
    pub at_peak: Vec<Placed>,
}

/// A block, and where the allocator put it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Placed {
    pub index: u32,
    pub allocated: Origin,
    pub start: DeviceAddress,
    pub size: Bytes,
}

impl Placed {
    fn of(LiveBlock { index, allocated, buffer }: &LiveBlock) -> Self {
        Self { index: *index, allocated: *allocated, start: buffer.address(), size: Bytes::of(buffer.len()) }
    }

    pub fn end(&self) -> DeviceAddress {
        self.start.byte_add(self.size.get())
    }
}

pub struct Player<'a> {
    device: &'a Device,
    trace: &'a Trace,
    streams: Vec<Stream>,
    verifier: Option<Verifier>,
    /// Ordered, so that a fault in the blocks left at the end is always reported at the same one.
    live: BTreeMap<u32, LiveBlock>,
    played: usize,
    history: History,
    at_peak: Vec<Placed>,
}

impl<'a> Player<'a> {
    /// `device` must not have been used, or its figures would count earlier work. With a `coverage`,
    /// blocks are verified.
    pub fn new(device: &'a Device, trace: &'a Trace, coverage: Option<Coverage>) -> Result<Self> {
        let streams = (0..trace.stream_count).map(|_| device.stream()).collect::<Result<_, _>>()?;
        Ok(Self {
            device,
            trace,
            streams,
            verifier: coverage.map(Verifier::new),
            live: BTreeMap::new(),
            played: 0,
            history: History::new(trace),
            at_peak: Vec::new(),
        })
    }

    /// Plays the next step, and says whether there was one.
    pub fn advance(&mut self) -> Result<bool> {
        let Some(&step) = self.trace.steps.get(self.played) else { return Ok(false) };
        let played = match step.op {
            Op::Alloc => self.alloc(step),
            Op::Free => self.free(step),
        };
        played.map_err(|error| self.locate(error, step))?;
        if self.played == self.trace.peak_step {
            self.at_peak = self.live.values().filter(|block| !block.buffer.is_empty()).map(Placed::of).collect();
            self.at_peak.sort_unstable_by_key(|block| block.start);
        }
        self.played += 1;
        self.history.note(self.played, self.device);
        Ok(true)
    }

    /// Checks the blocks that the trace never freed, and waits for every check.
    pub fn finish(self) -> Result<Outcome> {
        if let Some(mut verifier) = self.verifier {
            self.live.values().try_for_each(|block| verifier.check(&self.streams[0], block, None))?;
            verifier.finish()?;
        }
        let calls = self.device.driver_calls();
        Ok(Outcome {
            peak_live: peak(&self.history.live),
            peak_held: peak(&self.history.held),
            pages_mapped: calls.of(DriverCall::MapPage),
            pages_unmapped: calls.of(DriverCall::UnmapPage),
            history: self.history,
            at_peak: self.at_peak,
        })
    }

    fn alloc(&mut self, step: Step) -> Result<()> {
        let stream = &self.streams[usize::from(step.stream)];
        let buffer = stream.alloc(self.trace.block(step.block).size.get())?;
        let mut block = LiveBlock { index: step.block, allocated: step.origin, buffer };
        if let Some(verifier) = &mut self.verifier {
            verifier.mark(stream, &mut block)?;
        }
        self.live.insert(step.block, block);
        Ok(())
    }

    fn free(&mut self, step: Step) -> Result<()> {
        let block = self.live.remove(&step.block).expect("a trace frees only live blocks");
        match &mut self.verifier {
            Some(verifier) => verifier.check(&self.streams[usize::from(step.stream)], &block, Some(step.origin)),
            None => Ok(()),
        }
    }

    /// Says which step the device's error came at.
    fn locate(&self, error: Error, Step { origin: at, .. }: Step) -> Error {
        match error.downcast() {
            Ok(cause @ (OutOfMemory { .. } | TooLarge { .. })) => {
                DoesNotFit { at, cause, peak_live: self.trace.peak_live }.into()
            }
            Ok(cause) => anyhow!("{at}: {cause}"),
            Err(located) => located,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::tests::parse;

    /// The first block is freed at line 4, and the second never is.
    const TRACE: &str = "op,id,size,stream\nalloc,0,4099,0\nalloc,1,4099,1\nfree,0,4099,0\n";

    /// Replays `TRACE` with verification, and flips one byte of a block while both are live.
    fn replay_with_damage(coverage: Coverage, block: usize, offset: usize) -> Result<()> {
        let (device, trace) = (Device::simulated()?, parse(TRACE));
        let mut player = Player::new(&device, &trace, Some(coverage))?;
        player.advance()?;
        player.advance()?;

        let stream = device.stream()?;
        let mut byte = player.live.values_mut().nth(block).unwrap().buffer.view_mut(offset..=offset)?;
        let flipped = !stream.download(&byte)?[0];
        stream.fill(&mut byte, flipped)?;

        while player.advance()? {}
        player.finish().map(drop)
    }

    #[test]
    fn a_damaged_block_fails_verification_at_its_free_or_at_the_end() {
        let blocks = [("line 4", "line 2"), ("the end of the trace", "line 3")];
        for (coverage, offsets) in [(Coverage::Whole, &[0, 2048, 4088, 4098][..]), (Coverage::Ends, &[0, 4088, 4098])] {
            for (block, (at, allocated)) in blocks.into_iter().enumerate() {
                for &offset in offsets {
                    let message = replay_with_damage(coverage, block, offset).unwrap_err().to_string();
                    let start = format!("{at}: verification failed: the block allocated at {allocated}");
                    assert!(message.starts_with(&start) && message.ends_with(&format!("byte {offset}")), "{message}");
                }
            }
        }
        assert!(replay_with_damage(Coverage::Ends, 0, 2048).is_ok(), "only whole coverage sees the middle");
    }
}
