//! Starting a task, and getting its result back to the future that awaits it.

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::schedule::{Position, Sequence, TaskId};
use super::thread::Reactor;
use crate::error::{Error, Result};
use crate::primitives::{Instant, Mutex};
use crate::wait::Deadline;

/// How often a wait that makes no driver call of its own checks that the device still works.
pub const HEALTH_PERIOD: Duration = Duration::from_millis(20);

/// A task that calls `step` until it gives something.
pub fn stepping<T>(mut step: impl FnMut() -> Result<Option<T>>) -> impl Future<Output = Result<T>> {
    poll_fn(move |_| step().transpose().map_or(Poll::Pending, Poll::Ready))
}

impl Reactor {
    /// Starts `task`. If it is in no sequence, it is stepped in rotation, or sooner if it is woken. If it wakes itself, it is
    /// stepped in the next round.
    pub fn run<T: Send + 'static>(
        &self,
        position: Position,
        task: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<Pending<T>> {
        self.run_with(position, Deadline::Never, |outcome| async move { outcome.set(task.await) })
    }

    /// As `run`, for a task that sets its own outcome. It is also stepped at `deadline`.
    pub(super) fn run_with<T, F: Future<Output = ()> + Send + 'static>(
        &self,
        position: Position,
        deadline: Deadline,
        task: impl FnOnce(Arc<Outcome<T>>) -> F,
    ) -> Result<Pending<T>> {
        let outcome = Arc::new(Outcome(Mutex::new(Slot { result: None, waker: None })));
        let id = self.start(position, deadline, task(outcome.clone()))?;
        Ok(Pending { reactor: self.clone(), id: Some(id), outcome })
    }

    pub fn check_health(&self) -> Result<()> {
        self.0.driver.check_health()
    }

    /// Ends, with the error, only if the device faults.
    pub async fn fault(&self) -> Error {
        let (driver, mut checked_at) = (self.0.driver.clone(), Instant::now());
        let watch = stepping(move || {
            if checked_at.elapsed() >= HEALTH_PERIOD {
                driver.check_health()?;
                checked_at = Instant::now();
            }
            Ok(None::<Infallible>)
        });
        let Err(error) = async { self.run(Some((Sequence::Health, (0, 0))), watch)?.await }.await;
        error
    }
}

/// Where a task leaves its result.
pub(super) struct Outcome<T>(Mutex<Slot<T>>);

struct Slot<T> {
    result: Option<Result<T>>,
    waker: Option<Waker>,
}

impl<T> Outcome<T> {
    pub fn set(&self, result: Result<T>) {
        let waker = std::mem::replace(&mut *self.0.lock(), Slot { result: Some(result), waker: None }).waker;
        waker.into_iter().for_each(Waker::wake);
    }

    /// Exchanges the result for another, unless the future has taken it.
    pub fn replace(&self, other: Result<T>) -> Option<Result<T>> {
        self.0.lock().result.as_mut().map(|result| std::mem::replace(result, other))
    }
}

/// A task's result, when it has one. Dropping this cancels the task.
pub struct Pending<T> {
    reactor: Reactor,
    /// None once the task has been detached.
    id: Option<TaskId>,
    outcome: Arc<Outcome<T>>,
}

impl<T> Pending<T> {
    /// Lets the task go on, with nobody to see its result.
    pub fn detach(mut self) {
        self.id = None;
    }
}

impl<T> Future for Pending<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        self.reactor.0.get()?;
        let mut slot = self.outcome.0.lock();
        let Some(result) = slot.result.take() else {
            let replaced = slot.waker.replace(context.waker().clone());
            drop((slot, replaced));
            return Poll::Pending;
        };
        Poll::Ready(result)
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        self.id.inspect(|&id| self.reactor.cancel(id));
    }
}
