//! Barriers and warp operations.
//!
//! Each arrives, suspends its thread, and takes its result. Only the suspension is inlined into the kernel.

use std::panic::Location;

use crate::backend::collective::{Call, Lane, Operation, Wait};
use crate::backend::position::{Thread, lane};
use crate::backend::report::{Finding, Site};
use crate::backend::run::{self, Run};
use crate::backend::scheduler::suspend;
use crate::float::Half;
use crate::operations::Shuffle;

#[inline(always)]
#[track_caller]
pub fn barrier() {
    if arrive_at_barrier(false) {
        suspend();
    }
}

#[inline(always)]
#[track_caller]
pub fn counting_barrier(predicate: bool) -> u32 {
    if arrive_at_barrier(predicate) {
        suspend();
    }
    run::with(|run| run.block.barrier.result).unwrap_or(0)
}

/// The word of the grid's barrier, in a cooperative launch. Each thread asks once for each barrier.
#[track_caller]
pub fn grid_barrier() -> Option<*mut u32> {
    let site = Location::caller();
    let word = run::check(|run| {
        let word = run.launch.is_cooperative.then(|| run.grid_barrier.word());
        if let Some(word) = word.filter(|_| run.thread == Thread(0)) {
            run.block.grid_barriers += 1;
            run.checker.order.begin_grid_barrier(word.addr(), run.block.grid_barriers);
            run.grid_barrier.arrive(run.grid_calls(), site)?;
        }
        Ok(word)
    });
    word.flatten()
}

#[inline(always)]
#[track_caller]
pub fn sync_warp(mask: u32) {
    warp_operation(Operation::Sync, mask, 0, 0);
}

#[inline(always)]
#[track_caller]
pub fn ballot(mask: u32, predicate: bool) -> u32 {
    warp_operation(Operation::Ballot, mask, predicate.into(), 0)
}

#[inline(always)]
#[track_caller]
pub fn match_any(mask: u32, key: u64) -> u32 {
    warp_operation(Operation::Match, mask, key, 0)
}

#[inline(always)]
#[track_caller]
pub fn match_low_bits(key: u32, bits: u32) -> u32 {
    match_any(u32::MAX, u64::from(key) % (1 << bits))
}

#[inline(always)]
#[track_caller]
pub fn shuffle(shuffle: Shuffle, mask: u32, value: u32, operand: u32, width: u32) -> u32 {
    let lane = lane();
    let source = shuffle.source(lane, operand, width).unwrap_or(lane);
    warp_operation(Operation::Shuffle(shuffle), mask, value.into(), source)
}

#[inline(always)]
#[track_caller]
pub fn mma<T: Half>(a: [T; 8], b: [T; 4], c: [f32; 4]) -> [f32; 4] {
    run::with(|run| run.block.matrices(run.thread).store(run.thread.lane(), a, b));
    // It reads every lane, so the warp must have the last.
    warp_operation(Operation::Mma, u32::MAX, 0, 31);
    run::with(|run| run.block.matrices[run.thread.warp()].load(run.thread.lane(), c)).unwrap_or(c)
}

/// Every lane's `row`, for `ldmatrix`.
#[inline(always)]
#[track_caller]
pub(super) fn gather_rows(row: [u16; 8]) -> [[u16; 8]; 32] {
    run::with(|run| run.block.matrices(run.thread).rows[run.thread.lane() as usize] = row);
    warp_operation(Operation::LoadMatrices, u32::MAX, 0, 31);
    run::with(|run| run.block.matrices(run.thread).gathered).unwrap_or_default()
}

#[track_caller]
pub fn active_lanes() -> u32 {
    if arrive(|run, site| {
        run.block.waits.set(run.thread, Some((Wait::ActiveLanes, site)));
        Ok(())
    }) {
        suspend();
    }
    warp_result()
}

/// `source` is the lane that this one reads, or 0, which every warp has.
#[inline(always)]
#[track_caller]
fn warp_operation(operation: Operation, mask: u32, value: u64, source: u32) -> u32 {
    if arrive_in_warp(Call { operation, mask }, value, source) {
        suspend();
    }
    warp_result()
}

#[track_caller]
fn arrive_at_barrier(predicate: bool) -> bool {
    arrive(|run, site| {
        if run.block.barrier.arrive(&mut run.block.waits, run.thread, predicate, site)? {
            let everyone = Thread::all(run.launch.shape().block_threads());
            run.checker.order.barrier(everyone.clone());
            run.wake(everyone);
        }
        Ok(())
    })
}

#[track_caller]
fn arrive_in_warp(call: Call, value: u64, source: u32) -> bool {
    arrive(|run, site| {
        let (me, block) = (run.thread, &mut run.block);
        block.warps.lanes[me.index()] = Lane { value, source, result: 0 };
        if let Some(mask) = block.warps.arrive(&mut block.waits, me, call, site, run.launch)? {
            match call.operation {
                Operation::Sync if run::is_checked() => run.checker.order.sync(me.lanes(mask)),
                Operation::Mma => block.matrices[me.warp()].multiply(),
                Operation::LoadMatrices => block.matrices[me.warp()].gathered = block.matrices[me.warp()].rows,
                _ => {}
            }
            run.wake(me.lanes(mask));
        }
        Ok(())
    })
}

fn warp_result() -> u32 {
    run::with(|run| run.block.warps.lanes[run.thread.index()].result).unwrap_or(0)
}

/// Takes a step, and begins a wait. Returns false in a destructor that runs after a bug, which must not be suspended.
#[inline(always)]
#[track_caller]
pub(super) fn arrive(begin_wait: impl FnOnce(&mut Run<'_>, Site) -> Finding) -> bool {
    let site = Location::caller();
    let is_in_launch = run::check(|run| run.step(site).and_then(|()| begin_wait(run, site))).is_some();
    assert!(is_in_launch || std::thread::panicking(), "only a `#[kernel]` that has been launched can do this");
    is_in_launch
}
