//! Setting every element to one value.

use std::time::Duration;

use bytemuck::Pod;
use tidegate_kernels::fill::Pattern;

use super::delay::nanos;
use super::sequence::Scalar;
use super::table::{Builtins, share_out, vectors, whole_card};
use crate::buffer::{Buffer, Region, View, ViewMut, Writable, as_one_operation};
use crate::driver::Hold;
use crate::error::Result;
use crate::stream::Stream;

const PATTERN_BYTES: usize = size_of::<Pattern>();

/// `bytes`, repeated to the length of a pattern.
#[inline]
fn repeated(bytes: &[u8]) -> Pattern {
    let mut pattern = Pattern::default();
    for part in bytemuck::bytes_of_mut(&mut pattern).chunks_mut(bytes.len()) {
        part.copy_from_slice(&bytes[..part.len()]);
    }
    pattern
}

impl Stream {
    /// As [`alloc`](Self::alloc), and queues a kernel that sets every byte to zero.
    #[track_caller]
    pub fn alloc_zeroed<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        let buffer = self.alloc(len)?;
        self.fill_bytes(Region::of(&buffer), Pattern::default())?;
        Ok(buffer)
    }

    /// Queues a kernel that sets every element to `value`.
    #[track_caller]
    pub fn fill<T: Pod>(&self, memory: &mut impl Writable<T>, value: T) -> Result<()> {
        let (region, value) = (Region::of(memory), bytemuck::bytes_of(&value));
        if PATTERN_BYTES.is_multiple_of(value.len()) || memory.is_empty() {
            return self.fill_bytes(region, repeated(value));
        }
        // No pattern repeats an element of this size, so set the first, and double what is set.
        let _whole = as_one_operation(self, &[region.write()])?;
        for (number, piece) in value.chunks(PATTERN_BYTES).enumerate() {
            self.fill_bytes(
                region.slice::<u8>(number * PATTERN_BYTES..number * PATTERN_BYTES + piece.len())?,
                repeated(piece),
            )?;
        }
        let mut set = 1;
        while set < memory.len() {
            let more = set.min(memory.len() - set);
            self.copy(
                &View::<T>::new(region.slice::<T>(..more)?),
                &mut ViewMut::new(region.slice::<T>(set..set + more)?),
            )?;
            set += more;
        }
        Ok(())
    }

    /// Queues a stand-in for one layer of a model: a kernel that keeps the GPU busy for `duration`, and
    /// then sets every element of `layer` to `value`.
    #[track_caller]
    pub fn fake_attention<T: Scalar>(&self, layer: &mut impl Writable<T>, value: T, duration: Duration) -> Result<()> {
        let (region, info, (nanos, delay)) = (Region::of(layer), self.device().info(), nanos(duration));
        // Every block takes the time for itself, so they must all run at once, with room for other work.
        let config = share_out(info, vectors(region), info.resident_threads / 2);
        let arguments = (&mut ViewMut::<u8>::new(region), repeated(bytemuck::bytes_of(&value)), nanos);
        self.launch_held(&Builtins::of(self.device()).fake_attention, config, arguments, Hold::Delay(delay))
    }

    /// The caller has `&mut` to the region.
    #[track_caller]
    fn fill_bytes(&self, region: Region<'_>, pattern: Pattern) -> Result<()> {
        let config = whole_card(self.device().info(), vectors(region));
        self.launch(&Builtins::of(self.device()).fill, config, (&mut ViewMut::<u8>::new(region), pattern))
    }
}
