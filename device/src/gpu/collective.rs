//! Barriers, warp operations, and the wait for an earlier kernel.

use crate::operations::Shuffle;

unsafe extern "unadjusted" {
    #[link_name = "llvm.nvvm.barrier.cta.sync.aligned.all"]
    safe fn block_barrier(number: u32);
    #[link_name = "llvm.nvvm.barrier.cta.red.popc.aligned.all"]
    safe fn counting_block_barrier(number: u32, predicate: bool) -> u32;
    #[link_name = "llvm.nvvm.read.ptx.sreg.envreg1"]
    safe fn workspace_high() -> u32;
    #[link_name = "llvm.nvvm.read.ptx.sreg.envreg2"]
    safe fn workspace_low() -> u32;

    #[link_name = "llvm.nvvm.bar.warp.sync"]
    pub safe fn sync_warp(mask: u32);
    #[link_name = "llvm.nvvm.vote.ballot.sync"]
    pub safe fn ballot(mask: u32, predicate: bool) -> u32;
    #[link_name = "llvm.nvvm.match.any.sync.i64"]
    pub safe fn match_any(mask: u32, key: u64) -> u32;
    #[link_name = "llvm.nvvm.activemask"]
    pub safe fn active_lanes() -> u32;

    #[link_name = "llvm.nvvm.shfl.sync.idx.i32"]
    safe fn shuffle_idx(mask: u32, value: u32, operand: u32, segments: u32) -> u32;
    #[link_name = "llvm.nvvm.shfl.sync.up.i32"]
    safe fn shuffle_up(mask: u32, value: u32, operand: u32, segments: u32) -> u32;
    #[link_name = "llvm.nvvm.shfl.sync.down.i32"]
    safe fn shuffle_down(mask: u32, value: u32, operand: u32, segments: u32) -> u32;
    #[link_name = "llvm.nvvm.shfl.sync.bfly.i32"]
    safe fn shuffle_xor(mask: u32, value: u32, operand: u32, segments: u32) -> u32;
}

#[inline(always)]
pub fn barrier() {
    block_barrier(0);
}

#[inline(always)]
pub fn counting_barrier(predicate: bool) -> u32 {
    counting_block_barrier(0, predicate)
}

/// The word of the grid's barrier. The driver gives a cooperative launch a workspace, which has its own size and then that
/// word. An ordinary launch has a null address only until there has been a cooperative one, so the host refuses ordinary
/// launches of a kernel that comes here.
#[inline(always)]
pub fn grid_barrier() -> Option<*mut u32> {
    let workspace = (u64::from(workspace_high()) << 32 | u64::from(workspace_low())) as *mut u32;
    (!workspace.is_null()).then(|| workspace.wrapping_add(1))
}

#[inline(always)]
pub fn shuffle(shuffle: Shuffle, mask: u32, value: u32, operand: u32, width: u32) -> u32 {
    // The bits of a lane's number that name its segment, and below them the lane at which reading stops.
    let (down_to_first, up_to_last) = ((32 - width) << 8, (32 - width) << 8 | 31);
    match shuffle {
        Shuffle::Idx => shuffle_idx(mask, value, operand, up_to_last),
        Shuffle::Up => shuffle_up(mask, value, operand, down_to_first),
        Shuffle::Down => shuffle_down(mask, value, operand, up_to_last),
        Shuffle::Xor => shuffle_xor(mask, value, operand, up_to_last),
    }
}

/// As `match_any` for a whole warp, by a vote on each of the key's lowest `bits`. That instruction takes longer the more keys there are.
#[inline(always)]
pub fn match_low_bits(key: u32, bits: u32) -> u32 {
    // ptxas would turn a multiplication by a plain -1 into a subtraction, which shares a unit with logic.
    let minus_one: u32 = super::compute!(
        "{{ .reg .b32 above; mov.b32 {0}, %lanemask_le; mov.b32 above, %lanemask_gt; or.b32 {0}, {0}, above; }}",
        reg32 <- reg32
    );
    // Logic is most of a sort's work. So a multiplication inverts, on another unit, and each AND takes three.
    let mut agree = [u32::MAX; 8];
    for bit in 0..bits {
        // If LLVM sees this, it tests the bit twice, in two ways.
        let own: u32 = super::compute!("and.b32 {}, {}, {};", reg32 <- reg32 key, 1u32 << bit);
        agree[bit as usize] = super::compute!(
            "{{ .reg .pred own; setp.ne.u32 own, {1}, 0; mov.b32 {0}, {2}; @!own mad.lo.s32 {0}, {0}, {3}, {3}; }}",
            reg32 <- reg32 own, ballot(u32::MAX, own != 0), minus_one
        );
    }
    let and =
        |a: u32, b: u32, c: u32| -> u32 { super::compute!("lop3.b32 {}, {}, {}, {}, 0x80;", reg32 <- reg32 a, b, c) };
    let [a, b, c, d, e, f, g, h] = agree;
    and(and(a, b, c), and(d, e, f), g) & h
}

#[inline(always)]
pub fn let_next_begin() {
    // SAFETY: a kernel begins early only if it waits before it uses what this one writes.
    #[cfg(target_feature = "compute_90")]
    unsafe {
        core::arch::asm!("griddepcontrol.launch_dependents;")
    }
}

#[inline(always)]
pub fn wait_for_earlier() {
    // SAFETY: it only waits. As `asm!` it may touch any memory, so no access is moved across it.
    #[cfg(target_feature = "compute_90")]
    unsafe {
        core::arch::asm!("griddepcontrol.wait;")
    }
}
