//! Lending a stream and some buffers to another library, for one call.

use std::fmt;
use std::marker::PhantomData;
use std::panic::Location;
use std::sync::Arc;

use smallvec::SmallVec;

use super::simulated_memory::{self, SimulatedMemory};
use crate::buffer::in_graphs::{LockTime, ReplayLocks};
use crate::buffer::{Operand, Readable, Region, Writable, lend_to_foreign_graph};
use crate::driver::{Extent, Function, Launch, LaunchConfig, Origin, RawStream};
use crate::error::{Error, Result};
use crate::graph::current;
use crate::id::DeviceAddress;
use crate::stream::Stream;
use crate::timeline::Queue;

/// Lends out a stream's handle and buffers' addresses, inside [`Stream::borrow_raw`].
///
/// ```
/// # fn gemm(_: *mut std::ffi::c_void, _: u64, _: u64, _: u64) {}
/// let stream = tidegate::Device::simulated()?.stream()?;
/// let (a, b) = (stream.alloc_zeroed::<f32>(16)?, stream.alloc_zeroed::<f32>(16)?);
/// let mut c = stream.alloc::<f32>(16)?;
///
/// stream.borrow_raw(|scope| {
///     let (a, b, c) = (scope.read(&a)?, scope.read(&b)?, scope.write(&mut c)?);
///     gemm(scope.stream().as_ptr(), a.get(), b.get(), c.get());
///     Ok::<(), tidegate::Error>(())
/// })?;
/// # Ok::<(), tidegate::Error>(())
/// ```
pub struct RawScope<'a> {
    pub(super) queue: &'a Queue,
    mode: Mode,
    operands: SmallVec<[Operand<'a>; 8]>,
    /// Invariant, so that every borrow lasts until the scope has noted it.
    borrows: PhantomData<&'a mut &'a ()>,
}

enum Mode {
    Eager(ReplayLocks),
    /// The work goes to this stream, which the driver is capturing.
    Captured(RawStream),
    /// Another library is capturing the scope's own stream.
    Foreign,
}

impl<'a> RawScope<'a> {
    #[track_caller]
    pub(super) fn run<R, E: From<Error>>(
        stream: &'a Stream,
        work: impl FnOnce(&mut Self) -> Result<R, E>,
    ) -> Result<R, E> {
        let (_context, caller) = (stream.device().enter()?.driver().lend_context(), Location::caller());
        let run =
            |mode| work(&mut Self { queue: stream.queue(), mode, operands: SmallVec::new(), borrows: PhantomData });
        if let Some(lent) = current::add(stream, |capture| capture.enter_scope(caller))? {
            let done = run(Mode::Captured(lent))?;
            return Ok(current::add(stream, |_| Ok(())).map(|_| done)?);
        }
        if stream.queue().is_driver_captured()? {
            return run(Mode::Foreign);
        }
        // As a launch does, it waits for a free that needs an idle device. It may last long, so it holds back no later one.
        drop(stream.device().context().submit(|| Ok(()))?);
        // So that a wait made inside the scope covers the raw work too.
        stream.queue().expose();
        run(Mode::Eager(ReplayLocks::new(LockTime::Unbounded)))
    }

    /// The stream's handle, for use inside the scope.
    pub fn stream(&self) -> RawStream {
        match self.mode {
            Mode::Eager(_) | Mode::Foreign => self.queue.raw(),
            Mode::Captured(raw) => raw,
        }
    }

    /// Orders the stream after the writes to `memory`, and gives its address for reading.
    pub fn read<T>(&mut self, memory: &'a impl Readable<T>) -> Result<DeviceAddress> {
        self.borrow(Region::of(memory).read()).map(|extent| extent.start)
    }

    /// Orders the stream after all the work on `memory`, and gives its address for reading and writing.
    pub fn write<T>(&mut self, memory: &'a mut impl Writable<T>) -> Result<DeviceAddress> {
        let extent = self.borrow(Region::of(memory).write())?;
        self.queue.context().driver().lend_for_writing(extent);
        Ok(extent.start)
    }

    /// On the simulated device, queues `body` in place of the library's call, on what has been borrowed so far. A GPU
    /// ignores it. The body must not call tidegate.
    ///
    /// ```
    /// let stream = tidegate::Device::simulated()?.stream()?;
    /// let (x, mut y) = (stream.upload(&[1.0f32, 2.0])?, stream.alloc::<f32>(1)?);
    /// stream.borrow_raw(|scope| {
    ///     let (x, y) = (scope.read(&x)?, scope.write(&mut y)?);
    ///     if !stream.device().id().is_simulated() { /* call the library */ }
    ///     scope.simulate(move |memory| memory.write::<f32>(y)[0] = memory.read::<f32>(x).iter().sum())
    /// })?;
    /// assert_eq!(stream.download(&y)?, [3.0]);
    /// # Ok::<(), tidegate::Error>(())
    /// ```
    #[track_caller]
    pub fn simulate(&mut self, body: impl Fn(&SimulatedMemory) + Send + Sync + 'static) -> Result<()> {
        let (context, body) = (self.queue.context(), Arc::new(body));
        if !context.info().id.is_simulated() {
            return Ok(());
        }
        let simulated = |locate| Some(simulated_memory::describe(&self.operands, body.clone(), locate));
        let (function, config) = (&Function::simulated("borrow_raw"), LaunchConfig::new(1, 1));
        let launch = Launch { function, config, overlaps: false, parameters: &[], simulated: &simulated };
        // SAFETY: the body reaches only what has been borrowed, and the scope tracks that.
        unsafe { context.driver().launch(Origin { raw: self.stream(), ..self.queue.origin() }, &launch) }
    }

    fn borrow(&mut self, operand: Operand<'a>) -> Result<Extent> {
        self.queue.context().check_same(operand.region.place.device)?;
        match &mut self.mode {
            Mode::Eager(locks) => operand.region.check_settled().and_then(|()| operand.order(self.queue, locks)),
            Mode::Captured(_) => current::with(|capture| capture.lend(operand)),
            Mode::Foreign => {
                operand.region.check_settled().and_then(|()| lend_to_foreign_graph(self.queue, &[operand]).map(drop))
            }
        }?;
        self.operands.push(operand);
        Ok(operand.region.up_to_date().extent)
    }
}

/// In `Drop`, so that work queued before a panic is noted too.
impl Drop for RawScope<'_> {
    fn drop(&mut self) {
        let locks = match &mut self.mode {
            Mode::Eager(locks) => locks,
            // A failure spoils the capture, which `borrow_raw` then reports.
            Mode::Captured(_) => return drop(current::with(|capture| capture.leave_scope(&self.operands))),
            Mode::Foreign => return,
        };
        let point = self.queue.tick();
        self.operands.iter().for_each(|operand| operand.note(point));
        std::mem::take(locks).release_after(point);
        self.queue.conceal();
    }
}

impl fmt::Debug for RawScope<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RawScope").field("stream", &self.queue.id()).field("borrows", &self.operands.len()).finish()
    }
}
