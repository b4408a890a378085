//! The progress of one pass through a model's layers.

use std::sync::Arc;
use std::time::Duration;

use super::beacon::Beacon;
use crate::error::{Error, Result};
use crate::primitives::AtomicBool;
use crate::primitives::Ordering::SeqCst;
use crate::primitives::Padded;
use crate::signal::Signal;
use crate::stream::{Device, Stream};
use crate::wait::Deadline;

/// The waiting side of one pass. Any number of threads may wait for any layer, any number of times.
///
/// A wait is for that layer exactly, never for later ones. It fails with
/// [`Abandoned`](Error::Abandoned) if the recorder is dropped before recording the layer, and with
/// [`Fault`](Error::Fault) if the device faults. [`WaitMode`](crate::WaitMode) chooses how a thread waits.
///
/// ```
/// let device = tidegate::Device::simulated()?;
/// let (mut recorder, progress) = tidegate::ContextProgress::pair(&device, 32);
///
/// let compute = device.stream()?;
/// let launcher = std::thread::spawn(move || (0..32).try_for_each(|layer| recorder.record(layer, &compute)));
///
/// progress.wait(31)?;
/// assert!(progress.query(5)?);
/// # launcher.join().unwrap()?;
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ContextProgress(Arc<Shared>);

/// The recording side of a [`ContextProgress`].
///
/// ```
/// let device = tidegate::Device::simulated()?;
/// let (mut recorder, _progress) = tidegate::ContextProgress::pair(&device, 2);
/// assert!(recorder.record(1, &device.default_stream()).is_err());
/// recorder.record(0, &device.default_stream())?;
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Debug)]
pub struct ProgressRecorder {
    shared: Arc<Shared>,
    next: usize,
}

/// Waiters read it with no lock, so however many spin, the recorder never waits for one.
#[derive(Debug)]
struct Shared {
    device: Device,
    layers: usize,
    recorded: boxcar::Vec<Beacon>,
    is_abandoned: AtomicBool,
    signal: Padded<Signal>,
}

impl ContextProgress {
    /// The two sides of one pass of `layers` layers on `device`. Make a pair for each pass: events are
    /// pooled, so once warm it creates no driver object.
    pub fn pair(device: &Device, layers: usize) -> (ProgressRecorder, ContextProgress) {
        let shared = Arc::new(Shared {
            device: device.clone(),
            layers,
            recorded: boxcar::Vec::new(),
            is_abandoned: AtomicBool::new(false),
            signal: Padded::default(),
        });
        (ProgressRecorder { shared: shared.clone(), next: 0 }, ContextProgress(shared))
    }

    /// How many layers the pass has.
    pub fn layer_count(&self) -> usize {
        self.0.layers
    }

    /// Whether `layer` has been recorded and its GPU work has finished.
    pub fn query(&self, layer: usize) -> Result<bool> {
        self.0.check(layer)?;
        match self.0.record_of(layer) {
            Some(record) => record?.mark.poll(),
            None => self.0.device.context().driver().check_health().map(|()| false),
        }
    }

    /// Blocks until `layer` has been recorded and its GPU work has finished.
    pub fn wait(&self, layer: usize) -> Result<()> {
        self.wait_for_record(layer, Deadline::Never)?.wait(Deadline::Never)
    }

    /// As [`wait`](Self::wait), for `timeout` at most.
    pub fn wait_timeout(&self, layer: usize, timeout: Duration) -> Result<()> {
        let deadline = Deadline::after(timeout);
        self.wait_for_record(layer, deadline)?.wait(deadline)
    }

    /// Blocks until `layer` has been recorded, and orders `stream`'s later work after it. The thread
    /// does not wait for the GPU.
    pub fn wait_on(&self, layer: usize, stream: &Stream) -> Result<()> {
        self.order(layer, stream, Deadline::Never)
    }

    /// As [`wait_on`](Self::wait_on), for `timeout` at most.
    pub fn wait_on_timeout(&self, layer: usize, stream: &Stream, timeout: Duration) -> Result<()> {
        self.order(layer, stream, Deadline::after(timeout))
    }

    fn order(&self, layer: usize, stream: &Stream, deadline: Deadline) -> Result<()> {
        stream.device().context().check_peer(self.0.device.id())?;
        stream.queue().follow_mark(&self.wait_for_record(layer, deadline)?.mark)
    }

    fn wait_for_record(&self, layer: usize, deadline: Deadline) -> Result<&Beacon> {
        self.0.check(layer)?;
        let health = || self.0.device.context().driver().check_health();
        self.0.signal.0.watch(deadline, "the layer to be recorded", health, || self.0.record_of(layer))?
    }
}

impl ProgressRecorder {
    /// Marks `layer` as the work queued on `stream` so far. Layers are recorded in order, once each.
    pub fn record(&mut self, layer: usize, stream: &Stream) -> Result<()> {
        self.shared.check(layer)?;
        if layer != self.next {
            return Err(Error::LayerOutOfOrder { layer, expected: self.next });
        }
        self.shared.device.context().check_same(stream.device().id())?;
        self.shared.recorded.push(Beacon::light(stream.queue())?);
        self.shared.signal.0.notify();
        self.next += 1;
        Ok(())
    }
}

impl Drop for ProgressRecorder {
    fn drop(&mut self) {
        if self.shared.device.context().process().is_current() {
            self.shared.is_abandoned.store(true, SeqCst);
            self.shared.signal.0.notify();
        }
    }
}

impl Shared {
    fn check(&self, layer: usize) -> Result<()> {
        self.device.context().process().check()?;
        if layer < self.layers { Ok(()) } else { Err(Error::NoSuchLayer { layer, layers: self.layers }) }
    }

    /// `None` while the layer may still be recorded.
    fn record_of(&self, layer: usize) -> Option<Result<&Beacon>> {
        // Read first, since every record comes before it.
        let is_abandoned = self.is_abandoned.load(SeqCst);
        self.recorded.get(layer).map(Ok).or(is_abandoned.then_some(Err(Error::Abandoned)))
    }
}
