//! The counters in which one end of a link shows how far each of its streams has got.
//!
//! A stream writes its own counter, which is quickest. The host raises it too, whenever it learns that the stream has got
//! further, and before any thread here can see that. So work that was seen to finish stays finished if the process is killed.

use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::counter::{Counter, value_of};
use super::exit;
use crate::allocator::Held;
use crate::driver::HostMapping;
use crate::error::Result;
use crate::id::HostAddress;
use crate::link::transport::shared_memory::WORDS_BYTES;
use crate::primitives::Mutex;
use crate::stream::Device;
use crate::sync::Words;
use crate::timeline::{Context, Mirror, Point, Points, Queue, TimelineIndex, WHOLE_TICK};
use crate::wait::Deadline;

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

    /// Calls `then` once the streams' writes have run, and gives back the pinned memory.
    pub fn close(&mut self, context: &Context, then: impl Fn() + Send + 'static) {
        let State { by_timeline, writes } = std::mem::take(self.state.get_mut());
        context.reclaimer().soon_after(writes.clone(), move || {
            let _until_written = &by_timeline;
            then();
            Ok(())
        });
        let Some((mapping, held)) = self.pinned.take() else { return };
        // Memory that is still registered must stay mapped, so a failure leaks it.
        let mut words = ManuallyDrop::new(Some(self.words.clone()));
        held.free_after(context, writes, move |driver| {
            // SAFETY: the reclaimer has waited for every write to the words.
            unsafe { driver.unregister_host(mapping.host) }.map(|()| *words = None)
        });
    }

    /// The counter of `point`'s timeline, which the host will raise until that has finished.
    pub fn until(&self, point: Point) -> Result<Arc<Counter>> {
        let by_timeline = &mut self.state.lock().by_timeline;
        let counter = match by_timeline.get(&point.timeline()) {
            Some(counter) => counter.clone(),
            None => {
                let counter = Counter::new(&self.words, by_timeline.len())?;
                exit::wait_for(&counter);
                by_timeline.entry(point.timeline()).or_insert(counter).clone()
            }
        };
        point.mirror_to(Arc::downgrade(&counter) as Weak<dyn Mirror>);
        Ok(counter)
    }

    /// Has `queue` write its tail to its counter. Returns whether it will.
    pub fn write_from(&self, queue: &Queue, counter: &Counter) -> bool {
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
