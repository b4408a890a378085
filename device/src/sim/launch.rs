//! One launch, from its first block to its end or its first bug.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe, Location};
use std::sync::Once;
use std::{fmt, ptr};

use fastrand::Rng;

use super::checker::{Argument, Checker};
use super::grid::{Block, Grid};
use super::habits::Habit;
use super::overflow;
use super::position::{self, Shape, Thread};
use super::progress::Progress;
use super::report::{KernelBug, KernelReport, KernelThread, SourceLine, ThreadAction};
use super::shared::SharedLayout;
use super::stack::Stacks;

/// A bug, or none.
pub type Finding = Result<(), Box<KernelReport>>;

/// A line of the kernel.
pub type Site = &'static Location<'static>;

/// What to run, and how closely to look.
pub struct Launch<'a> {
    /// The kernel's name, for reports.
    pub kernel: &'a str,
    /// The blocks along x, y and z. There are under 2³² in all.
    pub grid: [u32; 3],
    /// A block's threads along x, y and z. There are 1 to 1,024 in all.
    pub block: [u32; 3],
    /// Each block's dynamic shared memory, up to [`MAX_SHARED_BYTES`](super::shared::MAX_SHARED_BYTES).
    pub dynamic_shared_bytes: usize,
    /// The stack that the kernel asks for on a GPU, or zero.
    pub stack_bytes: usize,
    /// How many multiprocessors its blocks can be resident on.
    pub multiprocessors: u32,
    /// Picks the order of the blocks and the threads.
    pub seed: u64,
    /// How many steps may pass with no progress.
    pub step_limit: u64,
    /// After how many of those the clock speeds up.
    pub unhurried_steps: u64,
    /// The memory that threads reach through this crate's types, or `None` to check no access.
    pub checked: Option<&'a [Argument]>,
    /// The addresses among those that nothing has written, in order. They hold [`POISON`](super::shared::POISON).
    pub unwritten: &'a [Range<usize>],
    /// The byte that each block's shared memory starts with.
    pub shared_poison: u8,
    /// Whether the kernel may use an `#[address_space(shared)]` static.
    pub may_use_statics: bool,
    /// Gives the bytes that a shuffle reads from a lane outside its mask. Without it, they are poison.
    pub absent_lane: Option<&'a dyn Fn(ThreadAction) -> u8>,
    /// Called whenever a thread ends or gives way, for whoever watches what it does unseen.
    pub after_turn: Option<&'a dyn Fn(KernelThread)>,
}

/// A launch in progress.
pub struct Run<'a> {
    pub launch: &'a Launch<'a>,
    pub kernel: &'a dyn Fn(),
    pub shape: Shape,
    pub random: RefCell<Rng>,
    pub habit: Habit,
    pub grid: RefCell<Grid<'a>>,
    /// The block that has its turn, and the thread within it.
    pub block: Cell<&'a Block>,
    pub thread: Cell<Thread>,
    pub stacks: RefCell<Stacks>,
    pub progress: Progress,
    pub shared_layout: RefCell<SharedLayout>,
    pub checker: RefCell<Checker<'a>>,
}

thread_local! {
    /// The launch that this real thread is running, until it has failed.
    static CURRENT: Cell<*const Run<'static>> = const { Cell::new(ptr::null()) };
    /// Whether there is one, and its accesses are checked.
    static IS_CHECKED: Cell<bool> = const { Cell::new(false) };
    static PANIC_SITE: Cell<Option<SourceLine>> = const { Cell::new(None) };
}

impl Launch<'_> {
    /// Calls `kernel` as each thread of the launch, until all have ended or one shows a bug.
    pub fn run(&self, kernel: &dyn Fn()) -> Finding {
        catch_sites_of_panics();
        let shape = Shape { grid: self.grid, block: self.block };
        let places = Grid::places(self, shape);
        let (grid, first) = Grid::new(&places, shape);
        let mut random = Rng::with_seed(self.seed);
        let run = Run {
            launch: self,
            kernel,
            shape,
            habit: Habit::pick(&mut random),
            random: RefCell::new(random),
            grid: RefCell::new(grid),
            block: Cell::new(first),
            thread: Cell::default(),
            stacks: RefCell::new(Stacks::new(places.len() * shape.block_threads(), self.stack_bytes)),
            progress: Progress::default(),
            shared_layout: RefCell::new(SharedLayout::new(self)),
            checker: RefCell::new(Checker::new(self, shape)),
        };
        overflow::prepare();
        PANIC_SITE.take();
        CURRENT.set(ptr::from_ref(&run).cast());
        IS_CHECKED.set(self.checked.is_some());
        let outcome = position::within(shape, || panic::catch_unwind(AssertUnwindSafe(|| run.run_grid())));
        leave();
        let finding =
            outcome.map_err(|payload| payload.downcast().unwrap_or_else(|payload| run.report_panic(&*payload)));
        if finding.is_err() {
            places.iter().filter_map(|place| place.get()).for_each(|block| block.turns.abandon());
        }
        overflow::watch(None);
        run.checker.borrow_mut().conclude(finding)
    }
}

impl fmt::Debug for Launch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Launch").field("kernel", &self.kernel).finish_non_exhaustive()
    }
}

impl<'a> Run<'a> {
    /// Gives `work` the launch that the calling thread is in, if there is one.
    #[inline(always)]
    pub fn try_with<R>(work: impl FnOnce(&Run<'_>) -> R) -> Option<R> {
        // SAFETY: it is set only during `Launch::run`, which outlasts every call that its threads make.
        Some(work(unsafe { CURRENT.get().as_ref() }?))
    }

    /// As `try_with`, for what means nothing outside a launch. Destructors that run after a bug get `otherwise`.
    #[inline(always)]
    #[track_caller]
    pub fn with<R>(otherwise: R, work: impl FnOnce(&Run<'_>) -> R) -> R {
        let result = Self::try_with(work);
        assert!(result.is_some() || std::thread::panicking(), "only a `#[kernel]` that has been launched can do this");
        result.unwrap_or(otherwise)
    }

    #[inline(always)]
    pub fn is_checked() -> bool {
        IS_CHECKED.get()
    }

    #[inline(always)]
    pub fn block(&self) -> &'a Block {
        self.block.get()
    }

    /// Ends the launch if there is a bug, by unwinding the thread that has its turn.
    #[inline]
    pub fn check(&self, finding: Finding) {
        finding.unwrap_or_else(|report| self.stop(report));
    }

    #[cold]
    pub fn stop(&self, report: Box<KernelReport>) -> ! {
        leave();
        if cfg!(panic = "unwind") { panic::resume_unwind(report) } else { panic!("{report}") }
    }

    pub fn report(&self, bug: KernelBug, problem: impl Into<String>, advice: &str) -> Box<KernelReport> {
        KernelReport::new(bug, self.launch.kernel, problem, advice)
    }

    /// A thread of the block that is running.
    pub fn identify(&self, thread: Thread) -> KernelThread {
        self.shape.identify(self.block().number.get(), thread)
    }

    /// The thread that has its turn.
    pub fn me(&self) -> KernelThread {
        self.identify(self.thread.get())
    }

    pub fn report_panic(&self, payload: &(dyn Any + Send)) -> Box<KernelReport> {
        let message = panic_message(payload);
        let is_index =
            ["index out of bounds", "range start index", "range end index"].iter().any(|it| message.starts_with(it));
        let report = if is_index {
            self.report(
                KernelBug::OutOfBounds,
                message,
                "check the index first; the last block often has threads to spare",
            )
        } else {
            self.report(KernelBug::Panic, message, "see that line, and the arguments of the launch")
        };
        report.with(self.me(), "panics", PANIC_SITE.take())
    }
}

/// Ends the launch for whatever this real thread runs next.
pub fn leave() {
    CURRENT.set(ptr::null());
    IS_CHECKED.set(false);
}

/// A caught panic does not say where it began, so a hook notes that, and keeps a kernel's panic off the terminal.
/// Every other panic goes to the hook that was there before.
fn catch_sites_of_panics() {
    static HOOK: Once = Once::new();
    if cfg!(panic = "unwind") && !std::thread::panicking() {
        HOOK.call_once(|| {
            let earlier = panic::take_hook();
            panic::set_hook(Box::new(move |panic| match Run::try_with(|_| leave()) {
                Some(()) => PANIC_SITE.set(panic.location().and_then(SourceLine::of)),
                None => earlier(panic),
            }));
        });
    }
}

/// What a caught panic said.
pub fn panic_message(panic: &dyn Any) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
