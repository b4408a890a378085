//! Threads that each keep an engine on a device, and run jobs on it.

mod declared;
mod job;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::{fmt, iter};

use self::declared::Declared;
pub use self::job::Job;
use crate::allocator::{Awaitable, Awaited, Role, WorkBeside};
use crate::error::{Error, Result, panic_message};
use crate::primitives::Mutex;
use crate::stream::Device;
use crate::wait::block;

/// How a [`WorkerPool`] is made.
///
/// ```
/// use tidegate::{Role, WorkBeside, WorkerPoolOptions};
///
/// let beside = WorkBeside::new();
/// let options = WorkerPoolOptions::new().threads(4).lazy(true).role(&beside, Role::Side);
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct WorkerPoolOptions {
    threads: Option<usize>,
    lazy: bool,
    role: Option<(WorkBeside, Role)>,
}

impl WorkerPoolOptions {
    /// One thread for each device, engines built at the start, and no role.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many threads there are. They are spread round-robin over the devices.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Whether a thread builds its engine for its first job, rather than at the start.
    pub fn lazy(self, lazy: bool) -> Self {
        Self { lazy, ..self }
    }

    /// Declares the pool as work of `role` while it has jobs or builds, which then wait for work beside
    /// when memory runs out. They do not wait for one another.
    pub fn role(self, beside: &WorkBeside, role: Role) -> Self {
        Self { role: Some((beside.clone(), role)), ..self }
    }
}

/// Threads spread over devices, each with an engine `E` of the user's. `X` is the error of building an
/// engine and of jobs.
///
/// A job's error or panic goes to whoever waits for it. An engine whose build failed, or whose job
/// panicked, is built again for the thread's next job. Dropping the pool runs the jobs that are left,
/// and joins its threads.
///
/// With a [role](WorkerPoolOptions::role), the jobs do not wait for one another's memory, so size the pool for all its
/// threads at once. A main pass that waits for the pool to start, to finish a job or to stop counts as waiting work, so a
/// side job that does not fit fails, and the two cannot wait for each other. A wait with a timeout does not count, since it
/// ends by itself.
///
/// ```
/// use tidegate::{Device, WorkerPool, WorkerPoolOptions};
///
/// let devices = [Device::simulated()?];
/// let pool = WorkerPool::new(&devices, WorkerPoolOptions::new().threads(2), Device::stream)?;
///
/// let job = pool.submit(|stream| stream.download(&stream.alloc_zeroed::<u8>(3)?));
/// assert_eq!(job.wait()?, [0, 0, 0]);
/// # Ok::<(), tidegate::Error>(())
/// ```
pub struct WorkerPool<E, X = Error> {
    tasks: Option<Sender<Task<E, X>>>,
    threads: Vec<JoinHandle<()>>,
    /// How many there are once all have started.
    thread_count: usize,
    role: Option<(WorkBeside, Role)>,
    declared: Mutex<Weak<Declared>>,
}

type Task<E, X> = Box<dyn FnOnce(&mut Worker<E, X>) + Send>;
type Build<E, X> = Arc<dyn Fn(&Device) -> Result<E, X> + Send + Sync>;

struct Worker<E, X> {
    device: Device,
    build: Build<E, X>,
    engine: Option<E>,
}

impl<E: 'static, X: From<Error> + Send + 'static> WorkerPool<E, X> {
    /// Starts the threads. `build` makes an engine, on the thread that will use it. Unless the pool is
    /// lazy, this blocks until every engine is built, and fails if any cannot be.
    pub fn new(
        devices: &[Device],
        options: WorkerPoolOptions,
        build: impl Fn(&Device) -> Result<E, X> + Send + Sync + 'static,
    ) -> Result<Self, X> {
        let count = options.threads.unwrap_or(devices.len());
        if count == 0 || devices.is_empty() {
            return Err(Error::invalid("a worker pool needs at least one device and one thread").into());
        }
        let (tasks, inbox) = mpsc::channel::<Task<E, X>>();
        let (inbox, build) = (Arc::new(Mutex::new(inbox)), Arc::new(build) as Build<E, X>);
        let (threads, declared) = Default::default();
        let mut pool = Self { tasks: Some(tasks), threads, thread_count: count, role: options.role, declared };
        let mut builds = Vec::new();
        for (number, device) in devices.iter().cloned().cycle().take(count).enumerate() {
            let (first_task, built) = (!options.lazy).then(|| pool.task(|_| Ok(()))).unzip();
            builds.extend(built);
            let (inbox, build) = (inbox.clone(), build.clone());
            let thread = thread::Builder::new().name(format!("tidegate-worker-{number}")).spawn(move || {
                let mut worker = Worker { device, build, engine: None };
                first_task
                    .into_iter()
                    .chain(iter::from_fn(|| inbox.lock().recv().ok()))
                    .for_each(|task| task(&mut worker));
            });
            pool.threads.push(thread.map_err(|error| Error::unavailable("a worker thread", error.to_string()))?);
        }
        builds.into_iter().try_for_each(Job::wait).map(|()| pool)
    }

    /// Queues `job` for the next thread that is free.
    pub fn submit<R: Send + 'static>(&self, job: impl FnOnce(&mut E) -> Result<R, X> + Send + 'static) -> Job<R, X> {
        let (task, job) = self.task(job);
        // If every thread has died, the task is dropped, and its job says so.
        _ = self.tasks.as_ref().map(|tasks| tasks.send(task));
        job
    }

    fn task<R: Send + 'static>(
        &self,
        job: impl FnOnce(&mut E) -> Result<R, X> + Send + 'static,
    ) -> (Task<E, X>, Job<R, X>) {
        let (unfinished, declared) = (self.role.as_ref().map(|(beside, _)| Awaitable::new(beside)), self.declare());
        let (report, handle) = Job::pair(unfinished.as_ref().map(Awaitable::awaited));
        let task = move |worker: &mut Worker<E, X>| {
            let result = match declared {
                Some(declared) => declared.run_job(|| (worker.run(job), drop(unfinished)).0),
                None => worker.run(job),
            };
            report.send(result);
        };
        (Box::new(task), handle)
    }

    /// Declares one more job.
    fn declare(&self) -> Option<Arc<Declared>> {
        let ((beside, role), mut declared) = (self.role.as_ref()?, self.declared.lock());
        let shared = declared.upgrade().unwrap_or_else(|| Arc::new(Declared::new(beside, *role, self.thread_count)));
        shared.add_job();
        *declared = Arc::downgrade(&shared);
        Some(shared)
    }
}

impl<E, X: From<Error>> Worker<E, X> {
    fn run<R>(&mut self, job: impl FnOnce(&mut E) -> Result<R, X>) -> Result<R, X> {
        // The engine is out of the worker while the job runs, so that a panic takes it too.
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let mut engine = self.engine.take().map_or_else(|| (self.build)(&self.device), Ok)?;
            let result = job(&mut engine);
            self.engine = Some(engine);
            result
        }));
        outcome.unwrap_or_else(|panic| Err(Error::JobPanicked { message: panic_message(&*panic).into() }.into()))
    }
}

impl<E, X> Drop for WorkerPool<E, X> {
    fn drop(&mut self) {
        self.tasks = None;
        let jobs = self.declared.lock().upgrade().map(|declared| declared.all_jobs());
        // A job may own the pool, and a thread cannot join itself.
        let others = self.threads.drain(..).filter(|thread| thread.thread().id() != thread::current().id());
        block(Awaited::during_async(jobs.as_ref(), None, async { others.for_each(|thread| _ = thread.join()) }));
    }
}

impl<E, X> fmt::Debug for WorkerPool<E, X> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WorkerPool").field("threads", &self.threads.len()).finish_non_exhaustive()
    }
}
