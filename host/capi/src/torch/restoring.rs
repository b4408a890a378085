//! Mapping memory at the addresses that it had in an earlier process, so that a graph which was saved there can run here.
//!
//! The cache takes over the saved reservation, and a pool takes the saved segments from the cache by their addresses. From then
//! on they are like any other memory.

use tidegate::__private::{Extent, GRANULE, SizeClass, adopt_addresses, buffer_at, reservation_of};
use tidegate::DeviceAddress;

use super::allocator::Allocator;
use super::groups;
use super::pool::{Kind, Piece};
use super::types::PoolId;
use crate::devices::ALIGNMENT;
use crate::failure::{Failure, Result};
use crate::tensor::TorchStream;

/// Reserves exactly these addresses, or returns false.
pub type Reserve = extern "C" fn(DeviceAddress, usize) -> bool;

/// A reservation of an earlier process, as its snapshot gave it.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Reservation {
    start: DeviceAddress,
    bytes: usize,
    is_small: bool,
}

/// A segment, by its place in its reservation.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct SavedSegment {
    offset: usize,
    bytes: usize,
}

impl Reservation {
    /// Where the segments lie. The figures come from a file, so nothing is taken on trust.
    fn locate(self, segments: &[SavedSegment]) -> Result<Vec<Extent>> {
        let Self { start, bytes: room, .. } = self;
        let is_possible = start.get().checked_add(room as u64).is_some_and(|end| end <= i64::MAX as u64);
        if !is_possible || !start.get().is_multiple_of(GRANULE as u64) || !room.is_multiple_of(GRANULE) {
            return Err(Failure::invalid(format!(
                "{room} bytes at {start} are not whole pages, and so no reservation"
            )));
        }
        let mut reached = 0;
        let locate = |&SavedSegment { offset, bytes }| {
            let is_aligned = offset.is_multiple_of(ALIGNMENT) && bytes.is_multiple_of(ALIGNMENT);
            if !is_aligned || !(reached..room).contains(&offset) || !(1..=room - offset).contains(&bytes) {
                return Err(Failure::invalid(format!(
                    "a segment of {bytes} bytes at offset {offset} is misaligned, overlaps another, or is not within its \
                     reservation of {room} bytes"
                )));
            }
            reached = offset + bytes;
            Ok(Extent { start: start.byte_add(offset), bytes })
        };
        segments.iter().map(locate).collect()
    }
}

impl Allocator {
    /// Makes the segments free memory of a pool, for `stream`. If one fails, the pool gets none.
    pub fn restore_segments(
        &self,
        id: PoolId,
        stream: TorchStream,
        reservation: Reservation,
        segments: &[SavedSegment],
        reserve: Reserve,
    ) -> Result<()> {
        if groups::current().is_some() {
            return Err(Failure::invalid("a memory group chooses its own addresses; restore segments outside it"));
        } else if id != PoolId::SHARED && self.state().pool(id)?.custom.is_some() {
            return Err(Failure::invalid(format!("{id:?} has its own allocator, so no segment can be restored there")));
        }
        let segments = reservation.locate(segments)?;
        let last = segments.last().ok_or_else(|| Failure::invalid("there is no segment to restore"))?;
        let _capture = self.capture_of(stream);
        // The cache may have these addresses already: by chance, or from the reservation's segments of the other size.
        if reservation_of(self.device, last.start).is_none() {
            let with_spare_granule = Extent::between(reservation.start, last.granules_touched().end()).bytes + GRANULE;
            self.adopt(Extent { start: reservation.start, bytes: reservation.bytes.max(with_spare_granule) }, reserve)?;
        }

        self.release_pools(PoolId::SHARED)?;
        let take = |&segment| self.take_fixed(segment, || buffer_at(&self.idle_stream, segment)).map(Piece::Cached);
        let pieces = segments.iter().map(take).collect::<Result<Vec<_>>>()?;
        if id != PoolId::SHARED {
            let class = if reservation.is_small { SizeClass::Small } else { SizeClass::Large };
            let (kind, mut state) = (Kind { stream: stream.handle, class, piece: None, group: None }, self.state());
            pieces.into_iter().for_each(|piece| state.add_piece(id, piece, kind, self.device.info().virtual_memory));
        }
        Ok(())
    }

    fn adopt(&self, range @ Extent { start, bytes }: Extent, reserve: Reserve) -> Result<()> {
        if !reserve(start, bytes) {
            return Err(Failure::invalid(format!(
                "could not reserve the {bytes} bytes at {start}, since something else in this process has some of those \
                 addresses; restore segments as early as possible"
            )));
        }
        // SAFETY: it has just been reserved for this, and is whole granules: at least a segment's, and a spare one.
        Ok(unsafe { adopt_addresses(self.device, range) }?)
    }
}
