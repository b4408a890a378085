//! Keeping our events out of the driver's captures.
//!
//! An event behind the whole device spoils any capture, so it takes turns with ours. Another library's capture may
//! spread to any of its streams at any moment, so while we know of one, we record only on streams of our own.

use std::collections::HashSet;
use std::time::Duration;

use super::points::Points;
use crate::driver::{RawStream, SharedDriver};
use crate::error::{Error, Result};
use crate::primitives::Ordering::SeqCst;
use crate::primitives::{AtomicUsize, thread_number};
use crate::wait::{Deadline, Signal};

/// A capture is open while a user's code runs, and that could be waiting for the thread that wants an event.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct CaptureGate {
    ours: Signal<State>,
    /// How many captures other libraries have announced.
    theirs: AtomicUsize,
}

#[derive(Default)]
struct State {
    /// Each stream under capture, and the thread that is capturing it.
    captures: Vec<(RawStream, usize)>,
    recorders: usize,
    /// Other libraries' streams that are known to be alive, and so can be asked whether they are under capture.
    watched: HashSet<RawStream>,
}

impl CaptureGate {
    /// Whether events are being kept off other libraries' streams.
    #[inline]
    pub(super) fn is_hushed(&self) -> bool {
        self.theirs.load(SeqCst) > 0
    }

    /// Keeps events off other libraries' `streams`, and any that come later, until `unhush`.
    pub fn hush(&self, streams: impl FnOnce() -> Points) {
        self.theirs.fetch_add(1, SeqCst);
        streams().iter().for_each(|stream| stream.outlast_recorders());
        self.outlast_recorders();
    }

    pub fn unhush(&self) {
        self.theirs.fetch_sub(1, SeqCst);
    }

    /// Has a capture on `stream` respected although nobody announces it.
    ///
    /// # Safety
    /// The stream must be of this device, and stay alive until `unwatch` has returned.
    pub unsafe fn watch(&self, stream: RawStream) {
        self.ours.change(|state| _ = state.watched.insert(stream));
    }

    pub fn unwatch(&self, stream: RawStream) {
        self.ours.change(|state| _ = state.watched.remove(&stream));
        self.outlast_recorders();
    }

    /// Calls `record` while no capture is known to be open.
    pub(super) fn between_captures(&self, driver: &SharedDriver, record: impl FnOnce() -> Result<()>) -> Result<()> {
        let deadline = Deadline::after(PATIENCE);
        let enter = |state: &mut State| {
            if self.is_hushed() {
                return Some(Err(Error::Capturing { stream: RawStream::DEFAULT }));
            }
            let Some(&(stream, _)) = state.captures.first() else {
                state.recorders += 1;
                return Some(Ok(state.watched.clone()));
            };
            let is_ours = state.captures.iter().any(|&(_, thread)| thread == thread_number());
            (is_ours || deadline.remaining("").is_err()).then_some(Err(Error::Capturing { stream }))
        };
        let refuse_capture = |stream| {
            // SAFETY: the stream was being watched when this thread became a recorder, and `unwatch` waits for those.
            if unsafe { driver.is_capturing(stream) }? { Err(Error::Capturing { stream }) } else { Ok(()) }
        };
        let watched = self.ours.wait(Deadline::Never, "a capture to end", || Ok(()), enter)??;
        let outcome = watched.into_iter().try_for_each(refuse_capture).and_then(|()| record());
        self.ours.change(|state| state.recorders -= 1);
        outcome
    }

    /// Must come before the driver begins to capture `stream`.
    pub fn open(&self, stream: RawStream) {
        self.ours.change(|state| state.captures.push((stream, thread_number())));
        self.outlast_recorders();
    }

    /// Returns when no event is being recorded behind the whole device.
    fn outlast_recorders(&self) {
        let is_clear = |state: &mut State| (state.recorders == 0).then_some(());
        _ = self.ours.wait(Deadline::Never, "an event to be recorded", || Ok(()), is_clear);
    }

    pub fn close(&self, stream: RawStream) {
        self.ours.change(|state| state.captures.retain(|&(captured, _)| captured != stream));
    }
}
