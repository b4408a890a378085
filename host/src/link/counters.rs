//! The counters in which one end of a link shows how far each of its streams has got.
//!
//! A stream writes its own counter, which is quickest. The host raises it too, whenever any thread learns that the stream has
//! got further. Where the stream cannot write, the reactor makes sure that a thread does learn: for a mark that lies inside a
//! graph, for work that followed another device and so may have been lost, and for a driver that has no such write.

use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::exit;
use super::outbox::Outbox;
use super::segment::{HEADER_WORDS, Header, WORDS_BYTES};
use crate::allocator::Held;
use crate::driver::{EventKind, HostMapping};
use crate::error::{Error, Result};
use crate::id::HostAddress;
use crate::primitives::Mutex;
use crate::stream::Device;
use crate::sync::{COUNTER_WORDS, Threshold, Words};
use crate::timeline::{Context, Mark, Mirror, Point, Points, Queue, TimelineIndex, WHOLE_TICK};
use crate::wait::Deadline;
use crate::wait::reactor::{Rank, stepping};

/// A counter's value is a tick, with this many bits below it for how far into that tick a graph has got.
const PART_BITS: u32 = 20;
const LAST_PART: usize = (1 << PART_BITS) - 1;

/// After this many failed queries of one event in a row, the reactor stops asking and the link fails.
const MOST_FAILED_QUERIES: u32 = 100;

fn value_of((tick, part): Rank) -> u64 {
    tick << PART_BITS | part.min(LAST_PART) as u64
}

pub struct Counters {
    words: Arc<Words>,
    /// Streams can write only pinned memory. If there was no room for it, the link is slower.
    pinned: Option<(HostMapping, Held)>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    by_timeline: HashMap<TimelineIndex, Arc<Counter>>,
    /// The streams' own writes.
    writes: Points,
}

/// One timeline's.
pub struct Counter {
    words: Arc<Words>,
    /// Its first word, which is the stream's.
    start: usize,
    /// The highest value that it is sure to reach while the device works.
    promised: AtomicU64,
}

impl Counters {
    pub fn new(device: &Device, words: &Arc<Words>) -> Result<Self> {
        let (pool, address) = (device.pinned_pool(), HostAddress::of(words.all().as_ptr().cast_mut()));
        // SAFETY: the words are kept until they have been unregistered.
        let register = || unsafe { device.context().driver().register_host(address, WORDS_BYTES) };
        let pinned =
            match pool.obtain(WORDS_BYTES, Deadline::after(Duration::ZERO), || pool.hold(WORDS_BYTES, register)) {
                Err(error) if error.is_fatal() => return Err(error),
                outcome => outcome.ok(),
            };
        Ok(Self { words: words.clone(), pinned, state: Mutex::default() })
    }

    /// Where the peer will see `point` finish, if a thread of this process learns of it.
    pub fn mirror(&self, point: Point) -> Result<Threshold> {
        Ok(self.counter_until(point)?.threshold((point.count(), WHOLE_TICK)))
    }

    /// Calls `then` once the streams' writes have run, and gives back the pinned memory.
    pub fn close(&mut self, context: &Context, then: impl Fn() + Send + 'static) {
        let State { by_timeline, writes } = std::mem::take(self.state.get_mut());
        context.janitor().soon_after(writes.clone(), move || {
            let _until_written = &by_timeline;
            then();
            Ok(())
        });
        let Some((mapping, held)) = self.pinned.take() else { return };
        // Memory that is still registered must stay mapped, so a failure leaks it.
        let (driver, held, mut words) =
            (context.driver().clone(), held.leaving(), ManuallyDrop::new(Some(self.words.clone())));
        context.janitor().block_after(writes, move || {
            let _until_unpinned = &held;
            // SAFETY: the janitor has waited for every write to the words.
            unsafe { driver.unregister_host(mapping.host) }.map(|()| *words = None)
        });
    }

    /// The counter of `point`'s timeline, which the host will raise until that has finished.
    fn counter_until(&self, point: Point) -> Result<Arc<Counter>> {
        let by_timeline = &mut self.state.lock().by_timeline;
        let counter = match by_timeline.get(&point.timeline()) {
            Some(counter) => counter.clone(),
            None => {
                let counter = Counter::new(&self.words, HEADER_WORDS + by_timeline.len() * COUNTER_WORDS)?;
                by_timeline.entry(point.timeline()).or_insert(counter).clone()
            }
        };
        point.mirror_to(Arc::downgrade(&counter) as Weak<dyn Mirror>);
        Ok(counter)
    }

    /// Has `queue` write its tail to its counter. Returns whether it will.
    fn write_from(&self, queue: &Queue, counter: &Counter) -> bool {
        let Some((mapping, _)) = self.pinned.as_ref().filter(|_| queue.followed_peers().are_finished()) else {
            return false;
        };
        // With the lock held, a stream's values rise in the order that they are queued.
        let mut state = self.state.lock();
        let value = value_of((queue.tick().count(), WHOLE_TICK));
        let word = mapping.device.byte_add(counter.start * size_of::<u64>());
        // SAFETY: the queue keeps its stream alive, and the word stays pinned until the write has run.
        let is_queued = matches!(unsafe { queue.context().driver().announce_at(queue.raw(), word, value) }, Ok(true));
        if is_queued {
            state.writes.insert(queue.tick());
        }
        is_queued
    }
}

impl Outbox {
    /// Where the peer will see that the work on `queue` so far has finished.
    pub fn promise_tail(self: &Arc<Self>, queue: &Queue) -> Result<Threshold> {
        let tail = queue.tail();
        if tail.is_finished() {
            return Ok(Threshold::REACHED);
        }
        let counter = self.counters.counter_until(tail)?;
        if !self.counters.write_from(queue, &counter) {
            self.raise_when_reached(queue.mark(EventKind::Plain)?, counter.clone())?;
        }
        Ok(counter.promise((tail.count(), WHOLE_TICK)))
    }

    /// Where the peer will see that `mark` has been reached. `queue` is given if the mark has just been recorded on it.
    pub fn promise_mark(self: &Arc<Self>, mark: &Arc<Mark>, queue: Option<&Queue>) -> Result<Threshold> {
        // A part that a counter has no bits for is promised with the whole of its tick.
        let is_too_late = mark.is_partial() && mark.rank().1 >= LAST_PART;
        let mark = if is_too_late { mark.point().mark()? } else { Some(mark.clone()) };
        let Some(mark) = mark.filter(|mark| !mark.point().is_finished()) else { return Ok(Threshold::REACHED) };
        let counter = self.counters.counter_until(mark.point())?;
        if !queue.is_some_and(|queue| self.counters.write_from(queue, &counter)) {
            self.raise_when_reached(mark.clone(), counter.clone())?;
        }
        Ok(counter.promise(mark.rank()))
    }

    /// The link stays open until it has.
    fn raise_when_reached(self: &Arc<Self>, mark: Arc<Mark>, counter: Arc<Counter>) -> Result<()> {
        let (outbox, awaited, mut failures) = (self.clone(), mark.clone(), 0);
        let step = move || {
            let outcome = awaited.poll();
            failures = if outcome.is_err() { failures + 1 } else { 0 };
            match outcome {
                Ok(true) => counter.raise(awaited.rank()),
                Err(error) if error.is_fatal() || failures == MOST_FAILED_QUERIES => outbox.fail(error),
                Ok(false) | Err(_) => return Ok(None),
            }
            Ok(Some(()))
        };
        mark.in_turn(stepping(step)).map(|task| task.detach())
    }
}

impl Counter {
    fn new(words: &Arc<Words>, start: usize) -> Result<Arc<Self>> {
        if start + COUNTER_WORDS > words.all().len() {
            return Err(Error::unavailable("another stream for the link", "over 8,000 use it; open another link"));
        }
        let counter = Arc::new(Self { words: words.clone(), start, promised: AtomicU64::new(0) });
        exit::wait_for(&counter);
        Ok(counter)
    }

    pub fn promised(&self) -> u64 {
        self.promised.load(SeqCst)
    }

    /// How far it has yet to rise for a peer that waits for `value`. A peer that has been told of a failure waits for nothing.
    pub fn distance_to(&self, value: u64) -> u64 {
        if Header::of(&self.words).is_failed() { 0 } else { value.saturating_sub(self.words.counter(self.start)) }
    }

    fn threshold(&self, rank: Rank) -> Threshold {
        Threshold { counter: self.start, value: value_of(rank) }
    }

    fn promise(&self, rank: Rank) -> Threshold {
        self.promised.fetch_max(value_of(rank), SeqCst);
        self.threshold(rank)
    }
}

impl Mirror for Counter {
    fn raise(&self, (tick, part): Rank) {
        // The last value of a tick stands for all of it, which no part proves.
        let part = if part == WHOLE_TICK { part } else { part.min(LAST_PART - 1) };
        self.words.all()[self.start + 1].fetch_max(value_of((tick, part)), SeqCst);
    }
}
