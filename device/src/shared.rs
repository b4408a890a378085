//! Memory that the threads of one block share. It is much faster than device memory, and starts unwritten in
//! each block.

use bytemuck::Pod;

use crate::backend;
use crate::cell::Cell;

/// Static shared memory, as [`Cell`]s: `shared![f32]` is one, `shared![f32; 256]` an array, and
/// `shared![f32; 16, 17]` an array of 16 rows.
///
/// Each place where this is written is memory of its own, and gives the same memory whenever a thread of the block
/// gets there. The reference is typed `'static`, but it cannot leave its thread, so it ends with the block. Sizes can be a generic kernel's constants. A kernel can have 48 KiB in all; for more, see [`dynamic`].
///
/// ```
/// use tidegate_device::prelude::*;
///
/// /// Reverses each 256 numbers. Its blocks have 256 threads.
/// #[kernel]
/// pub fn reverse(numbers: PerThread<f32>) {
///     let (tile, me) = (shared![f32; 256], thread::index_in_block());
///     let (_, number) = numbers.mine().expect("there is a number for each thread");
///     tile[me].set(*number);
///     thread::sync_threads();
///     *number = tile[255 - me].get();
/// }
/// ```
#[doc(hidden)]
#[macro_export]
macro_rules! __shared {
    (@cells $element:ty;) => { $crate::Cell<$element> };
    (@cells $element:ty; $len:expr $(, $rest:expr)*) => { [$crate::__shared!(@cells $element; $($rest),*); $len] };
    ($element:ty $(; $($len:expr),+ $(,)?)?) => {
        $crate::__private::allocate::<$crate::__shared!(@cells $element; $($($len),+)?), { $crate::__private::unique!() }>()
    };
}

/// rust-cuda's older form of static shared memory: `shared_array![f32; 256]` is a `*mut f32`. [`shared!`](crate::shared!) is the
/// safe way.
#[macro_export]
macro_rules! shared_array {
    ($element:ty; $len:expr) => {{
        #[$crate::address_space(shared)]
        static mut ELEMENTS: ::core::mem::MaybeUninit<[$element; $len]> = ::core::mem::MaybeUninit::uninit();
        (&raw mut ELEMENTS).cast::<$element>()
    }};
}

/// A cell, or an array of these.
#[doc(hidden)]
pub trait Cells: sealed::Sealed + 'static {
    /// The size of one cell.
    const ELEMENT_BYTES: usize;
}

mod sealed {
    pub trait Sealed {}
}

impl<T: Pod> sealed::Sealed for Cell<T> {}
impl<T: Pod> Cells for Cell<T> {
    const ELEMENT_BYTES: usize = size_of::<T>();
}

impl<C: Cells, const N: usize> sealed::Sealed for [C; N] {}
impl<C: Cells, const N: usize> Cells for [C; N] {
    const ELEMENT_BYTES: usize = C::ELEMENT_BYTES;
}

/// The memory of the [`shared!`](crate::shared!) that has the number `SITE`.
#[doc(hidden)]
#[inline(always)]
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn allocate<C: Cells, const SITE: u64>() -> &'static C {
    // SAFETY: the memory has that size and alignment, any bytes are `Pod`s, and cells may be shared.
    unsafe { &*backend::static_shared::<C, SITE>() }
}

/// All of the block's dynamic shared memory, whose size the launch sets, as cells of `T`.
///
/// Every call gives the same memory. To hold two types, ask for each and keep to a part of each slice.
#[inline(always)]
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn dynamic<T: Pod>() -> &'static [Cell<T>] {
    const { assert!(size_of::<T>() > 0 && align_of::<T>() <= 16, "dynamic shared memory is aligned to 16 bytes") };
    let len = backend::dynamic_shared_bytes() as usize / size_of::<T>();
    // SAFETY: the memory has that size and alignment, any bytes are `Pod`s, and cells may be shared.
    unsafe { core::slice::from_raw_parts(backend::dynamic_shared(Some(size_of::<T>())).cast(), len) }
}

/// The start of the block's dynamic shared memory, aligned to 16 bytes. [`dynamic`] is the safe way.
#[inline(always)]
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn dynamic_shared_mem<T>() -> *mut T {
    backend::dynamic_shared(None).cast()
}
