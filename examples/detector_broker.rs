//! A detector's data broker that runs for weeks: every collection starts fresh threads, and yet the
//! number of streams and the memory held stay flat.
//!
//! Each thread borrows its stream from the device, its pinned frame from the pool and its device memory
//! from the cache, and all three go back for the next collection's threads to have.
//!
//!     cargo run --release [--features cuda] --example detector_broker

use std::sync::Barrier;
use std::thread;

use tidegate::{Device, DriverCall, PinnedVec, Result, Role, WorkBeside};

const COLLECTIONS: u16 = 40;
const THREADS: usize = 4;
const FRAMES: u16 = 4;
const PIXELS: usize = 1 << 19;

/// One thread's share of a collection. Returns how many pixels came back wrong.
fn receive(device: &Device, collection: u16, all_are_set_up: &Barrier) -> Result<usize> {
    let set_up = device.thread_stream().and_then(|stream| {
        Ok((PinnedVec::<u16>::with_capacity(device, PIXELS)?, stream.alloc::<u16>(PIXELS)?, stream))
    });
    all_are_set_up.wait();
    let (mut frame, mut image, stream) = set_up?;

    let mut wrong = 0;
    for number in 0..FRAMES {
        let counts = collection * FRAMES + number;
        frame.clear();
        frame.resize(PIXELS, counts)?;
        stream.copy(&frame, &mut image)?;
        wrong += stream.verify_fill(&image, counts)?.wait()?.map_or(0, |found| found.count);
    }
    Ok(wrong)
}

fn collect(device: &Device, beside: &WorkBeside, collection: u16) -> Result<usize> {
    // If side work, such as indexing the last collection, had the memory, these threads would wait for it.
    let (main_pass, all_are_set_up) = (beside.declare(Role::Main), Barrier::new(THREADS));
    thread::scope(|scope| {
        let spawn = |_| scope.spawn(|| main_pass.run(|| receive(device, collection, &all_are_set_up)));
        // Joining, unlike the end of a scope, also waits for a thread to return its stream.
        (0..THREADS).map(spawn).collect::<Vec<_>>().into_iter().map(|thread| thread.join().unwrap()).sum()
    })
}

fn main() -> Result<()> {
    let (device, beside) = (Device::from_env()?, WorkBeside::new());
    let at_start = device.driver_calls();
    println!("{device}\ncollection  threads so far  streams  device KiB  pinned KiB");

    for collection in 1..=COLLECTIONS {
        assert_eq!(collect(&device, &beside, collection)?, 0, "pixels were lost");
        let streams = device.driver_calls().since(&at_start).of(DriverCall::CreateStream);
        let (held, pinned) = (device.memory_stats().held_bytes >> 10, device.pinned_pool().stats().kept_bytes >> 10);
        if collection == 1 || collection % 10 == 0 {
            let threads = usize::from(collection) * THREADS;
            println!("{collection:>10}  {threads:>14}  {streams:>7}  {held:>10}  {pinned:>10}");
        }
        let frames = (THREADS * PIXELS * size_of::<u16>()) >> 10;
        let is_flat = streams == THREADS as u64 && held <= 4 * frames && pinned <= frames + 4 * THREADS;
        assert!(is_flat, "something is piling up");
    }
    Ok(())
}
