//! A stream: ordering it against other streams, and waiting for it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::current::CurrentStreamGuard;
use super::device::Device;
use super::event::Event;
use crate::driver::{EventKind, RawStream};
use crate::error::Result;
use crate::id::StreamId;
use crate::timeline::{Points, Queue};
use crate::wait::{Wait, block};

/// A queue of GPU work that runs in order. Clones are the same stream, and threads may share one.
///
/// Work that passes buffers between streams is ordered automatically. Dropping a stream does not
/// wait, and its work still runs.
///
/// | To | Call |
/// |---|---|
/// | [allocate](#allocating) | `alloc`, `try_alloc`, `alloc_with`, `alloc_async` |
/// | [copy](#copying) | `copy`, `alloc_copy`, `upload`, `upload_into`, `download`, `download_into`, `download_async` |
/// | [launch your kernel](#launching-kernels) | `launch`, `update_pages` |
/// | [run a built-in kernel](#built-in-kernels) | `fill`, `alloc_zeroed`, `gather`, `scatter`, `verify_fill`, `sleep`, and more |
/// | [order and wait](#ordering-and-waiting) | `synchronize`, `query`, `record_event`, `wait_event`, `wait_stream` |
/// | [use a CUDA graph](#graphs) | `capture`, `capture_in`, `capture_with`, `replay`, [`replay_pass`](Self::replay_pass) |
/// | [call another library](#working-with-other-libraries) | `borrow_raw`, `borrow_memory`, `adopt_memory` |
///
/// ```
/// let device = tidegate::Device::simulated()?;
/// let (first, second) = (device.stream()?, device.stream()?);
///
/// let mut x = first.alloc::<u32>(4)?;
/// first.fill(&mut x, 7)?;
/// assert_eq!(second.download(&x)?, [7; 4]); // waits for the fill by itself
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone)]
pub struct Stream {
    device: Device,
    queue: Arc<Queue>,
}

/// # Ordering and waiting
impl Stream {
    pub(crate) fn new(device: &Device, queue: Arc<Queue>) -> Self {
        Self { device: device.clone(), queue }
    }

    #[inline]
    pub(crate) fn queue(&self) -> &Arc<Queue> {
        &self.queue
    }

    /// The stream's identity.
    pub fn id(&self) -> StreamId {
        self.queue.id()
    }

    /// The device that it is on.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Makes this its device's current stream on the calling thread, while the guard lives.
    pub fn make_current(&self) -> CurrentStreamGuard {
        CurrentStreamGuard::new(&self.queue)
    }

    /// The raw handle, for another library. It is valid while this stream or a clone lives.
    ///
    /// From now on tidegate assumes that the stream may have work that it never saw. So querying,
    /// synchronising and `wait_stream` always record an event; a buffer that was allocated or last
    /// used here is withheld from other streams until everything queued before its drop has finished;
    /// and each operation asks the driver whether the stream is being captured.
    /// [`borrow_raw`](Self::borrow_raw) lends the handle for one call without these costs.
    pub fn expose_raw(&self) -> RawStream {
        self.queue.expose();
        self.queue.raw()
    }

    /// Whether all the work queued so far has finished.
    pub fn query(&self) -> Result<bool> {
        self.uncaptured("query")?.tail().poll()
    }

    /// Blocks until all the work queued so far has finished.
    pub fn synchronize(&self) -> Result<()> {
        block(self.finished("synchronize", Wait::FOREVER))
    }

    /// As [`synchronize`](Self::synchronize), for `timeout` at most.
    pub fn synchronize_timeout(&self, timeout: Duration) -> Result<()> {
        block(self.finished("synchronize_timeout", Wait::at_most(timeout)))
    }

    /// As [`synchronize`](Self::synchronize), for the work queued before this call. The manual's page on async says what
    /// all the futures have in common.
    ///
    /// ```
    /// # tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
    /// let stream = tidegate::Device::simulated()?.stream()?;
    /// stream.sleep(std::time::Duration::from_millis(1))?;
    /// stream.synchronize_async().await
    /// # }).unwrap();
    /// ```
    pub fn synchronize_async(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        self.finished("synchronize_async", Wait::Awaited)
    }

    fn finished(&self, call: &'static str, wait: Wait) -> impl Future<Output = Result<()>> + use<> {
        let finished = self.uncaptured(call).map(|queue| Points::from(queue.tail()).finished(wait));
        async { finished?.await }
    }

    /// Orders this stream's later work after all that is queued on `other` so far. The host does not wait.
    pub fn wait_stream(&self, other: &Stream) -> Result<()> {
        self.device.enter()?.check_peer(other.device.id())?;
        self.queue.follow(other.queue.tail())
    }

    /// Orders this stream's later work after `event`, and after nothing queued behind it.
    pub fn wait_event(&self, event: &Event) -> Result<()> {
        self.uncaptured("wait_event")?.follow_mark(&event.0)
    }

    /// An event that finishes with the work queued so far.
    pub fn record_event(&self) -> Result<Event> {
        self.uncaptured("record_event")?.mark(EventKind::Plain).map(Event)
    }

    /// As [`record_event`](Self::record_event), and the event also notes the time.
    pub fn record_timed_event(&self) -> Result<Event> {
        self.uncaptured("record_timed_event")?.mark(EventKind::Timed).map(Event)
    }

    /// The queue, for a `call` that a graph cannot hold.
    pub(crate) fn uncaptured(&self, call: &'static str) -> Result<&Queue> {
        self.device.uncaptured(call)?;
        self.queue.refuse_driver_capture().map(|()| &*self.queue)
    }
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl Eq for Stream {}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("id", &self.id()).field("device", &self.device.id()).finish()
    }
}
