//! Chapter 2: threads that exchange values through shared memory, without a barrier and with one.

use tidegate_device::prelude::*;

/// Reverses 64 numbers, in one block of 64 threads. It has a race.
#[kernel]
pub fn reverse_racy(numbers: PerThread<u32>) {
    let tile = shared![u32; 64];
    let (i, number) = numbers.mine().expect("each thread has a number");
    tile[i].set(*number);
    *number = tile[63 - i].get();
}

/// Reverses 64 numbers, in one block of 64 threads.
#[kernel]
pub fn reverse(numbers: PerThread<u32>) {
    let tile = shared![u32; 64];
    let (i, number) = numbers.mine().expect("each thread has a number");
    tile[i].set(*number);
    thread::sync_threads();
    *number = tile[63 - i].get();
}
