//! An event behind the whole device spoils any capture that the driver is making, so the two take turns.

use std::time::Duration;

use crate::driver::RawStream;
use crate::error::{Error, Result};
use crate::primitives::thread_number;
use crate::signal::Signal;
use crate::wait::Deadline;

/// A capture is open while a user's code runs, and that could be waiting for the thread that wants an event.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct CaptureGate(Signal<State>);

#[derive(Default)]
struct State {
    /// Each stream under capture, and the thread that is capturing it.
    captures: Vec<(RawStream, usize)>,
    recorders: usize,
}

impl CaptureGate {
    /// Calls `record` while no capture is open.
    pub(super) fn between_captures(&self, record: impl FnOnce() -> Result<()>) -> Result<()> {
        let deadline = Deadline::after(PATIENCE);
        let enter = |state: &mut State| {
            let Some(&(stream, _)) = state.captures.first() else {
                state.recorders += 1;
                return Some(Ok(()));
            };
            let is_ours = state.captures.iter().any(|&(_, thread)| thread == thread_number());
            (is_ours || deadline.remaining("").is_err()).then_some(Err(Error::Capturing { stream }))
        };
        self.0.wait(Deadline::Never, "a capture to end", || Ok(()), enter)??;
        let outcome = record();
        self.0.change(|state| state.recorders -= 1);
        outcome
    }

    /// Must come before the driver begins to capture `stream`.
    pub fn open(&self, stream: RawStream) {
        self.0.change(|state| state.captures.push((stream, thread_number())));
        let is_clear = |state: &mut State| (state.recorders == 0).then_some(());
        _ = self.0.wait(Deadline::Never, "an event to be recorded", || Ok(()), is_clear);
    }

    pub fn close(&self, stream: RawStream) {
        self.0.change(|state| state.captures.retain(|&(captured, _)| captured != stream));
    }
}
