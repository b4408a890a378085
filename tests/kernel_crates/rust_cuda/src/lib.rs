//! Kernels that use only rust-cuda's API, in the ways that its users do.

#![allow(clippy::missing_safety_doc, clippy::undocumented_unsafe_blocks, improper_ctypes_definitions, static_mut_refs)]

use core::mem::MaybeUninit;
use core::sync::atomic::Ordering::Relaxed;

use cuda_std::atomic::{AtomicF32, mid};
use cuda_std::prelude::*;
use cuda_std::ptr::{AddressSpace, is_in_address_space};
use cuda_std::warp::{self, WarpReductionOp};
use cuda_std::{address_space, shared};

/// A module and a kernel may share a name.
mod add {
    use cuda_std::*;

    /// `c = a + b`.
    #[kernel]
    pub unsafe fn add(a: &[f32], b: &[f32], c: *mut f32) {
        let i = thread::index_1d() as usize;
        if i < a.len() {
            unsafe { *c.add(i) = a[i] + GpuFloat::abs(b[i]) };
        }
    }
}
pub use add::add;

/// A parameter that is only `Copy` cannot be passed by tidegate, but must compile.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Padded(pub u8, pub *mut f64);

/// Writes the first field through the second.
#[kernel]
pub unsafe fn take_struct(padded: Padded) {
    unsafe { *padded.1 = padded.0.into() };
}

/// Reverses each block of 64, with a barrier if `is_careful`.
#[kernel]
pub unsafe fn reverse(x: &[u32], out: *mut u32, is_careful: bool) {
    #[address_space(shared)]
    static mut TILE: [MaybeUninit<u32>; 64] = [MaybeUninit::uninit(); 64];

    let (me, i) = (thread::thread_idx().x as usize, thread::index() as usize);
    unsafe { TILE[me].write(x[i]) };
    if is_careful {
        thread::sync_threads();
    }
    unsafe { *out.add(i) = TILE[63 - me].assume_init() };
}

#[address_space(shared)]
static mut BINS: [u32; 4] = [0; 4];

#[inline(never)]
unsafe fn count(bins: *mut u32, value: u32) {
    unsafe { mid::atomic_fetch_add_u32_block(bins.add(value as usize % 4), Relaxed, 1) };
}

/// Counts a block's remainders by 4, twice over, and then says whether the counts were in shared memory. They are
/// read through a pointer that may lead to either kind of memory.
#[kernel]
pub unsafe fn histogram(x: &[u32], out: *mut u32, from_shared: bool) {
    let me = thread::thread_idx_x() as usize;
    unsafe {
        if me < 4 {
            BINS[me] = 0;
        }
        thread::sync_threads();
        count(BINS.as_mut_ptr(), x[me]);
        mid::atomic_fetch_add_u32_device(&raw mut BINS[x[me] as usize % 4], Relaxed, 1);
        thread::sync_threads();
        let source = if from_shared { BINS.as_ptr() } else { x.as_ptr() };
        if me < 4 {
            *out.add(me) = *source.add(me);
        } else if me == 4 {
            *out.add(4) = is_in_address_space(source, AddressSpace::Shared).into();
        }
    }
}

/// Adds the roots of `x` to `total`, by way of dynamic shared memory, which has a float for each thread.
#[kernel]
pub unsafe fn sum_roots(x: &[f32], total: *mut f32) {
    let (roots, me) = (shared::dynamic_shared_mem::<f32>(), thread::thread_idx_x() as usize);
    unsafe {
        *roots.add(me) = x[thread::index_1d() as usize].sqrt();
        thread::sync_threads();
        if me == 0 {
            let sum = (0..thread::block_dim_x() as usize).map(|i| *roots.add(i)).sum();
            (*total.cast::<AtomicF32>()).fetch_add(sum, Relaxed);
        }
    }
}

/// The result of each of rust-cuda's warp functions, with the lane's own number for a value.
#[kernel]
pub unsafe fn warp_functions(out: *mut [u32; 12]) {
    let (lane, all) = (warp::lane_id(), u32::MAX);
    let flagged = |(value, is_read): (u32, bool)| value + 100 * u32::from(is_read);
    unsafe {
        warp::sync_warp(all);
        let active = warp::activemask();
        *out.add(lane as usize) = [
            active >> lane & 1,
            flagged(warp::warp_shuffle_idx(all, lane, 9, 8)),
            flagged(warp::warp_shuffle_up(all, lane, 2, 8)),
            flagged(warp::warp_shuffle_down(all, lane, 2, 8)),
            flagged(warp::warp_shuffle_xor(all, lane, 8, 8)),
            warp::warp_shuffle_xor(all, f64::from(lane), 1, 32).0 as u32,
            warp::warp_vote_ballot(all, lane < 3),
            u32::from(warp::warp_vote_any(all, lane == 7)) + 2 * u32::from(warp::warp_vote_all(all, lane == 7)),
            warp::warp_reduce(all, lane, WarpReductionOp::Add),
            warp::warp_reduce(all, -(lane as i32), WarpReductionOp::Min) as u32,
            warp::warp_match_any(all, (lane / 16) as f32),
            warp::warp_match_all(all, 7u64).unwrap_or(0) & warp::warp_match_all(all, lane).map_or(1, |_| 0),
        ];
    }
}

/// Copies one page of `page_len` to another, in a cache that it takes by raw pointer.
#[kernel]
pub unsafe fn copy_page(cache: *mut u32, page_len: usize, from: usize, to: usize) {
    let i = thread::index_1d() as usize;
    assert_eq!(thread::block_dim_x() as usize, page_len);
    unsafe { *cache.add(to * page_len + i) = *cache.add(from * page_len + i) };
}
