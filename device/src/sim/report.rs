//! What is reported of a bug inside a kernel.

use std::any::Any;
use std::fmt;
use std::panic::Location;

/// A bug, or else `T`.
pub type Finding<T = ()> = Result<T, Box<KernelReport>>;

/// A line of the kernel.
pub type Site = &'static Location<'static>;

/// A bug inside a kernel. It prints as an explanation, with what to change.
///
/// It is in the `Error::Fault` that the launch causes; see `Error::kernel_report`, which has an example. A GPU reports
/// only panics and stack overflows, and the simulated device every [`KernelBug`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KernelReport {
    /// What kind of bug it is.
    pub bug: KernelBug,
    /// The kernel's name in its module.
    pub kernel: String,
    /// What is wrong, in words for people.
    pub problem: String,
    /// The threads at fault and what each did, earliest first. It is empty where no thread can be named.
    pub threads: Vec<ThreadAction>,
    /// What to change, in words for people.
    pub advice: String,
}

/// What a [`KernelReport`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u8)]
pub enum KernelBug {
    /// A thread panicked. On a GPU, so does an index out of bounds and an unlisted page.
    Panic,
    /// Two threads use one element, one or both write it, and nothing orders them.
    Race,
    /// Part of a block never reaches a barrier, or part of the grid never reaches `sync_grid`.
    DivergentBarrier,
    /// A warp operation's mask names a lane that never arrives, or leaves out the lane that makes the call.
    WrongMask,
    /// A warp's lanes make an `mma` at two places.
    DivergentWarp,
    /// A result depends on what a shuffle read from a lane outside its mask.
    AbsentLane,
    /// A thread reaches outside an argument, or outside its block's shared memory.
    OutOfBounds,
    /// A thread uses a page of a cache in a way that the launch did not list.
    UnlistedPage,
    /// A thread reads memory that nothing has written.
    UnwrittenRead,
    /// The kernel needs more shared memory than a card has.
    TooMuchSharedMemory,
    /// For the simulation's limit of steps, no thread ended and no memory changed. It is a deadlock if the blocks that are
    /// resident wait for one that is not.
    NoProgress,
    /// A thread has run out of stack.
    StackOverflow,
    /// A stage is read, and nothing has waited for it to arrive.
    EarlyRead,
    /// A stage is written, while a thread, a product or a store may still be using what it held.
    EarlyReuse,
    /// The copy engine or `wgmma` uses shared memory after a thread has, with no proxy fence between.
    MissingProxyFence,
    /// A phase of an mbarrier expects other bytes than are loaded.
    WrongByteCount,
    /// A stage is read after a wait for the phase before its own.
    WrongParity,
    /// Part of a group does not take part in a product or in the group's barrier, or gives other tiles.
    DivergentGroup,
    /// Threads wait for an mbarrier, and none is left that could arrive.
    Deadlock,
    /// A block ends before anything has waited for one of its copies.
    UnfinishedCopy,
    /// The blocks of a cluster do not multicast the same tiles.
    DivergentCluster,
}

/// The advice that more than one check gives.
#[expect(missing_docs, reason = "each is its own description")]
pub mod advice {
    pub const INDEX: &str = "check the index first; the last block often has threads to spare";
    pub const STACK: &str =
        "recurse less deeply or keep large arrays in a buffer; or ask for more, with `#[kernel(stack = BYTES)]`";
    pub const UNLISTED_PAGE: &str = "list it in the launch's `Pages`, or mend the table that names it";
    pub const UNWRITTEN_BUFFER: &str = "write it first; `alloc` gives stale memory, and `alloc_zeroed` zeros";
    pub const UNWRITTEN_SHARED: &str = "write it first, with a barrier between; shared memory does not start as zeros";
}

/// Which thread of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(C)]
pub struct KernelThread {
    /// Its block's position in the grid.
    pub block: [u32; 3],
    /// Its position in that block.
    pub thread: [u32; 3],
}

/// One thread's part in a [`KernelReport`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ThreadAction {
    /// Which thread.
    pub id: KernelThread,
    /// What it does, in words for people: `reads it`, `waits`.
    pub action: String,
    /// Where, if that can be known.
    pub at: Option<SourceLine>,
}

/// A line of a kernel's source.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct SourceLine {
    /// The file's path, as the compiler was given it.
    pub file: String,
    /// Counted from 1.
    pub line: u32,
}

impl KernelBug {
    /// A report that lacks the kernel's name, which the launch adds.
    #[cold]
    pub(super) fn report(self, problem: impl Into<String>, advice: &str) -> Box<KernelReport> {
        KernelReport::new(self, "", problem, advice)
    }
}

impl KernelReport {
    #[doc(hidden)]
    pub fn new(bug: KernelBug, kernel: &str, problem: impl Into<String>, advice: impl Into<String>) -> Box<Self> {
        let (problem, advice) = (problem.into(), advice.into());
        Box::new(Self { bug, kernel: kernel.into(), problem, threads: Vec::new(), advice })
    }

    #[doc(hidden)]
    pub fn with(mut self: Box<Self>, id: KernelThread, action: impl Into<String>, at: Option<SourceLine>) -> Box<Self> {
        self.threads.push(ThreadAction { id, action: action.into(), at });
        self
    }
}

impl KernelThread {
    #[doc(hidden)]
    pub fn new(block: [u32; 3], thread: [u32; 3]) -> Self {
        Self { block, thread }
    }
}

impl SourceLine {
    #[doc(hidden)]
    pub fn new(file: &str, line: u32) -> Self {
        Self { file: file.into(), line }
    }

    pub(super) fn of(location: &Location<'_>) -> Option<Self> {
        Some(Self::new(location.file(), location.line()))
    }
}

impl fmt::Display for KernelReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let title = match self.bug {
            KernelBug::Panic => "panic",
            KernelBug::Race => "race",
            KernelBug::DivergentBarrier => "divergent barrier",
            KernelBug::WrongMask => "wrong warp mask",
            KernelBug::DivergentWarp => "divergent warp",
            KernelBug::AbsentLane => "shuffle from an absent lane",
            KernelBug::OutOfBounds => "access out of bounds",
            KernelBug::UnlistedPage => "unlisted page",
            KernelBug::UnwrittenRead => "read of unwritten memory",
            KernelBug::TooMuchSharedMemory => "too much shared memory",
            KernelBug::NoProgress => "no progress",
            KernelBug::StackOverflow => "stack overflow",
            KernelBug::EarlyRead => "read before arrival",
            KernelBug::EarlyReuse => "reuse of a stage in use",
            KernelBug::MissingProxyFence => "missing proxy fence",
            KernelBug::WrongByteCount => "wrong count of bytes",
            KernelBug::WrongParity => "wrong parity",
            KernelBug::DivergentGroup => "divergent group",
            KernelBug::Deadlock => "deadlock",
            KernelBug::UnfinishedCopy => "unfinished copy",
            KernelBug::DivergentCluster => "divergent cluster",
        };
        writeln!(f, "{title} in kernel `{}`: {}", self.kernel, self.problem)?;
        for ThreadAction { id, action, at } in &self.threads {
            write!(f, "  {id} {action}")?;
            at.iter().try_for_each(|at| write!(f, ", at {at}"))?;
            writeln!(f)?;
        }
        write!(f, "  to mend: {}", self.advice)
    }
}

/// `thread 5 of block (2, 1)`: the dimensions that are left at zero are not shown.
impl fmt::Display for KernelThread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |position: [u32; 3]| match position {
            [x, 0, 0] => format!("{x}"),
            [x, y, 0] => format!("({x}, {y})"),
            [x, y, z] => format!("({x}, {y}, {z})"),
        };
        write!(f, "thread {} of block {}", show(self.thread), show(self.block))
    }
}

impl fmt::Display for SourceLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

/// What a caught panic said.
pub fn panic_message(panic: &dyn Any) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
