//! Copies between scattered pages and one run of memory.

use tidegate_device::prelude::*;

/// What a block copies at a time.
pub const TILE_BYTES: usize = 16 << 10;

/// Copies the pages with these numbers to `to`, one after another.
#[kernel]
pub fn gather(cache: ReadPaged<u8>, numbers: &[u64], to: &[Cell<u8>]) {
    for_share_of_tiles(numbers.len(), cache.page_len(), |place, offset, len| {
        let from = &cache.page(numbers[place] as usize)[offset..][..len];
        copy_tile(from, &to[place * cache.page_len() + offset..][..len]);
    });
}

/// The reverse of [`gather()`].
#[kernel]
pub fn scatter(from: &[u8], numbers: &[u64], cache: Paged<u8>) {
    for_share_of_tiles(numbers.len(), cache.page_len(), |place, offset, len| {
        let to = &cache.page_mut(numbers[place] as usize)[offset..][..len];
        copy_tile(&from[place * cache.page_len() + offset..][..len], to);
    });
}

/// Visits this block's tiles, each as its page's place, its offset in the page, and its length.
#[inline(always)]
fn for_share_of_tiles(pages: usize, page_len: usize, visit: impl Fn(usize, usize, usize)) {
    let (tiles_per_page, mut tile) = (page_len.div_ceil(TILE_BYTES), thread::block_idx_x() as usize);
    while tile < pages * tiles_per_page {
        let offset = tile % tiles_per_page * TILE_BYTES;
        visit(tile / tiles_per_page, offset, TILE_BYTES.min(page_len - offset));
        tile += thread::grid_dim_x() as usize;
    }
}

#[inline(always)]
fn copy_tile(from: &[u8], to: &[Cell<u8>]) {
    let (((head, wide_from, _), (other_head, wide_to, _)), mut done) = ((from.split_wide(), to.split_wide()), 0);
    if head.is_empty() && other_head.is_empty() {
        for_blocks_share(0, wide_from.len(), |index| wide_to[index].set(wide_from[index]));
        done = size_of_val(wide_from);
    }
    for_blocks_share(done, from.len(), |index| to[index].set(from[index]));
}

#[inline(always)]
fn for_blocks_share(start: usize, end: usize, visit: impl Fn(usize)) {
    let mut index = start + thread::thread_idx_x() as usize;
    while index < end {
        visit(index);
        index += thread::block_dim_x() as usize;
    }
}
