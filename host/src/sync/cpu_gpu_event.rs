//! An event that one thread records and another waits for, over and over.

use std::sync::Arc;
use std::time::Duration;

use crate::capturing;
use crate::error::{Error, Result};
use crate::stream::{Device, Event, Stream};
use crate::wait::{Deadline, Signal};

/// The waiting half of an event between two threads.
///
/// ```
/// let device = tidegate::Device::simulated()?;
/// let (mut recorder, mut event) = tidegate::CpuGpuEvent::pair(&device);
///
/// let producer = device.stream()?;
/// let thread = std::thread::spawn(move || recorder.record(&producer));
///
/// let consumer = device.stream()?;
/// event.wait(&consumer)?; // later work on `consumer` follows the producer's
/// # thread.join().unwrap()?;
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Debug)]
pub struct CpuGpuEvent(Arc<Shared>);

/// The recording half of a [`CpuGpuEvent`].
///
/// ```
/// let device = tidegate::Device::simulated()?;
/// let (mut recorder, _event) = tidegate::CpuGpuEvent::pair(&device);
/// recorder.record(&device.default_stream())?;
/// assert!(matches!(recorder.record(&device.default_stream()), Err(tidegate::Error::AlreadyRecorded)));
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Debug)]
pub struct CpuGpuRecorder(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    device: Device,
    slot: Signal<Slot>,
}

/// Only the recorder fills the slot and only the waiter empties it, and each needs `&mut` to do so.
/// So either half can look, call the driver with no lock held, and find the slot as it left it.
#[derive(Debug, Default)]
struct Slot {
    record: Option<Event>,
    /// Whether either half has been dropped.
    is_alone: bool,
}

impl CpuGpuEvent {
    /// The two halves of an event that is recorded on streams of `device`.
    pub fn pair(device: &Device) -> (CpuGpuRecorder, CpuGpuEvent) {
        let shared = Arc::new(Shared { device: device.clone(), slot: Signal::default() });
        (CpuGpuRecorder(shared.clone()), CpuGpuEvent(shared))
    }

    /// Blocks until the other half has recorded, orders `stream`'s later work after the record, and
    /// uses the record up. The thread does not wait for the GPU.
    ///
    /// The error is [`Abandoned`](Error::Abandoned) if the recorder was dropped and left no record,
    /// or [`Fault`](Error::Fault) if the device faults. No error uses a record up.
    pub fn wait(&mut self, stream: &Stream) -> Result<()> {
        self.wait_until(stream, Deadline::Never)
    }

    /// As [`wait`](Self::wait), for `timeout` at most.
    pub fn wait_timeout(&mut self, stream: &Stream, timeout: Duration) -> Result<()> {
        self.wait_until(stream, Deadline::after(timeout))
    }

    /// As [`wait`](Self::wait), as a future. If it is dropped before it ends, the record is not used up.
    pub async fn wait_async(&mut self, stream: &Stream) -> Result<()> {
        let slot = self.check(stream)?;
        let (record, follower) =
            (slot.taken(self.0.device.context().events().fault(), Slot::look).await??, stream.clone());
        stream.device().context().in_background(async move { follower.wait_event(&record) }).await?;
        slot.change(|slot| slot.record = None);
        Ok(())
    }

    /// Whether there is a record that has not been used up.
    pub fn is_recorded(&self) -> bool {
        self.0.slot().is_ok_and(|slot| slot.read(|slot| slot.record.is_some()))
    }

    fn wait_until(&mut self, stream: &Stream, deadline: Deadline) -> Result<()> {
        let (slot, health) = (self.check(stream)?, || self.0.device.context().driver().check_health());
        stream.wait_event(&slot.wait(deadline, "the event to be recorded", health, Slot::look)??)?;
        slot.change(|slot| slot.record = None);
        Ok(())
    }

    fn check(&self, stream: &Stream) -> Result<&Signal<Slot>> {
        capturing::refuse("CpuGpuEvent::wait")?;
        stream.device().context().check_peer(self.0.device.id())?;
        self.0.slot()
    }
}

impl Slot {
    /// None while a record may still come.
    fn look(&mut self) -> Option<Result<Event>> {
        self.record.clone().map(Ok).or(self.is_alone.then_some(Err(Error::Abandoned)))
    }
}

impl CpuGpuRecorder {
    /// Records the work queued on `stream` so far, and wakes the waiter.
    ///
    /// If the last record has not been used up, the error is
    /// [`AlreadyRecorded`](Error::AlreadyRecorded) and nothing changes. Once the waiting half has been
    /// dropped, recording does nothing.
    pub fn record(&mut self, stream: &Stream) -> Result<()> {
        capturing::refuse("CpuGpuRecorder::record")?;
        self.0.device.context().check_same(stream.device().id())?;
        match self.0.slot()?.read(|slot| (slot.is_alone, slot.record.is_some())) {
            (true, _) => Ok(()),
            (false, true) => Err(Error::AlreadyRecorded),
            (false, false) => stream.record_event().map(|record| self.0.slot.change(|slot| slot.record = Some(record))),
        }
    }
}

impl Shared {
    /// The slot, except in a forked child, where its lock may be held for good.
    fn slot(&self) -> Result<&Signal<Slot>> {
        self.device.context().process().check().map(|()| &self.slot)
    }

    fn leave(&self) {
        _ = self.slot().map(|slot| slot.change(|slot| slot.is_alone = true));
    }
}

impl Drop for CpuGpuEvent {
    fn drop(&mut self) {
        self.0.leave();
    }
}

impl Drop for CpuGpuRecorder {
    fn drop(&mut self) {
        self.0.leave();
    }
}
