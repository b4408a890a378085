//! A copy, for two ends in host memory. The driver's own copy between those makes the host wait.

use tidegate_device::prelude::*;

use crate::share::{for_share_of, for_share_of_ends};

/// Copies between two slices of one length.
#[kernel]
pub fn copy(from: &[u8], to: &[Cell<u8>]) {
    let ((head, wide_from, tail), (other_head, wide_to, _)) = (from.split_wide(), to.split_wide());
    if head.len() != other_head.len() {
        return for_share_of(from.len(), |index| to[index].set(from[index]));
    }
    for_share_of(wide_from.len(), |index| wide_to[index].set(wide_from[index]));
    for_share_of_ends(from, head, tail, |index, &byte| to[index].set(byte));
}
