//! Sixteen bytes that move in one instruction.

use core::fmt;
use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

use crate::cell::{Cell, ReadCell};

/// As many `T`s as make 16 bytes, aligned so that one instruction moves them all. It dereferences to their array.
/// Kernels that only stream memory need this to reach the card's bandwidth.
///
/// ```
/// use tidegate_device::prelude::*;
///
/// #[kernel]
/// pub fn double(x: &[f32], y: &[Cell<f32>]) {
///     let i = thread::global_index();
///     if let Some(x) = x.as_wide().get(i) {
///         y.as_wide()[i].set(Wide::new(x.get().map(|x| 2.0 * x)));
///     }
/// }
/// ```
#[repr(transparent)]
pub struct Wide<T>(Words, PhantomData<T>);

/// As a vector, it is one value to LLVM, which would take an array apart.
#[derive(Clone, Copy)]
#[cfg_attr(target_arch = "nvptx64", repr(simd))]
#[cfg_attr(not(target_arch = "nvptx64"), repr(C, align(16)))]
struct Words([u32; 4]);

/// A number of which some make a [`Wide`].
pub trait Packed: Pod + sealed::Sealed {
    /// Sixteen bytes of them.
    type Array: Pod + AsRef<[Self]> + AsMut<[Self]>;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! packed {
    ($($number:ty),*) => {$(
        impl sealed::Sealed for $number {}
        impl Packed for $number {
            type Array = [Self; 16 / size_of::<$number>()];
        }
    )*};
}
packed!(u8, i8, u16, i16, u32, i32, u64, i64, f16, bf16, f32, f64);

impl<T: Packed> Wide<T> {
    /// How many numbers there are.
    pub const LEN: usize = 16 / size_of::<T>();

    /// These numbers.
    #[inline(always)]
    pub fn new(numbers: T::Array) -> Self {
        bytemuck::cast(numbers)
    }

    /// What `number` gives for each position.
    #[inline(always)]
    pub fn from_fn(mut number: impl FnMut(usize) -> T) -> Self {
        let mut numbers = T::Array::zeroed();
        numbers.as_mut().iter_mut().enumerate().for_each(|(position, place)| *place = number(position));
        Self::new(numbers)
    }

    /// The numbers, all loaded at once.
    #[inline(always)]
    pub fn get(self) -> T::Array {
        bytemuck::cast(self)
    }
}

impl<T> Clone for Wide<T> {
    #[inline(always)]
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Wide<T> {}

// SAFETY: it is four `u32`s, with no padding.
unsafe impl<T: Packed> Zeroable for Wide<T> {}
// SAFETY: likewise.
unsafe impl<T: Packed> Pod for Wide<T> {}

impl<T: Packed> Deref for Wide<T> {
    type Target = T::Array;

    #[inline(always)]
    fn deref(&self) -> &T::Array {
        bytemuck::cast_ref(self)
    }
}

impl<T: Packed> DerefMut for Wide<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T::Array {
        bytemuck::cast_mut(self)
    }
}

impl<T: Packed + fmt::Debug> fmt::Debug for Wide<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.get().as_ref().fmt(f)
    }
}

/// Views a slice of numbers, or of their cells, 16 bytes at a time. Buffers and shared memory start aligned.
pub trait AsWide: sealed::Sealed {
    /// `Wide<T>`, or a cell of one.
    type Wide;

    /// The elements before the first address that is aligned to 16 bytes, the whole `Wide`s from there, and the rest.
    fn split_wide(&self) -> (&Self, &[Self::Wide], &Self);

    /// All of the slice. It panics unless that starts and ends on a multiple of 16 bytes.
    fn as_wide(&self) -> &[Self::Wide];
}

macro_rules! as_wide {
    ($($element:ty => $wide:ty),*) => {$(
        impl<T: Packed> sealed::Sealed for [$element] {}
        impl<T: Packed> AsWide for [$element] {
            type Wide = $wide;

            #[inline(always)]
            fn split_wide(&self) -> (&Self, &[$wide], &Self) {
                // SAFETY: any bytes are numbers, and a view has the same kind of access as the slice.
                unsafe { self.align_to() }
            }

            #[inline(always)]
            #[track_caller]
            fn as_wide(&self) -> &[$wide] {
                let (start, bytes) = (self.as_ptr(), size_of_val(self));
                assert!((start.addr() | bytes).is_multiple_of(16), "the slice does not start and end on a multiple of 16 bytes");
                // SAFETY: as above, and the bytes are aligned and whole.
                unsafe { core::slice::from_raw_parts(start.cast(), bytes / 16) }
            }
        }
    )*};
}
as_wide!(T => Wide<T>, Cell<T> => Cell<Wide<T>>, ReadCell<T> => ReadCell<Wide<T>>);
