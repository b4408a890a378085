//! Using streams that other libraries made.
//!
//! An adopted stream stays alive while we hold it. A *transient* one is known to be alive only during a call that names
//! it, and the driver gives its handle to the next new stream at once. So it is recognised by the driver's serial
//! number, and outside those calls its work is waited for by an event behind the whole device.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use crate::driver::{RawStream, StreamSerial};
use crate::error::{Error, Result};
use crate::stream::{Device, Stream};
use crate::timeline::Queue;

/// # Other libraries' streams
impl Device {
    /// Wraps a stream that another library made. It is tracked like one whose handle has been handed
    /// out (see [`Stream::expose_raw`]), and is not destroyed when dropped.
    ///
    /// Work queued on the raw handle after the last clone has been dropped is not tracked, so keep the
    /// result while buffers that the stream uses live. Do not drop it during a graph capture. While the other library
    /// captures the stream, tidegate's work on it is refused with [`Error::Capturing`], and the capture stays valid.
    ///
    /// The stream must belong to this device's primary context. CUDA's per-thread default stream is refused, because
    /// its handle means another stream on every thread.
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
                check_owns(self, raw).map(|()| Stream::new(self, Arc::new(Queue::adopt(self.context(), raw))))
            },
        }
    }

    /// Runs `work` on a stream whose owner may destroy it at any time after this call, as the streams
    /// given to an allocator hook may be. Prefer [`adopt_stream`](Self::adopt_stream) where you can.
    ///
    /// The same stream is recognised from call to call, and a new stream with an old handle is not
    /// mistaken for it. The handle is never used outside these calls, so waiting for this stream means
    /// waiting for all that the device had queued. A stream under graph capture is refused with [`Error::Capturing`].
    ///
    /// CUDA invalidates a capture on any stream of the device when such a wait is set up, so do not mix
    /// this with other libraries' captures. While a [`borrow_raw`](Stream::borrow_raw) scope of our own is being
    /// captured, the wait is held back, and fails with [`Error::Capturing`] after a second. With a driver older than
    /// CUDA 12.5, setting one up blocks the host. [`vouch_for_stream`](Self::vouch_for_stream) spares a stream all of that.
    ///
    /// # Safety
    /// `raw` must be a live stream during the call. `work` must not keep a clone of the stream, nor
    /// allocate from [`Source::DriverPool`](crate::Source::DriverPool).
    #[inline]
    pub unsafe fn with_foreign_stream<R>(&self, raw: RawStream, work: impl FnOnce(&Stream) -> Result<R>) -> Result<R> {
        // Only a stream that is still alive is sure to have kept its handle.
        let has_handle = |known: &Known| {
            known.stream.queue().raw() == raw && (known.serial.is_none() || known.stream.queue().is_vouched())
        };
        let known = match find_recent(self, has_handle) {
            Some(known) => known.stream.queue().refuse_capture().map(|()| known),
            // SAFETY: the contract is the same.
            None => unsafe { identify(self, raw) },
        };
        work(&known?.stream)
    }

    /// Promises that a stream which comes to [`with_foreign_stream`](Self::with_foreign_stream) stays alive. It then gets
    /// events of its own, so that waiting for it waits for no other stream. The default stream needs no promise, and
    /// the per-thread one can have none.
    ///
    /// # Safety
    /// `raw` must be a live stream, and stay so until [`withdraw_stream`](Self::withdraw_stream) or the process's end.
    pub unsafe fn vouch_for_stream(&self, raw: RawStream) -> Result<()> {
        // SAFETY: the contract is the same.
        unsafe { set_vouched(self, raw, true) }
    }

    /// Ends the promise of [`vouch_for_stream`](Self::vouch_for_stream), however often it was made. If this succeeds,
    /// the stream may be destroyed.
    ///
    /// # Safety
    /// `raw` must be a live stream during the call.
    pub unsafe fn withdraw_stream(&self, raw: RawStream) -> Result<()> {
        // SAFETY: no promise is made.
        unsafe { set_vouched(self, raw, false) }
    }
}

/// A stream that has come to `with_foreign_stream`.
struct Known {
    /// None for the default stream.
    serial: Option<StreamSerial>,
    stream: Stream,
}

const MOST_RECENT: usize = 16;

thread_local! {
    /// Spares a thread its device's lock. The latest is last. They are `Rc`s because cloning a stream updates counts
    /// that all threads share.
    static RECENT: RefCell<Vec<Rc<Known>>> = const { RefCell::new(Vec::new()) };
}

#[inline(always)]
fn find_recent(device: &Device, matches: impl Fn(&Known) -> bool) -> Option<Rc<Known>> {
    let is_it = |known: &&Rc<Known>| matches(known) && known.stream.device() == device;
    RECENT.try_with(|recent| recent.borrow().iter().rfind(is_it).cloned()).ok()?
}

/// Asks the driver which stream a handle is now.
#[inline]
unsafe fn identify(device: &Device, raw: RawStream) -> Result<Rc<Known>> {
    let serial = match raw {
        RawStream::DEFAULT | RawStream::LEGACY => None,
        // SAFETY: the caller gives a live stream.
        _ => Some(unsafe { device.context().driver().identify_stream(raw) }?.ok_or(Error::Capturing { stream: raw })?),
    };
    // SAFETY: the contract is the same.
    find_recent(device, |known| known.serial == serial).map_or_else(|| unsafe { add_recent(device, raw, serial) }, Ok)
}

#[cold]
unsafe fn add_recent(device: &Device, raw: RawStream, serial: Option<StreamSerial>) -> Result<Rc<Known>> {
    let stream = match serial {
        // SAFETY: the caller gives a live stream, and it is checked to be this device's.
        Some(_) => unsafe { check_owns(device, raw).map(|()| transient_stream(device, raw, serial)) }?,
        None => device.default_stream(),
    };
    let known = Rc::new(Known { serial, stream });
    _ = RECENT.try_with(|recent| {
        let mut recent = recent.borrow_mut();
        recent.push(known.clone());
        // All threads' own default streams share a handle, so the device cannot keep each, and its thread must.
        let oldest = recent.iter().position(|known| known.stream.queue().raw() != RawStream::PER_THREAD);
        oldest.filter(|_| recent.len() > MOST_RECENT).map(|oldest| recent.remove(oldest))
    });
    Ok(known)
}

/// The stream with this handle and serial. With no serial, it is the latest that had the handle.
///
/// # Safety
/// Whenever the result is given work or an event, `raw` must be a live stream of this device.
pub(super) unsafe fn transient_stream(device: &Device, raw: RawStream, serial: Option<StreamSerial>) -> Stream {
    let mut queues = device.foreign_queues().lock();
    if let Some((known, queue)) = queues.get_mut(&raw)
        && serial.is_none_or(|serial| *known.get_or_insert(serial) == serial)
    {
        return Stream::new(device, queue.clone());
    }
    // SAFETY: the contract is the same.
    let queue = Arc::new(unsafe { Queue::visiting(device.context(), raw) });
    let earlier = queues.insert(raw, (serial, queue.clone()));
    // Dropping a queue calls the driver, so the lock goes first.
    drop((queues, earlier));
    Stream::new(device, queue)
}

unsafe fn set_vouched(device: &Device, raw: RawStream, is_vouched: bool) -> Result<()> {
    match raw {
        RawStream::DEFAULT | RawStream::LEGACY => Ok(()),
        RawStream::PER_THREAD => Err(Error::invalid(
            "the per-thread default stream cannot be vouched for, because its handle means another stream on every thread",
        )),
        // SAFETY: the caller gives a live stream, and keeps it so while it is vouched for.
        _ => unsafe {
            device.with_foreign_stream(raw, |stream| {
                stream.queue().set_vouched(is_vouched);
                Ok(())
            })
        },
    }
}

unsafe fn check_owns(device: &Device, raw: RawStream) -> Result<()> {
    // SAFETY: the caller gives a live stream.
    if unsafe { device.context().driver().owns_stream(raw) }? {
        return Ok(());
    }
    Err(Error::invalid(format!("the stream does not belong to the primary context of {}", device.id())))
}
