//! Memory groups: sleeping, waking, and what is refused in between.

mod contents;
mod failures;
mod limits;
mod uses;
mod waits;

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Barrier, mpsc};
use std::thread;

use tidegate::Contents::{Discard, Keep};
use tidegate::{
    AllocOptions, Buffer, CsrGraph, Device, DriverCall, Error, GraphPool, MemoryGroup, PageSet, Result, Role,
    SimulationOptions, Source, Stream, WorkBeside,
};

use crate::helpers::{
    calls_during, drop_behind_stall, in_parallel, is_refused, many, simulated, with_limit, with_streams,
};
use crate::support::futures::block_on;
use crate::support::{GRANULE, KIB, LONG, MIB, MOMENT, alloc_from, await_waiter, eventually, on_simulation, touched};

/// Small and large, with some that share their first and last pages, and one of several steps.
const SIZES: [usize; 8] = [1, 700, MIB, MIB + 1, 3 * MIB, 4 * MIB, 5 * MIB + 123, 70 * MIB];

fn group(device: &Device) -> Result<MemoryGroup> {
    MemoryGroup::new(device, "model")
}

/// Bytes that differ between seeds, and that would differ if they moved by a block or a page.
fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let period: Vec<_> = (0..251).map(|at| ((at + seed) % 251 + 1) as u8).collect();
    let mut bytes = period.repeat(len.div_ceil(251));
    bytes.truncate(len);
    bytes
}

fn load(stream: &Stream, group: &MemoryGroup, sizes: &[usize]) -> Result<Vec<Buffer<u8>>> {
    group.run(|| sizes.iter().map(|&len| stream.upload(&pattern(len, len))).collect())
}

fn is_whole(stream: &Stream, buffers: &[Buffer<u8>]) -> Result<bool> {
    buffers.iter().try_fold(true, |all, it| Ok(all && stream.download(it)? == pattern(it.len(), it.len())))
}

fn is_zeros(stream: &Stream, buffers: &[Buffer<u8>]) -> Result<bool> {
    buffers.iter().try_fold(true, |all, it| Ok(all && stream.download(it)? == vec![0; it.len()]))
}

#[track_caller]
fn assert_asleep<T>(outcome: Result<T>) {
    let error = outcome.err();
    assert!(matches!(&error, Some(Error::Asleep { group, .. }) if group == "model"), "{error:?}");
}

/// The live, the held and the sleeping bytes.
fn figures(device: &Device) -> [usize; 3] {
    let stats = device.memory_stats();
    [stats.live_bytes, stats.held_bytes, stats.sleeping_bytes]
}

#[track_caller]
fn assert_nothing_left(device: &Device) -> Result<()> {
    device.synchronize().and_then(|()| device.trim())?;
    assert_eq!((figures(device), device.pinned_pool().stats().in_use_bytes), ([0; 3], 0));
    Ok(())
}
