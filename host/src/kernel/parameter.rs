//! The kinds of parameter that a kernel can have, and the arguments that suit each.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::{iter, ptr};

use bytemuck::Pod;
use smallvec::SmallVec;
use tidegate_device::__private::{Form, KernelParameter, RawPages, elements, form};
use tidegate_device::{Paged, ReadPaged};

use crate::buffer::{Operand, Readable, Region, Writable};
use crate::driver::{Members, Reach, SimParameter};
use crate::error::Result;
use crate::id::DeviceAddress;
use crate::stream::Stream;

/// Where the driver finds each value of a launch. There is room for 24 parameters of two values each.
pub type Pointers = SmallVec<[*const c_void; 48]>;

/// One parameter in a kernel's [`Signature`](crate::Signature).
///
/// A `#[kernel]`'s follow from its function, and [`KernelOf`](crate::KernelOf) spares you writing them. Those of another
/// compiler's kernel are given by hand:
///
/// | Parameter | The argument is | The PTX takes | A simulated body gets |
/// |---|---|---|---|
/// | [`In<T>`] | `&buffer` | `*const T, usize` | `&[T]` |
/// | [`Out<T>`] | `&mut buffer` | `*mut T, usize` | `&mut [T]` |
/// | [`InPtr<T>`] | `&buffer`, [`ReadPages`](crate::ReadPages), [`PagesPtr(&set)`](crate::PagesPtr) | `*const T` | `*const T` |
/// | [`OutPtr<T>`] | `&mut buffer`, [`Pages`](crate::Pages), `PagesPtr(&mut set)` | `*mut T` | `*mut T` |
/// | [`Bool`] | a `bool` | one byte | `bool` |
/// | any `T: Pod`, structs too | the value | `T` | `T` |
pub trait Parameter: sealed::Passed + 'static {
    /// What a simulated body gets for it.
    type Simulated<'a>;

    /// # Safety
    /// Any memory in `raw` must have been located, and be the caller's for `'a`.
    #[doc(hidden)]
    unsafe fn simulate<'a>(raw: Self::Raw) -> Self::Simulated<'a>;
}

/// What can be passed for the parameter `P`. [`Parameter`] has the table.
pub trait Argument<P: Parameter>: sealed::Passes<P> {}

impl<P: Parameter, A: sealed::Passes<P>> Argument<P> for A {}

pub(super) mod sealed {
    use super::{DeviceAddress, Members, Operand, Parameter, Pointers, Reach, Result, SimParameter, Stream};

    pub trait Passed {
        /// The values that the driver is given.
        type Raw: Copy + Send + 'static;

        /// The size of each value.
        const SIZES: &[usize];

        /// How a simulated body takes it.
        const SIMULATED: SimParameter = SimParameter { name: None, element_bytes: 0, reach: Reach::Borrowed };

        fn point_at(raw: &Self::Raw, pointers: &mut Pointers);

        /// The same values, with another address for each of their memory's.
        fn map_addresses(raw: Self::Raw, _map: &dyn Fn(u64) -> u64) -> Self::Raw {
            raw
        }
    }

    #[diagnostic::on_unimplemented(
        label = "`{Self}` cannot be passed for the parameter `{P}`",
        note = "`In<T>` takes `&buffer`, `Out<T>` takes `&mut buffer`, and a plain parameter a value of its own type"
    )]
    pub trait Passes<P: Parameter> {
        /// For a launch on `stream`. It can add to the operands.
        fn raw(&self, stream: &Stream) -> Result<P::Raw>;

        #[inline]
        fn operands(&self) -> impl Iterator<Item = Operand<'_>> {
            std::iter::empty()
        }

        /// Where the cache begins, if the operands are pages.
        fn cache(&self) -> Option<DeviceAddress> {
            None
        }

        /// The pages, if the operand is the table of a set.
        fn members(&self) -> Option<Members> {
            None
        }
    }
}

impl<T: Pod + Send> sealed::Passed for T {
    type Raw = T;
    const SIZES: &[usize] = if size_of::<T>() > 0 { &[size_of::<T>()] } else { &[] };

    #[inline(always)]
    fn point_at(raw: &T, pointers: &mut Pointers) {
        if size_of::<T>() > 0 {
            pointers.push(ptr::from_ref(raw).cast());
        }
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
    fn raw(&self, _: &Stream) -> Result<T> {
        Ok(*self)
    }
}

/// The parameter for a `bool`, which is not `Pod`.
#[derive(Debug)]
pub enum Bool {}

impl sealed::Passed for Bool {
    type Raw = bool;
    const SIZES: &[usize] = &[1];

    #[inline(always)]
    fn point_at(raw: &bool, pointers: &mut Pointers) {
        pointers.push(ptr::from_ref(raw).cast());
    }
}

impl Parameter for Bool {
    type Simulated<'a> = bool;

    unsafe fn simulate<'a>(raw: bool) -> Self::Simulated<'a> {
        raw
    }
}

impl sealed::Passes<Bool> for bool {
    #[inline]
    fn raw(&self, _: &Stream) -> Result<bool> {
        Ok(*self)
    }
}

/// Defines a parameter for memory. The driver is given the first `$words` of its address and length.
macro_rules! memory_parameter {
    ($(#[$doc:meta])* $name:ident, $words:literal, $argument:ty: $bound:ident, $access:ident, $reach:ident, $simulated:ty, $simulate:expr) => {
        $(#[$doc])*
        #[derive(Debug)]
        pub struct $name<T>(PhantomData<T>);

        impl<T: Pod> OnHost for form::$name<T> {
            type Parameter = $name<T>;
        }

        impl<T: Pod> sealed::Passed for $name<T> {
            type Raw = [u64; 2];
            const SIZES: &[usize] = &[size_of::<u64>(); $words];
            const SIMULATED: SimParameter = SimParameter { name: None, element_bytes: size_of::<T>(), reach: Reach::$reach };

            fn map_addresses([address, len]: [u64; 2], map: &dyn Fn(u64) -> u64) -> [u64; 2] {
                [map(address), len]
            }

            #[inline(always)]
            fn point_at(raw: &[u64; 2], pointers: &mut Pointers) {
                for word in &raw[..$words] {
                    pointers.push(ptr::from_ref(word).cast());
                }
            }
        }

        impl<T: Pod> Parameter for $name<T> {
            type Simulated<'a> = $simulated;

            unsafe fn simulate<'a>(raw: [u64; 2]) -> Self::Simulated<'a> {
                $simulate(elements::<T>(raw))
            }
        }

        impl<T: Pod, M: $bound<T>> sealed::Passes<$name<T>> for $argument {
            #[inline]
            fn raw(&self, _: &Stream) -> Result<[u64; 2]> {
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
    In, 2, &M: Readable, read, Borrowed, &'a [T], |all: *mut [T]| unsafe { &*all }
}

memory_parameter! {
    /// Elements that the kernel may read and write, passed as their address and then their number.
    // SAFETY: the caller of `simulate` lends the elements.
    Out, 2, &mut M: Writable, write, Borrowed, &'a mut [T], |all: *mut [T]| unsafe { &mut *all }
}

memory_parameter! {
    /// Elements that the kernel reads, passed as their address alone.
    InPtr, 1, &M: Readable, read, Raw, *const T, |all: *mut [T]| all.cast_const().cast()
}

memory_parameter! {
    /// Elements that the kernel may read and write, passed as their address alone.
    OutPtr, 1, &mut M: Writable, write, Raw, *mut T, |all: *mut [T]| all.cast()
}

/// Defines a parameter for a paged cache. The driver is given the cache's address, and the words of a [`RawPages`].
macro_rules! paged_parameter {
    ($(#[$doc:meta])* $name:ident, $reach:ident, $simulated:ident) => {
        $(#[$doc])*
        #[derive(Debug)]
        pub struct $name<T>(PhantomData<T>);

        impl<T: Pod> OnHost for form::$name<T> {
            type Parameter = $name<T>;
        }

        impl<T: Pod> sealed::Passed for $name<T> {
            type Raw = [u64; 4];
            const SIZES: &[usize] = &[size_of::<u64>(), size_of::<RawPages>()];
            const SIMULATED: SimParameter = SimParameter { name: None, element_bytes: size_of::<T>(), reach: Reach::$reach };

            #[inline(always)]
            fn point_at([base, pages @ ..]: &[u64; 4], pointers: &mut Pointers) {
                pointers.extend([ptr::from_ref(base).cast(), ptr::from_ref(pages).cast()]);
            }

            fn map_addresses([base, page_len, table, pages]: [u64; 4], map: &dyn Fn(u64) -> u64) -> [u64; 4] {
                [map(base), page_len, map(table), pages]
            }
        }

        impl<T: Pod> Parameter for $name<T> {
            type Simulated<'a> = $simulated<'a, T>;

            #[inline(always)]
            unsafe fn simulate<'a>(raw: [u64; 4]) -> Self::Simulated<'a> {
                // SAFETY: the caller lends the table, and the pages that it lists.
                unsafe { $simulated::<T>::from_raw(raw) }
            }
        }
    };
}

paged_parameter! {
    /// The parameter for a kernel's `ReadPaged<T>`, which is passed [`ReadPages`](crate::ReadPages) or
    /// [`&PageSet`](crate::PageSet).
    InPages, Borrowed, ReadPaged
}

paged_parameter! {
    /// The parameter for a kernel's `Paged<T>`, which is passed [`Pages`](crate::Pages) or [`&mut PageSet`](crate::PageSet).
    OutPages, Seen, Paged
}

/// Gives the parameter for a form in `tidegate-device`'s table of the types that a `#[kernel]` can take.
pub trait OnHost: Form {
    type Parameter: Parameter<Raw = Self::Raw>;
}

impl<T: Pod + Send> OnHost for form::Value<T> {
    type Parameter = T;
}

impl OnHost for form::Bool<bool> {
    type Parameter = Bool;
}
