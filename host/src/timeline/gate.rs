//! Keeping our events out of the driver's graph captures.
//!
//! An event behind the whole device invalidates any capture that is open, so it waits for ours to end, and ours wait for
//! it. Another library's capture may spread to any of its streams at any moment, so while we know of one, we record
//! events only on streams of our own.

use std::collections::HashSet;
use std::time::Duration;

use crate::driver::{RawStream, SharedDriver};
use crate::error::{Error, Result};
use crate::primitives::Ordering::SeqCst;
use crate::primitives::{AtomicUsize, thread_number};
use crate::wait::{Deadline, Signal};

/// How long an event waits for a capture. That is open while a user's code runs, which could be waiting for this thread.
const TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct CaptureGate {
    state: Signal<State>,
    /// How many captures other libraries have announced.
    foreign_captures: AtomicUsize,
}

#[derive(Default)]
struct State {
    /// Each of our streams that is under capture, and the thread that is capturing it.
    captures: Vec<(RawStream, usize)>,
    /// How many threads are recording an event behind the whole device.
    recorders: usize,
    /// Other libraries' streams that are known to be alive, and so can be asked whether they are under capture.
    watched: HashSet<RawStream>,
}

impl CaptureGate {
    /// Must come before the driver begins to capture our `stream`.
    pub fn open(&self, stream: RawStream) {
        self.state.change(|state| state.captures.push((stream, thread_number())));
        self.wait_for_recorders();
    }

    pub fn close(&self, stream: RawStream) {
        self.state.change(|state| state.captures.retain(|&(captured, _)| captured != stream));
    }

    /// Keeps events off other libraries' streams until `close_foreign`. One that is being recorded on such a stream may still land.
    pub fn open_foreign(&self) {
        self.foreign_captures.fetch_add(1, SeqCst);
        self.wait_for_recorders();
    }

    pub fn close_foreign(&self) {
        self.foreign_captures.fetch_sub(1, SeqCst);
    }

    #[inline]
    pub(super) fn has_foreign_capture(&self) -> bool {
        self.foreign_captures.load(SeqCst) > 0
    }

    /// Has `between_captures` ask the driver about `stream`, whose capture nobody may announce.
    ///
    /// # Safety
    /// The stream must be of this device, and stay alive until `unwatch` has returned.
    pub unsafe fn watch(&self, stream: RawStream) {
        self.state.change(|state| _ = state.watched.insert(stream));
    }

    pub fn unwatch(&self, stream: RawStream) {
        self.state.change(|state| _ = state.watched.remove(&stream));
        self.wait_for_recorders();
    }

    /// Calls `record` while no capture is known to be open.
    pub(super) fn between_captures(&self, driver: &SharedDriver, record: impl FnOnce() -> Result<()>) -> Result<()> {
        let deadline = Deadline::after(TIMEOUT);
        let enter = |state: &mut State| {
            if self.has_foreign_capture() {
                return Some(Err(Error::Capturing { stream: RawStream::DEFAULT }));
            }
            let Some(&(stream, _)) = state.captures.first() else {
                state.recorders += 1;
                return Some(Ok(state.watched.clone()));
            };
            let is_ours = state.captures.iter().any(|&(_, thread)| thread == thread_number());
            (is_ours || deadline.has_passed()).then_some(Err(Error::Capturing { stream }))
        };
        let refuse_driver_capture = |stream| {
            // SAFETY: the stream was being watched when this thread became a recorder, and `unwatch` waits for those.
            if unsafe { driver.is_capturing(stream) }? { Err(Error::Capturing { stream }) } else { Ok(()) }
        };
        let watched = self.state.wait(Deadline::Never, "a capture to end", || Ok(()), enter)??;
        let outcome = watched.into_iter().try_for_each(refuse_driver_capture).and_then(|()| record());
        self.state.change(|state| state.recorders -= 1);
        outcome
    }

    /// Returns when no event is being recorded behind the whole device.
    fn wait_for_recorders(&self) {
        let is_clear = |state: &mut State| (state.recorders == 0).then_some(());
        _ = self.state.wait(Deadline::Never, "an event to be recorded", || Ok(()), is_clear);
    }
}
