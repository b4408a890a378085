//! An event that one thread records and another waits for, over and over.

use std::sync::Arc;
use std::time::Duration;

use crate::driver::ProcessLocal;
use crate::error::{Error, Result};
use crate::stream::{Device, Event, Stream};
use crate::wait::{Signal, Wait, block};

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
pub struct CpuGpuEvent(ProcessLocal<Half>);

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
pub struct CpuGpuRecorder(ProcessLocal<Half>);

#[derive(Debug)]
struct Half {
    device: Device,
    slot: Arc<Signal<Slot>>,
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
        let slot = Arc::<Signal<Slot>>::default();
        let half = || ProcessLocal::new(Half { device: device.clone(), slot: slot.clone() });
        (CpuGpuRecorder(half()), CpuGpuEvent(half()))
    }

    /// Blocks until the other half has recorded, orders `stream`'s later work after the record, and
    /// uses the record up. The thread does not wait for the GPU.
    ///
    /// The error is [`Abandoned`](Error::Abandoned) if the recorder was dropped and left no record,
    /// or [`Fault`](Error::Fault) if the device faults. No error uses a record up.
    pub fn wait(&mut self, stream: &Stream) -> Result<()> {
        block(self.follow(stream, Wait::FOREVER))
    }

    /// As [`wait`](Self::wait), for `timeout` at most.
    pub fn wait_timeout(&mut self, stream: &Stream, timeout: Duration) -> Result<()> {
        block(self.follow(stream, Wait::at_most(timeout)))
    }

    /// As [`wait`](Self::wait), as a future. If it is dropped before it ends, the record is not used up.
    pub async fn wait_async(&mut self, stream: &Stream) -> Result<()> {
        self.follow(stream, Wait::Awaited).await
    }

    /// Whether there is a record that has not been used up.
    pub fn is_recorded(&self) -> bool {
        self.0.get().is_ok_and(|half| half.slot.read(|slot| slot.record.is_some()))
    }

    async fn follow(&mut self, stream: &Stream, wait: Wait) -> Result<()> {
        let (Half { device, slot }, follower) = (&*self.0, stream.clone());
        let context = device.uncaptured("CpuGpuEvent::wait")?;
        stream.device().context().check_peer(device.id())?;
        let record = |slot: &mut Slot| slot.record.clone().map(Ok).or(slot.is_alone.then_some(Err(Error::Abandoned)));
        let record = slot.until(wait, "the event to be recorded", Some(context.reactor()), record).await??;
        wait.call(stream.device().context().reactor(), move || follower.wait_event(&record)).await?;
        slot.change(|slot| slot.record = None);
        Ok(())
    }
}

impl CpuGpuRecorder {
    /// Records the work queued on `stream` so far, and wakes the waiter.
    ///
    /// If the last record has not been used up, the error is
    /// [`AlreadyRecorded`](Error::AlreadyRecorded) and nothing changes. Once the waiting half has been
    /// dropped, recording does nothing.
    pub fn record(&mut self, stream: &Stream) -> Result<()> {
        self.0.device.uncaptured("CpuGpuRecorder::record")?.check_same(stream.device().id())?;
        match self.0.slot.read(|slot| (slot.is_alone, slot.record.is_some())) {
            (true, _) => Ok(()),
            (false, true) => Err(Error::AlreadyRecorded),
            (false, false) => stream.record_event().map(|record| self.0.slot.change(|slot| slot.record = Some(record))),
        }
    }
}

impl Drop for Half {
    fn drop(&mut self) {
        self.slot.change(|slot| slot.is_alone = true);
    }
}
