//! A mark that threads can watch without calling the driver.
//!
//! Querying an event takes a lock that launches take too, so spinning on one slows the thread that is
//! queuing the next work. Behind a beacon's event, the stream also writes the tick to a word of host memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crate::driver::EventKind;
use crate::error::Result;
use crate::primitives::{Instant, pause, spin_loop};
use crate::queue::Queue;
use crate::timeline::Mark;
use crate::wait::{Deadline, poll_pausing};

/// After a fault the word is never written, so the event is asked this often too.
const QUERY_PERIOD: Duration = Duration::from_millis(5);

pub struct Beacon {
    pub mark: Arc<Mark>,
    /// The latest tick that the stream has announced, if the driver can announce one.
    word: Option<&'static AtomicU64>,
}

impl Beacon {
    /// Marks the tail of `queue`.
    pub fn light(queue: &Queue) -> Result<Self> {
        let mark = queue.mark(EventKind::Plain)?;
        // SAFETY: the queue keeps its stream alive.
        let word =
            unsafe { queue.context().driver().announce(queue.raw(), queue.timeline().get(), mark.point().count()) }?;
        Ok(Self { mark, word })
    }

    /// Blocks until the work before the mark has finished.
    pub fn wait(&self, deadline: Deadline) -> Result<()> {
        let (point, start, mut next_query) = (self.mark.point(), Instant::now(), QUERY_PERIOD);
        // Two threads that light beacons on one stream can leave the word behind the later one.
        if point.is_finished() {
            return Ok(());
        }
        // The spin reads only copies and the word, so it cannot slow the launching thread however fast it is.
        let (word, pause) = (self.word, if self.word.is_some() { spin_loop } else { pause });
        let outcome = poll_pausing(pause, deadline, "GPU work to finish", || match word {
            Some(word) if word.load(Ordering::SeqCst) >= point.count() => self.mark.note_reached().map(|()| true),
            Some(_) if start.elapsed() < next_query => Ok(false),
            _ => {
                next_query += QUERY_PERIOD;
                self.mark.poll()
            }
        });
        // The event has the last word, since the write comes a moment after it, or never.
        outcome.or_else(|error| if self.mark.poll()? { Ok(()) } else { Err(error) })
    }
}

impl std::fmt::Debug for Beacon {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.mark.point().fmt(f)
    }
}
