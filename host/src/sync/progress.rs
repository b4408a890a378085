//! The progress of one pass through a model's layers.

use std::any::Any;
use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::Location;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::layer::Layer;
use super::remote::{Listener, Promise};
use crate::driver::ProcessLocal;
use crate::error::{Error, Result};
use crate::graph::{CapturedGraph, current};
use crate::primitives::Ordering::SeqCst;
use crate::primitives::{AtomicBool, Mutex, Padded};
use crate::stream::{Device, Stream};
use crate::timeline::Queue;
use crate::wait::{Deadline, Signal, Wait, block};

const AWAITED: &str = "the layer to be recorded";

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
pub struct ContextProgress(Arc<ProcessLocal<Shared>>);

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
    shared: Arc<ProcessLocal<Shared>>,
    next: usize,
    listeners: Vec<Box<dyn Listener>>,
}

/// Waiters read it with no lock, so however many spin, the recorder never waits for one.
#[derive(Debug)]
struct Shared {
    device: Device,
    layers: usize,
    recorded: boxcar::Vec<Layer>,
    /// What keeps the records of another process coming.
    source: OnceLock<Arc<dyn Any + Send + Sync>>,
    /// Why they stopped, unless their recorder was dropped.
    failure: OnceLock<Error>,
    is_abandoned: AtomicBool,
    /// Wakes the threads that wait for any layer to be recorded. They touch it only when they go to sleep.
    blocked: Padded<Signal>,
    /// Wakes the futures that do. They come in thousands, so each layer has its own.
    awaited: Mutex<BTreeMap<usize, Arc<Signal>>>,
}

impl ContextProgress {
    /// The two sides of one pass of `layers` layers on `device`. Make a pair for each pass: events are
    /// pooled, so once warm it creates no driver object.
    pub fn pair(device: &Device, layers: usize) -> (ProgressRecorder, ContextProgress) {
        let shared = Arc::new(ProcessLocal::new(Shared {
            device: device.clone(),
            layers,
            recorded: boxcar::Vec::new(),
            source: OnceLock::new(),
            failure: OnceLock::new(),
            is_abandoned: AtomicBool::new(false),
            blocked: Padded::default(),
            awaited: Mutex::default(),
        }));
        (ProgressRecorder { shared: shared.clone(), next: 0, listeners: Vec::new() }, ContextProgress(shared))
    }

    /// How many layers the pass has.
    pub fn layer_count(&self) -> usize {
        self.0.layers
    }

    /// Whether `layer` has been recorded and its GPU work has finished.
    pub fn query(&self, layer: usize) -> Result<bool> {
        let context = self.0.device.uncaptured("ContextProgress::query")?;
        self.0.check(layer)?;
        match self.0.record_of(layer) {
            Some(record) => record?.poll(),
            None => context.driver().check_health().map(|()| false),
        }
    }

    /// Blocks until `layer` has been recorded and its GPU work has finished.
    pub fn wait(&self, layer: usize) -> Result<()> {
        block(self.finished("ContextProgress::wait", layer, Wait::FOREVER))
    }

    /// As [`wait`](Self::wait), for `timeout` at most.
    pub fn wait_timeout(&self, layer: usize, timeout: Duration) -> Result<()> {
        block(self.finished("ContextProgress::wait_timeout", layer, Wait::at_most(timeout)))
    }

    /// As [`wait`](Self::wait), as a future.
    pub async fn wait_async(&self, layer: usize) -> Result<()> {
        self.finished("ContextProgress::wait_async", layer, Wait::Awaited).await
    }

    /// Blocks until `layer` has been recorded, and orders `stream`'s later work after it. The thread
    /// does not wait for the GPU, unless the pass is another process's.
    pub fn wait_on(&self, layer: usize, stream: &Stream) -> Result<()> {
        block(self.follow(layer, stream, Wait::FOREVER))
    }

    /// As [`wait_on`](Self::wait_on), for `timeout` at most.
    pub fn wait_on_timeout(&self, layer: usize, stream: &Stream, timeout: Duration) -> Result<()> {
        block(self.follow(layer, stream, Wait::at_most(timeout)))
    }

    /// As [`wait_on`](Self::wait_on), as a future.
    pub async fn wait_on_async(&self, layer: usize, stream: &Stream) -> Result<()> {
        self.follow(layer, stream, Wait::Awaited).await
    }

    async fn finished(&self, call: &'static str, layer: usize, wait: Wait) -> Result<()> {
        self.recorded(call, layer, wait).await?.finished(self.0.device.context(), wait).await
    }

    async fn follow(&self, layer: usize, stream: &Stream, wait: Wait) -> Result<()> {
        let context = stream.device().context();
        context.check_peer(self.0.device.id())?;
        match self.recorded("ContextProgress::wait_on", layer, wait).await? {
            Layer::Local { mark, .. } => {
                let (mark, queue) = (mark.clone(), stream.queue().clone());
                wait.call(context.reactor(), move || queue.follow_mark(&mark)).await
            }
            remote @ Layer::Remote(_) => remote.finished(self.0.device.context(), wait).await,
        }
    }

    async fn recorded(&self, call: &'static str, layer: usize, wait: Wait) -> Result<&Layer> {
        let (device, look) = (self.0.device.uncaptured(call)?.reactor(), || self.0.record_of(layer));
        self.0.check(layer)?;
        match (look(), wait) {
            (Some(record), _) => record,
            (None, Wait::Blocking(deadline)) => {
                self.0.blocked.0.watch(deadline, AWAITED, || device.check_health(), look)?
            }
            (None, Wait::Awaited) => {
                let signal = self.0.awaited.lock().entry(layer).or_default().clone();
                signal.until(wait, AWAITED, Some(device), |()| look()).await?
            }
        }
    }
}

impl ProgressRecorder {
    /// Marks `layer` as the work queued on `stream` so far. Layers are recorded in order, once each.
    ///
    /// Inside [`Stream::capture`] this marks the layer in the graph, and leaves the recorder as it was.
    /// [`Stream::replay_pass`] then records it.
    #[track_caller]
    pub fn record(&mut self, layer: usize, stream: &Stream) -> Result<()> {
        self.shared.check(layer)?;
        self.shared.device.enter()?.check_same(stream.device().id())?;
        let caller = Location::caller();
        if current::add(stream, |capture| capture.add_layer(layer, caller))?.is_some() {
            return Ok(());
        }
        self.check_next(layer..layer.saturating_add(1), stream)?;
        Layer::record(stream.queue()).map(|record| self.publish([record], Some(stream.queue())))
    }

    #[track_caller]
    pub(super) fn replay(&mut self, graph: &CapturedGraph, stream: &Stream) -> Result<()> {
        if !graph.layers().is_empty() {
            self.check_next(graph.layers(), stream)?;
        }
        let marks = graph.launch_on(stream, Deadline::Never)?;
        self.publish(marks.into_iter().map(|mark| Layer::Local { mark, word: None }), None);
        Ok(())
    }

    fn check_next(&self, layers: Range<usize>, stream: &Stream) -> Result<()> {
        self.shared.check(layers.start.max(layers.end - 1))?;
        if layers.start != self.next {
            return Err(Error::LayerOutOfOrder { layer: layers.start, expected: self.next });
        }
        self.shared.device.context().check_same(stream.device().id())
    }

    fn publish(&mut self, layers: impl IntoIterator<Item = Layer>, queue: Option<&Queue>) {
        for record in layers {
            // The other processes first: a thread here that has seen the layer finish may end this one.
            if let Layer::Local { mark, .. } = &record {
                self.listeners.iter_mut().for_each(|listener| listener.note_layer(mark, queue));
            }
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
        for (_, record) in &self.shared.recorded {
            if let Layer::Local { mark, .. } = record {
                listener.note_layer(mark, None);
            }
        }
        self.listeners.push(listener);
    }

    /// Makes this the pass of another process, whose records come for as long as `source` lives.
    pub(crate) fn mirror(&self, source: Arc<dyn Any + Send + Sync>) {
        _ = self.shared.source.set(source);
    }

    pub(crate) fn record_promise(&mut self, promise: Promise) -> Result<()> {
        self.shared.check(self.next).map(|()| self.publish([Layer::Remote(promise)], None))
    }

    pub(crate) fn fail(self, failure: Error) {
        _ = self.shared.failure.set(failure);
    }
}

impl Drop for ProgressRecorder {
    fn drop(&mut self) {
        if let Ok(shared) = self.shared.get() {
            shared.is_abandoned.store(true, SeqCst);
            shared.wake_below(usize::MAX);
        }
    }
}

impl Shared {
    /// Wakes those who wait for the record of a layer below `end`.
    fn wake_below(&self, end: usize) {
        self.blocked.0.notify();
        let next = || self.awaited.lock().first_entry().filter(|first| *first.key() < end).map(|first| first.remove());
        std::iter::from_fn(next).for_each(|signal| signal.notify());
    }

    fn check(&self, layer: usize) -> Result<()> {
        if layer < self.layers { Ok(()) } else { Err(Error::NoSuchLayer { layer, layers: self.layers }) }
    }

    /// `None` while the layer may still be recorded.
    fn record_of(&self, layer: usize) -> Option<Result<&Layer>> {
        // Read first, since every record comes before it.
        let is_abandoned = self.is_abandoned.load(SeqCst);
        self.recorded
            .get(layer)
            .map(Ok)
            .or_else(|| is_abandoned.then(|| Err(self.failure.get().cloned().unwrap_or(Error::Abandoned))))
    }
}
