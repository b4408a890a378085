//! A mark that threads can watch without calling the driver.
//!
//! Querying an event takes a lock that launches take too, so spinning on one slows the thread that is
//! queuing the next work. Behind a beacon's event, the stream also writes the tick to a word of host memory.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crate::driver::EventKind;
use crate::error::Result;
use crate::primitives::{Instant, pause, spin_loop};
use crate::timeline::{Mark, Queue};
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
        // Two threads that light beacons on one stream can leave the word behind the later one.
        if self.mark.point().is_finished() {
            return Ok(());
        }
        let pause = if self.word.is_some() { spin_loop } else { pause };
        let outcome = poll_pausing(pause, deadline, "GPU work to finish", lookout(&*self.mark, self.word));
        // The event has the last word, since the write comes a moment after it, or never.
        outcome.or_else(|error| if self.mark.poll()? { Ok(()) } else { Err(error) })
    }

    /// As `wait`, by way of the reactor.
    pub async fn reached(&self) -> Result<()> {
        self.mark.reached_by(lookout(self.mark.clone(), self.word)).await
    }
}

/// Says whether `mark` has been reached. Mostly it reads only copies and the word, so it cannot slow the launching thread
/// however fast it spins.
fn lookout(mark: impl Deref<Target = Mark>, word: Option<&'static AtomicU64>) -> impl FnMut() -> Result<bool> {
    let (count, start, mut next_query) = (mark.point().count(), Instant::now(), QUERY_PERIOD);
    move || match word {
        Some(word) if word.load(Ordering::SeqCst) >= count => mark.note_reached().map(|()| true),
        Some(_) if start.elapsed() < next_query => Ok(false),
        _ => {
            next_query = start.elapsed() + QUERY_PERIOD;
            mark.poll()
        }
    }
}

/// A graph's node would announce the same tick in every replay, so its event is asked instead.
impl From<Arc<Mark>> for Beacon {
    fn from(mark: Arc<Mark>) -> Self {
        Self { mark, word: None }
    }
}

impl std::fmt::Debug for Beacon {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.mark.point().fmt(f)
    }
}
