//! What a group does together: its barrier, and `wgmma`.

use super::collective::arrive;
use crate::backend::checker::Kind;
use crate::backend::collective::GroupCall;
use crate::backend::pipeline::Operand;
use crate::backend::report::{Finding, Site};
use crate::backend::run::{self, Run};
use crate::backend::scheduler::suspend;
use crate::operations::{Descriptor, Format, Left};

/// The last thread to arrive runs `finish`.
#[inline(always)]
#[track_caller]
fn together(call: GroupCall, predicate: bool, finish: &dyn Fn(&mut Run<'_>, Site) -> Finding) {
    if arrive_in_group(call, predicate, finish) {
        suspend();
    }
}

#[track_caller]
fn arrive_in_group(call: GroupCall, predicate: bool, finish: &dyn Fn(&mut Run<'_>, Site) -> Finding) -> bool {
    arrive(|run, site| {
        let me = run.thread;
        if run.block.pipeline.group(me).0.arrive(&mut run.block.waits, me, call, predicate, site)? {
            finish(run, site)?;
            run.wake(me.group_members());
        }
        Ok(())
    })
}

#[track_caller]
pub fn group_barrier(_group: u32, predicate: bool) -> bool {
    together(GroupCall::Barrier, predicate, &|run, _| {
        if run::is_checked() {
            run.checker.order.sync(run.thread.group_members());
        }
        Ok(())
    });
    run::with(|run| run.block.pipeline.group(run.thread).0.result).unwrap_or(false)
}

/// Nothing here can touch the sums too early, since they are ready at once.
pub fn begin_products() {}

#[inline(always)]
pub fn pin_sums(_: &mut [f32; 2]) {}

#[inline(always)]
pub fn pin_operand(_: u32) {}

#[track_caller]
pub fn commit_products() {
    together(GroupCall::Product([0; 2]), false, &|run, _| {
        run.block.pipeline.group(run.thread).1.batches.commit(run.checker.order.tick());
        Ok(())
    });
}

#[inline(always)]
#[track_caller]
pub fn wait_products<const PENDING: u32>() {
    wait_for_all_but(PENDING);
}

#[track_caller]
fn wait_for_all_but(pending: u32) {
    together(GroupCall::Product([0, pending + 1]), false, &|run, _| {
        let ended = run.block.pipeline.group(run.thread).1.batches.wait(pending);
        if let Some(time) = ended.filter(|_| run::is_checked()) {
            run.checker.order.see_end(run.thread.group_members(), Kind::Product, time);
        }
        Ok(())
    });
}

/// # Safety
/// There must be half of `COLUMNS` sums.
#[inline(always)]
#[track_caller]
pub unsafe fn wgmma<const COLUMNS: u32, const LEFT_BY_COLUMNS: bool, const RIGHT_BY_ROWS: bool>(
    format: Format,
    left: Left,
    right: Descriptor,
    sums: *mut f32,
    adds: bool,
) {
    let right = Operand { descriptor: right, breadth: COLUMNS as usize, is_along_depth: !RIGHT_BY_ROWS };
    // SAFETY: the contract is the same.
    multiply(
        format,
        (left, !LEFT_BY_COLUMNS),
        right,
        unsafe { std::slice::from_raw_parts_mut(sums, COLUMNS as usize / 2) },
        adds,
    );
}

#[track_caller]
fn multiply(format: Format, (left, is_along_depth): (Left, bool), right: Operand, sums: &mut [f32], adds: bool) {
    let left = match left {
        Left::Shared(descriptor) => Some(Operand { descriptor, breadth: 64, is_along_depth }),
        Left::Registers(pairs) => {
            run::with(|run| run.block.pipeline.group(run.thread).1.store_left(run.thread, format, pairs));
            None
        }
    };
    together(
        GroupCall::Product([right.descriptor.0, left.map_or(0, |left| left.descriptor.0)]),
        false,
        &|run, site| {
            let window = run.window(site);
            for operand in left.into_iter().chain([right]) {
                // Every thread starts the product, so each answers for a share of what it reads.
                for (address, nth) in operand.addresses(format).zip(0..) {
                    let thread = run.thread.in_group(nth % 4 * 32 + nth / 4 % 32);
                    run.check_chunk(thread, window.find(address, 16)?, Kind::Product, site)?;
                }
            }
            // SAFETY: it is in shared memory.
            let read =
                |address| window.find(address, 16).map_or([0; 16], |chunk| unsafe { chunk.cast::<[u8; 16]>().read() });
            run.block.pipeline.group(run.thread).1.multiply(format, left, right, read);
            Ok(())
        },
    );
    run::with(|run| run.block.pipeline.group(run.thread).1.load(run.thread, sums, adds));
}
