//! Starting a task, and getting its result back to the future that awaits it.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use super::schedule::{Line, Rank, TaskId};
use super::thread::Reactor;
use crate::error::Result;
use crate::primitives::Mutex;
use crate::wait::Deadline;

/// A task that calls `step` until it gives something.
pub fn stepping<T>(mut step: impl FnMut() -> Result<Option<T>>) -> impl Future<Output = Result<T>> {
    poll_fn(move |_| step().transpose().map_or(Poll::Pending, Poll::Ready))
}

impl Reactor {
    /// Starts `task`. Without a place in a line, it is stepped in rotation, or sooner if it is woken. If it wakes itself,
    /// that is the next round.
    pub fn run<T: Send + 'static>(
        &self,
        place: Option<(Line, Rank)>,
        task: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<Pending<T>> {
        let outcome = Outcome::new();
        let report = outcome.clone();
        let id = self.start(place, Deadline::Never, async move { report.set(task.await) })?;
        Ok(Pending::new(self, id, outcome))
    }
}

/// Where a task leaves its result.
pub(super) struct Outcome<T>(Mutex<Slot<T>>);

struct Slot<T> {
    result: Option<Result<T>>,
    waker: Option<Waker>,
}

impl<T> Outcome<T> {
    pub fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::new(Slot { result: None, waker: None })))
    }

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
    pub(super) fn new(reactor: &Reactor, id: TaskId, outcome: Arc<Outcome<T>>) -> Self {
        Self { reactor: reactor.clone(), id: Some(id), outcome }
    }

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
