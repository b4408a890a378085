//! Operations over whole arrays. Each method checks its arguments and returns an [`ArrayOp`], which has the launches.

mod fold;
mod histogram;
mod kernels;
mod select;
mod sort;
mod top_k;

use std::fmt;

pub use fold::{ReduceKernel, Reduction, Scan, ScanKernel, SegmentsKernel};
pub use histogram::HistogramKernel;
pub use kernels::ArrayKernels;
pub use select::{Keep, SelectKernel};
pub use sort::Direction;
use tidegate::{Error, LaunchConfig, Result, Stream, ViewMut};
use tidegate_ops_device::arrays::look_back::tree_len;

use crate::scratch::{Needs, Scratch};

/// A reduction, a scan, a selection, a histogram or a sort, which is ready to run. It borrows its buffers until then.
///
/// ```
/// use tidegate_ops::{Direction, Ops, Scratch};
///
/// let device = tidegate::Device::simulated()?;
/// let (ops, stream) = (Ops::load(&device)?, device.stream()?);
/// let mut keys = stream.upload(&[3, -1, 2])?;
///
/// let sort = ops.sort(Direction::Ascending, &mut keys)?;
/// let mut scratch = Scratch::new(&stream, stream.alloc(sort.scratch_bytes())?)?;
/// sort.with_scratch(&mut scratch).run(&stream)?;
/// assert_eq!(stream.download(&keys)?, [-1, 2, 3]);
/// # Ok::<(), tidegate::Error>(())
/// ```
#[must_use = "nothing is queued until it is `run`"]
pub struct ArrayOp<'a> {
    scratch_bytes: usize,
    scratch: Option<&'a mut Scratch>,
    queue: Box<Queue<'a>>,
}

type Queue<'a> = dyn FnOnce(&Stream, Option<&mut Scratch>) -> Result<()> + 'a;

impl<'a> ArrayOp<'a> {
    /// `queue` is given the scratch's counters, and the parts of it that it `needs`.
    fn new<const N: usize>(
        needs: Needs<N>,
        queue: impl FnOnce(&Stream, ViewMut<'_, u32>, [ViewMut<'_, u8>; N]) -> Result<()> + 'a,
    ) -> Self {
        let queue = move |stream: &Stream, scratch: Option<&mut Scratch>| {
            needs.lend(stream, scratch, |counters, parts| queue(stream, counters, parts))
        };
        Self { scratch_bytes: needs.bytes(), scratch: None, queue: Box::new(queue) }
    }

    /// As `new`, with no counters.
    fn with_parts<const N: usize>(
        parts: [usize; N],
        queue: impl FnOnce(&Stream, [ViewMut<'_, u8>; N]) -> Result<()> + 'a,
    ) -> Self {
        Self::new(Needs { parts, has_counters: false }, |stream, _, parts| queue(stream, parts))
    }

    /// `queue` is given the cleared tree through which so many blocks scan their totals, of `T`.
    fn with_tree<T>(blocks: usize, queue: impl FnOnce(&Stream, ViewMut<'_, u64>) -> Result<()> + 'a) -> Self {
        let words = tree_len::<T>(blocks);
        Self::with_parts([words * size_of::<u64>()], move |stream, [tree]| queue(stream, zeroed(stream, tree, words)?))
    }

    /// The memory that it works in.
    pub fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }

    /// Has it work in `scratch`, and allocate nothing.
    pub fn with_scratch<'b>(self, scratch: &'b mut Scratch) -> ArrayOp<'b>
    where
        'a: 'b,
    {
        ArrayOp { scratch_bytes: self.scratch_bytes, scratch: Some(scratch), queue: self.queue }
    }

    /// Queues it. If the scratch is too small or cannot be allocated, nothing has changed.
    pub fn run(self, stream: &Stream) -> Result<()> {
        (self.queue)(stream, self.scratch)
    }
}

impl fmt::Debug for ArrayOp<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ArrayOp").field("scratch_bytes", &self.scratch_bytes).finish_non_exhaustive()
    }
}

/// A launch refuses more blocks than a grid can have.
fn grid(blocks: usize, threads: usize) -> LaunchConfig {
    LaunchConfig::new(u32::try_from(blocks).unwrap_or(u32::MAX), threads as u32)
}

/// Clears a part of a scratch, and gives it as words.
fn zeroed<'a>(stream: &Stream, part: ViewMut<'a, u8>, words: usize) -> Result<ViewMut<'a, u64>> {
    let mut part = part.cast()?.split_at(words)?.0;
    stream.fill(&mut part, 0)?;
    Ok(part)
}

fn check_len(name: &str, len: usize, expected: usize) -> Result<()> {
    if len == expected {
        return Ok(());
    }
    Err(Error::invalid(format!("`{name}` has {len} elements, and must have {expected}")))
}

/// The length of each of so many rows.
fn row_len(name: &str, len: usize, rows: usize) -> Result<usize> {
    if len.is_multiple_of(rows) {
        return Ok(len / rows.max(1));
    }
    Err(Error::invalid(format!("`{name}` has {len} elements, which do not make {rows} equal rows")))
}
