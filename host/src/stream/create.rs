//! The methods of `Device` that give streams.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use super::current;
use super::device::{Device, State};
use super::handle::Stream;
use crate::driver::{Priority, ProcessLocal, RawStream};
use crate::error::Result;
use crate::timeline::Queue;

thread_local!(static LEASES: RefCell<Vec<Lease>> = const { RefCell::new(Vec::new()) });

/// A thread's own stream. One that tidegate made goes back to its device when the thread exits.
struct Lease {
    /// Weak, so that a long-lived thread does not keep a simulated device's memory.
    device: Weak<ProcessLocal<State>>,
    queue: Arc<Queue>,
}

/// # Streams
impl Device {
    /// A new stream. It does not synchronise with the default stream.
    pub fn stream(&self) -> Result<Stream> {
        self.stream_with_priority(Priority::Normal)
    }

    /// A new stream with a priority.
    pub fn stream_with_priority(&self, priority: Priority) -> Result<Stream> {
        Ok(Stream::new(self, Arc::new(Queue::create(self.enter()?, priority)?)))
    }

    /// CUDA's legacy default stream, which other libraries share.
    pub fn default_stream(&self) -> Stream {
        Stream::new(self, self.0.default_queue.clone())
    }

    /// The stream that the calling thread last [made current](Stream::make_current) on this device, or else the default stream.
    pub fn current_stream(&self) -> Stream {
        current::on(self.id()).map_or_else(|| self.default_stream(), |queue| Stream::new(self, queue))
    }

    /// The calling thread's own stream on this device.
    ///
    /// A thread borrows one the first time that it asks, and returns it when it exits, for the next
    /// thread to have. So a service that starts threads for ever holds only as many streams as it had
    /// threads at once. The stream, its work and its buffers all outlive the thread.
    ///
    /// ```
    /// let device = tidegate::Device::simulated()?;
    /// let on_a_new_thread = || {
    ///     let device = device.clone();
    ///     std::thread::spawn(move || device.thread_stream()).join().unwrap()
    /// };
    /// assert_eq!(on_a_new_thread()?, on_a_new_thread()?);
    /// # Ok::<(), tidegate::Error>(())
    /// ```
    pub fn thread_stream(&self) -> Result<Stream> {
        let returned = || self.0.returned_queues.lock().pop();
        self.lease(false, || {
            returned().map_or_else(|| Queue::create(self.context(), Priority::Normal).map(Arc::new), Ok)
        })
    }

    /// CUDA's per-thread default stream, which libraries such as candle work on. It is the calling thread's, and any other that
    /// gives it work is refused. It is tracked like an [adopted](Self::adopt_stream) one.
    ///
    /// Other threads can use its buffers. To wait for its work, they must wait for all that the device has queued, as for a
    /// [foreign stream](Self::with_foreign_stream), unless this thread has since [recorded an event](Stream::record_event) or ended.
    /// That includes the background thread which frees a dropped module, so drop none while another library may be capturing.
    /// [`Source::DriverPool`](crate::Source::DriverPool), which is freed on its stream, is refused.
    pub fn per_thread_default_stream(&self) -> Result<Stream> {
        self.lease(true, || Ok(Arc::new(Queue::per_thread(self.context()))))
    }

    /// The calling thread's stream of one kind, which is `new` the first time.
    fn lease(&self, is_default: bool, new: impl Fn() -> Result<Arc<Queue>>) -> Result<Stream> {
        self.enter()?;
        let among = |leases: &mut Vec<Lease>| -> Result<_> {
            let is_it =
                |lease: &&Lease| lease.device.as_ptr() == Arc::as_ptr(&self.0) && lease.is_default() == is_default;
            if let Some(lease) = leases.iter().find(is_it) {
                return Ok(lease.queue.clone());
            }
            leases.retain(|lease| lease.device.strong_count() > 0);
            new().inspect(|queue| leases.push(Lease { device: Arc::downgrade(&self.0), queue: queue.clone() }))
        };
        // A thread that is already exiting gets a stream that goes straight back.
        let queue = LEASES.try_with(|leases| among(&mut leases.borrow_mut()));
        Ok(Stream::new(self, queue.unwrap_or_else(|_| among(&mut Vec::new()))?))
    }
}

impl Lease {
    fn is_default(&self) -> bool {
        self.queue.raw() == RawStream::PER_THREAD
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(Ok(device)) = self.device.upgrade().as_deref().map(ProcessLocal::get)
            && !self.is_default()
        {
            device.returned_queues.lock().push(self.queue.clone());
        }
    }
}
