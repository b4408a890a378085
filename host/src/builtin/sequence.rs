//! Writing arithmetic sequences, and checking memory on the GPU.

use std::time::Duration;

use bytemuck::{Pod, Zeroable, cast};
use tidegate_device::{bf16, f16};
use tidegate_kernels::sequence::Term;

use super::table::{Builtins, vectors, whole_card};
use crate::buffer::{PinnedBuffer, Readable, Region, View, ViewMut, Writable};
use crate::error::Result;
use crate::stream::{Stream, capturing};
use crate::wait::Deadline;

/// An element type that tidegate's own kernels know: an integer of 8 to 64 bits, [`f16`](struct@f16), [`bf16`], `f32`
/// or `f64`.
pub trait Scalar: Pod + sealed::Known {}

mod sealed {
    pub trait Known {
        /// The type of the same size that the kernels count in.
        type KernelTerm: super::Term;
        /// The integer of the same size.
        type KernelBits: super::Scalar;
    }
}

macro_rules! scalars {
    ($($type:ty: $term:ident $bits:ident),*) => {$(
        impl sealed::Known for $type {
            type KernelTerm = $term;
            type KernelBits = $bits;
        }
        impl Scalar for $type {}
    )*};
}
scalars!(u8: u8 u8, i8: u8 u8, u16: u16 u16, i16: u16 u16, u32: u32 u32, i32: u32 u32, u64: u64 u64, i64: u64 u64);
scalars!(f16: f16 u16, bf16: bf16 u16, f32: f32 u32, f64: f64 u64);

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

    /// As [`wait`](Self::wait), as a future.
    pub fn wait_async(&self) -> impl Future<Output = Result<Option<Mismatches>>> + Send {
        let tally = self.tally.read_async();
        async { tally.await.map(Mismatches::of) }
    }

    fn wait_until(&self, deadline: Deadline) -> Result<Option<Mismatches>> {
        self.tally.read_by(deadline).map(Mismatches::of)
    }
}

impl Mismatches {
    fn of(tally: &[u64]) -> Option<Self> {
        (tally[0] > 0).then(|| Self { count: tally[0] as usize, first: !tally[1] as usize })
    }
}

impl Stream {
    /// Queues a kernel that sets element `i` to `start + i * step`. Integers wrap, and halves are rounded from `f32`.
    #[track_caller]
    pub fn write_sequence<T: Scalar>(&self, memory: &mut impl Writable<T>, start: T, step: T) -> Result<()> {
        let region = Region::of(memory);
        let config = whole_card(self.device().info(), vectors(region));
        let arguments = (
            &mut ViewMut::<T::KernelTerm>::new(region),
            cast::<T, T::KernelTerm>(start),
            cast::<T, T::KernelTerm>(step),
        );
        self.launch(&Builtins::of(self.device()).sequences::<T::KernelTerm>().write, config, arguments)
    }

    /// Queues a check that `memory` is, bit for bit, what [`write_sequence`](Self::write_sequence) writes.
    #[track_caller]
    pub fn verify_sequence<T: Scalar>(&self, memory: &impl Readable<T>, start: T, step: T) -> Result<Verification> {
        capturing::refuse("verify_sequence")?;
        self.verify(Region::of(memory), start, step)
    }

    /// Queues a check that every element has the bits of `value`.
    #[track_caller]
    pub fn verify_fill<T: Scalar>(&self, memory: &impl Readable<T>, value: T) -> Result<Verification> {
        capturing::refuse("verify_fill")?;
        self.verify(Region::of(memory), cast(value), T::KernelBits::zeroed())
    }

    /// The kernel reports straight into pinned memory, so a check takes no device memory and no copy.
    #[track_caller]
    fn verify<T: Scalar>(&self, region: Region<'_>, start: T, step: T) -> Result<Verification> {
        let mut tally = self.device().alloc_pinned(2)?;
        tally.write()?.fill(0);
        let config = whole_card(self.device().info(), vectors(region));
        let arguments = (
            &View::<T::KernelTerm>::new(region),
            cast::<T, T::KernelTerm>(start),
            cast::<T, T::KernelTerm>(step),
            &mut tally,
        );
        self.launch(&Builtins::of(self.device()).sequences::<T::KernelTerm>().verify, config, arguments)?;
        Ok(Verification { tally })
    }
}
