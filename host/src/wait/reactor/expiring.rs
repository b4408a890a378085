//! Tasks whose result others may need, such as memory. A future may never be polled again, so such a result expires.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Poll;
use std::time::Duration;

use super::task::Outcome;
use super::thread::Reactor;
use crate::error::Result;
use crate::wait::Deadline;

/// How long a result is kept. It is far longer than an executor takes to poll a task that has been woken.
const LIFETIME: Duration = Duration::from_secs(1);

/// The most times that it is halved or doubled.
const MOST_STEPS: u32 = 30;

impl Reactor {
    /// Runs `task`, which is stepped at its `deadline` however many others are waiting. If the future comes too late for the
    /// result, that has been dropped, and it gets `None`. It may then ask again, saying how many results it has `missed`.
    pub async fn run_expiring<T: Send + 'static>(
        &self,
        deadline: Deadline,
        missed: u32,
        task: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<Option<T>> {
        let reactor = self.clone();
        let task = |outcome: Arc<Outcome<_>>| async move {
            let result = task.await;
            let can_expire = result.is_ok();
            outcome.set(result.map(Some));
            if can_expire {
                reactor.note_news();
                // A future that takes the result cancels this.
                let end = Deadline::after(reactor.lifetime(missed));
                poll_fn(|_| if end.has_passed() { Poll::Ready(()) } else { reactor.park(end) }).await;
                if outcome.replace(Ok(None)).is_some() {
                    reactor.0.expired.fetch_add(1, SeqCst);
                }
            }
        };
        let result = self.run_with(None, deadline, task)?.await?;
        self.0.expired.store(0, SeqCst);
        Ok(result)
    }

    /// It halves with each result in a row that expires, so that any number of forgotten futures take twice the time of one.
    /// For a future that has come back it doubles instead, so that a slow executor is served in the end.
    fn lifetime(&self, missed: u32) -> Duration {
        match missed {
            0 => LIFETIME / (1 << self.0.expired.load(SeqCst).min(MOST_STEPS)),
            _ => LIFETIME * (1 << missed.min(MOST_STEPS)),
        }
    }
}
