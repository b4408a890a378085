//! Makes a trace's requests of a device, one step at a time, and notes what they cost.

use std::collections::BTreeMap;

use tidegate::{Device, DeviceAddress, DriverCall, Stream};

use super::error::{Error, Moment, Result};
use super::history::{History, peak};
use super::marks::{Coverage, LiveBlock, Verifier};
use crate::trace::{Op, Origin, Step, Trace, TraceBlockIndex};
use crate::units::Bytes;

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
    pub index: TraceBlockIndex,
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
    live: BTreeMap<TraceBlockIndex, LiveBlock>,
    played: usize,
    history: History,
    at_peak: Vec<Placed>,
}

impl<'a> Player<'a> {
    /// `device` must not have been used, or its figures would count earlier work. With a `coverage`,
    /// blocks are verified.
    pub fn new(device: &'a Device, trace: &'a Trace, coverage: Option<Coverage>) -> Result<Self> {
        let streams = (0..trace.stream_count()).map(|_| device.stream()).collect::<Result<_, _>>()?;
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
        let Some(&step) = self.trace.steps().get(self.played) else { return Ok(false) };
        let played = match step.op {
            Op::Alloc => self.alloc(step),
            Op::Free => self.free(step),
        };
        played.map_err(|error| self.locate(error, step))?;
        if self.played == self.trace.peak_live().step.get() {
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
            self.live.values().try_for_each(|block| verifier.check(&self.streams[0], block, Moment::End))?;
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
        let stream = &self.streams[step.stream.get()];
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
            Some(verifier) => verifier.check(&self.streams[step.stream.get()], &block, Moment::Free(step.origin)),
            None => Ok(()),
        }
    }

    /// Says which step the device's error came at.
    fn locate(&self, error: Error, Step { origin: at, .. }: Step) -> Error {
        match error {
            Error::Device(cause @ (tidegate::Error::OutOfMemory { .. } | tidegate::Error::TooLarge { .. })) => {
                Error::DoesNotFit { at, cause, peak_live: self.trace.peak_live().bytes }
            }
            Error::Device(cause) => Error::Step { at, cause },
            located => located,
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
    fn a_damaged_block_fails_verification_at_its_free() {
        for coverage in [Coverage::Whole, Coverage::Ends] {
            for offset in [0, 4088, 4098] {
                let message = replay_with_damage(coverage, 0, offset).unwrap_err().to_string();
                assert!(message.starts_with("line 4: verification failed: the block allocated at line 2"), "{message}");
                assert!(message.ends_with(&format!("byte {offset}")), "{message}");
            }
        }
    }

    #[test]
    fn a_damaged_block_that_is_never_freed_fails_verification_at_the_end() {
        let error = replay_with_damage(Coverage::Ends, 1, 0).unwrap_err();
        assert!(matches!(error, Error::Overwritten { at: Moment::End, allocated: Origin::Line(3), .. }), "{error}");
    }

    #[test]
    fn only_whole_coverage_sees_the_middle_of_a_block() {
        assert!(matches!(replay_with_damage(Coverage::Whole, 0, 2048), Err(Error::Overwritten { offset: 2048, .. })));
        assert!(replay_with_damage(Coverage::Ends, 0, 2048).is_ok());
    }
}
