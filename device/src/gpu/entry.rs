//! A kernel's entry: how its parameters arrive, and the notes that it leaves in the PTX.

use core::arch::asm;
use core::intrinsics::transmute_unchecked;
use core::mem::MaybeUninit;
use core::{ptr, slice};

use bytemuck::Pod;

use crate::overlap::Late;
use crate::paged::{Paged, RawPages, ReadPaged};
use crate::per_thread::{PerThread, PerThreadChunks};
use crate::tile::map::{Geometry, PagedMap, TensorMap, TensorMapMut};

/// Defines one entry. Its comments in the PTX are for `tidegate-build` and for `Module::get`. Arguments are lent for as
/// long as `$launch` is.
#[doc(hidden)]
#[macro_export]
#[allow_internal_unstable(abi_ptx, asm_experimental_arch)]
macro_rules! __entry {
    (
        $entry:literal calls $function:path, ($($position:literal $first:ident, $second:ident: $type:ty;)*), within($launch:expr),
        options($($option:expr),*), digest($digest:literal), stamp($stamp:literal), features($($feature:literal)*)
    ) => {
        #[unsafe(export_name = $entry)]
        #[allow(improper_ctypes_definitions, unused_imports, unused_unsafe, clippy::too_many_arguments)]
        unsafe extern "ptx-kernel" fn __tidegate_entry($(
            $first: <$type as $crate::__private::Passed>::First,
            $second: <$type as $crate::__private::Passed>::Second,
        )*) {
            use $crate::__private::Unknown as _;

            const __SIZES: &[usize] = &[$(
                ::core::mem::size_of::<<$type as $crate::__private::Passed>::First>(),
                ::core::mem::size_of::<<$type as $crate::__private::Passed>::Second>(),
            )*];

            $crate::__private::note_options::<$({ ($option) as u32 }),*>();
            // SAFETY: comments do nothing, and whoever launches the entry passes what its parameters stand for.
            unsafe {
                ::core::arch::asm!(
                    ::core::concat!("// tidegate function ", ::core::module_path!(), " ", $digest),
                    ::core::concat!("// tidegate sources ", $stamp),
                    options(nomem, nostack)
                );
                $(
                    #[cfg(feature = $feature)]
                    ::core::arch::asm!(::core::concat!("// tidegate feature ", $feature), options(nomem, nostack));
                )*
                $(::core::arch::asm!(
                    "// tidegate parameter {} {} {} {}",
                    const $crate::__private::Probe::<$type, _>::LAYOUT.kind as u8,
                    const $crate::__private::Probe::<$type, _>::LAYOUT.is_late as u8,
                    const $crate::__private::Probe::<$type, _>::LAYOUT.bytes,
                    const $crate::__private::Probe::<$type, _>::LAYOUT.alignment,
                    options(nomem, nostack)
                );)*
                let _launch = $launch;
                $function($($crate::__private::Probe::<$type, _>::lend(
                    $crate::__private::join::<$type, { $crate::__private::values_before(__SIZES, $position) }, _, _>($first, $second),
                    _launch
                )),*);
            }
            $crate::__private::finish::<{ false $(|| $crate::__private::Probe::<$type, _>::LAYOUT.is_late)* }>();
        }
    };
}

/// Leaves notes of a kernel's options, each of which is zero if it was not given.
#[inline(always)]
pub fn note_options<const MAX_THREADS: u32, const MIN_BLOCKS: u32, const STACK_BYTES: u32, const UNROLLS: u32>() {
    const { assert!(MAX_THREADS <= 1024, "a block has at most 1,024 threads") };
    // SAFETY: a comment does nothing.
    unsafe {
        if MAX_THREADS > 0 {
            asm!("// tidegate bounds {} {}", const MAX_THREADS, const MIN_BLOCKS, options(nomem, nostack));
        }
        if STACK_BYTES > 0 {
            asm!("// tidegate recursion {}", const STACK_BYTES, options(nomem, nostack));
        }
        if UNROLLS > 0 {
            asm!("// tidegate unroll", options(nomem, nostack));
        }
    }
}

/// Ends a thread. If the kernel may have begun early, its end must still prove that earlier work has ended.
#[inline(always)]
pub fn finish<const HAS_LATE: bool>() {
    if HAS_LATE {
        super::wait_for_earlier();
        // SAFETY: a comment does nothing.
        unsafe { asm!("// tidegate overlaps", options(nomem, nostack)) };
    }
}

/// A kernel's parameter, as two of its entry's. A slice is its address and then its length, as cust passes one, and
/// for most types the second is `()`, which takes no place.
pub trait Passed {
    /// The first.
    type First;
    /// The second.
    type Second;

    /// `INDEX` is that of the first among the entry's parameters.
    ///
    /// # Safety
    /// They must be what the host passes for this type, and each thread must make the call once.
    unsafe fn join<const INDEX: usize>(first: Self::First, second: Self::Second) -> Self;
}

/// [`Passed::join`], for two parameters whose elided lifetimes differ.
///
/// # Safety
/// As for that, and but for lifetimes, the types must be those of `T`.
#[inline(always)]
pub unsafe fn join<T: Passed, const INDEX: usize, First, Second>(first: First, second: Second) -> T {
    // SAFETY: the contract is the same.
    unsafe { T::join::<INDEX>(transmute_unchecked(first), transmute_unchecked(second)) }
}

/// How many of an entry's parameters come before the kernel's at `position`, given the sizes of each one's two.
pub const fn values_before(sizes: &[usize], position: usize) -> usize {
    let (mut count, mut index) = (0, 0);
    while index < 2 * position {
        (count, index) = (count + (sizes[index] > 0) as usize, index + 1);
    }
    count
}

/// rustc cannot pass a kernel a value that is aligned to more than 16 bytes.
#[repr(Rust, packed(16))]
#[expect(missing_debug_implementations, reason = "nothing ever has one")]
pub struct Underaligned<T>(T);

impl<T> Passed for T {
    default type First = Underaligned<T>;
    default type Second = ();

    #[inline(always)]
    default unsafe fn join<const INDEX: usize>(first: Self::First, _: Self::Second) -> T {
        // SAFETY: where this function is not replaced, neither is `First`.
        unsafe { transmute_unchecked(first) }
    }
}

/// In a union, a reference tells LLVM nothing of its memory, which earlier work may still be writing.
impl<P> Passed for Late<P> {
    type First = MaybeUninit<<P as Passed>::First>;
    type Second = <P as Passed>::Second;

    #[inline(always)]
    unsafe fn join<const INDEX: usize>(first: Self::First, second: Self::Second) -> Self {
        // SAFETY: the host passes what it would for `P`.
        Self::new(unsafe { P::join::<INDEX>(first.assume_init(), second) })
    }
}

/// A reference to no elements still tells LLVM that none is written, or reached in any other way, as far as that is
/// true of the parameter. That is what lets it use the read-only cache.
macro_rules! passed {
    ($(impl[$($generics:tt)*] $type:ty = ($first:ident: $First:ty, $second:ident: $Second:ty) => $join:expr;)*) => {$(
        impl<$($generics)*> Passed for $type {
            type First = $First;
            type Second = $Second;

            #[inline(always)]
            #[allow(unused_unsafe, reason = "raw slices need none")]
            unsafe fn join<const INDEX: usize>($first: $First, $second: $Second) -> Self {
                // SAFETY: the host lends the memory to the launch.
                unsafe { $join }
            }
        }
    )*};
}

passed! {
    impl['a, T] &'a [T] = (start: &'a [T; 0], len: usize) => slice::from_raw_parts(start.as_ptr(), len);
    impl['a] &'a str = (start: *const u8, len: usize) => str::from_utf8_unchecked(slice::from_raw_parts(start, len));
    impl[T] *const [T] = (start: *const T, len: usize) => ptr::slice_from_raw_parts(start, len);
    impl[T] *mut [T] = (start: *mut T, len: usize) => ptr::slice_from_raw_parts_mut(start, len);
    impl['a, T] PerThread<'a, T> = (start: &'a mut [T; 0], len: usize) => Self::new(start.as_mut_ptr(), len);
    impl['a, T, const N: usize] PerThreadChunks<'a, T, N> = (start: &'a mut [T; 0], len: usize) =>
        Self::new(start.as_mut_ptr(), len);
    impl['a, T: Pod] Paged<'a, T> = (base: *mut T, pages: RawPages) => Self::new(base, pages);
    impl['a, T: Pod] ReadPaged<'a, T> = (base: *const T, pages: RawPages) => Self::new(base, pages);
    impl['a, T] TensorMap<'a, T> = (_descriptor: [u64; 16], geometry: Geometry) => Self::new(descriptor::<INDEX>(), geometry);
    impl['a, T] TensorMapMut<'a, T> = (_descriptor: [u64; 16], geometry: Geometry) => Self::new(descriptor::<INDEX>(), geometry);
    impl['a, T] PagedMap<'a, T> = (_descriptor: [u64; 16], geometry: Geometry) => Self::new(descriptor::<INDEX>(), geometry);
}

/// The generic address of the entry's parameter, where the copy engine reads it. Rust could only take that of a copy, so
/// `tidegate-build` fills in the name, and aligns the parameter.
#[inline(always)]
fn descriptor<const INDEX: usize>() -> u64 {
    let mut address = 0;
    if super::has_wgmma() {
        // SAFETY: this only takes an address.
        unsafe {
            asm!("cvta.param.u64 {}, tidegate_descriptor_{};", out(reg64) address, const INDEX, options(pure, nomem, nostack))
        };
    }
    address
}
