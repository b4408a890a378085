//! `core`'s atomics, in every kind of memory.

use alloc::sync::Arc;
use core::hint::black_box;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::*;

use tidegate_device::misc::global_timer;
use tidegate_device::prelude::*;

macro_rules! updates {
    ($($group:ident: $Atomic:ident $T:ident;)*) => {$(
        pub mod $group {
            use super::*;

            /// The compiler cannot tell where this one lies.
            #[inline(never)]
            pub fn mix(it: &$Atomic, b: $T) -> $T {
                let olds = [
                    it.fetch_add(b, SeqCst),
                    it.fetch_nand(b, Acquire),
                    it.fetch_max(b, Release),
                    it.fetch_xor(77, AcqRel),
                    it.fetch_min(b, Relaxed),
                    it.fetch_sub(3, Relaxed),
                    it.fetch_or(b, Relaxed),
                    it.fetch_and(!9, Relaxed),
                    it.compare_exchange(b & !9, 5, AcqRel, Acquire).unwrap_or_else(|found| !found),
                    it.fetch_update(SeqCst, SeqCst, |old| Some(old.rotate_left(3))).unwrap(),
                    it.swap(b, AcqRel),
                    { it.store(!b, Release); it.load(Acquire) },
                ];
                olds.iter().fold(0, |all: $T, old| all.rotate_left(1) ^ old)
            }
        }
    )*};
}
updates!(bytes: AtomicU8 u8; shorts: AtomicI16 i16; words: AtomicI32 i32; longs: AtomicU64 u64;);

group! { of_core, a, b;
    (u8, u8) -> u8 = bytes::mix(black_box(&AtomicU8::new(a)), b);
    (i16, i16) -> i16 = shorts::mix(black_box(&AtomicI16::new(a)), b);
    (i32, i32) -> i32 = words::mix(black_box(&AtomicI32::new(a)), b);
    (u64, u64) -> u64 = longs::mix(black_box(&AtomicU64::new(a)), b);
    (u8, u8) -> u8 = bytes::mix(&black_box(Box::new([0, a].map(AtomicU8::new)))[1], b);
    (i16, i16) -> i16 = shorts::mix(black_box(&*Box::new(AtomicI16::new(a))), b);
    (i32, i32) -> i32 = words::mix(black_box(&*Box::new(AtomicI32::new(a))), b);
    (u64, u64) -> u64 = longs::mix(black_box(&*Box::new(AtomicU64::new(a))), b);
    (u32, u32) -> u32 = { let own = AtomicU32::new(a); black_box(&own); own.compare_exchange(b, 1, SeqCst, SeqCst).unwrap_or(7) ^ own.fetch_add(1, SeqCst) };
    (bool, bool) -> bool = { let own = AtomicBool::new(a); black_box(&own).fetch_xor(b, AcqRel); compiler_fence(SeqCst); fence(SeqCst); own.load(SeqCst) };
    (u64, u64) -> u64 = { let (mut a, mut b) = (a, b); let own = AtomicPtr::new(&mut a); u64::from(black_box(&own).swap(&mut b, AcqRel) == &raw mut a) };
    (u64, u64) -> u64 = { let first = Arc::new(a); let second = black_box(first.clone()); drop(first); Arc::into_inner(second).unwrap() ^ b };
}

/// Counts under a lock, of which only the orderings of updates keep the count from being stale.
#[kernel]
pub fn count_under_lock(count: &Cell<u32>) {
    static LOCK: AtomicU32 = AtomicU32::new(0);
    let start = global_timer();
    // A load ahead of the lock leaves the count in this multiprocessor's cache.
    black_box(count.get());
    while LOCK.swap(1, Acquire) == 1 {
        assert!(global_timer() - start < 5_000_000_000);
    }
    count.update(|count| count + 1);
    LOCK.fetch_and(0, Release);
}
