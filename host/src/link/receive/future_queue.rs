//! Admits futures one at a time, oldest first, and wakes only the one that it admits.
//!
//! It saves wakes and protects nothing, so the next can be admitted while an earlier one is still there.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::primitives::Mutex;
use crate::wait::{Signal, Wait};

#[derive(Default)]
pub struct FutureQueue(Mutex<State>);

#[derive(Default)]
struct State {
    issued: u64,
    /// The latest to be admitted, until it leaves. Nobody waits while there is none.
    admitted: Option<u64>,
    /// Each is set when its future is admitted.
    waiting: BTreeMap<u64, Arc<Signal<bool>>>,
    admits_all: bool,
    /// How many `admit_more` has let in since a future last was polled on its admission.
    unanswered: usize,
}

/// A future's place, until it is dropped.
pub struct Place<'a> {
    queue: &'a FutureQueue,
    number: u64,
}

impl FutureQueue {
    /// Ends when the caller has been admitted.
    pub async fn enter(&self) -> Place<'_> {
        let (place, signal) = self.join();
        if let Some(signal) = signal {
            _ = signal.until(Wait::Awaited, "its admission", None, |is_admitted| is_admitted.then_some(())).await;
            self.0.lock().unanswered = 0;
        }
        place
    }

    /// For when those that were admitted may never be polled again. It admits twice as many each time until one is, so
    /// thousands of them are passed in a second or two.
    pub fn admit_more(&self) {
        let mut state = self.0.lock();
        let count = (state.unanswered + 1).min(state.waiting.len());
        state.unanswered += count;
        drop(state);
        (0..count.max(1)).for_each(|_| self.admit_next_if(|_| true));
    }

    /// Admits every future, now and later. It is for the end of a queue, which they all must see.
    pub fn admit_all(&self) {
        let mut state = self.0.lock();
        state.admits_all = true;
        let waiting = std::mem::take(&mut state.waiting);
        drop(state);
        waiting.values().for_each(|signal| signal.change(|is_admitted| *is_admitted = true));
    }

    /// With a signal if it must wait.
    fn join(&self) -> (Place<'_>, Option<Arc<Signal<bool>>>) {
        let state = &mut *self.0.lock();
        state.issued += 1;
        let number = state.issued;
        let must_wait = *state.admitted.get_or_insert(number) != number && !state.admits_all;
        (Place { queue: self, number }, must_wait.then(|| state.waiting.entry(number).or_default().clone()))
    }

    fn admit_next_if(&self, is_due: impl FnOnce(&mut State) -> bool) {
        let mut state = self.0.lock();
        if is_due(&mut state) {
            let (number, signal) = state.waiting.pop_first().unzip();
            state.admitted = number;
            drop(state);
            signal.inspect(|signal| signal.change(|is_admitted| *is_admitted = true));
        }
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.queue.admit_next_if(|state| {
            state.waiting.remove(&self.number);
            state.admitted == Some(self.number)
        });
    }
}
