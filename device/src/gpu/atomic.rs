//! Relaxed atomics, and fences.

use core::arch::asm;
use core::sync::atomic::Ordering;

use super::memory::is_local;
use crate::operations::{Scope, Update, Word};

#[inline(always)]
pub fn fence(order: Ordering, scope: Scope) {
    // SAFETY: a fence has no precondition.
    unsafe {
        match (order, scope) {
            (Ordering::SeqCst, Scope::Block) => asm!("fence.sc.cta;"),
            (Ordering::SeqCst, Scope::Device) => asm!("fence.sc.gpu;"),
            (Ordering::SeqCst, Scope::System) => asm!("fence.sc.sys;"),
            (_, Scope::Block) => asm!("fence.acq_rel.cta;"),
            (_, Scope::Device) => asm!("fence.acq_rel.gpu;"),
            (_, Scope::System) => asm!("fence.acq_rel.sys;"),
        }
    }
}

pub trait AtomicWord: Word {
    /// Does nothing, and returns `None`, if the architecture has no instruction for it.
    ///
    /// # Safety
    /// As for [`atomic`], and the word must not be on a stack.
    unsafe fn update(word: *mut Self, update: Update<Self>, operand: Self, scope: Scope) -> Option<Self>;
}

/// Returns what the word held, except from a store.
///
/// # Safety
/// The word must be aligned and writable.
#[inline(always)]
pub unsafe fn atomic<W: AtomicWord>(word: *mut W, update: Update<W>, operand: W, scope: Scope) -> W {
    // SAFETY: the caller gives the word. No other thread can reach one on a stack, where atomics would fault.
    unsafe {
        if is_local(word.cast()) {
            word.replace(word.read().updated(update, operand, || false))
        } else if let Some(old) = W::update(word, update, operand, scope) {
            old
        } else {
            update_by_swapping(word, update, operand, scope)
        }
    }
}

/// # Safety
/// As for [`AtomicWord::update`].
#[inline(always)]
unsafe fn update_by_swapping<W: AtomicWord>(word: *mut W, update: Update<W>, operand: W, scope: Scope) -> W {
    // SAFETY: the contract is the same, and every word has these two instructions.
    unsafe {
        let mut old = W::update(word, Update::Load, operand, scope).unwrap_unchecked();
        loop {
            let new = old.updated(update, operand, || false);
            let found = W::update(word, Update::SwapIfEqualTo(old), new, scope).unwrap_unchecked();
            if found == old {
                return old;
            }
            old = found;
        }
    }
}

/// An instruction, as its name and the text before and after its address.
macro_rules! relaxed {
    ($word:ident, $scope:ident, $($instruction:tt)*) => {
        match $scope {
            Scope::Block => relaxed!(@"cta", $word, $($instruction)*),
            Scope::Device => relaxed!(@"gpu", $word, $($instruction)*),
            Scope::System => relaxed!(@"sys", $word, $($instruction)*),
        }
    };
    (@$scope:literal, $word:ident, $name:literal, [$($before:tt)*], $after:literal, $($operands:tt)*) => {
        asm!(concat!($name, ".relaxed.", $scope, $($before)*, " [{word}]", $after, ";"), word = in(reg64) $word, $($operands)*)
    };
}

/// Each word has a load, a store, a comparing swap, and the updates that are listed.
macro_rules! atomic_words {
    ($($type:ty: $bits:literal, $class:ident, [$($(#[$condition:meta])? $update:ident $operation:literal),*];)*) => {$(
        impl AtomicWord for $type {
            #[inline(always)]
            unsafe fn update(word: *mut Self, update: Update<Self>, operand: Self, scope: Scope) -> Option<Self> {
                let mut old = operand;
                // SAFETY: the caller gives the word, and each instruction touches nothing else.
                unsafe {
                    match update {
                        Update::Load => relaxed!(word, scope, "ld", [".b", $bits, " {old},"], "", old = out($class) old),
                        Update::Store => relaxed!(word, scope, "st", [".b", $bits], ", {new}", new = in($class) operand),
                        Update::SwapIfEqualTo(expected) => relaxed!(
                            word, scope, "atom", [".cas.b", $bits, " {old},"], ", {expected}, {new}",
                            old = out($class) old, expected = in($class) expected, new = in($class) operand
                        ),
                        $($(#[$condition])? Update::$update => relaxed!(
                            word, scope, "atom", [$operation, " {old},"], ", {operand}",
                            old = out($class) old, operand = in($class) operand
                        ),)*
                        _ => return None,
                    }
                }
                Some(old)
            }
        }
    )*};
}

atomic_words! {
    u16: 16, reg16, [AddFloat ".add.noftz.f16", #[cfg(target_feature = "compute_90")] AddBf16 ".add.noftz.bf16"];
    u32: 32, reg32, [
        Swap ".exch.b32", Add ".add.u32", AddFloat ".add.f32", And ".and.b32", Or ".or.b32", Xor ".xor.b32",
        Min ".min.u32", Max ".max.u32", MinSigned ".min.s32", MaxSigned ".max.s32",
        Increment ".inc.u32", Decrement ".dec.u32"
    ];
    u64: 64, reg64, [
        Swap ".exch.b64", Add ".add.u64", AddFloat ".add.f64", And ".and.b64", Or ".or.b64", Xor ".xor.b64",
        Min ".min.u64", Max ".max.u64", MinSigned ".min.s64", MaxSigned ".max.s64"
    ];
}
