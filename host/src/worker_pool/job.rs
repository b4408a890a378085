//! The way back from a worker to whoever submitted a job.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use crate::allocator::{Awaited, WorkGuard};
use crate::error::{Error, Refused, Result};
use crate::wait::{Signal, Wait, block};

type Outcome<R, X> = Signal<Option<Result<R, X>>>;

/// A job's outcome, when it comes. Dropping this does not cancel the job.
///
/// ```
/// use std::time::Duration;
/// use tidegate::{Device, WorkerPool, WorkerPoolOptions};
///
/// let pool = WorkerPool::new(&[Device::simulated()?], WorkerPoolOptions::new(), Device::stream)?;
/// let job = pool.submit(|_| Ok(7));
/// assert_eq!(job.wait_timeout(Duration::from_secs(60))??, 7);
/// # Ok::<(), tidegate::Error>(())
/// ```
#[must_use = "a job's error is seen only by waiting for it"]
pub struct Job<R, X = Error> {
    outcome: Arc<Outcome<R, X>>,
    /// Set if its pool has a role.
    awaited: AssertUnwindSafe<Option<Awaited>>,
}

/// The worker's end. If it is dropped unused, the job fails.
pub(super) struct Report<R, X: From<Error>> {
    to: Arc<Outcome<R, X>>,
    result: Option<Result<R, X>>,
}

impl<R, X: From<Error>> Job<R, X> {
    pub(super) fn pair(awaited: Option<Awaited>) -> (Report<R, X>, Self) {
        let outcome = Arc::<Outcome<R, X>>::default();
        (Report { to: outcome.clone(), result: None }, Self { outcome, awaited: AssertUnwindSafe(awaited) })
    }

    /// Whether the job has run, so that [`wait`](Self::wait) would return at once.
    pub fn is_finished(&self) -> bool {
        self.outcome.read(Option::is_some)
    }

    /// Blocks until the job has run, and returns what it did. A panic comes back as [`Error::JobPanicked`].
    pub fn wait(self) -> Result<R, X> {
        block(self.take_as_waiting(Wait::FOREVER, None))
    }

    /// As [`wait`](Self::wait), for `timeout` at most. After that the job goes on, and is handed back
    /// with [`Error::Timeout`].
    pub fn wait_timeout(self, timeout: Duration) -> Result<Result<R, X>, Refused<Self>> {
        block(self.take(Wait::at_most(timeout))).map_err(|error| Refused::new(error, self))
    }

    /// As [`wait`](Self::wait), as a future. Dropping it does not cancel the job.
    ///
    /// If it is polled inside [`WorkGuard::run`], that work counts as waiting for the job, as it does in `wait`.
    pub async fn wait_async(self) -> Result<R, X> {
        self.take_as_waiting(Wait::Awaited, None).await
    }

    /// As [`wait_async`](Self::wait_async), for a task that is part of `work` and is polled outside its `run`, as on a
    /// runtime's own threads.
    ///
    /// ```
    /// # use tidegate::{Device, Role, WorkBeside, WorkerPool, WorkerPoolOptions};
    /// # tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
    /// let beside = WorkBeside::new();
    /// let options = WorkerPoolOptions::new().role(&beside, Role::Side);
    /// let pool = WorkerPool::new(&[Device::simulated()?], options, Device::stream)?;
    ///
    /// let main_pass = beside.declare(Role::Main);
    /// assert_eq!(pool.submit(|_| Ok(7)).wait_async_in(&main_pass).await?, 7);
    /// # Ok::<(), tidegate::Error>(()) }).unwrap();
    /// ```
    pub async fn wait_async_in(self, work: &WorkGuard) -> Result<R, X> {
        self.take_as_waiting(Wait::Awaited, Some(work)).await
    }

    /// As `take`, and meanwhile the caller's declared work counts as waiting.
    async fn take_as_waiting(&self, wait: Wait, work: Option<&WorkGuard>) -> Result<R, X> {
        Awaited::during_async(self.awaited.as_ref(), work, self.take(wait)).await?
    }

    async fn take(&self, wait: Wait) -> Result<Result<R, X>> {
        self.outcome.until(wait, "the job to finish", None, Option::take).await
    }
}

impl<R, X: From<Error>> Report<R, X> {
    pub fn send(mut self, result: Result<R, X>) {
        self.result = Some(result);
    }
}

impl<R, X: From<Error>> Drop for Report<R, X> {
    fn drop(&mut self) {
        let lost = || Err(Error::JobPanicked { message: "its thread ended".into() }.into());
        let result = self.result.take().unwrap_or_else(lost);
        self.to.change(|outcome| *outcome = Some(result));
    }
}

impl<R, X> fmt::Debug for Job<R, X> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job").field("is_finished", &self.outcome.read(Option::is_some)).finish()
    }
}
