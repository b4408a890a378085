//! A warp's matrix product, with tensor cores or without.

use crate::float::Half;

/// Rust cannot pass the vectors that LLVM's intrinsic takes. The `asm!` is not `pure`, so it is never moved into a branch,
/// and `tidegate-build` turns off the passes that would copy it into two.
#[cfg(target_feature = "compute_80")]
#[inline(always)]
pub fn mma<T: Half>(a: [T; 8], b: [T; 4], mut sums: [f32; 4]) -> [f32; 4] {
    let (a, b): ([u32; 4], [u32; 2]) = (bytemuck::cast(a), bytemuck::cast(b));
    macro_rules! multiply {
        ($type:literal) => {
            core::arch::asm!(
                concat!(
                    "mma.sync.aligned.m16n8k16.row.col.f32.", $type, ".", $type, ".f32 ",
                    "{{{0}, {1}, {2}, {3}}}, {{{4}, {5}, {6}, {7}}}, {{{8}, {9}}}, {{{0}, {1}, {2}, {3}}};"
                ),
                inout(reg32) sums[0], inout(reg32) sums[1], inout(reg32) sums[2], inout(reg32) sums[3],
                in(reg32) a[0], in(reg32) a[1], in(reg32) a[2], in(reg32) a[3], in(reg32) b[0], in(reg32) b[1],
                options(nomem, nostack)
            )
        };
    }
    // SAFETY: the instruction touches only its registers.
    unsafe { if super::is_f16::<T>() { multiply!("f16") } else { multiply!("bf16") } };
    sums
}

/// Each row of `a`, and each column of `b`, is spread over four lanes.
#[cfg(not(target_feature = "compute_80"))]
#[inline(always)]
pub fn mma<T: Half>(a: [T; 8], b: [T; 4], mut sums: [f32; 4]) -> [f32; 4] {
    use crate::warp::{Lanes, lane_id};

    let lane = lane_id();
    for quarter in 0..4 {
        let rows = Lanes::ALL.shuffle(a, lane / 4 * 4 + quarter);
        for side in 0..2 {
            let column = Lanes::ALL.shuffle(b, lane % 4 * 8 + side as u32 * 4 + quarter);
            for i in 0..8 {
                sums[i / 2 % 2 * 2 + side] += rows[i].widen() * column[i / 4 * 2 + i % 2].widen();
            }
        }
    }
    sums
}
