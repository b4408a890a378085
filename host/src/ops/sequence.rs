//! Writing arithmetic sequences, and checking memory on the GPU.

use std::time::Duration;

use bytemuck::Pod;
use tidegate_device::kernels::sequence::{Kind, Sequence};

use super::builtins::{Builtins, vectors, whole_card};
use crate::error::Result;
use crate::memory::{PinnedBuffer, Readable, Region, View, ViewMut, Writable};
use crate::stream::Stream;
use crate::wait::Deadline;

/// An element type that tidegate's own kernels know: an integer of 8 to 64 bits, `f32` or `f64`.
pub trait Scalar: Pod + sealed::Known {}

mod sealed {
    use super::Kind;

    pub trait Known {
        const KIND: Kind;
        /// The integer of the same size.
        const BITS: Kind;
    }
}

macro_rules! scalars {
    ($($type:ty: $kind:ident $bits:ident),*) => {$(
        impl sealed::Known for $type {
            const KIND: Kind = Kind::$kind;
            const BITS: Kind = Kind::$bits;
        }
        impl Scalar for $type {}
    )*};
}
scalars!(u8: U8 U8, i8: U8 U8, u16: U16 U16, i16: U16 U16, u32: U32 U32, i32: U32 U32, u64: U64 U64, i64: U64 U64, f32: F32 U32, f64: F64 U64);

fn sequence<T: Scalar>(kind: Kind, start: T, step: T) -> Sequence {
    let bits = |value: T| {
        let mut word = [0; 8];
        word[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
        u64::from_le_bytes(word)
    };
    [kind as u64, bits(start), bits(step)]
}

/// A check that has been queued.
///
/// ```
/// let stream = tidegate::Device::simulated()?.stream()?;
/// let numbers = stream.upload(&[10, 12, 0, 16])?;
/// let mismatches = stream.verify_sequence(&numbers, 10, 2)?.wait()?;
/// assert_eq!(mismatches.map(|found| (found.count, found.first)), Some((1, 2)));
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "a check says nothing until it is waited for"]
pub struct Verification {
    /// The count, and the complement of the first index.
    tally: PinnedBuffer<u64>,
}

/// The elements that a [`Verification`] found wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mismatches {
    /// How many differ.
    pub count: usize,
    /// The index of the first.
    pub first: usize,
}

impl Verification {
    /// Blocks until the check has run. `None` means that every element was right.
    pub fn wait(&self) -> Result<Option<Mismatches>> {
        self.wait_until(Deadline::Never)
    }

    /// As [`wait`](Self::wait), for `timeout` at most.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<Option<Mismatches>> {
        self.wait_until(Deadline::after(timeout))
    }

    fn wait_until(&self, deadline: Deadline) -> Result<Option<Mismatches>> {
        let tally = self.tally.read_by(deadline)?;
        Ok((tally[0] > 0).then(|| Mismatches { count: tally[0] as usize, first: !tally[1] as usize }))
    }
}

impl Stream {
    /// Queues a kernel that sets element `i` to `start + i * step`. Integers wrap.
    #[track_caller]
    pub fn write_sequence<T: Scalar>(&self, memory: &mut impl Writable<T>, start: T, step: T) -> Result<()> {
        let region = Region::of(memory);
        let config = whole_card(self.device().info(), vectors(region));
        self.launch(
            &Builtins::of(self.device()).write_sequence,
            config,
            (&mut ViewMut::<u8>::new(region), sequence(T::KIND, start, step)),
        )
    }

    /// Queues a check that `memory` is, bit for bit, what [`write_sequence`](Self::write_sequence) writes.
    #[track_caller]
    pub fn verify_sequence<T: Scalar>(&self, memory: &impl Readable<T>, start: T, step: T) -> Result<Verification> {
        self.verify(Region::of(memory), sequence(T::KIND, start, step))
    }

    /// Queues a check that every element has the bits of `value`.
    #[track_caller]
    pub fn verify_fill<T: Scalar>(&self, memory: &impl Readable<T>, value: T) -> Result<Verification> {
        self.verify(Region::of(memory), sequence(T::BITS, value, T::zeroed()))
    }

    /// The kernel reports straight into pinned memory, so a check takes no device memory and no copy.
    #[track_caller]
    fn verify(&self, region: Region<'_>, expected: Sequence) -> Result<Verification> {
        let mut tally = self.device().alloc_pinned(2)?;
        tally.write()?.fill(0);
        let config = whole_card(self.device().info(), vectors(region));
        self.launch(&Builtins::of(self.device()).verify, config, (&View::<u8>::new(region), expected, &mut tally))?;
        Ok(Verification { tally })
    }
}
