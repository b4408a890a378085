//! What has come over a link and has not been received: a queue for each kind, and those who wait on it.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use super::incoming::IncomingBuffer;
use super::loan::Loans;
use super::socket::FREE_DESCRIPTOR;
use super::wait_list::WaitList;
use crate::error::{Error, Result};
use crate::sync::ContextProgress;
use crate::wait::{Deadline, Signal};

/// How long a receive that has no timeout waits for the process to close a descriptor. It may be the one thread that could.
const LONGEST_SHORTAGE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Inbox {
    pub(super) lent: Parcels<Arc<IncomingBuffer>>,
    pub(super) handed_over: Parcels<Arc<IncomingBuffer>>,
    pub(super) passes: Parcels<ContextProgress>,
    pub(super) loans: Loans,
}

impl Inbox {
    /// Says why nothing more will come.
    pub(super) fn end(&self, error: &Error) {
        self.lent.end(error);
        self.handed_over.end(error);
        self.passes.end(error);
    }

    /// Drops what has come, and whatever comes from now on.
    pub(super) fn close(&self) {
        self.lent.close();
        self.handed_over.close();
        self.passes.close();
    }

    /// Keeps a future that is no longer polled from holding up the others. It must be called now and then, for as long as
    /// it returns true.
    pub(super) fn unblock(&self) -> bool {
        self.lent.unblock(|it| it.is_settled())
            | self.handed_over.unblock(|it| it.is_settled())
            | self.passes.unblock(|_| true)
    }
}

impl fmt::Debug for Inbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inbox").finish_non_exhaustive()
    }
}

/// The parcels of one kind. The first stays in its place while it is made ready, so a receive that fails or is cancelled
/// loses nothing.
pub(super) struct Parcels<T> {
    state: Signal<State<T>>,
    /// Only the future that has been admitted watches the state, so a parcel wakes one.
    pub futures: WaitList,
    /// One more than the number of the parcel that `unblock` last found ready and not taken.
    overdue: AtomicU64,
}

struct State<T> {
    parcels: VecDeque<T>,
    /// How many have been taken, and so the number of the first.
    taken: u64,
    ended: Option<Error>,
    is_closed: bool,
    /// Since when more may have been kept out by a lack of descriptors.
    short_since: Option<Instant>,
}

impl<T> Default for Parcels<T> {
    fn default() -> Self {
        Self { state: Signal::default(), futures: WaitList::default(), overdue: AtomicU64::new(0) }
    }
}

impl<T> Default for State<T> {
    fn default() -> Self {
        Self { parcels: VecDeque::new(), taken: 0, ended: None, is_closed: false, short_since: None }
    }
}

impl<T: Clone> Parcels<T> {
    pub fn push(&self, parcel: T) {
        let _unwanted = self.state.change(|state| {
            state.parcels.push_back(parcel);
            state.parcels.pop_back_if(|_| state.is_closed)
        });
    }

    /// Blocks until there is a first parcel, and returns its number and a copy.
    pub fn first(&self, deadline: Deadline) -> Result<(u64, T)> {
        let start = matches!(deadline, Deadline::Never).then(Instant::now);
        match self.state.wait(deadline, "the other process to send", || Ok(()), |state| state.first(start)) {
            Err(Error::Timeout { timeout, .. }) if self.state.read(|state| state.short_since.is_some()) => {
                Err(Error::Timeout { awaited: FREE_DESCRIPTOR, timeout })
            }
            outcome => outcome?,
        }
    }

    /// As `first`, as a future.
    pub async fn first_async(&self) -> Result<(u64, T)> {
        let start = Some(Instant::now());
        self.state.taken(std::future::pending(), |state| state.first(start)).await?
    }

    /// Removes the parcel of that number, unless another thread has. Returns whether this one did.
    pub fn take(&self, number: u64) -> bool {
        let taken = self
            .state
            .change(|state| state.parcels.pop_front_if(|_| state.taken == number).inspect(|_| state.taken += 1));
        taken.is_some()
    }

    /// While it is short, each call also has the futures look at the time.
    pub fn note_shortage(&self, is_short: bool) {
        if is_short || self.state.read(|state| state.short_since.is_some()) {
            self.state
                .change(|state| state.short_since = is_short.then(|| state.short_since.unwrap_or_else(Instant::now)));
        }
    }

    pub fn end(&self, error: &Error) {
        if self.state.read(|state| state.ended.is_none()) {
            self.state.change(|state| state.ended = Some(error.clone()));
        }
    }

    fn close(&self) {
        let _unreceived = self.state.change(|state| {
            state.is_closed = true;
            std::mem::take(&mut state.parcels)
        });
    }

    /// Admits more futures if the same parcel was ready last time. Returns whether there may be any more.
    fn unblock(&self, is_ready: impl FnOnce(&T) -> bool) -> bool {
        let (ready, is_over) = self.state.read(|state| {
            let ready = state.parcels.front().filter(|first| is_ready(first)).map(|_| state.taken + 1);
            (ready, state.parcels.is_empty() && (state.ended.is_some() || state.is_closed))
        });
        if is_over {
            self.futures.admit_all();
        } else if ready.is_some_and(|ready| self.overdue.swap(ready, SeqCst) == ready) {
            self.futures.admit_more();
        }
        !is_over
    }
}

impl<T: Clone> State<T> {
    /// None while one may still come. A wait that has a `start` gives up on a shortage of descriptors.
    fn first(&self, start: Option<Instant>) -> Option<Result<(u64, T)>> {
        if let Some(first) = self.parcels.front() {
            return Some(Ok((self.taken, first.clone())));
        }
        let shortage = start.zip(self.short_since).map(|(start, since)| start.max(since).elapsed());
        if shortage.is_some_and(|shortage| shortage >= LONGEST_SHORTAGE) {
            return Some(Err(Error::Timeout { awaited: FREE_DESCRIPTOR, timeout: LONGEST_SHORTAGE }));
        }
        self.ended.clone().map(Err)
    }
}
