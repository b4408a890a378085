//! The types that a `#[kernel]` can take, each with the [`Parameter`] that it is to the host.

use bytemuck::Pod;
use tidegate_device::__private::{Formal, Layout};
use tidegate_device::atomic::{Number, Scoped};
use tidegate_device::{Atomic, Cell, Late, Paged, PerThread, PerThreadChunks, ReadCell, ReadPaged};

use super::parameter::sealed::Passed;
use super::parameter::{Bool, In, InPages, InPtr, Out, OutPages, OutPtr, Parameter, elements};
use crate::driver::Reach;

/// A kernel's parameter that the host passes as `P`.
#[diagnostic::on_unimplemented(
    message = "a kernel cannot be passed `{Self}`",
    note = "`#[kernel]` has the table; an output is `PerThread<T>` or `&[Cell<T>]`, and a plain value must be `Pod`"
)]
pub trait Takes<P: Parameter>: Formal<P::Class> {
    const REACH: Reach = Reach::Borrowed;

    /// Makes what the driver is given fit for the type. Returns false if it cannot be.
    #[inline(always)]
    fn admit(_raw: &mut P::Raw) -> bool {
        true
    }

    /// # Safety
    /// `raw` must have been admitted and located, its memory must be the launch's for `'a`, and each thread may make
    /// this call once.
    unsafe fn take<'a>(raw: P::Raw) -> Self::Within<'a>;
}

/// A tuple of those, which the host passes as the signature `S`.
pub trait TakesAll<S: super::Signature> {
    type Within<'a>;

    const REACHES: &[Reach];
    const LAYOUTS: &[Layout];

    /// Fails with the position of the first that cannot be admitted.
    fn admit(raw: &mut S::Raw) -> Result<(), usize>;

    /// # Safety
    /// As for each.
    unsafe fn take<'a>(raw: &S::Raw) -> Self::Within<'a>;
}

#[diagnostic::do_not_recommend]
impl<T: Pod + Send> Takes<T> for T {
    #[inline(always)]
    unsafe fn take<'a>(raw: T) -> Self::Within<'a> {
        raw
    }
}

impl Takes<Bool> for bool {
    #[inline(always)]
    unsafe fn take<'a>(raw: bool) -> Self::Within<'a> {
        raw
    }
}

/// An empty buffer's address is null, which a slice's may not be. It starts aligned like any other.
#[inline(always)]
fn any_number<T>([address, _]: &mut [u64; 2]) -> bool {
    if *address == 0 {
        *address = align_of::<T>().max(16) as u64;
    }
    true
}

#[inline(always)]
fn at_least_one([_, len]: &mut [u64; 2]) -> bool {
    *len > 0
}

/// Each is made from `$raw`, and so is a [`Late`] of each.
macro_rules! memory {
    ($raw:ident; $([$($generics:tt)*] $type:ty: $parameter:ident, $reach:ident, $admit:expr, $take:expr;)*) => {$(
        memory!(@one $raw, [$($generics)*] $type: $parameter, $reach, $admit, $take);
        memory!(@one $raw, [$($generics)*] Late<$type>: $parameter, $reach, $admit, Late::new($take));
    )*};
    (@one $raw:ident, [$($generics:tt)*] $type:ty: $parameter:ident, $reach:ident, $admit:expr, $take:expr) => {
        impl<$($generics)*> Takes<$parameter<T>> for $type {
            const REACH: Reach = Reach::$reach;

            #[inline(always)]
            fn admit(raw: &mut <$parameter<T> as Passed>::Raw) -> bool {
                $admit(raw)
            }

            #[inline(always)]
            #[allow(unused_unsafe, reason = "raw pointers need none")]
            unsafe fn take<'a>($raw: <$parameter<T> as Passed>::Raw) -> Self::Within<'a> {
                // SAFETY: the caller lends the elements, with the access that the parameter stands for. Cells and atomics are laid
                // out as their elements.
                unsafe { $take }
            }
        }
    };
}

#[inline(always)]
fn as_it_is<Raw>(_: &mut Raw) -> bool {
    true
}

memory! {
    raw;
    [T: Pod] &[T]: In, Borrowed, any_number::<T>, &*elements(raw);
    [T: Pod] &[ReadCell<T>]: In, Seen, any_number::<T>, &*elements(raw);
    [T: Pod] &[Cell<T>]: Out, Seen, any_number::<T>, &*elements(raw);
    [T: Number, S: Scoped] &[Atomic<T, S>]: Out, Seen, any_number::<T>, &*elements(raw);

    [T: Pod] &T: InPtr, Borrowed, at_least_one, &*first(raw);
    [T: Pod] &ReadCell<T>: InPtr, Seen, at_least_one, &*first(raw);
    [T: Pod] &Cell<T>: OutPtr, Seen, at_least_one, &*first(raw);
    [T: Number, S: Scoped] &Atomic<T, S>: OutPtr, Seen, at_least_one, &*first(raw);

    [T: Pod] PerThread<'_, T>: Out, Borrowed, any_number::<T>, PerThread::new(first(raw), raw[1] as usize);
    [T: Pod, const N: usize] PerThreadChunks<'_, T, N>: Out, Borrowed, any_number::<T>, PerThreadChunks::new(first(raw), raw[1] as usize);
    [T: Pod] Paged<'_, T>: OutPages, Seen, as_it_is, OutPages::<T>::simulate(raw);
    [T: Pod] ReadPaged<'_, T>: InPages, Borrowed, as_it_is, InPages::<T>::simulate(raw);

    [T: Pod] *const T: InPtr, Raw, as_it_is, first::<T>(raw).cast_const();
    [T: Pod] *mut T: OutPtr, Raw, as_it_is, first(raw);
    [T: Pod] *const [T]: In, Raw, as_it_is, elements::<T>(raw).cast_const();
    [T: Pod] *mut [T]: Out, Raw, as_it_is, elements(raw);
}

#[inline(always)]
fn first<T>(raw: [u64; 2]) -> *mut T {
    elements::<T>(raw).cast()
}
