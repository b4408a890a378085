//! The progress of one pass through a model's layers.

use std::any::Any;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::beacon::Beacon;
use super::remote::{Listener, Promise};
use crate::capturing;
use crate::error::{Error, Result};
use crate::graph::{CapturedGraph, capture_layer};
use crate::primitives::Ordering::SeqCst;
use crate::primitives::{AtomicBool, Mutex, Padded};
use crate::stream::{Device, Stream};
use crate::timeline::Queue;
use crate::wait::{Deadline, Signal};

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
    listeners: Vec<Box<dyn Listener>>,
}

#[derive(Debug)]
enum Record {
    Here(Beacon),
    /// In another process.
    Elsewhere(Promise),
}

impl Record {
    fn poll(&self) -> Result<bool> {
        match self {
            Self::Here(beacon) => Ok(beacon.mark.poll()?.then(|| note_reached(beacon)).is_some()),
            Self::Elsewhere(promise) => promise.poll(),
        }
    }

    fn wait(&self, deadline: Deadline) -> Result<()> {
        match self {
            Self::Here(beacon) => beacon.wait(deadline).map(|()| note_reached(beacon)),
            Self::Elsewhere(promise) => promise.wait(deadline),
        }
    }

    fn tell(&self, listener: &mut dyn Listener, queue: Option<&Queue>) {
        if let Self::Here(beacon) = self {
            listener.note_layer(&beacon.mark, queue);
        }
    }
}

/// A layer that this process has seen finish inside a graph has finished for the others too, even if this one now ends.
fn note_reached(Beacon { mark, .. }: &Beacon) {
    if mark.is_partial() {
        let (_, part) = mark.rank();
        mark.point().note_part_reached(part);
    }
}

/// Waiters read it with no lock, so however many spin, the recorder never waits for one.
#[derive(Debug)]
struct Shared {
    device: Device,
    layers: usize,
    recorded: boxcar::Vec<Record>,
    /// What keeps the records of another process coming.
    source: OnceLock<Arc<dyn Any + Send + Sync>>,
    /// Why they stopped, unless their recorder was dropped.
    failure: OnceLock<Error>,
    is_abandoned: AtomicBool,
    /// It wakes the threads that wait for a record.
    signal: Padded<Signal>,
    /// Futures come in thousands, so those of each layer have a signal of their own.
    awaited: Mutex<BTreeMap<usize, Arc<Signal>>>,
}

impl ContextProgress {
    /// The two sides of one pass of `layers` layers on `device`. Make a pair for each pass: events are
    /// pooled, so once warm it creates no driver object.
    pub fn pair(device: &Device, layers: usize) -> (ProgressRecorder, ContextProgress) {
        let shared = Arc::new(Shared {
            device: device.clone(),
            layers,
            recorded: boxcar::Vec::new(),
            source: OnceLock::new(),
            failure: OnceLock::new(),
            is_abandoned: AtomicBool::new(false),
            signal: Padded::default(),
            awaited: Mutex::default(),
        });
        (ProgressRecorder { shared: shared.clone(), next: 0, listeners: Vec::new() }, ContextProgress(shared))
    }

    /// How many layers the pass has.
    pub fn layer_count(&self) -> usize {
        self.0.layers
    }

    /// Whether `layer` has been recorded and its GPU work has finished.
    pub fn query(&self, layer: usize) -> Result<bool> {
        capturing::refuse("ContextProgress::query")?;
        self.0.check(layer)?;
        match self.0.record_of(layer) {
            Some(record) => record?.poll(),
            None => self.0.device.context().driver().check_health().map(|()| false),
        }
    }

    /// Blocks until `layer` has been recorded and its GPU work has finished.
    pub fn wait(&self, layer: usize) -> Result<()> {
        capturing::refuse("ContextProgress::wait")?;
        self.wait_for_record(layer, Deadline::Never)?.wait(Deadline::Never)
    }

    /// As [`wait`](Self::wait), for `timeout` at most.
    pub fn wait_timeout(&self, layer: usize, timeout: Duration) -> Result<()> {
        capturing::refuse("ContextProgress::wait_timeout")?;
        let deadline = Deadline::after(timeout);
        self.wait_for_record(layer, deadline)?.wait(deadline)
    }

    /// As [`wait`](Self::wait), as a future.
    pub async fn wait_async(&self, layer: usize) -> Result<()> {
        match self.recorded(layer).await? {
            Record::Here(beacon) => beacon.reached().await.map(|()| note_reached(beacon)),
            Record::Elsewhere(promise) => promise.kept(self.0.device.context()).await,
        }
    }

    /// As [`wait_on`](Self::wait_on), as a future.
    pub async fn wait_on_async(&self, layer: usize, stream: &Stream) -> Result<()> {
        stream.device().context().check_peer(self.0.device.id())?;
        stream.uncaptured("ContextProgress::wait_on")?;
        let (mark, follower) = match self.recorded(layer).await? {
            Record::Here(beacon) => (beacon.mark.clone(), stream.clone()),
            Record::Elsewhere(promise) => return promise.kept(self.0.device.context()).await,
        };
        stream.device().context().in_background(async move { follower.queue().follow_mark(&mark) }).await
    }

    /// Blocks until `layer` has been recorded, and orders `stream`'s later work after it. The thread
    /// does not wait for the GPU, unless the pass is another process's.
    pub fn wait_on(&self, layer: usize, stream: &Stream) -> Result<()> {
        self.order(layer, stream, Deadline::Never)
    }

    /// As [`wait_on`](Self::wait_on), for `timeout` at most.
    pub fn wait_on_timeout(&self, layer: usize, stream: &Stream, timeout: Duration) -> Result<()> {
        self.order(layer, stream, Deadline::after(timeout))
    }

    fn order(&self, layer: usize, stream: &Stream, deadline: Deadline) -> Result<()> {
        stream.device().context().check_peer(self.0.device.id())?;
        let queue = stream.uncaptured("ContextProgress::wait_on")?;
        match self.wait_for_record(layer, deadline)? {
            Record::Here(beacon) => queue.follow_mark(&beacon.mark),
            Record::Elsewhere(promise) => promise.wait(deadline),
        }
    }

    async fn recorded(&self, layer: usize) -> Result<&Record> {
        self.0.check(layer)?;
        if let Some(record) = self.0.record_of(layer) {
            return record;
        }
        let signal = self.0.awaited.lock().entry(layer).or_default().clone();
        signal.taken(self.0.device.context().events().fault(), |()| self.0.record_of(layer)).await?
    }

    fn wait_for_record(&self, layer: usize, deadline: Deadline) -> Result<&Record> {
        self.0.check(layer)?;
        let health = || self.0.device.context().driver().check_health();
        self.0.signal.0.watch(deadline, "the layer to be recorded", health, || self.0.record_of(layer))?
    }
}

impl ProgressRecorder {
    /// Marks `layer` as the work queued on `stream` so far. Layers are recorded in order, once each.
    ///
    /// Inside [`Stream::capture`] this marks the layer in the graph, and leaves the recorder as it was.
    /// [`Stream::replay_pass`] then records it.
    #[track_caller]
    pub fn record(&mut self, layer: usize, stream: &Stream) -> Result<()> {
        if capturing::is_on() {
            self.shared.check(layer)?;
            self.shared.device.context().check_same(stream.device().id())?;
            return capture_layer(stream, layer);
        }
        self.check_next(layer..layer.saturating_add(1), stream)?;
        Beacon::light(stream.queue()).map(|beacon| self.publish([Record::Here(beacon)], Some(stream.queue())))
    }

    fn check_next(&self, layers: Range<usize>, stream: &Stream) -> Result<()> {
        self.shared.check(layers.start.max(layers.end - 1))?;
        if layers.start != self.next {
            return Err(Error::LayerOutOfOrder { layer: layers.start, expected: self.next });
        }
        self.shared.device.context().check_same(stream.device().id())
    }

    fn publish(&mut self, layers: impl IntoIterator<Item = Record>, queue: Option<&Queue>) {
        for record in layers {
            // The other processes first: a thread here that has seen the layer finish may end this one.
            self.listeners.iter_mut().for_each(|listener| record.tell(&mut **listener, queue));
            self.next = self.shared.recorded.push(record) + 1;
        }
        self.shared.wake_below(self.next);
    }
}

/// What a link needs.
#[cfg_attr(not(target_os = "linux"), expect(dead_code, reason = "only Linux has links"))]
impl ProgressRecorder {
    pub(crate) fn shape(&self) -> (&Device, usize) {
        (&self.shared.device, self.shared.layers)
    }

    /// It is told of the layers so far too.
    pub(crate) fn add_listener(&mut self, mut listener: Box<dyn Listener>) {
        self.shared.recorded.iter().for_each(|(_, record)| record.tell(&mut *listener, None));
        self.listeners.push(listener);
    }

    /// Makes this the pass of another process, whose records come for as long as `source` lives.
    pub(crate) fn mirror(&self, source: Arc<dyn Any + Send + Sync>) {
        _ = self.shared.source.set(source);
    }

    pub(crate) fn record_promise(&mut self, promise: Promise) -> Result<()> {
        self.shared.check(self.next).map(|()| self.publish([Record::Elsewhere(promise)], None))
    }

    pub(crate) fn fail(self, failure: Error) {
        _ = self.shared.failure.set(failure);
    }
}

impl Stream {
    /// As [`replay`](Self::replay), and records in `recorder` the layers that were recorded in the graph. They must be
    /// the ones that its pass is due next.
    ///
    /// ```
    /// # use tidegate::{ContextProgress, Device, Error};
    /// let stream = Device::simulated()?.stream()?;
    /// let mut cache = stream.alloc::<f32>(4 * 100)?.into_chunks(100)?;
    /// let (mut recorder, progress) = ContextProgress::pair(stream.device(), 4);
    /// let (graph, ()) = stream.capture(|stream| {
    ///     cache.iter_mut().enumerate().try_for_each(|(layer, part)| {
    ///         stream.fill(part, layer as f32)?;
    ///         recorder.record(layer, stream)
    ///     })
    /// })?;
    ///
    /// stream.replay_pass(&graph, &mut recorder)?;
    /// progress.wait(2)?;
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn replay_pass(&self, graph: &CapturedGraph, recorder: &mut ProgressRecorder) -> Result<()> {
        if !graph.layers().is_empty() {
            recorder.check_next(graph.layers(), self)?;
        }
        let marks = graph.launch_on(self, Deadline::Never)?;
        recorder.publish(marks.into_iter().map(Beacon::from).map(Record::Here), None);
        Ok(())
    }
}

impl Drop for ProgressRecorder {
    fn drop(&mut self) {
        if self.shared.device.context().process().is_current() {
            self.shared.is_abandoned.store(true, SeqCst);
            self.shared.wake_below(usize::MAX);
        }
    }
}

impl Shared {
    /// Wakes those who wait for the record of a layer below `end`.
    fn wake_below(&self, end: usize) {
        self.signal.0.notify();
        let next = || self.awaited.lock().first_entry().filter(|first| *first.key() < end).map(|first| first.remove());
        std::iter::from_fn(next).for_each(|signal| signal.notify());
    }

    fn check(&self, layer: usize) -> Result<()> {
        self.device.context().process().check()?;
        if layer < self.layers { Ok(()) } else { Err(Error::NoSuchLayer { layer, layers: self.layers }) }
    }

    /// `None` while the layer may still be recorded.
    fn record_of(&self, layer: usize) -> Option<Result<&Record>> {
        // Read first, since every record comes before it.
        let is_abandoned = self.is_abandoned.load(SeqCst);
        self.recorded
            .get(layer)
            .map(Ok)
            .or_else(|| is_abandoned.then(|| Err(self.failure.get().cloned().unwrap_or(Error::Abandoned))))
    }
}
