//! Sharing streams and memory with cudarc.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
use cudarc::driver::{CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DriverError, SyncOnDrop};
use typed_arena::Arena;

use super::memory_scope::MemoryScope;
use super::raw_scope::RawScope;
use crate::buffer::{Buffer, Readable, View, ViewMut, Writable};
use crate::driver::RawStream;
use crate::error::{Error, Refused, Result};
use crate::id::{DeviceAddress, DeviceId};
use crate::stream::{Device, Stream};

/// Lends our buffers to cudarc, and borrows its slices, inside [`Stream::with_cudarc`].
///
/// ```no_run
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let ours = tidegate::Device::cuda(0)?.stream()?;
/// let theirs = cudarc::driver::CudaContext::new(0)?.new_stream()?;
/// let (buffer, mut slice) = (ours.upload(&[1.0f32, 2.0])?, theirs.alloc_zeros::<f32>(2)?);
///
/// // cudarc reads our buffer, and then we write its slice.
/// ours.with_cudarc(&theirs, |scope| -> Result<(), Box<dyn std::error::Error>> {
///     Ok(theirs.memcpy_dtod(&scope.lend(&buffer)?, &mut slice)?)
/// })?;
/// ours.with_cudarc(&theirs, |scope| ours.fill(&mut scope.view_mut(&mut slice)?, 7.0))?;
/// # Ok(()) }
/// ```
pub struct CudarcScope<'scope, 'a> {
    raw: RefCell<&'scope mut RawScope<'a>>,
    memory: &'scope MemoryScope<'scope>,
    pair: &'scope Pair<'a>,
    /// Our memory, in the only form that cudarc takes everywhere. They must never be dropped.
    lent: Arena<CudaSlice<u8>>,
}

/// The two streams, and what has been borrowed from cudarc's.
struct Pair<'a> {
    ours: &'a Stream,
    theirs: &'a Arc<CudaStream>,
    /// Each notes a use with cudarc when it is dropped.
    borrows: RefCell<Vec<SyncOnDrop<'a>>>,
    has_lent: Cell<bool>,
}

/// # Working with cudarc
impl Device {
    /// As [`adopt_stream`](Self::adopt_stream), and keeps the stream alive. For cudarc's per-thread stream, it gives the
    /// [calling thread's](Self::per_thread_default_stream).
    pub fn adopt_cudarc_stream(&self, stream: &Arc<CudaStream>) -> Result<Stream> {
        check_shared(self, stream)?;
        match handle(stream) {
            RawStream::PER_THREAD => self.per_thread_default_stream(),
            // SAFETY: the stream lives as long as its owner.
            raw => unsafe { self.adopt_with_owner(raw, stream.clone()) },
        }
    }
}

/// # Working with cudarc
impl Stream {
    /// Lets `work` give our buffers to cudarc's calls on `theirs`, such as those of its cuBLAS and NCCL wrappers, and cudarc's slices to
    /// our calls on any stream. Each side's tracking covers what the other queues. [`CudarcScope`] has an example.
    ///
    /// cudarc's work must be queued before `work` returns, so a group of NCCL calls ends inside it.
    ///
    /// The two streams are joined by events, unless this one is `theirs`, [adopted](Device::adopt_cudarc_stream). It must be, while
    /// cudarc is capturing. For our own capture, see [`capture_cudarc`](Self::capture_cudarc).
    #[track_caller]
    pub fn with_cudarc<'a, R, E: From<Error>>(
        &'a self,
        theirs: &'a Arc<CudaStream>,
        work: impl FnOnce(&CudarcScope<'_, 'a>) -> Result<R, E>,
    ) -> Result<R, E> {
        self.device().uncaptured("with_cudarc")?;
        // SAFETY: there is no capture.
        unsafe { self.capture_cudarc(theirs, work) }
    }

    /// As [`with_cudarc`](Self::with_cudarc), but also inside [`capture`](Self::capture). There cudarc's calls on `theirs`, which must
    /// not be the default stream, become nodes as in [`borrow_raw`](Self::borrow_raw). Its slices cannot be viewed there.
    ///
    /// # Safety
    /// Inside a capture, those calls must use only what the scope has lent, and memory that outlives the graph and has no other use.
    #[track_caller]
    pub unsafe fn capture_cudarc<'a, R, E: From<Error>>(
        &'a self,
        theirs: &'a Arc<CudaStream>,
        work: impl FnOnce(&CudarcScope<'_, 'a>) -> Result<R, E>,
    ) -> Result<R, E> {
        check_shared(self.device(), theirs)?;
        let pair = Pair { ours: self, theirs, borrows: RefCell::default(), has_lent: Cell::new(false) };
        pair.check_captures()?;
        // Dropped in this order: what we lent, then what we borrowed, and last the pair, which gives that back.
        self.borrow_memory(|memory| {
            self.borrow_raw(|raw| {
                work(&CudarcScope { raw: RefCell::new(raw), memory, pair: &pair, lent: Arena::new() })
            })
        })
    }

    /// Makes a slice of cudarc's one of our buffers, with no copy. It is ready after cudarc's work on it, and is freed as
    /// [`Source::Plain`](crate::Source::Plain) memory is.
    pub fn adopt_cudarc_slice<T: Pod>(&self, mut slice: CudaSlice<T>) -> Result<Buffer<T>, Refused<CudaSlice<T>>> {
        let (theirs, len) = (slice.stream().clone(), slice.len());
        let mut follow = || {
            check_shared(self.device(), &theirs)?;
            let pair = Pair { ours: self, theirs: &theirs, borrows: RefCell::default(), has_lent: Cell::new(false) };
            pair.check_captures()?;
            self.uncaptured("adopt_cudarc_slice")?;
            // This makes its stream follow its uses on others.
            let _use = slice.device_ptr_mut(&theirs);
            pair.ours_follows()
        };
        match follow() {
            Err(error) => Err(Refused::new(error, slice)),
            // SAFETY: cudarc gives it up, and this stream follows its work.
            Ok(()) => Ok(unsafe {
                super::adopted::take_over(self, DeviceAddress::new(slice.leak()), len, self.queue().tail().into())
            }),
        }
    }
}

impl<'a> CudarcScope<'_, 'a> {
    /// Lends our `memory` to cudarc, for reading.
    pub fn lend<T: Pod>(&self, memory: &'a impl Readable<T>) -> Result<CudaView<'_, T>> {
        let address = self.raw.borrow_mut().read(memory)?;
        // SAFETY: the bytes are so many elements.
        Ok(unsafe { self.wrap::<T>(address, memory.len())?.transmute(memory.len()) }.expect("they fit"))
    }

    /// Lends our `memory` to cudarc, for reading and writing.
    pub fn lend_mut<T: Pod>(&self, memory: &'a mut impl Writable<T>) -> Result<CudaViewMut<'_, T>> {
        let (len, address) = (memory.len(), self.raw.borrow_mut().write(memory)?);
        // SAFETY: as above.
        Ok(unsafe { self.wrap::<T>(address, len)?.transmute_mut(len) }.expect("they fit"))
    }

    /// Borrows a slice or a view of cudarc's, for reading.
    pub fn view<T: Pod>(&self, slice: &'a impl DevicePtr<T>) -> Result<View<'_, T>> {
        check_shared(self.pair.ours.device(), slice.stream())?;
        let address = self.pair.borrow(slice.device_ptr(self.pair.theirs))?;
        // SAFETY: it is borrowed, and each stream follows the other, now and at the scope's end.
        unsafe { self.memory.read(address, slice.len()) }
    }

    /// Borrows a slice or a view of cudarc's, for reading and writing.
    pub fn view_mut<T: Pod>(&self, slice: &'a mut impl DevicePtrMut<T>) -> Result<ViewMut<'_, T>> {
        check_shared(self.pair.ours.device(), slice.stream())?;
        let (len, address) = (slice.len(), self.pair.borrow(slice.device_ptr_mut(self.pair.theirs))?);
        // SAFETY: as above, and the borrow is exclusive.
        unsafe { self.memory.write(address, len) }
    }

    /// Makes a slice of memory that the raw scope has borrowed.
    #[expect(clippy::mut_from_ref, reason = "each is new")]
    fn wrap<T>(&self, address: DeviceAddress, len: usize) -> Result<&mut CudaSlice<u8>> {
        let Pair { theirs, has_lent, .. } = self.pair;
        has_lent.set(true);
        self.pair.join(handle(theirs), self.raw.borrow().stream())?;
        // SAFETY: the memory outlives the scope, which leaks the slice.
        let slice = self.lent.alloc(unsafe { theirs.upgrade_device_ptr(address.get(), len * size_of::<T>()) });
        // So that cudarc's other streams wait for this point too.
        drop(slice.device_ptr_mut(theirs));
        Ok(slice)
    }
}

impl<'a> Pair<'a> {
    /// An event would draw the one stream into the other's capture.
    fn check_captures(&self) -> Result<()> {
        let (ours, theirs) = (self.ours.queue(), handle(self.theirs));
        if ours.raw() == theirs {
            return ours.is_driver_captured().map(drop);
        }
        ours.refuse_driver_capture()?;
        match self.theirs.capture_status().map_err(|error| failure(self.ours.device().id(), error))? {
            CU_STREAM_CAPTURE_STATUS_NONE => Ok(()),
            _ => Err(Error::ForeignGraph {
                reason: "cudarc is capturing its stream, so only that one can be given work; see `Device::adopt_cudarc_stream`",
            }),
        }
    }

    fn borrow(&self, (address, noted): (u64, SyncOnDrop<'a>)) -> Result<DeviceAddress> {
        self.ours.device().uncaptured("a view of cudarc's memory")?;
        self.borrows.borrow_mut().push(noted);
        self.ours_follows().map(|()| DeviceAddress::new(address))
    }

    fn ours_follows(&self) -> Result<()> {
        let queue = self.ours.queue();
        if queue.raw() == handle(self.theirs) {
            return Ok(());
        }
        // The wait is counted, so that our other streams can follow it.
        self.join(queue.raw(), handle(self.theirs)).map(|()| _ = queue.tick())
    }

    /// Orders the later work of `stream` after all that `earlier` has. Each is one of the pair, or stands in for ours in a capture.
    fn join(&self, stream: RawStream, earlier: RawStream) -> Result<()> {
        // SAFETY: both are live streams of the context, and are used only here.
        let wrap = |raw: RawStream| unsafe { self.theirs.context().wrap_borrowed_stream(raw.as_ptr().cast()) };
        let joined = if stream == earlier { Ok(()) } else { wrap(stream).join(&wrap(earlier)) };
        joined.map_err(|error| failure(self.ours.device().id(), error))
    }
}

// These are in `Drop`, so that they cover work that was queued before a panic. A join fails only if the device has faulted or a
// capture is spoiled, which the next call reports.

impl Drop for CudarcScope<'_, '_> {
    fn drop(&mut self) {
        // This also makes their stream follow each use on another.
        std::mem::take(&mut self.lent).into_vec().into_iter().for_each(|slice| _ = slice.leak());
        if self.pair.has_lent.get() {
            _ = self.pair.join(self.raw.get_mut().stream(), handle(self.pair.theirs));
        }
    }
}

impl Drop for Pair<'_> {
    fn drop(&mut self) {
        if !self.borrows.get_mut().is_empty() {
            _ = self.join(handle(self.theirs), self.ours.queue().raw());
        }
    }
}

impl fmt::Debug for CudarcScope<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CudarcScope").field("raw", &self.raw).field("memory", self.memory).finish_non_exhaustive()
    }
}

fn handle(stream: &CudaStream) -> RawStream {
    RawStream::from_ptr(stream.cu_stream().cast())
}

/// Fails unless cudarc's stream is on this device, in the context that we use.
fn check_shared(device: &Device, stream: &CudaStream) -> Result<()> {
    super::refuse_simulated(device.id(), "cudarc")?;
    device.enter()?.check_same(DeviceId::cuda(stream.context().ordinal() as u32))?;
    let other = || Error::invalid(format!("cudarc's context is not the primary context of {}", device.id()));
    stream.context().is_primary().then_some(()).ok_or_else(other)
}

fn failure(device: DeviceId, error: DriverError) -> Error {
    let message = error.error_string().map_or(String::new(), |text| text.to_string_lossy().into());
    Error::Driver { device, call: "cudarc", code: error.0 as u32, message }
}
