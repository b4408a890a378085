//! The record of one layer, and the ways to learn that its work has finished.
//!
//! Querying an event takes a lock that launches take too, so spinning on one slows the thread that is queuing the next work.
//! So behind a layer's event, the stream also writes the tick to a word of host memory, and waiters watch that.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use super::remote::Promise;
use crate::driver::EventKind;
use crate::error::{Error, Result};
use crate::primitives::{Instant, pause, spin_loop};
use crate::timeline::{Context, Mark, Queue};
use crate::wait::Wait;

/// After a fault the word is never written, so the event is asked this often too.
const QUERY_PERIOD: Duration = Duration::from_millis(5);

pub enum Layer {
    /// The word has the latest tick that the stream has reached. A graph's node would write the same tick in every replay, so
    /// a layer inside a graph has none.
    Local { mark: Arc<Mark>, word: Option<&'static AtomicU64> },
    /// In another process.
    Remote(Promise),
}

impl Layer {
    /// The work queued on `queue` so far.
    pub fn record(queue: &Queue) -> Result<Self> {
        let mark = queue.mark(EventKind::Plain)?;
        // SAFETY: the queue keeps its stream alive.
        let word =
            unsafe { queue.context().driver().announce(queue.raw(), queue.timeline().get(), mark.point().count()) }?;
        Ok(Self::Local { mark, word })
    }

    pub fn poll(&self) -> Result<bool> {
        match self {
            Self::Local { mark, .. } => Ok(mark.poll()?.then(|| tell_other_processes(mark)).is_some()),
            Self::Remote(promise) => promise.poll(),
        }
    }

    pub async fn finished(&self, context: &Context, wait: Wait) -> Result<()> {
        match self {
            // Many threads may wait for a finished layer, and this way they write nothing that they share.
            Self::Local { mark, .. } if mark.point().is_finished() => Ok(()),
            Self::Local { mark, word } => {
                let pause = if word.is_some() { spin_loop } else { pause };
                let outcome = match mark.reached_by(wait, pause, watch(mark.clone(), *word)).await {
                    // The event decides, since the write comes a moment after it, or never.
                    Err(Error::Timeout { .. }) if mark.poll()? => Ok(()),
                    outcome => outcome,
                };
                outcome.map(|()| tell_other_processes(mark))
            }
            Self::Remote(promise) => promise.finished(context, wait).await,
        }
    }
}

/// Says whether `mark` has been reached. Mostly it reads only the word, so it cannot slow the launching thread however fast
/// it spins. Two threads that record on one stream can leave the word behind the later layer, which the event then shows.
fn watch(mark: Arc<Mark>, word: Option<&'static AtomicU64>) -> impl FnMut() -> Result<bool> {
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

/// A layer that this process has seen finish inside a graph has finished for the others too, even if this one now ends.
fn tell_other_processes(mark: &Mark) {
    if mark.is_partial() {
        let (_, part) = mark.rank();
        mark.point().note_part_reached(part);
    }
}

impl fmt::Debug for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local { mark, .. } => mark.point().fmt(f),
            Self::Remote(promise) => promise.fmt(f),
        }
    }
}
