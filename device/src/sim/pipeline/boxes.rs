//! Where the copy engine finds a box, and where it puts it.

use crate::operations::{PANEL_ROW_BYTES, swizzle};
use crate::tile::At;
use crate::tile::map::Geometry;

/// Each 16 bytes of the box that begins `at`, and is at `start` in shared memory: their address there, their address in the matrix,
/// and how many of them are inside that.
pub fn chunks(geometry: &Geometry, at: At, start: u32) -> impl Iterator<Item = (u32, usize, usize)> {
    let element_bytes = geometry.strides[3] as u32;
    (0..geometry.box_rows * PANEL_ROW_BYTES).step_by(16).map(move |byte| {
        let (address, left) =
            geometry.locate(at.offset(byte / PANEL_ROW_BYTES, byte % PANEL_ROW_BYTES / element_bytes));
        (swizzle(start + byte), address as usize, (left as usize * element_bytes as usize).min(16))
    })
}
