//! Reductions and scans over a block: within each warp by shuffles, and then across the warps through shared memory.

use bytemuck::Pod;

use super::Block;
use crate::{Lanes, thread};

/// What [`Block::exclusive_scan`] gives a thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scan<T> {
    /// The values of the threads before it, combined.
    pub before: T,
    /// Those of all the block's threads.
    pub total: T,
}

/// In each of these, `combine` must be associative, or nearly so as for floats. It need not be commutative: its first argument comes
/// from the earlier threads. How the values are grouped depends on `THREADS` alone, so floats give the same bits every time.
impl<const THREADS: usize> Block<THREADS> {
    /// Combines all the threads' values, and gives each the result.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn reduce<T: Pod>(self, value: T, combine: impl Fn(T, T) -> T) -> T {
        self.scan_warps(Lanes::ALL.reduce(value, &combine), &combine).total
    }

    /// Combines the values of the threads up to this one, with its own.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn inclusive_scan<T: Pod>(self, value: T, combine: impl Fn(T, T) -> T) -> T {
        let in_warp = Lanes::ALL.inclusive_scan(value, &combine);
        let warps = self.scan_warps(in_warp, &combine);
        if self.warp() == 0 { in_warp } else { combine(warps.before, in_warp) }
    }

    /// Combines the values of the threads before this one, and also those of all. Thread 0 has `identity` before it.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn exclusive_scan<T: Pod>(self, value: T, identity: T, combine: impl Fn(T, T) -> T) -> Scan<T> {
        let in_warp = Lanes::ALL.inclusive_scan(value, &combine);
        let (lanes_before, warps) = (Lanes::ALL.shuffle_up(in_warp, 1), self.scan_warps(in_warp, &combine));
        let before = match (self.warp(), self.lane()) {
            (0, 0) => identity,
            (0, _) => lanes_before,
            (_, 0) => warps.before,
            _ => combine(warps.before, lanes_before),
        };
        Scan { before, ..warps }
    }

    /// Scans what the last lane of each warp has. The first warp's `before` means nothing.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    fn scan_warps<T: Pod>(self, of_warp: T, combine: impl Fn(T, T) -> T) -> Scan<T> {
        let of_warps = crate::shared![T; 32];
        thread::sync_threads();
        if self.lane() == 31 {
            of_warps[self.warp()].set(of_warp);
        }
        thread::sync_threads();
        let mut scan = Scan { before: of_warp, total: of_warps[0].get() };
        for (warp, of_warp) in of_warps[..Self::WARPS].iter().enumerate().skip(1) {
            if warp == self.warp() {
                scan.before = scan.total;
            }
            scan.total = combine(scan.total, of_warp.get());
        }
        scan
    }
}
