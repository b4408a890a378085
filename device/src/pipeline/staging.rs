//! Storing tiles from registers, by way of shared memory.

use core::marker::PhantomData;
use core::ptr;

use bytemuck::Pod;

use super::block::Group;
use super::raw;
use crate::operations::{PANEL_ROW_BYTES, swizzle};
use crate::tile::map::{Geometry, Map};
use crate::tile::{At, Element, TensorMapMut, Tile};
use crate::warp::{Lanes, lane_id};
use crate::wide::Wide;
use crate::{backend, thread};

/// A warp stores a box at a time: its own rows, and 128 bytes of each.
const BOX_ROWS: u32 = Geometry::STORED_BOX_ROWS;
const BOX_BYTES: u32 = BOX_ROWS * PANEL_ROW_BYTES;

/// The shared memory that consumers store their tiles through. The [module](super) has an example.
#[derive(Debug)]
pub struct Staging {
    start: u32,
    /// How many boxes each warp has room for, and which it fills next.
    boxes: u32,
    next: u32,
    thread: PhantomData<*const ()>,
}

impl Staging {
    /// What one group needs for each store that it has under way.
    pub const BYTES: u32 = 4 * BOX_BYTES;

    /// # Safety
    /// There must be aligned shared memory at `start`, for so many boxes of each consumer warp.
    #[inline(always)]
    pub(super) unsafe fn new(start: u32, boxes: u32) -> Self {
        Self { start, boxes, next: 0, thread: PhantomData }
    }

    /// Starts storing the group's `tile`, so that it begins `at`. It waits only for room.
    ///
    /// Nothing orders one store with another, so two to the same element race.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn store<T: Element, const ROWS: u32, const COLUMNS: u32>(
        &mut self,
        group: &Group,
        tile: Tile<T, ROWS, COLUMNS>,
        to: TensorMapMut<'_, T>,
        at: At,
    ) {
        let (element_bytes, lane) = (size_of::<T>() as u32, thread::thread_idx_x() % 32);
        let (box_columns, map) = (PANEL_ROW_BYTES / element_bytes, &to.0);
        let is_aligned = map.geometry.suits_engine != 0 && at.column.is_multiple_of(16 / element_bytes);
        let across = COLUMNS.div_ceil(box_columns);
        for index in 0..ROWS / 64 * across {
            let (slab, first) = (index / across, index % across * box_columns);
            let (at, columns) =
                (at.offset(64 * slab + group.warp % 4 * BOX_ROWS, first), box_columns.min(COLUMNS - first));
            let room = self.start + (group.warp * self.boxes + self.next) * BOX_BYTES;
            self.next = if self.next + 1 == self.boxes { 0 } else { self.next + 1 };
            raw::wait_stores(self.boxes - 1);
            Lanes::ALL.sync();

            let own = swizzle(lane / 4 * PANEL_ROW_BYTES + lane % 4 * 2 * element_bytes);
            for (half, column) in (0..columns / 4).map(|index| (index % 2, index / 2 * 8)) {
                let address = room + (own ^ (column * element_bytes)) + half * 8 * PANEL_ROW_BYTES;
                // SAFETY: the pair is within the box.
                unsafe { backend::store_shared(address, tile.pair((2 * slab + half) as usize, first + column)) };
            }
            backend::fence_proxy();
            Lanes::ALL.sync();

            let rows = BOX_ROWS.min(map.rows.saturating_sub(at.row));
            let is_whole = columns == box_columns && (rows == BOX_ROWS || rows > 0 && map.ends_at_edge());
            // SAFETY: the box is in the staging, which is not written again, or left, until the store has read it.
            unsafe {
                if backend::has_wgmma() && is_aligned && is_whole && at.column < map.geometry.extents[3] {
                    if backend::elect() {
                        backend::store_box(map, map.place(at), room);
                    }
                } else if is_aligned && (columns * element_bytes).is_multiple_of(16) {
                    store_by_threads::<T, Wide<u32>>(room, [rows, columns], map, at);
                } else {
                    store_by_threads::<T, T>(room, [rows, columns], map, at);
                }
            }
            raw::commit_stores();
        }
    }
}

/// A warp stores some rows and columns of the box at `from`, each lane a `Unit` at a time.
///
/// # Safety
/// The box must be in shared memory. If a `Unit` is several elements, each must be aligned, and wholly inside the map or outside it.
#[inline(always)]
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
unsafe fn store_by_threads<T, Unit: Pod>(from: u32, [rows, columns]: [u32; 2], map: &Map, at: At) {
    let (unit_bytes, element_bytes) = (size_of::<Unit>() as u32, size_of::<T>() as u32);
    let in_row = columns * element_bytes / unit_bytes;
    for step in 0..(rows * in_row).div_ceil(32) {
        backend::keep_loop_rolled();
        let index = backend::opaque(32 * step + lane_id());
        let (row, byte) = (index / in_row, index % in_row * unit_bytes);
        let (address, left) = map.geometry.locate(map.place(at.offset(row, byte / element_bytes)));
        if (row < rows) & (left > 0) {
            // SAFETY: the caller gives the box, and the launch may write what is inside the map.
            unsafe {
                let unit = backend::load_shared::<Unit>(from + swizzle(row * PANEL_ROW_BYTES + byte));
                backend::set(ptr::with_exposed_provenance_mut(address as usize), unit);
            }
        }
    }
}
