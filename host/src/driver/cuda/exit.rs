//! Keeps threads out of the driver while the process exits and the driver is torn down.
//!
//! An `atexit` handler, which runs before the driver's own, refuses new calls and lets those in
//! flight finish. A thread that calls later is put to sleep while the process ends, so that a busy
//! worker neither crashes nor reports an error that nobody should see.

use std::sync::Once;
use std::sync::atomic::Ordering::{Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::{Duration, Instant};

use crate::driver::calls::CounterRow;
use crate::error::{Error, Result};
use crate::primitives::{Padded, thread_number};

const NOBODY: usize = usize::MAX;

/// How long exit waits for calls in flight. One that waits for the device may never return.
const DRAIN: Duration = Duration::from_millis(500);

/// How long a late thread is held. It is let go in case a later exit handler joins it.
const HOLD: Duration = Duration::from_secs(10);

static EXITING_THREAD: AtomicUsize = AtomicUsize::new(NOBODY);

/// Which rows of the call counters a call in flight has to itself. A call that gets one needs no other atomic update.
static TAKEN: [Padded<AtomicBool>; CounterRow::COUNT] = [const { Padded(AtomicBool::new(false)) }; _];
/// The calls in flight that found their row taken.
static WITHOUT_ROW: AtomicUsize = AtomicUsize::new(0);

/// Must follow the driver's initialisation, because handlers run last to first.
pub fn watch() {
    extern "C" fn on_exit() {
        EXITING_THREAD.store(thread_number(), SeqCst);
        let start = Instant::now();
        let is_any_in_flight = || TAKEN.iter().any(|row| row.0.load(SeqCst)) || WITHOUT_ROW.load(SeqCst) > 0;
        while is_any_in_flight() && start.elapsed() < DRAIN {
            thread::sleep(Duration::from_micros(100));
        }
    }
    static WATCH: Once = Once::new();
    // SAFETY: the handler neither unwinds nor calls `exit`.
    WATCH.call_once(|| _ = unsafe { libc::atexit(on_exit) });
}

/// One call in flight.
pub struct CallGuard(Option<CounterRow>);

impl CallGuard {
    /// The row of the call counters that is this call's alone until it ends.
    #[inline(always)]
    pub fn row(&self) -> Option<CounterRow> {
        self.0
    }
}

#[inline(always)]
pub fn enter() -> Result<CallGuard> {
    let me = thread_number();
    let guard = CallGuard(Some(CounterRow(me % CounterRow::COUNT)).filter(|row| !TAKEN[row.0].0.swap(true, SeqCst)));
    if guard.0.is_none() {
        WITHOUT_ROW.fetch_add(1, SeqCst);
    }
    match EXITING_THREAD.load(SeqCst) {
        NOBODY => Ok(guard),
        exiting => Err(refuse(guard, exiting != me)),
    }
}

#[cold]
fn refuse(guard: CallGuard, is_held: bool) -> Error {
    drop(guard);
    if is_held {
        thread::sleep(HOLD);
    }
    Error::Exiting
}

impl Drop for CallGuard {
    #[inline(always)]
    fn drop(&mut self) {
        match self.0 {
            // Pairs with the swap of the next call to take the row, and with the exit handler's load.
            Some(row) => TAKEN[row.0].0.store(false, Release),
            None => _ = WITHOUT_ROW.fetch_sub(1, SeqCst),
        }
    }
}
