//! The kinds of parameter that a kernel can have, and the arguments that suit each.

use std::ffi::c_void;
use std::iter;
use std::marker::PhantomData;

use bytemuck::Pod;
use smallvec::SmallVec;
use tidegate_device::__private::{Form, Geometry, KernelParameter, RawPages, elements, form};
use tidegate_device::{Paged, ReadPaged};

use crate::buffer::{Operand, Readable, Region, Writable};
use crate::driver::{Members, Reach, SimParameter};
use crate::error::Result;
use crate::id::DeviceAddress;
use crate::stream::Stream;

/// Where the driver finds each value of a launch. There is room for 24 parameters of two values each.
pub type Pointers = SmallVec<[*const c_void; 48]>;

/// Makes the copy engine's descriptor of a tensor map.
pub type Encode<'a> = &'a dyn Fn(&Geometry) -> Result<[u64; 16]>;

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
    use super::{DeviceAddress, Encode, Members, Operand, Parameter, Pointers, Reach, Result, SimParameter, Stream};

    pub trait Passed {
        /// The values that the driver is given, one straight after another, and perhaps more that it is not.
        type Raw: Copy + Send + 'static;

        /// The size of each value. There are two at most.
        const SIZES: &[usize];

        /// How a simulated body takes it.
        const SIMULATED: SimParameter = SimParameter { name: None, element_bytes: 0, reach: Reach::Borrowed };

        /// A loop would keep the compiler from seeing that `pointers` never grows.
        #[inline(always)]
        fn point_at(raw: &Self::Raw, pointers: &mut Pointers) {
            let [first_bytes, second @ ..] = Self::SIZES else { return };
            let first = std::ptr::from_ref(raw);
            pointers.push(first.cast());
            if !second.is_empty() {
                pointers.push(first.wrapping_byte_add(*first_bytes).cast());
            }
        }

        /// The same values, with another address for each of their memory's.
        fn map_addresses(raw: Self::Raw, _map: &dyn Fn(u64) -> u64) -> Self::Raw {
            raw
        }

        /// Gives a buffer's argument another length.
        fn set_bytes(_raw: &mut Self::Raw, _bytes: usize) {}

        /// Adds the copy engine's descriptor of a tensor map, once its address is final.
        #[inline(always)]
        fn encode_maps(_raw: &mut Self::Raw, _encode: Encode<'_>) -> Result<()> {
            Ok(())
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

/// Defines the parameters for memory.
///
/// A launch keeps each argument as pairs of an address and a length. The driver is given the first address, and then the
/// rest as one value of the type `$Rest`, if there is one.
macro_rules! memory_parameters {
    ($a:lifetime, $raw:ident; $($(#[$doc:meta])* $name:ident $(and $Rest:ty)?: $reach:ident, $simulated:ty = $simulate:expr;)*) => {$(
        $(#[$doc])*
        #[derive(Debug)]
        pub struct $name<T>(PhantomData<T>);

        impl<T: Pod> OnHost for form::$name<T> {
            type Parameter = $name<T>;
        }

        impl<T: Pod> sealed::Passed for $name<T> {
            type Raw = <form::$name<T> as Form>::Raw;
            const SIZES: &[usize] = &[size_of::<u64>(), $(size_of::<$Rest>())?];
            const SIMULATED: SimParameter = SimParameter { name: None, element_bytes: size_of::<T>(), reach: Reach::$reach };

            fn map_addresses(mut raw: Self::Raw, map: &dyn Fn(u64) -> u64) -> Self::Raw {
                raw.iter_mut().step_by(2).for_each(|address| *address = map(*address));
                raw
            }

            fn set_bytes(raw: &mut Self::Raw, bytes: usize) {
                raw[1] = (bytes / size_of::<T>()) as u64;
            }
        }

        impl<T: Pod> Parameter for $name<T> {
            type Simulated<$a> = $simulated;

            #[allow(unused_unsafe, reason = "raw pointers need none")]
            unsafe fn simulate<$a>($raw: Self::Raw) -> Self::Simulated<$a> {
                // SAFETY: the caller lends the elements, or a table and the pages that it lists.
                unsafe { $simulate }
            }
        }
    )*};
}

memory_parameters! {
    'a, raw;
    /// Elements that the kernel reads, passed as their address and then their number.
    In and u64: Borrowed, &'a [T] = &*elements(raw);
    /// Elements that the kernel may read and write, passed as their address and then their number.
    Out and u64: Borrowed, &'a mut [T] = &mut *elements(raw);
    /// Elements that the kernel reads, passed as their address alone.
    InPtr: Raw, *const T = elements::<T>(raw).cast_const().cast();
    /// Elements that the kernel may read and write, passed as their address alone.
    OutPtr: Raw, *mut T = elements::<T>(raw).cast();
    /// The parameter for a kernel's `ReadPaged<T>`, which is passed [`ReadPages`](crate::ReadPages) or
    /// [`&PageSet`](crate::PageSet).
    InPages and RawPages: Borrowed, ReadPaged<'a, T> = ReadPaged::<T>::from_raw(raw);
    /// The parameter for a kernel's `Paged<T>`, which is passed [`Pages`](crate::Pages) or [`&mut PageSet`](crate::PageSet).
    OutPages and RawPages: Seen, Paged<'a, T> = Paged::<T>::from_raw(raw);
}

/// Lets a borrow of any buffer be passed for these parameters.
macro_rules! buffer_arguments {
    ($($argument:ty: $bound:ident, $access:ident, $($parameter:ident)*;)*) => {$($(
        impl<T: Pod, M: $bound<T>> sealed::Passes<$parameter<T>> for $argument {
            #[inline]
            fn raw(&self, _: &Stream) -> Result<[u64; 2]> {
                Ok([Region::of(self).extent.start.get(), self.len() as u64])
            }

            #[inline(always)]
            fn operands(&self) -> impl Iterator<Item = Operand<'_>> {
                iter::once(Region::with_length_of(self).$access())
            }
        }
    )*)*};
}

buffer_arguments! {
    &M: Readable, read, In InPtr;
    &mut M: Writable, write, Out OutPtr;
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

#[cfg(test)]
mod tests {
    use super::*;

    /// The simulated device never reads these, so nothing else would tell without a GPU.
    #[test]
    fn the_driver_is_pointed_at_each_value_of_an_argument_with_its_addresses_mapped() {
        fn values<P: Parameter>(raw: P::Raw) -> Vec<Vec<u64>> {
            let (raw, mut pointers) = (P::map_addresses(raw, &|address| address + 100), Pointers::new());
            P::point_at(&raw, &mut pointers);
            assert_eq!(pointers.len(), P::SIZES.len());
            let read = |(&start, &bytes): (&*const c_void, &usize)| {
                // SAFETY: each points at that many bytes of `raw`, which are whole words.
                unsafe { std::slice::from_raw_parts(start.cast(), bytes / 8) }.to_vec()
            };
            pointers.iter().zip(P::SIZES).map(read).collect()
        }
        assert_eq!(values::<u64>(1), [[1]]);
        assert_eq!(values::<InPtr<u8>>([1, 2]), [[101]]);
        assert_eq!(values::<Out<u8>>([1, 2]), [[101], [2]]);
        assert_eq!(values::<OutPages<u8>>([1, 2, 3, 4]), [vec![101], vec![2, 103, 4]]);
    }
}
