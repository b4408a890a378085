//! Where a launch or a copy goes: to its stream now, into the thread's capture as a node, or into another library's capture.

use std::any::Any;

use super::current;
use super::node::{Action, NodeLaunch, Visibility};
use crate::buffer::{Operand, Operands, Region, lend_to_foreign_graph, overlap_if_safe, submit_uncaptured};
use crate::driver::Launch;
use crate::error::Result;
use crate::stream::{Stream, capturing};

/// The way that one piece of work is to go.
#[derive(Clone, Copy)]
pub struct Route<'a> {
    stream: &'a Stream,
    way: Way,
}

#[derive(Clone, Copy)]
enum Way {
    Now,
    Captured(Visibility),
    /// The driver is capturing the stream.
    Foreign,
}

impl<'a> Route<'a> {
    /// Each operand must pass `check`.
    #[inline(always)]
    pub fn of<S>(
        stream: &'a Stream,
        operands: &impl Operands<S>,
        visibility: Visibility,
        check: impl Fn(Operand<'_>) -> Result<()>,
    ) -> Result<Self> {
        stream.device().enter()?;
        if capturing::is_on() {
            return operands.try_each(check).and_then(|()| Self::into_graph(stream, operands, visibility));
        }
        operands.try_each(
            #[inline(always)]
            |operand| check(operand).and_then(|()| operand.region.check_settled()),
        )?;
        Ok(Self { stream, way: if stream.queue().is_driver_captured()? { Way::Foreign } else { Way::Now } })
    }

    #[cold]
    fn into_graph<S>(stream: &'a Stream, operands: &impl Operands<S>, visibility: Visibility) -> Result<Self> {
        let is_all_tracked = operands.try_each(|operand| operand.region.is_tracked().then_some(()).ok_or(())).is_ok();
        let visibility = if is_all_tracked { visibility } else { Visibility::Opaque };
        current::add(stream, |capture| capture.check_operands(operands))?;
        Ok(Self { stream, way: Way::Captured(visibility) })
    }

    #[inline(always)]
    pub fn is_captured(self) -> bool {
        matches!(self.way, Way::Captured(_))
    }

    #[inline(always)]
    pub fn is_foreign(self) -> bool {
        matches!(self.way, Way::Foreign)
    }

    /// Queues a launch that is neither captured nor foreign.
    ///
    /// # Safety
    /// The kernel must touch only `operands`, as they say, and be able to reach their devices.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn launch<S>(self, operands: &impl Operands<S>, launch: &Launch<'_>) -> Result<()> {
        let (queue, context) = (self.stream.queue(), self.stream.device().context());
        let origin = queue.origin();
        // SAFETY: the caller vouches for the kernel, and it is ordered first.
        let launch = || unsafe { context.driver().launch(origin, launch) };
        submit_uncaptured(
            queue,
            operands,
            #[inline(always)]
            || context.submit(launch),
        )
    }

    /// As `launch`, and the kernel begins early if it safely can.
    ///
    /// # Safety
    /// As for `launch`. Until it has waited for earlier work, the kernel must touch only `early`, and it must wait before it ends.
    #[inline(never)]
    #[track_caller]
    pub unsafe fn launch_overlapping<S>(
        self,
        operands: &impl Operands<S>,
        early: &[Operand<'_>],
        launch: Launch<'_>,
    ) -> Result<()> {
        let (queue, context) = (self.stream.queue(), self.stream.device().context());
        let origin = queue.origin();
        // SAFETY: the caller vouches for the kernel, it is ordered first, and it overlaps nothing that writes `early`.
        let launch =
            |overlaps| context.submit(|| unsafe { context.driver().launch(origin, &Launch { overlaps, ..launch }) });
        submit_uncaptured(queue, operands, || overlap_if_safe(queue, early, launch))
    }

    /// Has the driver capture a launch that is foreign. The graph keeps `needed` alive.
    ///
    /// # Safety
    /// As for `launch`.
    #[cold]
    #[track_caller]
    pub unsafe fn launch_foreign(
        self,
        operands: &[Operand<'_>],
        launch: &Launch<'_>,
        needed: impl Any + Send,
    ) -> Result<()> {
        let queue = self.stream.queue();
        lend_to_foreign_graph(queue, operands)?.keep(needed);
        // SAFETY: the caller vouches for the kernel, and the graph has all that it uses.
        unsafe { queue.context().driver().launch(queue.origin(), launch) }
    }

    /// Records a launch that is captured. The graph keeps `needed` alive.
    ///
    /// # Safety
    /// As for `launch`, and with `early`, as for `launch_overlapping`.
    #[track_caller]
    pub unsafe fn capture_launch<S>(
        self,
        operands: &impl Operands<S>,
        early: Option<&[Operand<'_>]>,
        name: &str,
        launch: Box<dyn NodeLaunch>,
        needed: impl Any + Send + Sync,
    ) -> Result<()> {
        let (origin, Way::Captured(visibility)) = (self.stream.queue().origin(), self.way) else {
            unreachable!("it is captured")
        };
        current::with(|capture| {
            capture.keep(needed);
            // SAFETY: the contract is the same, and `of` has checked the operands.
            unsafe {
                capture.add_work(name, origin.caller, operands, early, visibility, Action::Launch(origin, launch))
            }
        })
    }

    /// Queues or records a copy.
    ///
    /// # Safety
    /// `to` must be writable, as long as `from`, and apart from it.
    #[inline]
    #[track_caller]
    pub unsafe fn copy(stream: &Stream, from: Region<'_>, to: Region<'_>) -> Result<()> {
        let route = Route::of(stream, &[from.read(), to.write()], Visibility::Clear, |_| Ok(()))?;
        let (queue, context) = (stream.queue(), stream.device().context());
        let (from, to) = (from.up_to_date(), to.up_to_date());
        let (origin, operands) = (queue.origin(), [from.read(), to.write()]);
        let (from, to, bytes) = (from.location(0), to.location(0), from.extent.bytes);
        // SAFETY: the copy touches only its operands, and `of` has checked them.
        unsafe {
            let copy = || context.driver().copy(origin, from, to, bytes);
            match route.way {
                Way::Now => submit_uncaptured(queue, &operands, || context.submit(copy)),
                Way::Foreign => lend_to_foreign_graph(queue, &operands).and_then(|_| copy()),
                Way::Captured(visibility) => current::with(|capture| {
                    let action = Action::Copy { origin, from, to, bytes };
                    capture.add_work("copy", origin.caller, &operands, None, visibility, action)
                }),
            }
        }
    }
}
