//! Kernels that write one value over and over.

use tidegate_device::prelude::*;

use crate::delay::spin_until;
use crate::share::{for_share_of, for_share_of_ends};

/// Sixteen bytes to repeat, as two little-endian halves.
pub type Pattern = [u64; 2];

/// Sets byte `i` of `bytes` to byte `i % 16` of `pattern`.
#[kernel]
pub fn fill(bytes: &[Cell<u8>], pattern: Pattern) {
    repeat(bytes, pattern);
}

/// Stands in for one layer of a model: runs for `nanos`, then fills the layer's cache.
#[kernel]
pub fn fake_attention(bytes: &[Cell<u8>], pattern: Pattern, nanos: u64) {
    spin_until(nanos, || false);
    repeat(bytes, pattern);
}

#[inline(always)]
fn repeat(bytes: &[Cell<u8>], pattern: Pattern) {
    let from_byte = |index: usize| bytemuck::cast::<_, u128>(pattern).rotate_right((index % 16) as u32 * 8);
    let (head, wide, tail) = bytes.split_wide();
    let turned = bytemuck::cast(from_byte(head.len()));
    for_share_of(wide.len(), |index| wide[index].set(turned));
    for_share_of_ends(bytes, head, tail, |index, byte| byte.set(from_byte(index) as u8));
}
