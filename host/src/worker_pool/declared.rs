//! Declares a pool with a role as work. It counts as waiting only if no queued job can begin, and the running ones are waiting.

use crate::allocator::{Awaitable, Awaited, Role, WorkBeside, WorkGuard};
use crate::primitives::Mutex;

/// What the unfinished jobs of a pool share.
pub(super) struct Declared {
    beside: WorkBeside,
    /// One for all the jobs. With one each, a job that is only queued would count as running, and hide a deadlock.
    guard: WorkGuard,
    all_jobs: Awaitable,
    /// It is locked before the `WorkBeside`'s table.
    load: Mutex<Load>,
}

struct Load {
    free_threads: usize,
    queued_jobs: usize,
    /// Set while a queued job has a free thread to begin on. No thread runs in it, so it counts as work that is not waiting.
    beginning: Option<WorkGuard>,
}

impl Declared {
    pub fn new(beside: &WorkBeside, role: Role, threads: usize) -> Self {
        let load = Mutex::new(Load { free_threads: threads, queued_jobs: 0, beginning: None });
        Self { beside: beside.clone(), guard: beside.declare(role), all_jobs: Awaitable::new(beside), load }
    }

    pub fn all_jobs(&self) -> Awaited {
        self.all_jobs.awaited()
    }

    pub fn add_job(&self) {
        self.change(|load| load.queued_jobs += 1);
    }

    /// Runs a job that has been added.
    pub fn run_job<R>(&self, job: impl FnOnce() -> R) -> R {
        self.guard.run(|| {
            self.change(|load| (load.free_threads, load.queued_jobs) = (load.free_threads - 1, load.queued_jobs - 1));
            let result = job();
            self.change(|load| load.free_threads += 1);
            result
        })
    }

    fn change(&self, change: impl FnOnce(&mut Load)) {
        let mut load = self.load.lock();
        change(&mut load);
        if load.free_threads == 0 || load.queued_jobs == 0 {
            load.beginning = None;
        } else {
            load.beginning.get_or_insert_with(|| self.beside.declare(self.guard.role()));
        }
    }
}
