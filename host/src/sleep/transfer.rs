//! Moving a group's contents off the device and back, and its pages with them.
//!
//! The memory goes in steps, lowest address first. The host unmaps or maps one step's pages while the GPU copies another's,
//! so that the link stays busy.

use std::time::Duration;

use super::saved::Saved;
use crate::allocator::{Allocation, Allocators, Frozen, MemorySpace};
use crate::buffer::{Buffer, OnDevice, Span};
use crate::driver::Extent;
use crate::error::Result;
use crate::id::DeviceAddress;
use crate::primitives::sleep;
use crate::size::MIB;
use crate::stream::{Event, Stream};
use crate::wait::Deadline;

/// Long enough that the gap between two copies is lost in them.
const STEP: usize = 64 * MIB;

/// How long a wait rests after the driver has failed to answer.
const REST: Duration = Duration::from_millis(1);

/// It leaves no unfinished work when it is dropped.
pub struct Transfer<'a> {
    /// The group's own, which nothing else can stall.
    pub stream: &'a Stream,
    pub memory: Frozen<'a>,
    pub saved: &'a mut Saved,
}

/// When the event has been reached, everything below the address has been copied.
pub type Progress = Vec<(DeviceAddress, Event)>;

impl Transfer<'_> {
    /// Queues copies of all the contents to pinned memory.
    pub fn save(&mut self, deadline: Deadline) -> Result<Progress> {
        let (stream, runs) = (self.stream, self.memory.runs());
        self.saved.prepare(stream.device(), &runs, deadline)?;
        let (mut progress, mut unmarked) = (Progress::new(), 0);
        for step in steps(&runs) {
            self.saved.for_each_part(step, |part, chunk, range| {
                as_buffer(stream, part, |part| stream.copy(part, &mut chunk.view_mut(range)?))
            })?;
            unmarked += step.bytes;
            if unmarked >= STEP {
                progress.push((step.end(), stream.record_event()?));
                unmarked = 0;
            }
        }
        Ok(progress)
    }

    /// Unmaps every page, each as soon as its contents have been saved.
    ///
    /// # Safety
    /// The group must be left asleep.
    pub unsafe fn unmap(&self, progress: Progress) -> Result<()> {
        let mut pages = self.memory.pages.iter().copied().peekable();
        // SAFETY: each page goes after the wait for its copies, and the caller vouches that no work follows.
        let unmap = |page| unsafe { self.memory.unmap(page) };
        for (copied, event) in progress {
            outlast(|| event.synchronize())?;
            std::iter::from_fn(|| pages.next_if(|page| page.end() <= copied)).try_for_each(unmap)?;
        }
        self.finish().and_then(|()| pages.try_for_each(unmap))
    }

    /// Maps every page, and gives it the saved contents or else zeros. If that fails, no page stays mapped.
    ///
    /// # Safety
    /// The group must be asleep, and be left so unless this succeeds.
    pub unsafe fn restore(&mut self, deadline: Deadline) -> Result<()> {
        let allocators = self.stream.device().allocators()?;
        let bytes = self.memory.pages.iter().map(|page| page.bytes).sum();
        if bytes == 0 {
            self.memory.count_as_asleep(false);
            return Ok(());
        }
        // SAFETY: the contract is the same.
        allocators.wait_for_room(bytes, deadline, || unsafe { self.try_restore(allocators, bytes) })?;
        self.finish()?;
        if !self.saved.has_contents() {
            // The zeros went to whole runs, so a simulation does not know that the buffers have been written.
            self.memory.buffers.iter().for_each(|&it| allocators.context().driver().lend_for_writing(it));
        }
        Ok(())
    }

    /// One attempt, for pages of `bytes` in all. It maps them all and queues their contents, or else leaves none mapped.
    ///
    /// # Safety
    /// As for `restore`.
    unsafe fn try_restore(&mut self, allocators: &Allocators, bytes: usize) -> Result<Option<()>> {
        // SAFETY: the group is asleep. This takes any page that a failure of the driver's has left.
        unsafe { self.unmap(Progress::new()) }?;
        if !allocators.make_room(bytes)? {
            return Ok(None);
        }
        let is_queued = self.queue_restore(allocators);
        if matches!(is_queued, Ok(true)) {
            self.memory.count_as_asleep(false);
            return Ok(Some(()));
        }
        // SAFETY: it stays asleep, unless a later attempt maps every page again.
        let unmapped = unsafe { self.unmap(Progress::new()) };
        is_queued.and(unmapped).map(|()| None)
    }

    /// Returns false if another request has taken the room.
    fn queue_restore(&mut self, allocators: &Allocators) -> Result<bool> {
        let (stream, mut pages) = (self.stream, self.memory.pages.iter().copied().peekable());
        for step in steps(&self.memory.runs()) {
            while let Some(page) = pages.next_if(|page| page.start < step.end()) {
                if !self.memory.map(allocators, page)? {
                    return Ok(false);
                }
            }
            if self.saved.has_contents() {
                self.saved.for_each_part(step, |part, chunk, range| {
                    as_buffer(stream, part, |part| stream.copy(&chunk.view(range)?, part))
                })
            } else {
                as_buffer(stream, step, |step| stream.fill(step, 0))
            }?;
        }
        Ok(true)
    }

    fn finish(&self) -> Result<()> {
        outlast(|| self.stream.synchronize())
    }
}

impl Drop for Transfer<'_> {
    fn drop(&mut self) {
        _ = self.finish();
    }
}

/// `runs`, with each cut into lengths of at most a step.
fn steps(runs: &[Extent]) -> impl Iterator<Item = Extent> {
    runs.iter().flat_map(|run| {
        (0..run.bytes).step_by(STEP).map(|at| Extent { start: run.start.byte_add(at), bytes: STEP.min(run.bytes - at) })
    })
}

/// Lets `work` queue something on `stream` that uses `memory`, which is mapped and may span several buffers.
fn as_buffer(stream: &Stream, memory: Extent, work: impl FnOnce(&mut Buffer<u8>) -> Result<()>) -> Result<()> {
    let span = Span::on(stream, Allocation::idle(memory.start, drop), memory.bytes).foreign();
    let driver = stream.device().context().driver();
    driver.treat_as_one_buffer(memory, true);
    let outcome = work(&mut Buffer::new(span, OnDevice(())));
    driver.treat_as_one_buffer(memory, false);
    outcome
}

/// Repeats a `wait` until the work has finished or is lost. Until then the memory can be neither unmapped nor used, and a
/// query that fails proves nothing.
fn outlast(wait: impl Fn() -> Result<()>) -> Result<()> {
    loop {
        match wait() {
            Err(error) if !error.is_fatal() => sleep(REST),
            outcome => return outcome,
        }
    }
}
