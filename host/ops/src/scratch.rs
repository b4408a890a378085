//! The memory that an operation needs while it runs.

use tidegate::{Buffer, Error, Result, Stream, ViewMut};
use tidegate_ops_device::arrays::reduce::TOTALS_LEN;

/// A scratch begins with words by which blocks tell one another that they are done. A reduction's take the most room.
const COUNTER_BYTES: usize = TOTALS_LEN * size_of::<u64>();

/// Each part of a scratch begins at a multiple of this.
const ALIGNMENT: usize = 256;

/// Device memory for operations to work in. Without one, an operation that needs any allocates and prepares its own each time. Any number of
/// operations can use one in turn, and it is tracked like a buffer.
///
/// ```
/// use tidegate::bf16;
/// use tidegate_ops::{Ops, Scratch};
///
/// let device = tidegate::Device::simulated()?;
/// let (ops, stream) = (Ops::load(&device)?, device.stream()?);
/// let (a, mut c) = (stream.alloc_zeroed::<bf16>(3 * 3)?, stream.alloc::<bf16>(3 * 3)?);
///
/// let product = ops.plan_matmul(a.matrix(3, 3)?, a.matrix(3, 3)?)?;
/// let mut scratch = Scratch::new(&stream, stream.alloc(product.scratch_bytes())?)?;
/// product.with_scratch(&mut scratch).store(&stream, c.matrix_mut(3, 3)?)?;
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Debug)]
pub struct Scratch(
    /// It begins with the counters, which are zeros between operations.
    Buffer<u8>,
);

impl Scratch {
    /// Prepares `memory`, which must begin at a multiple of 16 bytes.
    pub fn new(stream: &Stream, mut memory: Buffer<u8>) -> Result<Self> {
        let len = memory.len().min(COUNTER_BYTES);
        if len > 0 {
            stream.fill(&mut memory.view_mut(..len)?, 0)?;
        }
        Ok(Self(memory))
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        self.0.len()
    }

    /// Gives the memory back.
    pub fn into_inner(self) -> Buffer<u8> {
        self.0
    }
}

/// The bytes of the parts that an operation takes after the counters.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Needs<const N: usize> {
    pub parts: [usize; N],
    pub has_counters: bool,
}

impl<const N: usize> Needs<N> {
    pub fn bytes(self) -> usize {
        let add = |sum: usize, part: usize| {
            sum.saturating_add(part.checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX))
        };
        if self.parts == [0; N] && !self.has_counters { 0 } else { self.parts.into_iter().fold(COUNTER_BYTES, add) }
    }

    /// Gives `work` the counters and the parts, from the caller's scratch or from a new one.
    pub fn lend<R>(
        self,
        stream: &Stream,
        scratch: Option<&mut Scratch>,
        work: impl FnOnce(ViewMut<'_, u32>, [ViewMut<'_, u8>; N]) -> Result<R>,
    ) -> Result<R> {
        let (bytes, mut own) = (self.bytes(), None);
        let Scratch(memory) = match scratch.filter(|_| bytes > 0) {
            Some(scratch) if scratch.bytes() < bytes => {
                return Err(Error::invalid(format!(
                    "the operation needs {bytes} bytes of scratch, and was given {}",
                    scratch.bytes()
                )));
            }
            Some(scratch) => scratch,
            None if self.has_counters => own.insert(Scratch::new(stream, stream.alloc_scratch(bytes)?)?),
            None => own.insert(Scratch(stream.alloc_scratch(bytes)?)),
        };
        let mut rest = memory.view_mut(..bytes)?;
        let mut parts = Vec::with_capacity(N + 1);
        for len in [COUNTER_BYTES.min(bytes)].into_iter().chain(self.parts) {
            let part;
            (part, rest) = rest.split_at(len.next_multiple_of(ALIGNMENT))?;
            parts.push(part);
        }
        let counters = parts.remove(0).split_at(if self.has_counters { COUNTER_BYTES } else { 0 })?.0;
        work(counters.cast()?, parts.try_into().expect("there is one for each"))
    }
}
