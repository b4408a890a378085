//! What has come over a link and has not been received: a queue for each kind, and those who wait on it.

use std::alloc::Layout;
use std::collections::VecDeque;
use std::ops::Index;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use super::buffer::IncomingBuffer;
use super::future_queue::FutureQueue;
use crate::error::{Error, Result};
use crate::link::send::loans::Loans;
use crate::link::transport::socket::FREE_DESCRIPTOR;
use crate::sync::ContextProgress;
use crate::wait::{Deadline, Signal, Wait};

/// How long a receive that has no timeout waits for the process to close a descriptor. It may be the one thread that could.
const LONGEST_SHORTAGE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub enum Kind {
    Lent,
    HandedOver,
    Progress,
}

#[derive(Clone)]
pub enum Item {
    Buffer(Arc<IncomingBuffer>),
    Progress(ContextProgress),
}

impl Item {
    pub fn buffer(&self) -> Option<&Arc<IncomingBuffer>> {
        if let Self::Buffer(buffer) = self { Some(buffer) } else { None }
    }

    /// Whether the sender's work on it has finished. It is an error if that will never be seen.
    fn poll(&self) -> Result<bool> {
        self.buffer().map_or(Ok(true), |buffer| buffer.promise.poll())
    }
}

#[derive(Default)]
pub struct Inbox {
    queues: [ItemQueue; 3],
    /// They are closed as their returns come.
    pub loans: Loans,
}

impl Index<Kind> for Inbox {
    type Output = ItemQueue;

    fn index(&self, kind: Kind) -> &ItemQueue {
        &self.queues[kind as usize]
    }
}

impl Inbox {
    /// Says why nothing more will come.
    pub fn end(&self, error: &Error) {
        self.queues.iter().for_each(|queue| queue.end(error));
    }

    /// Drops what has come, and whatever comes from now on.
    pub fn close(&self) {
        for queue in &self.queues {
            let _unreceived = queue.state.change(|state| {
                state.is_closed = true;
                std::mem::take(&mut state.items)
            });
        }
    }

    /// Keeps a future that is no longer polled from holding up the others. It must be called now and then, for as long as
    /// it returns true.
    pub fn unblock(&self) -> bool {
        self.queues.each_ref().map(ItemQueue::unblock).contains(&true)
    }
}

/// The items of one kind. The first stays in its place while it is prepared, so a receive that fails or is cancelled
/// loses nothing.
#[derive(Default)]
pub struct ItemQueue {
    state: Signal<State>,
    /// Only the future that has been admitted watches the state, so an item wakes one.
    futures: FutureQueue,
    /// One more than the number of the item that `unblock` last found ready and not taken.
    overdue: AtomicU64,
}

#[derive(Default)]
struct State {
    items: VecDeque<Item>,
    /// How many have been taken, and so the number of the first.
    taken: u64,
    ended: Option<Error>,
    is_closed: bool,
    /// Since when more may have been kept out by a lack of descriptors.
    short_since: Option<Instant>,
}

impl ItemQueue {
    pub fn push(&self, item: Item) {
        let _unwanted = self.state.change(|state| {
            state.items.push_back(item);
            state.items.pop_back_if(|_| state.is_closed)
        });
    }

    /// Waits for the next item. A buffer has then been prepared for elements of this layout.
    pub async fn receive(&self, element: Layout, wait: Wait) -> Result<Item> {
        let _place = if let Wait::Awaited = wait { Some(self.futures.enter().await) } else { None };
        loop {
            let start = matches!(wait, Wait::Awaited | Wait::Blocking(Deadline::Never)).then(Instant::now);
            let (number, item) =
                match self.state.until(wait, "the other process to send", None, |it| it.first(start)).await {
                    Err(Error::Timeout { timeout, .. }) if self.is_short() => {
                        return Err(Error::Timeout { awaited: FREE_DESCRIPTOR, timeout });
                    }
                    outcome => outcome??,
                };
            let prepared = if let Some(buffer) = item.buffer() { buffer.prepare(element, wait).await } else { Ok(()) };
            let pop = |it: &mut State| it.items.pop_front_if(|_| it.taken == number).inspect(|_| it.taken += 1);
            // Another thread may have taken it meanwhile, and this one then goes on to the next.
            match (prepared, item.poll()) {
                (Ok(()), _) if self.state.change(pop).is_some() => return Ok(item),
                // It is passed over, since those behind it may be whole.
                (Err(_), Err(loss)) if self.state.change(pop).is_some() => return Err(loss),
                // Another thread has prepared this same buffer, and that is what took the room.
                (Err(Error::OutOfMemory { .. }), _) if item.buffer().is_some_and(|it| it.is_prepared()) => {}
                (Err(error), Ok(_)) => return Err(error),
                _ => {}
            }
        }
    }

    /// While it is short, each call also has the futures look at the time.
    pub fn note_shortage(&self, is_short: bool) {
        if is_short || self.is_short() {
            self.state
                .change(|state| state.short_since = is_short.then(|| state.short_since.unwrap_or_else(Instant::now)));
        }
    }

    pub fn end(&self, error: &Error) {
        if self.state.read(|state| state.ended.is_none()) {
            self.state.change(|state| state.ended = Some(error.clone()));
        }
    }

    fn is_short(&self) -> bool {
        self.state.read(|state| state.short_since.is_some())
    }

    /// Admits more futures if the same item was ready last time. Returns whether there may be any more items.
    fn unblock(&self) -> bool {
        let (ready, is_over) = self.state.read(|state| {
            let ready = state.items.front().filter(|first| first.poll().unwrap_or(true)).map(|_| state.taken + 1);
            (ready, state.items.is_empty() && (state.ended.is_some() || state.is_closed))
        });
        if is_over {
            self.futures.admit_all();
        } else if ready.is_some_and(|ready| self.overdue.swap(ready, SeqCst) == ready) {
            self.futures.admit_more();
        }
        !is_over
    }
}

impl State {
    /// The first item and its number, or None while one may still come. A wait that has a `start` gives up on a shortage of
    /// descriptors.
    fn first(&self, start: Option<Instant>) -> Option<Result<(u64, Item)>> {
        if let Some(first) = self.items.front() {
            return Some(Ok((self.taken, first.clone())));
        }
        let shortage = start.zip(self.short_since).map(|(start, since)| start.max(since).elapsed());
        if shortage.is_some_and(|shortage| shortage >= LONGEST_SHORTAGE) {
            return Some(Err(Error::Timeout { awaited: FREE_DESCRIPTOR, timeout: LONGEST_SHORTAGE }));
        }
        self.ended.clone().map(Err)
    }
}
