//! Lets futures go one at a time, oldest first, and wakes only the one whose turn has come.
//!
//! It saves wakes and protects nothing, so a turn can be taken from a future that sits on it.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::primitives::Mutex;
use crate::signal::Signal;

#[derive(Default)]
pub struct Turns(Mutex<State>);

#[derive(Default)]
struct State {
    issued: u64,
    /// Whose turn it is. Nobody waits while it is nobody's.
    current: Option<u64>,
    /// Each is set when its turn comes.
    waiting: BTreeMap<u64, Arc<Signal<bool>>>,
    admits_all: bool,
}

/// A place in the line, and then the turn, until it is dropped.
pub struct Turn<'a> {
    turns: &'a Turns,
    number: u64,
}

impl Turns {
    pub async fn take(&self) -> Turn<'_> {
        let (turn, admitted) = self.join();
        if let Some(admitted) = admitted {
            _ = admitted.taken(std::future::pending(), |is_admitted| is_admitted.then_some(())).await;
        }
        turn
    }

    /// Gives the turn to the next. Whoever had it goes on too.
    pub fn pass_on(&self) {
        self.pass_on_if(|_| true);
    }

    /// For news that is everyone's, from now on.
    pub fn admit_all(&self) {
        let mut state = self.0.lock();
        state.admits_all = true;
        let waiting = std::mem::take(&mut state.waiting);
        drop(state);
        waiting.values().for_each(|admitted| admitted.change(|is_admitted| *is_admitted = true));
    }

    fn join(&self) -> (Turn<'_>, Option<Arc<Signal<bool>>>) {
        let state = &mut *self.0.lock();
        state.issued += 1;
        let number = state.issued;
        let must_wait = *state.current.get_or_insert(number) != number && !state.admits_all;
        (Turn { turns: self, number }, must_wait.then(|| state.waiting.entry(number).or_default().clone()))
    }

    fn pass_on_if(&self, is_due: impl FnOnce(&mut State) -> bool) {
        let mut state = self.0.lock();
        if is_due(&mut state) {
            let (number, admitted) = state.waiting.pop_first().unzip();
            state.current = number;
            drop(state);
            admitted.inspect(|admitted| admitted.change(|is_admitted| *is_admitted = true));
        }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.turns
            .pass_on_if(|state| state.waiting.remove(&self.number).is_none() && state.current == Some(self.number));
    }
}
