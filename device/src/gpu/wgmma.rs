//! Hopper's asynchronous product, of 64 rows by a tile in shared memory. Only a build for Hopper calls anything here but the pins.

use core::arch::asm;

use super::has_wgmma;
use crate::operations::{Descriptor, Format, Left};

#[inline(always)]
pub fn begin_products() {
    // SAFETY: a fence has no precondition.
    unsafe { asm!("wgmma.fence.sync.aligned;") }
}

#[inline(always)]
pub fn commit_products() {
    // SAFETY: it only counts.
    unsafe { asm!("wgmma.commit_group.sync.aligned;") }
}

/// Until all but the last `PENDING` commits have ended.
#[inline(always)]
pub fn wait_products<const PENDING: u32>() {
    // SAFETY: it only waits.
    unsafe { asm!("wgmma.wait_group.sync.aligned {};", const PENDING) }
}

/// To LLVM, this changes the sums, at its place among the other `asm!`s. `tidegate-build` drops its line.
#[inline(always)]
pub fn pin_sums([first, second]: &mut [f32; 2]) {
    if has_wgmma() {
        // SAFETY: a comment does nothing.
        unsafe { asm!("// tidegate pin {} {}", inout(reg32) * first, inout(reg32) * second, options(nomem, nostack)) }
    }
}

/// Likewise, this reads the register.
#[inline(always)]
pub fn pin_operand(pair: u32) {
    // SAFETY: a comment does nothing.
    unsafe { asm!("// tidegate pin {}", in(reg32) pair, options(nomem, nostack)) }
}

/// The instruction, for `$sums` with these indices after 0. Both operands have the 128-byte swizzle, with 1,024 bytes from 8 rows
/// to the next 8, which is what a descriptor's upper half says.
#[cfg(target_feature = "compute_90a")]
macro_rules! instruction {
    ($columns:literal $sums:ident [$($index:literal)*] $right:ident $way:ident, $kind:literal, $before:literal, $after:literal, $($operands:tt)*) => {
        asm!(
            concat!("{{ .reg .b64 a, b; mov.b64 b, {{{b}, {upper}}};", $before),
            concat!("wgmma.mma_async.sync.aligned.m64n", $columns, $kind, " {{{0}", $(",{", $index, "}",)* "}}, ", $after, "; }}"),
            $way(reg32) *$sums, $($way(reg32) *$sums.add($index),)*
            b = in(reg32) $right.0, upper = const 1 << 30 | 1024 >> 4, $($operands)*
        )
    };
}

/// Picks the instruction for the operands.
#[cfg(target_feature = "compute_90a")]
macro_rules! by_operands {
    ($format:ident $left:ident $adds:literal $($common:tt)*) => {
        match ($format, $left) {
            (Format::Bf16, _) => by_operands!(@half "k16.f32.bf16.bf16", $left $adds $($common)*),
            (Format::F16, _) => by_operands!(@half "k16.f32.f16.f16", $left $adds $($common)*),
            (Format::E4m3, Left::Shared(a)) => by_operands!(@fp8 "k32.f32.e4m3.e4m3", a $adds $($common)*),
            (Format::E5m2, Left::Shared(a)) => by_operands!(@fp8 "k32.f32.e5m2.e5m2", a $adds $($common)*),
            _ => unreachable!("only halves are multiplied from registers"),
        }
    };
    (@half $kind:literal, $left:ident $adds:literal $($common:tt)*) => {
        match $left {
            Left::Shared(a) => instruction!(
                $($common)*, $kind, " mov.b64 a, {{{a}, {upper}}};", "a, b, {adds}, 1, 1, {left}, {right}",
                a = in(reg32) a.0, adds = const $adds, left = const LEFT_BY_COLUMNS as u8, right = const RIGHT_BY_ROWS as u8
            ),
            Left::Registers(a) => instruction!(
                $($common)*, $kind, "", "{{{a0}, {a1}, {a2}, {a3}}}, b, {adds}, 1, 1, {right}",
                a0 = in(reg32) a[0], a1 = in(reg32) a[1], a2 = in(reg32) a[2], a3 = in(reg32) a[3],
                adds = const $adds, right = const RIGHT_BY_ROWS as u8
            ),
        }
    };
    (@fp8 $kind:literal, $a:ident $adds:literal $($common:tt)*) => {
        instruction!(
            $($common)*, $kind, " mov.b64 a, {{{a}, {upper}}};", "a, b, {adds}, 1, 1", a = in(reg32) $a.0, adds = const $adds
        )
    };
}

/// Each width lists the sums that it has beyond those of the one before.
#[cfg(target_feature = "compute_90a")]
macro_rules! by_width {
    ($arguments:tt [$($had:literal)*]) => {};
    (($format:ident $left:ident $right:ident $sums:ident $adds:ident) [$($had:literal)*] $columns:literal [$($more:literal)*] $($rest:tt)*) => {
        if const { COLUMNS == $columns } {
            match $adds {
                true => by_operands!($format $left 1 $columns $sums [$($had)* $($more)*] $right inout),
                false => by_operands!($format $left 0 $columns $sums [$($had)* $($more)*] $right out),
            }
        }
        by_width!(($format $left $right $sums $adds) [$($had)* $($more)*] $($rest)*);
    };
}

/// Starts one instruction. An operand is stored along its depth, unless its constant says otherwise.
///
/// # Safety
/// The descriptors must be of tiles in shared memory, and there must be half of `COLUMNS` sums. All must be left alone until the
/// instruction has been waited for.
#[inline(always)]
#[cfg_attr(not(target_feature = "compute_90a"), expect(unused_variables))]
pub unsafe fn wgmma<const COLUMNS: u32, const LEFT_BY_COLUMNS: bool, const RIGHT_BY_ROWS: bool>(
    format: Format,
    left: Left,
    right: Descriptor,
    sums: *mut f32,
    adds: bool,
) {
    // SAFETY: the contract is the same.
    #[cfg(target_feature = "compute_90a")]
    unsafe {
        by_width!((format left right sums adds) []
            16 [1 2 3 4 5 6 7]
            32 [8 9 10 11 12 13 14 15]
            64 [16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31]
            96 [32 33 34 35 36 37 38 39 40 41 42 43 44 45 46 47]
            128 [48 49 50 51 52 53 54 55 56 57 58 59 60 61 62 63]
            192 [64 65 66 67 68 69 70 71 72 73 74 75 76 77 78 79 80 81 82 83 84 85 86 87 88 89 90 91 92 93 94 95]
            256 [96 97 98 99 100 101 102 103 104 105 106 107 108 109 110 111 112 113 114 115 116 117 118 119 120 121 122
                 123 124 125 126 127]
        );
    }
}
