//! Holds up the process's exit while work that it has promised to another is unfinished, and is getting done.
//!
//! A program that sends a buffer and returns from `main` has done nothing wrong, but its queued work would die with it.

use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use super::counter::Counter;
use crate::builtin::Stall;
use crate::driver::Process;
use crate::primitives::{Mutex, global};
use crate::wait::{Deadline, poll_until};

/// How long it waits for any counter to rise. A stream that is stuck must not keep the process from ending.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// The same if a stall is held. An exit runs no destructor, so that is likely never to be released.
const LONGEST_STALLED_WAIT: Duration = Duration::from_secs(2);

global!(static COUNTERS: Mutex<Vec<Weak<Counter>>>);

/// The process that has the list. In a forked child its counters are the parent's, and its lock may be held for ever.
static OWNER: OnceLock<Process> = OnceLock::new();

/// Makes an exit wait for `counter` to reach what was promised, for as long as that lives.
pub fn wait_for(counter: &Arc<Counter>) {
    let owner = OWNER.get_or_init(|| {
        // SAFETY: the handler neither unwinds nor calls `exit`. Handlers run last to first, so the driver is still there.
        _ = unsafe { libc::atexit(wait) };
        Process::current()
    });
    if owner.is_current() {
        let mut counters = COUNTERS.lock();
        if counters.len() == counters.capacity() {
            counters.retain(|known| known.strong_count() > 0);
        }
        counters.push(Arc::downgrade(counter));
    }
}

/// It calls no driver: the streams and the reactor go on raising the counters meanwhile.
extern "C" fn wait() {
    if OWNER.get().is_some_and(|owner| owner.is_current()) {
        // What other threads promise from now on does not count, or it might never end.
        let owed = Vec::from_iter(COUNTERS.lock().iter().filter_map(Weak::upgrade).map(|it| (it.promised(), it)));
        let left = || owed.iter().map(|(value, counter)| u128::from(counter.distance_to(*value))).sum::<u128>();
        let longest = if Stall::is_any_held() { LONGEST_STALLED_WAIT } else { LONGEST_WAIT };
        while let before @ 1.. = left()
            && poll_until(Deadline::after(longest), "promised work to finish", || Ok(left() < before)).is_ok()
        {}
    }
}
