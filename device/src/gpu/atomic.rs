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
    /// # Safety
    /// As for [`atomic`], and the word must not be on a stack.
    unsafe fn update(word: *mut Self, update: Update<Self>, operand: Self, scope: Scope) -> Self;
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
        } else {
            W::update(word, update, operand, scope)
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

macro_rules! atomic_words {
    ($($type:ty: $bits:literal, $class:ident;)*) => {$(
        impl AtomicWord for $type {
            #[inline(always)]
            unsafe fn update(word: *mut Self, update: Update<Self>, operand: Self, scope: Scope) -> Self {
                let mut old = operand;
                macro_rules! atom {
                    ($operation:literal) => {
                        relaxed!(
                            word, scope, "atom", [$operation, $bits, " {old},"], ", {operand}",
                            old = out($class) old, operand = in($class) operand
                        )
                    };
                }
                // SAFETY: the caller gives the word, and each instruction touches nothing else.
                unsafe {
                    match update {
                        Update::Load => relaxed!(word, scope, "ld", [".b", $bits, " {old},"], "", old = out($class) old),
                        Update::Store => relaxed!(word, scope, "st", [".b", $bits], ", {new}", new = in($class) operand),
                        Update::SwapIfEqualTo(expected) => relaxed!(
                            word, scope, "atom", [".cas.b", $bits, " {old},"], ", {expected}, {new}",
                            old = out($class) old, expected = in($class) expected, new = in($class) operand
                        ),
                        Update::Swap => atom!(".exch.b"),
                        Update::Add => atom!(".add.u"),
                        Update::AddFloat => atom!(".add.f"),
                        Update::And => atom!(".and.b"),
                        Update::Or => atom!(".or.b"),
                        Update::Xor => atom!(".xor.b"),
                        Update::Min => atom!(".min.u"),
                        Update::Max => atom!(".max.u"),
                        Update::MinSigned => atom!(".min.s"),
                        Update::MaxSigned => atom!(".max.s"),
                    }
                }
                old
            }
        }
    )*};
}
atomic_words!(u32: 32, reg32; u64: 64, reg64;);
