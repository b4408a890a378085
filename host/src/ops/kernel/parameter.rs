//! The kinds of parameter that a kernel can have, and the arguments that suit each.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::{iter, ptr, slice};

use bytemuck::Pod;
use smallvec::SmallVec;

use crate::driver::sim::host_address;
use crate::error::Result;
use crate::id::DeviceAddress;
use crate::memory::{Operand, Readable, Region, Writable};

/// Where the driver finds each value of a launch. There is room for 24 parameters of two values each.
pub type Pointers = SmallVec<[*const c_void; 48]>;

/// One parameter in a kernel's [`Signature`](crate::Signature).
///
/// | Parameter | The kernel takes | The argument is | A simulated body gets |
/// |---|---|---|---|
/// | [`In<T>`] | `*const T, usize` | `&buffer` | `&[T]` |
/// | [`Out<T>`] | `*mut T, usize` | `&mut buffer` | `&mut [T]` |
/// | [`InPtr<T>`] | `*const T` | `&buffer` | `*const T` |
/// | [`OutPtr<T>`] | `*mut T` | `&mut buffer`, or [`Pages`](crate::Pages) | `*mut T` |
/// | any `T: Pod`, structs too | `T` | the value | `T` |
pub trait Parameter: sealed::Passed + 'static {
    /// What a simulated body gets for it.
    type Simulated<'a>;

    /// # Safety
    /// Any memory in `raw` must be the simulator's, and the caller's for `'a`.
    #[doc(hidden)]
    unsafe fn simulate<'a>(raw: Self::Raw) -> Self::Simulated<'a>;
}

/// What can be passed for the parameter `P`. [`Parameter`] has the table.
pub trait Argument<P: Parameter>: sealed::Passes<P> {}

impl<P: Parameter, A: sealed::Passes<P>> Argument<P> for A {}

pub(super) mod sealed {
    use super::{Operand, Parameter, Pointers, Result};

    pub trait Passed {
        /// The values that the driver is given.
        type Raw: Copy + Send + 'static;

        /// The size of each of them.
        const SIZES: &[usize];

        fn point_at(raw: &Self::Raw, pointers: &mut Pointers);
    }

    #[diagnostic::on_unimplemented(
        note = "`In<T>` takes `&buffer`, `Out<T>` takes `&mut buffer`, and a plain parameter a value of its own type"
    )]
    pub trait Passes<P: Parameter> {
        fn raw(&self) -> Result<P::Raw>;

        fn operands(&self) -> impl Iterator<Item = Operand<'_>>;
    }
}

impl<T: Pod + Send> sealed::Passed for T {
    type Raw = T;
    const SIZES: &[usize] = &[size_of::<T>()];

    #[inline(always)]
    fn point_at(raw: &T, pointers: &mut Pointers) {
        pointers.push(ptr::from_ref(raw).cast());
    }
}

impl<T: Pod + Send> Parameter for T {
    type Simulated<'a> = T;

    unsafe fn simulate<'a>(raw: T) -> Self::Simulated<'a> {
        raw
    }
}

impl<T: Pod + Send> sealed::Passes<T> for T {
    #[inline]
    fn raw(&self) -> Result<T> {
        Ok(*self)
    }

    #[inline]
    fn operands(&self) -> impl Iterator<Item = Operand<'_>> {
        iter::empty()
    }
}

/// Where a simulated body finds the first element. It is never null, since a slice's may not be.
fn first<T>(address: u64) -> *mut T {
    if address == 0 { ptr::dangling_mut() } else { host_address(DeviceAddress::new(address)).as_ptr() }
}

/// Defines a parameter for memory. The driver is given the first `$words` of its address and length.
macro_rules! memory_parameter {
    ($(#[$doc:meta])* $name:ident, $words:literal, $argument:ty: $bound:ident, $access:ident, $simulated:ty, $simulate:expr) => {
        $(#[$doc])*
        #[derive(Debug)]
        pub struct $name<T>(PhantomData<T>);

        impl<T: Pod> sealed::Passed for $name<T> {
            type Raw = [u64; 2];
            const SIZES: &[usize] = &[size_of::<u64>(); $words];

            #[inline(always)]
            fn point_at(raw: &[u64; 2], pointers: &mut Pointers) {
                for word in &raw[..$words] {
                    pointers.push(ptr::from_ref(word).cast());
                }
            }
        }

        impl<T: Pod> Parameter for $name<T> {
            type Simulated<'a> = $simulated;

            unsafe fn simulate<'a>([address, len]: [u64; 2]) -> Self::Simulated<'a> {
                $simulate(first::<T>(address), len as usize)
            }
        }

        impl<T: Pod, M: $bound<T>> sealed::Passes<$name<T>> for $argument {
            #[inline]
            fn raw(&self) -> Result<[u64; 2]> {
                Ok([Region::of(self).extent.start.get(), self.len() as u64])
            }

            #[inline(always)]
            fn operands(&self) -> impl Iterator<Item = Operand<'_>> {
                iter::once(Region::of(self).$access())
            }
        }
    };
}

memory_parameter! {
    /// Elements that the kernel reads, passed as their address and then their number.
    // SAFETY: the caller of `simulate` lends the elements.
    In, 2, &M: Readable, read, &'a [T], |first, len| unsafe { slice::from_raw_parts(first, len) }
}

memory_parameter! {
    /// Elements that the kernel may read and write, passed as their address and then their number.
    // SAFETY: the caller of `simulate` lends the elements.
    Out, 2, &mut M: Writable, write, &'a mut [T], |first, len| unsafe { slice::from_raw_parts_mut(first, len) }
}

memory_parameter! {
    /// Elements that the kernel reads, passed as their address alone.
    InPtr, 1, &M: Readable, read, *const T, |first: *mut T, _| first.cast_const()
}

memory_parameter! {
    /// Elements that the kernel may read and write, passed as their address alone.
    OutPtr, 1, &mut M: Writable, write, *mut T, |first, _| first
}
