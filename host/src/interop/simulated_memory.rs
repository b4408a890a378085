//! What the simulated device runs in place of another library's call.

use std::cell::Cell;
use std::fmt;
use std::slice;
use std::sync::Arc;

use bytemuck::Pod;

use crate::buffer::Operand;
use crate::driver::{Access, Extent, Locate, SimLaunch};
use crate::id::DeviceAddress;

/// The memory that a [`RawScope`](crate::RawScope) borrowed, as its [simulated body](crate::RawScope::simulate) gets it.
/// A misuse panics, which faults the device.
pub struct SimulatedMemory {
    /// Each with the strongest access that has been asked of it.
    borrowed: Vec<(Extent, Access, Cell<Option<Access>>)>,
    locate: Locate,
}

impl SimulatedMemory {
    /// The elements that were borrowed at `address`, unless [`write`](Self::write) has given them out.
    #[track_caller]
    pub fn read<T: Pod>(&self, address: DeviceAddress) -> &[T] {
        // SAFETY: the bytes are the body's while it runs, and no `&mut` to them has been or will be given out.
        self.lend(address, Access::Read)
            .map_or(&[], |(start, len)| bytemuck::cast_slice(unsafe { slice::from_raw_parts(start, len) }))
    }

    /// The elements that were borrowed for writing at `address`. They can be asked for once.
    #[track_caller]
    #[expect(clippy::mut_from_ref, reason = "each is given out once")]
    pub fn write<T: Pod>(&self, address: DeviceAddress) -> &mut [T] {
        // SAFETY: the bytes are the body's while it runs, and no other reference to them has been or will be given out.
        self.lend(address, Access::Write)
            .map_or(&mut [], |(start, len)| bytemuck::cast_slice_mut(unsafe { slice::from_raw_parts_mut(start, len) }))
    }

    /// None if there are no bytes.
    #[track_caller]
    fn lend(&self, address: DeviceAddress, access: Access) -> Option<(*mut u8, usize)> {
        let suits = |(extent, allowed, _): &&(Extent, Access, _)| {
            extent.start == address && (access == Access::Read || *allowed == Access::Write)
        };
        let Some((extent, _, lent)) = self.borrowed.iter().filter(suits).max_by_key(|(extent, ..)| extent.bytes) else {
            panic!(
                "the scope borrowed nothing at {address} for {}",
                if access == Access::Read { "reading" } else { "writing" }
            );
        };
        let is_alone = |earlier| earlier == Access::Read && access == Access::Read;
        assert!(
            extent.bytes == 0 || lent.replace(Some(access)).is_none_or(is_alone),
            "the memory at {address} has been given out already"
        );
        (extent.bytes > 0).then(|| ((self.locate)(address).as_ptr(), extent.bytes))
    }
}

impl fmt::Debug for SimulatedMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.borrowed.iter().map(|(extent, ..)| extent)).finish()
    }
}

/// The launch that runs `body` on `operands`.
pub fn describe(
    operands: &[Operand<'_>],
    body: Arc<dyn Fn(&SimulatedMemory) + Send + Sync>,
    locate: Locate,
) -> SimLaunch {
    let borrowed: Vec<_> =
        operands.iter().map(|operand| (operand.region.up_to_date().extent, operand.access)).collect();
    SimLaunch::of_body(&borrowed.clone(), move || {
        let borrowed = borrowed.iter().map(|&(extent, access)| (extent, access, Cell::new(None))).collect();
        body(&SimulatedMemory { borrowed, locate });
    })
}
