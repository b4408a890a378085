//! Streams that other libraries made.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use super::device::Device;
use super::handle::Stream;
use crate::driver::{RawStream, StreamSerial};
use crate::error::{Error, Result};
use crate::timeline::Queue;

/// How many foreign streams a thread remembers, so that it need not take its device's lock.
const REMEMBERED: usize = 16;

/// The latest stream to have come with each handle. One that has only come under capture has no serial yet.
pub(super) type Visitors = HashMap<RawStream, (Option<StreamSerial>, Arc<Queue>)>;

struct Visit {
    /// None for the default stream.
    serial: Option<StreamSerial>,
    stream: Stream,
    /// A thread's own default stream shares its handle with every other's, so only its thread keeps it.
    is_per_thread: bool,
}

thread_local! {
    /// The latest last. They are `Rc`s because cloning a stream updates counts that all threads share.
    static VISITS: RefCell<Vec<Rc<Visit>>> = const { RefCell::new(Vec::new()) };
}

impl Device {
    /// Wraps a stream that another library made. It is tracked like one whose handle has been handed
    /// out (see [`Stream::expose_raw`]), and is not destroyed when dropped.
    ///
    /// Work queued on the raw handle after the last clone has been dropped is not tracked, so keep the
    /// result while buffers that the stream uses live. Do not drop it during a graph capture.
    ///
    /// CUDA's per-thread default stream is refused, because its handle means another stream on
    /// every thread.
    ///
    /// # Safety
    /// `raw` must be a live stream, and stay so until the result, its clones, and any buffer that it
    /// allocated from [`Source::DriverPool`](crate::Source::DriverPool) have been dropped and freed.
    pub unsafe fn adopt_stream(&self, raw: RawStream) -> Result<Stream> {
        match raw {
            RawStream::DEFAULT | RawStream::LEGACY => Ok(self.default_stream()),
            RawStream::PER_THREAD => Err(Error::invalid(
                "the per-thread default stream cannot be adopted, because its handle means another stream on \
                 every thread; use `Device::thread_stream`",
            )),
            // SAFETY: the caller gives a live stream and keeps it so, and it is checked to be this device's.
            _ => unsafe {
                self.check_owns(raw).map(|()| Stream::new(self, Arc::new(Queue::adopt(self.context(), raw))))
            },
        }
    }

    /// Runs `work` on a stream whose owner may destroy it at any time after this call, as the streams
    /// given to an allocator hook may be. Prefer [`adopt_stream`](Self::adopt_stream) where you can.
    ///
    /// The same stream is recognised from call to call, and a new stream with an old handle is not
    /// mistaken for it. The handle is never used outside these calls, so waiting for this stream means
    /// waiting for all that the device had queued. A stream under graph capture is refused.
    ///
    /// CUDA invalidates a capture on any stream of the device when such a wait is set up, so do not mix
    /// this with captures. With a driver older than CUDA 12.5, setting one up blocks the host.
    /// [`vouch_for_stream`](Self::vouch_for_stream) spares a stream all of that.
    ///
    /// # Safety
    /// `raw` must be a live stream during the call. `work` must not keep a clone of the stream, nor
    /// allocate from [`Source::DriverPool`](crate::Source::DriverPool).
    #[inline]
    pub unsafe fn with_foreign_stream<R>(&self, raw: RawStream, work: impl FnOnce(&Stream) -> Result<R>) -> Result<R> {
        let is_sure = |visit: &Visit| {
            visit.stream.queue().raw() == raw && (visit.serial.is_none() || visit.stream.queue().is_vouched())
        };
        let visit = match self.remembered(is_sure) {
            Some(visit) => visit.stream.queue().refuse_capture().map(|()| visit),
            // SAFETY: the contract is the same.
            None => unsafe { self.identify(raw) },
        };
        work(&visit?.stream)
    }

    /// Asks the driver which stream a handle is now.
    #[inline]
    unsafe fn identify(&self, raw: RawStream) -> Result<Rc<Visit>> {
        let serial = match raw {
            RawStream::DEFAULT | RawStream::LEGACY => None,
            _ => {
                // SAFETY: the caller gives a live stream.
                let serial = unsafe { self.context().driver().identify_stream(raw) }?;
                Some(serial.ok_or(Error::Capturing { stream: raw })?)
            }
        };
        // SAFETY: the contract is the same.
        self.remembered(|visit| visit.serial == serial).map_or_else(|| unsafe { self.first_visit(raw, serial) }, Ok)
    }

    #[inline(always)]
    fn remembered(&self, is_it: impl Fn(&Visit) -> bool) -> Option<Rc<Visit>> {
        let find = |visits: &RefCell<Vec<Rc<Visit>>>| {
            visits.borrow().iter().rfind(|visit| is_it(visit) && visit.stream.device() == self).cloned()
        };
        VISITS.try_with(find).ok()?
    }

    /// Promises that a stream which comes to [`with_foreign_stream`](Self::with_foreign_stream) stays alive. It then gets
    /// events of its own, so that waiting for it waits for no other stream. The default stream needs no promise, and
    /// the per-thread one can have none.
    ///
    /// # Safety
    /// `raw` must be a live stream, and stay so until [`withdraw_stream`](Self::withdraw_stream) or the process's end.
    pub unsafe fn vouch_for_stream(&self, raw: RawStream) -> Result<()> {
        // SAFETY: the contract is the same.
        unsafe { self.set_vouched(raw, true) }
    }

    /// Ends the promise of [`vouch_for_stream`](Self::vouch_for_stream), however often it was made. If this succeeds,
    /// the stream may be destroyed.
    ///
    /// # Safety
    /// `raw` must be a live stream during the call.
    pub unsafe fn withdraw_stream(&self, raw: RawStream) -> Result<()> {
        // SAFETY: no promise is made.
        unsafe { self.set_vouched(raw, false) }
    }

    unsafe fn set_vouched(&self, raw: RawStream, is_vouched: bool) -> Result<()> {
        match raw {
            RawStream::DEFAULT | RawStream::LEGACY => Ok(()),
            RawStream::PER_THREAD => Err(Error::invalid(
                "the per-thread default stream cannot be vouched for, because its handle means another stream on every thread",
            )),
            // SAFETY: the caller gives a live stream, and keeps it so while it is vouched for.
            _ => unsafe {
                self.with_foreign_stream(raw, |stream| {
                    stream.queue().set_vouched(is_vouched);
                    Ok(())
                })
            },
        }
    }

    #[cold]
    unsafe fn first_visit(&self, raw: RawStream, serial: Option<StreamSerial>) -> Result<Rc<Visit>> {
        let stream = match serial {
            // SAFETY: the caller gives a live stream.
            Some(serial) => Stream::new(self, unsafe { self.visitor(raw, serial) }?),
            None => self.default_stream(),
        };
        let visit = Rc::new(Visit { serial, stream, is_per_thread: raw == RawStream::PER_THREAD });
        _ = VISITS.try_with(|visits| {
            let mut visits = visits.borrow_mut();
            visits.push(visit.clone());
            let oldest = visits.iter().position(|visit| !visit.is_per_thread);
            oldest.filter(|_| visits.len() > REMEMBERED).map(|oldest| visits.remove(oldest))
        });
        Ok(visit)
    }

    unsafe fn visitor(&self, raw: RawStream, serial: StreamSerial) -> Result<Arc<Queue>> {
        // SAFETY: the caller gives a live stream.
        unsafe { self.check_owns(raw) }?;
        let mut visitors = self.0.visitors.lock();
        if let Some((known, queue)) = visitors.get_mut(&raw)
            && *known.get_or_insert(serial) == serial
        {
            return Ok(queue.clone());
        }
        // SAFETY: it is this device's, and is given work only inside `with_foreign_stream`.
        let queue = Arc::new(unsafe { Queue::visiting(self.context(), raw) });
        let earlier = visitors.insert(raw, (Some(serial), queue.clone()));
        // Dropping a queue calls the driver.
        drop((visitors, earlier));
        Ok(queue)
    }

    /// The driver cannot say which stream a handle is while it is under capture, so this is the latest that had it.
    ///
    /// # Safety
    /// The result must be given no work, and no event.
    pub(crate) unsafe fn captured_visitor(&self, raw: RawStream) -> Stream {
        // SAFETY: it is given work only inside `with_foreign_stream`, which checks that it is this device's.
        let new = || (None, Arc::new(unsafe { Queue::visiting(self.context(), raw) }));
        Stream::new(self, self.0.visitors.lock().entry(raw).or_insert_with(new).1.clone())
    }

    unsafe fn check_owns(&self, raw: RawStream) -> Result<()> {
        // SAFETY: the caller gives a live stream.
        if unsafe { self.context().driver().owns_stream(raw) }? {
            return Ok(());
        }
        Err(Error::invalid(format!("the stream does not belong to the primary context of {}", self.id())))
    }
}
