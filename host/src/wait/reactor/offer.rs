//! Tasks whose result others may need, such as memory. A future may never be polled again, so it is offered its result only
//! for a while.

use std::future::poll_fn;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Poll;
use std::time::Duration;

use super::Reactor;
use super::pending::{Outcome, Pending};
use crate::error::Result;
use crate::wait::Deadline;

/// Far longer than an executor takes to poll a task that has been woken.
const OFFER_TIME: Duration = Duration::from_secs(1);

/// The most times that it is halved or doubled.
const MOST_STEPS: u32 = 30;

impl Reactor {
    /// Runs `task`, which is stepped at its `deadline` however many others are waiting. If the future comes too late for the
    /// result, that has been dropped, and it gets `None`. It may then ask again, saying how many offers it has `missed`.
    pub async fn offer<T: Send + 'static>(
        &self,
        deadline: Deadline,
        missed: u32,
        task: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<Option<T>> {
        let outcome = Outcome::new();
        let (reactor, report) = (self.clone(), outcome.clone());
        let task = async move {
            let result = task.await;
            let is_offer = result.is_ok();
            report.set(result.map(Some));
            if is_offer {
                reactor.0.state.lock().has_news = true;
                // A future that takes the result cancels this.
                reactor.sleep(reactor.offer_time(missed)).await;
                if report.replace(Ok(None)).is_some() {
                    reactor.0.missed_offers.fetch_add(1, SeqCst);
                }
            }
        };
        let result = Pending::new(self, self.start(None, deadline, task)?, outcome).await?;
        self.0.missed_offers.store(0, SeqCst);
        Ok(result)
    }

    /// It halves with each offer in a row that is missed, so that any number of forgotten futures take twice the time of one.
    /// For a future that has come back it doubles instead, so that a slow executor is served in the end.
    fn offer_time(&self, missed: u32) -> Duration {
        match missed {
            0 => OFFER_TIME / (1 << self.0.missed_offers.load(SeqCst).min(MOST_STEPS)),
            _ => OFFER_TIME * (1 << missed.min(MOST_STEPS)),
        }
    }

    async fn sleep(&self, time: Duration) {
        let end = Deadline::after(time);
        poll_fn(|_| if end.has_passed() { Poll::Ready(()) } else { self.park(end) }).await;
    }
}
