//! The one path by which work on buffers reaches the driver: now, or as a node of a graph.

use std::any::Any;

use super::access::{Operand, Operands};
use super::overlap;
use super::replays::Length;
use super::turns::Visits;
use crate::driver::{Launch, Work};
use crate::error::Result;
use crate::graph::{Action, Deferred, Visibility};
use crate::stream::Stream;
use crate::timeline::Queue;
use crate::{capturing, graph};

/// The way that one piece of work is to go.
#[derive(Clone, Copy)]
pub struct Route<'a> {
    stream: &'a Stream,
    /// Set if it goes into a graph.
    captured: Option<Visibility>,
}

/// For a call that is several operations: no graph that conflicts with `operands` is replayed while the result lives.
pub fn as_one_operation(stream: &Stream, operands: &[Operand<'_>]) -> Result<Visits> {
    stream.device().context().process().check()?;
    let (mut visits, is_queued) = (Visits::lasting(Length::Long), !capturing::is_on());
    let mut tracked = operands.iter().filter(|operand| is_queued && operand.region.is_tracked());
    tracked.try_for_each(|operand| operand.region.tracker.visit(operand.access, &mut visits)).map(|()| visits)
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
        stream.device().context().process().check()?;
        if capturing::is_on() {
            return operands.try_each(check).and_then(|()| Self::into_graph(stream, operands, visibility));
        }
        operands.try_each(
            #[inline(always)]
            |operand| check(operand).and_then(|()| operand.region.check_settled()),
        )?;
        Ok(Self { stream, captured: None })
    }

    #[cold]
    fn into_graph<S>(stream: &'a Stream, operands: &impl Operands<S>, visibility: Visibility) -> Result<Self> {
        let is_all_tracked = operands.try_each(|operand| operand.region.is_tracked().then_some(()).ok_or(())).is_ok();
        let visibility = if is_all_tracked { visibility } else { Visibility::Opaque };
        graph::with(stream, |capture| capture.check_operands(operands))?;
        Ok(Self { stream, captured: Some(visibility) })
    }

    #[inline(always)]
    pub fn is_captured(self) -> bool {
        self.captured.is_some()
    }

    /// As `submit`, for a launch that is captured. The graph keeps `needed` alive. With `early`, it is as
    /// `submit_overlapping`.
    ///
    /// # Safety
    /// As for `submit`.
    #[track_caller]
    pub unsafe fn capture_launch<S>(
        self,
        operands: &impl Operands<S>,
        early: Option<&[Operand<'_>]>,
        name: &str,
        launch: Deferred,
        needed: impl Any + Send + Sync,
    ) -> Result<()> {
        let (origin, visibility) = (self.stream.queue().origin(), self.captured.expect("it is captured"));
        graph::with(self.stream, |capture| {
            capture.keep(needed);
            // SAFETY: the contract is the same, and `of` has checked the operands.
            unsafe {
                capture.add_work(name.into(), origin.caller, operands, early, visibility, Action::Work(origin, launch))
            }
        })
    }

    /// Orders the stream after the work that conflicts with `operands`, queues `work`, and notes the use.
    ///
    /// # Safety
    /// `work` must touch only `operands`, as they say, and be able to reach their devices.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn submit<S>(self, operands: &impl Operands<S>, work: Work<'_>) -> Result<()> {
        let (queue, context) = (self.stream.queue(), self.stream.device().context());
        let origin = queue.origin();
        if let Some(visibility) = self.captured {
            let Work::Copy { from, to, bytes } = work else { unreachable!("a launch goes to `capture_launch`") };
            // SAFETY: the contract is the same, and `of` has checked the operands.
            return graph::with(self.stream, |capture| unsafe {
                capture.add_work(
                    "copy".into(),
                    origin.caller,
                    operands,
                    None,
                    visibility,
                    Action::copy(origin, from, to, bytes),
                )
            });
        }
        // SAFETY: the caller vouches for the work, and it is ordered first.
        let queue_work = || unsafe {
            match work {
                Work::Launch(launch) => context.driver().launch(origin, launch),
                Work::Copy { from, to, bytes } => context.driver().copy(origin, from, to, bytes),
            }
        };
        Self::now(
            queue,
            operands,
            #[inline(always)]
            || context.submit(queue_work),
        )
    }

    /// As `submit`, for a launch that is not captured, and that begins early if it safely can.
    ///
    /// # Safety
    /// As for `submit`. Until it has waited for earlier work, the kernel must touch only `early`, and it must wait before it ends.
    #[inline(never)]
    #[track_caller]
    pub unsafe fn submit_overlapping<S>(
        self,
        operands: &impl Operands<S>,
        early: &[Operand<'_>],
        launch: Launch<'_>,
    ) -> Result<()> {
        let (queue, context) = (self.stream.queue(), self.stream.device().context());
        let origin = queue.origin();
        // SAFETY: the caller vouches for the work, it is ordered first, and it overlaps nothing that writes `early`.
        let queue_work =
            |overlaps| context.submit(|| unsafe { context.driver().launch(origin, &Launch { overlaps, ..launch }) });
        Self::now(queue, operands, || overlap::launch(queue, early, queue_work))
    }

    /// As `submit`, for work that is never captured, and that `work` queues itself. What it returns is kept until the tick.
    #[inline(always)]
    pub fn now<S, K>(queue: &Queue, operands: &impl Operands<S>, work: impl FnOnce() -> Result<K>) -> Result<()> {
        queue.refuse_capture()?;
        let mut visits = Visits::default();
        operands.try_each(
            #[inline(always)]
            |operand| operand.order(queue, &mut visits),
        )?;
        // Work that fails may have queued part of itself.
        let outcome = work();
        let point = queue.tick();
        operands.each(
            #[inline(always)]
            |operand| operand.note(point),
        );
        visits.end(point);
        outcome.map(drop)
    }
}
