//! The methods of [`Stream`] and [`Device`] for working with other libraries.

use std::any::Any;
use std::sync::Arc;

use bytemuck::Pod;

use super::adopted;
use super::memory_scope::MemoryScope;
use super::raw_scope::RawScope;
use super::transient::{self, check_owns};
use crate::buffer::{Buffer, OnDevice, Ownership};
use crate::driver::RawStream;
use crate::error::{Error, Result};
use crate::id::DeviceAddress;
use crate::stream::{Device, Stream, capturing};
use crate::timeline::Queue;

/// # Working with other libraries
impl Stream {
    /// Lets `work` call another library, such as cuBLAS, on this stream and on any buffers, and tracks
    /// what it queues as one operation, even if it panics. A thread with no current context has the stream's meanwhile.
    ///
    /// Using the handle and the addresses is `unsafe`, with this contract: work on them is queued on
    /// this stream, before `work` returns, and writes only what was borrowed for writing.
    ///
    /// Whatever is borrowed must outlive the scope, so make any views before this call. It must be of this stream's
    /// device, or the borrow fails with [`Error::WrongDevice`].
    ///
    /// A [replay](Self::replay) that conflicts with what is borrowed waits for the scope to end, so the scope must not wait for
    /// the thread that makes it. Inside the scope itself, such a replay is refused.
    ///
    /// Inside [`capture`](Self::capture), the scope's handle is of another stream, which the driver is capturing.
    /// That needs a driver for CUDA 12.3. If the library does what CUDA forbids there, such as synchronising, the scope and
    /// the capture fail with [`Error::Driver`], and nothing else is harmed.
    #[track_caller]
    pub fn borrow_raw<'a, R, E: From<Error>>(
        &'a self,
        work: impl FnOnce(&mut RawScope<'a>) -> Result<R, E>,
    ) -> Result<R, E> {
        RawScope::run(self, work)
    }

    /// Wraps `len` elements of device memory that `owner` keeps allocated. They are taken to be ready
    /// after the work queued on this stream so far. `owner` is dropped, on a background thread, once the
    /// buffer has been dropped and its work has finished. An address that is not aligned for `T` is refused.
    ///
    /// # Safety
    /// The elements must be memory of this stream's device that stays allocated while `owner` lives.
    /// From this point of the stream until `owner` is dropped, they may be used only through the buffer. Where another
    /// library captures work on the buffer, the caller orders that graph's replays against the buffer's other uses.
    pub unsafe fn adopt_memory<T: Pod>(
        &self,
        address: DeviceAddress,
        len: usize,
        owner: impl Send + 'static,
    ) -> Result<Buffer<T>> {
        adopted::span::<T>(self, address, len, Ownership::Adopted, owner).map(|span| Buffer::new(span, OnDevice(())))
    }

    /// Lets `work` use memory that another library only lends, on this stream or any other. When it returns or panics, this stream
    /// comes after all that work, so the library can go on there. [`MemoryScope`] has an example.
    ///
    /// A graph of ours would outlast the scope, so it is refused such memory.
    pub fn borrow_memory<R, E: From<Error>>(
        &self,
        work: impl FnOnce(&MemoryScope<'_>) -> Result<R, E>,
    ) -> Result<R, E> {
        MemoryScope::run(self, work)
    }
}

/// # Other libraries' streams
impl Device {
    /// Wraps a stream that another library made. It is tracked like one whose handle has been handed
    /// out (see [`Stream::expose_raw`]), and is not destroyed when dropped.
    ///
    /// Work queued on the raw handle after the last clone has been dropped is not tracked, so keep the
    /// result while buffers that the stream uses live. Do not drop it during a graph capture.
    ///
    /// The stream must belong to this device's primary context. The handle of CUDA's per-thread default stream means another
    /// stream on every thread, so it is refused; see [`per_thread_default_stream`](Self::per_thread_default_stream).
    ///
    /// # In another library's graph
    ///
    /// While that library captures the stream, our launches, copies, fills and uploads on it become its nodes. Their modules and
    /// memory are kept until the graph has been destroyed and its replays have finished. A wait, an event, a download or a replay is
    /// refused with [`Error::Capturing`].
    ///
    /// tidegate never sees that graph's replays. They are yours to order where the memory is [adopted](Stream::adopt_memory),
    /// [borrowed](Stream::borrow_memory) or [untracked](Buffer::untracked). Any other buffer is the graph's while that lives: if the
    /// graph reads it, nothing else may write it, and if the graph writes it, nothing else may use it. Such a use is refused with
    /// [`Error::ForeignGraph`]. So is the capture of:
    ///
    /// - a buffer with work on another library's stream that is not known to have finished. Work on ours is waited for.
    /// - one buffer on two streams of the capture, or in a graph of ours too, unless both only read it
    /// - a [`PageSet`](crate::PageSet), and memory that can sleep or grow
    ///
    /// No refusal spoils the capture. The driver tells of a graph's end from a thread of its own, which nothing can wait for, so its
    /// buffers are free only a moment later. To read a result of such a graph, use adopted memory or an untracked view.
    ///
    /// # Safety
    /// `raw` must be a live stream, and stay so until the result, its clones, and any buffer that it
    /// allocated from [`Source::DriverPool`](crate::Source::DriverPool) have been dropped and freed.
    pub unsafe fn adopt_stream(&self, raw: RawStream) -> Result<Stream> {
        // SAFETY: the contract is the same.
        unsafe { self.adopt_with_owner(raw, ()) }
    }

    /// # Safety
    /// `raw` must be a live stream for as long as `owner` lives, or else as for `adopt_stream`.
    pub(super) unsafe fn adopt_with_owner(&self, raw: RawStream, owner: impl Any + Send + Sync) -> Result<Stream> {
        match raw {
            RawStream::DEFAULT | RawStream::LEGACY => Ok(self.default_stream()),
            RawStream::PER_THREAD => Err(Error::invalid(
                "the per-thread default stream cannot be adopted, because its handle means another stream on \
                 every thread; use `Device::per_thread_default_stream`",
            )),
            // SAFETY: the caller gives a live stream and keeps it so, and it is checked to be this device's.
            _ => unsafe {
                check_owns(self, raw)?;
                Ok(Stream::new(self, Arc::new(Queue::adopt(self.context(), raw).kept_alive_by(owner))))
            },
        }
    }

    /// Runs `work` on a stream whose owner may destroy it at any time after this call, as the streams
    /// given to an allocator hook may be. Prefer [`adopt_stream`](Self::adopt_stream) where you can.
    ///
    /// The same stream is recognised from call to call, and a new stream with an old handle is not
    /// mistaken for it. The handle is never used outside these calls, so waiting for this stream means
    /// waiting for all that the device had queued. Under capture, it behaves as an adopted stream does.
    ///
    /// CUDA invalidates a capture on any stream of the device when such a wait is set up, so do not mix
    /// such waits with other libraries' captures. While a [`borrow_raw`](Stream::borrow_raw) scope of our own is being
    /// captured, the wait is held back, and fails with [`Error::Capturing`] after a second. With a driver older than
    /// CUDA 12.5, setting one up blocks the host. [`vouch_for_stream`](Self::vouch_for_stream) spares a stream all of that.
    ///
    /// # Safety
    /// `raw` must be a live stream during the call. `work` must not keep a clone of the stream, nor
    /// allocate from [`Source::DriverPool`](crate::Source::DriverPool).
    #[inline]
    pub unsafe fn with_foreign_stream<R>(&self, raw: RawStream, work: impl FnOnce(&Stream) -> Result<R>) -> Result<R> {
        // SAFETY: the contract is the same.
        match unsafe { transient::recognise(self, raw) } {
            // SAFETY: as above. The driver cannot say during a capture which stream a handle is, so this is the latest that had it.
            Err(Error::Capturing { .. }) if !capturing::is_on() => unsafe {
                check_owns(self, raw).and_then(|()| work(&transient::transient_stream(self, raw, None)))
            },
            known => work(&known?.stream),
        }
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

unsafe fn set_vouched(device: &Device, raw: RawStream, is_vouched: bool) -> Result<()> {
    match raw {
        RawStream::DEFAULT | RawStream::LEGACY => Ok(()),
        RawStream::PER_THREAD => Err(Error::invalid(
            "the per-thread default stream cannot be vouched for, because its handle means another stream on every thread",
        )),
        // SAFETY: the caller gives a live stream, and keeps it so while it is vouched for.
        _ => unsafe { transient::recognise(device, raw).map(|known| known.stream.queue().set_vouched(is_vouched)) },
    }
}
