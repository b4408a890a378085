//! Watches the device memory that a raw pointer could stray into: around the arguments, and between a cache's pages.
//!
//! For the length of a launch it holds poison, so that a stray write shows, and a stray read spoils the result.

use rangemap::RangeSet;
use tidegate_device::__private::{POISON, advice};

use super::operand::{Operand, bytes, first_difference};
use crate::driver::{Access, Code, Extent, Reach};
use crate::error::{KernelBug, KernelReport};
use crate::id::DeviceAddress;
use crate::sim::address_space::{AddressSpace, MARGIN};
use crate::sim::options::SimulationOptions;
use crate::size::MIB;

/// The most that is watched of one cache.
const CACHE_BYTES: usize = 256 * MIB;

/// Each part is kept with what it held, which is put back.
pub struct Guards {
    around: Vec<(Extent, Vec<u8>)>,
    /// The operands that may only be read.
    read_only: Vec<(Extent, Vec<u8>)>,
}

impl Guards {
    /// # Safety
    /// Nothing but the launch may use device memory while the result lives.
    pub unsafe fn new(operands: &[Operand<'_>], code: Code, options: &SimulationOptions, space: &AddressSpace) -> Self {
        // The host, or another process, would see poison anywhere else.
        let is_private = |extent| space.mapping(extent).is_some_and(|it| it.device.is_some() && it.shared.is_none());
        let is_guarded = |operand: &&Operand<'_>| match (code, operand.parameter.reach) {
            (Code::Unsafe, _) | (Code::Safe, Reach::Raw) => options.kernel_checker && is_private(operand.extent),
            (Code::Body, Reach::Raw) => options.strict && is_private(operand.extent),
            _ => false,
        };
        // SAFETY: the host backs all of a reservation, mapped or not, and the caller keeps others off it.
        let kept = |extent| (extent, unsafe { bytes(extent) }.to_vec());
        let (mut windows, mut read_only) = (RangeSet::new(), Vec::new());
        let pages = operands.iter().filter(|operand| operand.is_page).count();
        for operand in operands.iter().filter(is_guarded) {
            let is_raw = operand.parameter.reach == Reach::Raw;
            let near = operand.extent.widened(MARGIN).overlap(space.backing_of(operand.extent.start));
            let cache = operand.buffer.filter(|_| is_raw && operand.is_page);
            let far = cache.and_then(|cache| operand.extent.widened(CACHE_BYTES / pages / 2).overlap(cache.extent));
            windows.extend(near.into_iter().chain(far).map(Extent::addresses));
            read_only.extend((is_raw && operand.access == Access::Read).then(|| kept(operand.extent)));
        }
        operands.iter().for_each(|operand| windows.remove(operand.extent.addresses()));
        let around = windows.into_iter().map(|window| kept(Extent::between(window.start, window.end))).collect();
        Self { around, read_only }
    }

    pub fn is_empty(&self) -> bool {
        self.around.is_empty()
    }

    /// Readies them for a run.
    pub fn reset(&self, poison: u8) {
        // SAFETY: the memory is backed, nothing else uses any while the guards live, and no thread is running.
        unsafe {
            self.around.iter().for_each(|(window, _)| bytes(*window).fill(poison));
            self.read_only.iter().for_each(|(operand, kept)| bytes(*operand).copy_from_slice(kept));
        }
    }

    /// A byte that a run with the usual poison should not have written, and did.
    pub fn first_change(&self) -> Option<DeviceAddress> {
        let longest = self.around.iter().map(|(window, _)| window.bytes).max();
        let poison = vec![POISON; longest.unwrap_or(0)];
        let around = self.around.iter().map(|(window, _)| (window, &poison));
        around.chain(self.read_only.iter().map(|(operand, kept)| (operand, kept))).find_map(|(extent, expected)| {
            // SAFETY: as for `reset`.
            first_difference(unsafe { bytes(*extent) }, expected, |_| true).map(|offset| extent.start.byte_add(offset))
        })
    }
}

impl Drop for Guards {
    fn drop(&mut self) {
        for (extent, kept) in self.around.iter().chain(&self.read_only) {
            // SAFETY: as for `reset`.
            unsafe { bytes(*extent) }.copy_from_slice(kept);
        }
    }
}

/// The report of a write to `address`, which is put down to the nearest operand.
pub fn report(kernel: &str, operands: &[Operand<'_>], address: DeviceAddress) -> Box<KernelReport> {
    let distance = |extent: Extent| match extent.start.get().checked_sub(address.get() + 1) {
        // A write that is as near the end of one as the start of another has most likely run off the end.
        Some(before) => before.saturating_add(MARGIN as u64 / 2),
        None => (address.get() + 1).saturating_sub(extent.end().get()),
    };
    let nearest = operands.iter().min_by_key(|operand| distance(operand.extent));
    let operand = nearest.expect("guards lie around operands");
    let is_in_buffer = operand.buffer.is_some_and(|buffer| buffer.extent.addresses().contains(&address));
    let (bug, fault, advice) = if operand.is_page && is_in_buffer {
        (KernelBug::UnlistedPage, "its page is not among the launch's written pages".into(), advice::UNLISTED_PAGE)
    } else if operand.extent.addresses().contains(&address) {
        (KernelBug::OutOfBounds, "that is only to be read".into(), "take it as `*mut T`, and pass `&mut buffer`")
    } else {
        let len = operand.extent.bytes / operand.parameter.element_bytes;
        (KernelBug::OutOfBounds, format!("it has {len}"), advice::INDEX)
    };
    KernelReport::new(bug, kernel, format!("{} is written, but {fault}", operand.element_at(address)), advice)
}
