//! Keeps threads out of the driver while the process exits and the driver is torn down.
//!
//! An `atexit` handler, which runs before the driver's own, closes the door and lets the calls
//! inside finish. A thread that arrives later is held there while the process ends, so that a busy
//! worker neither crashes nor reports an error that nobody should see.

use std::sync::Once;
use std::sync::atomic::Ordering::{Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::{Duration, Instant};

use crate::driver::calls::Seat;
use crate::error::{Error, Result};
use crate::primitives::{Padded, thread_number};

const NOBODY: usize = usize::MAX;

/// How long exit waits for calls in flight. One that waits for the device may never return.
const DRAIN: Duration = Duration::from_millis(500);

/// How long a late thread is held. It is let go in case a later exit handler joins it.
const HOLD: Duration = Duration::from_secs(10);

static EXITING_THREAD: AtomicUsize = AtomicUsize::new(NOBODY);

/// Which seats have a call in flight. A call that gets one needs no other atomic update.
static TAKEN: [Padded<AtomicBool>; Seat::COUNT] = [const { Padded(AtomicBool::new(false)) }; _];
/// The calls in flight that found their seat taken.
static WITHOUT_SEAT: AtomicUsize = AtomicUsize::new(0);

/// Must follow the driver's initialisation, because handlers run last to first.
pub fn watch() {
    extern "C" fn close() {
        EXITING_THREAD.store(thread_number(), SeqCst);
        let start = Instant::now();
        let is_any_inside = || TAKEN.iter().any(|seat| seat.0.load(SeqCst)) || WITHOUT_SEAT.load(SeqCst) > 0;
        while is_any_inside() && start.elapsed() < DRAIN {
            thread::sleep(Duration::from_micros(100));
        }
    }
    static WATCH: Once = Once::new();
    // SAFETY: the handler neither unwinds nor calls `exit`.
    WATCH.call_once(|| _ = unsafe { libc::atexit(close) });
}

/// One call in flight.
pub struct Inside(Option<Seat>);

impl Inside {
    /// It is this call's until the call ends.
    #[inline(always)]
    pub fn seat(&self) -> Option<Seat> {
        self.0
    }
}

#[inline(always)]
pub fn enter() -> Result<Inside> {
    let me = thread_number();
    let inside = Inside(Some(Seat(me % Seat::COUNT)).filter(|seat| !TAKEN[seat.0].0.swap(true, SeqCst)));
    if inside.0.is_none() {
        WITHOUT_SEAT.fetch_add(1, SeqCst);
    }
    match EXITING_THREAD.load(SeqCst) {
        NOBODY => Ok(inside),
        exiting => Err(turn_away(inside, exiting != me)),
    }
}

#[cold]
fn turn_away(inside: Inside, is_held: bool) -> Error {
    drop(inside);
    if is_held {
        thread::sleep(HOLD);
    }
    Error::Exiting
}

impl Drop for Inside {
    #[inline(always)]
    fn drop(&mut self) {
        match self.0 {
            Some(seat) => TAKEN[seat.0].0.store(false, Release),
            None => _ = WITHOUT_SEAT.fetch_sub(1, SeqCst),
        }
    }
}
