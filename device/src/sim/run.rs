//! The state of a launch in progress, and how its threads reach it.
//!
//! All of it lies in one `RefCell`, which is never borrowed across a change of threads. So a method here that makes the
//! running thread yield only queues it and returns true, and [`yield_if`] then suspends it.

use std::cell::{Cell, RefCell};
use std::{panic, ptr};

use rustc_hash::FxHashMap;

use super::checker::{Checker, Region};
use super::collective::{Barrier, Calls, GridBarrier, Matrices, Waits, Warps};
use super::config::Launch;
use super::pipeline::{Multicasts, Pipeline};
use super::position::{self, BlockNumber, Shape, Thread};
use super::report::{Finding, KernelBug, KernelReport, Site, SourceLine};
use super::scheduler::{Grid, Idling, Progress, Schedule, SinceProgress, Stacks, Threads, overflow, suspend};
use super::shared::{SharedMemory, StaticBytes, Statics};

/// The blocks are dropped first: that unwinds their threads, whose destructors may use the statics.
pub struct Run<'a> {
    /// The block that is running, and the thread within it.
    pub block: Block,
    pub thread: Thread,
    /// The other blocks that have begun, and have not ended.
    pub paused: FxHashMap<BlockNumber, Block>,
    /// What ended blocks have left for later ones.
    pub spare: Vec<Block>,
    pub launch: &'a Launch<'a>,
    pub kernel: &'a dyn Fn(),
    pub schedule: Schedule,
    pub grid: Grid,
    pub grid_barrier: GridBarrier,
    pub progress: Progress,
    pub stacks: Stacks,
    pub checker: Checker<'a>,
    pub multicasts: Multicasts,
    pub static_bytes: StaticBytes,
    pub statics: Statics,
}

/// All that one block has of its own.
#[derive(Default)]
pub struct Block {
    pub threads: Threads,
    pub waits: Waits,
    pub barrier: Barrier,
    /// How often its first thread has called `sync_grid`.
    pub grid_barriers: u64,
    pub warps: Warps,
    /// For each warp, up to the last that has made an `mma` or an `ldmatrix`.
    pub matrices: Vec<Matrices>,
    pub shared: SharedMemory,
    pub pipeline: Pipeline,
    /// While it is paused, its part of what `progress`, `checker` and `statics` hold for the running block.
    pub saved_steps: SinceProgress,
    pub saved_regions: Vec<Region>,
    pub saved_statics: Vec<u8>,
}

impl Block {
    pub fn new(shape: Shape) -> Self {
        let count = shape.block_threads();
        let waits = Waits(vec![None; count]);
        Self { threads: Threads::new(shape), waits, warps: Warps::new(count), ..Self::default() }
    }

    #[inline]
    pub fn matrices(&mut self, thread: Thread) -> &mut Matrices {
        if self.matrices.len() <= thread.warp() {
            self.matrices.resize_with(thread.warp() + 1, Matrices::default);
        }
        &mut self.matrices[thread.warp()]
    }
}

impl<'a> Run<'a> {
    pub fn new(launch: &'a Launch<'a>, kernel: &'a dyn Fn()) -> Self {
        let grid = Grid::new(launch);
        Self {
            block: Block::new(launch.shape()),
            thread: Thread(0),
            paused: FxHashMap::default(),
            spare: Vec::new(),
            launch,
            kernel,
            schedule: Schedule::new(launch.seed),
            progress: Progress::new(launch),
            stacks: Stacks::new(grid.capacity * launch.shape().block_threads(), launch.stack_bytes),
            grid,
            grid_barrier: GridBarrier::default(),
            checker: Checker::new(launch),
            multicasts: Multicasts::new(launch.cluster_blocks),
            static_bytes: StaticBytes::default(),
            statics: Statics::lock_if(launch.may_use_statics),
        }
    }

    /// Lets `threads` go next in the running block.
    #[inline]
    pub fn wake(&mut self, threads: impl Iterator<Item = Thread>) {
        self.block.threads.wake(threads, &mut self.schedule);
    }

    /// Counts something that the running thread does. It fails if the thread is out of stack, or the launch gets nowhere.
    #[inline]
    pub fn step(&mut self, site: Site) -> Finding {
        overflow::check(self.launch.stack_bytes)?;
        if self.progress.step() { Ok(()) } else { Err(self.report_no_progress(site)) }
    }

    /// A step that may be a part of a spin. The thread yields once there have been enough of those.
    #[inline(always)]
    pub fn idle(&mut self, sign: Idling, site: Site) -> Finding<bool> {
        self.step(site)?;
        let is_spinning = self.progress.idle(sign);
        if is_spinning {
            self.block.threads.spinning.push(self.thread);
        }
        Ok(is_spinning)
    }

    /// Has the running thread yield now and then, as the seed picks.
    #[inline]
    pub fn interleave(&mut self) -> bool {
        // One that polls yields by `idle`. One that is suspended while it unwinds could not be unwound again.
        let is_polling = self.progress.is_repeated(self.block.threads.state(self.thread).polls);
        let yields = !is_polling && self.schedule.should_yield() && !std::thread::panicking();
        if yields {
            self.block.threads.requeue(self.thread, &mut self.schedule);
        }
        yields
    }

    /// The running block's calls of `sync_grid`.
    pub fn grid_calls(&self) -> Calls {
        Calls { by: Thread(0).in_running_block(), count: self.block.grid_barriers }
    }

    #[cold]
    fn report_no_progress(&self, site: Site) -> Box<KernelReport> {
        let stalled = format!("in {} steps, no thread has ended and no memory has changed", self.launch.step_limit);
        let (problem, advice) = match self.grid.resident_and_pending() {
            (_, 0) => (
                stalled,
                "see what the loop waits for. If the kernel is only slow, raise `SimulationOptions::step_limit`",
            ),
            (resident, pending) => (
                format!(
                    "deadlock: {resident} blocks are resident, and {pending} more cannot begin until one ends; {stalled}"
                ),
                "let a block wait only for earlier ones, or launch no more than are resident at once, which \
                 `SimulationOptions::multiprocessors` sets. If the kernel is only slow, raise `SimulationOptions::step_limit`",
            ),
        };
        let report = KernelBug::NoProgress.report(problem, advice);
        let report = report.with(position::running(), "is in a loop", SourceLine::of(site));
        let report = self.block.waits.describe(report, self.block.waits.all().next().map(|(thread, _)| thread));
        let paused = self.paused.iter().map(|(&number, block)| Calls {
            by: self.launch.shape().identify(number, Thread(0)),
            count: block.grid_barriers,
        });
        self.grid_barrier.describe(report, paused.chain([self.grid_calls()]))
    }

    /// Ends the launch, by unwinding the running thread.
    #[cold]
    pub fn stop(&self, mut report: Box<KernelReport>) -> ! {
        leave();
        report.kernel = self.launch.kernel.into();
        if cfg!(panic = "unwind") { panic::resume_unwind(report) } else { panic!("{report}") }
    }
}

thread_local! {
    /// The launch that this real thread is running, until it has failed.
    static CURRENT: Cell<*const RefCell<Run<'static>>> = const { Cell::new(ptr::null()) };
    /// Whether there is one, and its accesses are checked.
    static IS_CHECKED: Cell<bool> = const { Cell::new(false) };
}

/// Makes `run` this real thread's launch, while `work` lasts or until [`leave`].
pub fn enter<R>(run: &RefCell<Run<'_>>, work: impl FnOnce() -> R) -> std::thread::Result<R> {
    IS_CHECKED.set(run.borrow().launch.checked.is_some());
    CURRENT.set(ptr::from_ref(run).cast());
    let outcome = panic::catch_unwind(panic::AssertUnwindSafe(work));
    leave();
    outcome
}

/// Ends the launch for whatever this real thread runs next, such as the destructors of a thread that has failed.
pub fn leave() {
    CURRENT.set(ptr::null());
    IS_CHECKED.set(false);
}

#[inline(always)]
pub fn is_checked() -> bool {
    IS_CHECKED.get()
}

/// Gives `work` the cell of the launch that the caller is in, if there is one.
#[inline(always)]
pub fn with_cell<R>(work: impl FnOnce(&RefCell<Run<'_>>) -> R) -> Option<R> {
    // SAFETY: it is set only during `enter`, which outlasts every call that the launch's threads make.
    Some(work(unsafe { CURRENT.get().as_ref() }?))
}

/// Gives `work` the launch that the caller is in, if there is one.
#[inline(always)]
pub fn with<R>(work: impl FnOnce(&mut Run<'_>) -> R) -> Option<R> {
    with_cell(|run| work(&mut run.borrow_mut()))
}

/// As [`with`], but a bug that `work` finds ends the launch.
#[inline(always)]
pub fn check<R>(work: impl FnOnce(&mut Run<'_>) -> Finding<R>) -> Option<R> {
    with(|run| work(run).unwrap_or_else(|report| run.stop(report)))
}

/// As [`check`], and then suspends the calling thread if `work` returns true.
#[inline(always)]
pub fn yield_if(work: impl FnOnce(&mut Run<'_>) -> Finding<bool>) {
    if check(work) == Some(true) {
        suspend();
    }
}
