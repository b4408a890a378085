//! Shared memory, address spaces, and loads and stores.

use core::any::{TypeId, type_name};
use core::arch::{asm, global_asm};
use core::hint::assert_unchecked;
use core::mem::MaybeUninit;

use bytemuck::Pod;

use crate::ptr::AddressSpace;
use crate::shared::Cells;

unsafe extern "unadjusted" {
    // LLVM or `tidegate-build` mostly answers these at compile time.
    #[link_name = "llvm.nvvm.isspacep.shared"]
    safe fn is_shared(pointer: *const u8) -> bool;
    #[link_name = "llvm.nvvm.isspacep.local"]
    pub(super) safe fn is_local(pointer: *const u8) -> bool;
    #[link_name = "llvm.nvvm.isspacep.const"]
    safe fn is_constant(pointer: *const u8) -> bool;
}

/// The generic address of a symbol in shared memory. `tidegate-build` follows it, to make accesses say where they go.
macro_rules! shared_symbol {
    ($name:literal $(, $($operands:tt)*)?) => {{
        let start: *mut u8;
        // SAFETY: this only takes an address, and shared memory is declared so aligned.
        unsafe {
            asm!(concat!("cvta.shared.u64 {}, ", $name, ";"), out(reg64) start, $($($operands)*,)? options(pure, nomem));
            assert_unchecked(start.addr().is_multiple_of(16));
        }
        start
    }};
}

// PTX accepts this declaration only outside any function.
global_asm!(".extern .shared .align 16 .b8 tidegate_dynamic_shared[];");

#[inline(always)]
pub fn dynamic_shared(_element_bytes: Option<usize>) -> *mut u8 {
    shared_symbol!("tidegate_dynamic_shared")
}

/// A static could not have a generic size. So this only names its memory, and `tidegate-build` declares whatever
/// is named, at the size and alignment in the name.
#[inline(always)]
pub fn static_shared<C: Cells, const SITE: u64>() -> *mut C {
    const fn hash(text: &str) -> u64 {
        let (mut hash, mut bytes) = (0u64, text.as_bytes());
        while let [byte, rest @ ..] = bytes {
            (hash, bytes) = (hash.wrapping_mul(31).wrapping_add(*byte as u64), rest);
        }
        hash
    }
    let start = shared_symbol!(
        "tidegate_shared_{}_{}_{}_{}",
        const size_of::<C>(), const align_of::<C>(), const SITE, const hash(type_name::<C>())
    );
    start.cast()
}

/// A load that may race with a store. That gives a wrong value and nothing worse, at each step down to the card:
///
/// 1. To LLVM a race is not undefined behaviour. A racing load gives `undef`, which may be another value at each use, so an
///    index could pass its bounds check and then be loaded again. A `MaybeUninit` may hold that.
/// 2. Each piece then goes through an `asm!` that LLVM cannot see into, and whose result is one value for all its uses.
///    Once the code is optimised, `tidegate-build` puts LLVM's `freeze` in its place, which promises the same.
/// 3. PTX gives racing programs a meaning: a weak load reads some value, once, into a register.
/// 4. Any bits are a `T`.
///
/// An atomic load would need no such argument, but neither LLVM nor ptxas joins or reorders those.
///
/// # Safety
/// `from` must be readable.
#[inline(always)]
pub unsafe fn get<T: Pod>(from: *const T) -> T {
    macro_rules! freeze {
        ($class:ident, $word:ty, $place:expr) => {
            asm!(
                "// tidegate freeze {}",
                inout($class) * $place.cast::<MaybeUninit<$word>>(),
                options(pure, nomem, nostack)
            )
        };
    }
    // SAFETY: the caller gives the memory, and the pieces are aligned parts of the value.
    unsafe {
        let mut value = from.cast::<MaybeUninit<T>>().read();
        let width = if align_of::<T>() > 8 { 4 } else { align_of::<T>() };
        for number in 0..size_of::<T>() / width {
            let piece = value.as_mut_ptr().byte_add(number * width);
            match width {
                // A conversion would be free, but would count against unrolling the loop.
                8 if TypeId::of::<T>() == TypeId::of::<f64>() => freeze!(reg64, f64, piece),
                4 if TypeId::of::<T>() == TypeId::of::<f32>() => freeze!(reg32, f32, piece),
                8 => freeze!(reg64, u64, piece),
                4 => freeze!(reg32, u32, piece),
                2 => freeze!(reg16, u16, piece),
                // PTX has no registers for single bytes.
                _ => freeze!(reg16, u8, piece),
            }
        }
        value.assume_init()
    }
}

/// # Safety
/// `to` must be writable.
#[inline(always)]
pub unsafe fn set<T: Pod>(to: *mut T, value: T) {
    // SAFETY: the contract is the same.
    unsafe { to.write(value) }
}

/// Whether an instruction with a hint for the caches can move a `T` here. PTX has no registers for single bytes.
#[inline(always)]
fn takes_hints<T>(at: *const T) -> bool {
    align_of::<T>() > 1 && !is_shared(at.cast()) && !is_local(at.cast()) && !is_constant(at.cast())
}

/// Moves the local `$value` to or from `$far`, in the widest pieces that its alignment allows. The instruction is
/// its name, and the text before and after its registers.
macro_rules! piecewise {
    ($value:ident, $far:ident, $direction:ident, $name:literal, $before:literal, $after:literal $(, $options:ident)*) => {{
        let width = align_of::<T>().min(16);
        for offset in (0..size_of::<T>() / width).map(|piece| piece * width) {
            let (near, far) = ((&raw mut $value).byte_add(offset).cast::<u32>(), $far.byte_add(offset));
            match width {
                16 => asm!(
                    concat!($name, ".v4.b32 ", $before, "{{{}, {}, {}, {}}}", $after, ";"),
                    $direction(reg32) *near, $direction(reg32) *near.add(1), $direction(reg32) *near.add(2),
                    $direction(reg32) *near.add(3), at = in(reg64) far, options($($options),*)
                ),
                8 => asm!(
                    concat!($name, ".v2.b32 ", $before, "{{{}, {}}}", $after, ";"),
                    $direction(reg32) *near, $direction(reg32) *near.add(1), at = in(reg64) far, options($($options),*)
                ),
                4 => asm!(
                    concat!($name, ".b32 ", $before, "{}", $after, ";"),
                    $direction(reg32) *near, at = in(reg64) far, options($($options),*)
                ),
                _ => asm!(
                    concat!($name, ".b16 ", $before, "{}", $after, ";"),
                    $direction(reg16) *near.cast::<u16>(), at = in(reg64) far, options($($options),*)
                ),
            }
        }
    }};
}

#[inline(always)]
pub fn load_streaming<T: Pod>(from: &T) -> T {
    let (mut value, far) = (T::zeroed(), core::ptr::from_ref(from));
    if !takes_hints(far) {
        return *from;
    }
    // SAFETY: the pieces are aligned parts of both. Global memory has the same address in the generic space.
    unsafe { piecewise!(value, far, out, "ld.global.cs", "", ", [{at}]", pure, readonly) };
    value
}

/// # Safety
/// `to` must be writable.
#[inline(always)]
pub unsafe fn set_streaming<T: Pod>(to: *mut T, mut value: T) {
    // SAFETY: the pieces are aligned parts of both. Global memory has the same address in the generic space.
    unsafe { if takes_hints(to) { piecewise!(value, to, in, "st.global.cs", "[{at}], ", "") } else { to.write(value) } }
}

/// Defines functions of an address and a space, from the text before and after the space's name.
macro_rules! by_space {
    ($($function:ident -> $output:ty: $class:ident, $before:literal, $after:literal;)*) => {$(
        #[inline(always)]
        #[allow(clippy::pointers_in_nomem_asm_block, reason = "nothing is read through it")]
        pub fn $function(pointer: *const u8, space: AddressSpace) -> $output {
            let result;
            macro_rules! within {
                ($space:literal) => {
                    asm!(concat!($before, $space, $after), out($class) result, in(reg64) pointer, options(pure, nomem))
                };
            }
            // SAFETY: these only compute with the address.
            unsafe {
                match space {
                    AddressSpace::Global => within!("global"),
                    AddressSpace::Shared => within!("shared"),
                    AddressSpace::Constant => within!("const"),
                    AddressSpace::Local => within!("local"),
                }
            }
            result
        }
    )*};
}

by_space! {
    one_if_in -> u32: reg32, "{{ .reg .pred yes; isspacep.", " yes, {1}; selp.u32 {0}, 1, 0, yes; }}";
    to_specific -> *const u8: reg64, "cvta.to.", ".u64 {}, {};";
    to_generic -> *const u8: reg64, "cvta.", ".u64 {}, {};";
}

#[inline(always)]
pub fn is_in(pointer: *const u8, space: AddressSpace) -> bool {
    one_if_in(pointer, space) == 1
}
