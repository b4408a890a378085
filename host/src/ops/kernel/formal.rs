//! The types that a `#[kernel]` can take, each with the [`Parameter`] that it is to the host.

use bytemuck::Pod;
use tidegate_device::atomic::{Number, Scoped};
use tidegate_device::{Atomic, Cell, Paged, PerThread, PerThreadChunks, ReadCell, ReadPaged};

use super::parameter::{Bool, In, InPages, InPtr, Out, OutPages, OutPtr, Parameter, elements};
use crate::driver::Reach;

/// A kernel's parameter that the host passes as `P`.
#[diagnostic::on_unimplemented(
    message = "a kernel cannot be passed `{Self}`",
    note = "`#[kernel]` has the table; an output is `PerThread<T>` or `&[Cell<T>]`, and a plain value must be `Pod`"
)]
pub trait Takes<P: Parameter> {
    /// The same type, borrowing for `'a`.
    type Within<'a>;

    const REACH: Reach;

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

    /// Fails with the position of the first that cannot be admitted.
    fn admit(raw: &mut S::Raw) -> Result<(), usize>;

    /// # Safety
    /// As for each.
    unsafe fn take<'a>(raw: &S::Raw) -> Self::Within<'a>;
}

macro_rules! values {
    ($(impl[$($generics:tt)*] $type:ty as $parameter:ty;)*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($generics)*> Takes<$parameter> for $type {
            type Within<'a> = Self;
            const REACH: Reach = Reach::Borrowed;

            #[inline(always)]
            unsafe fn take<'a>(raw: Self) -> Self::Within<'a> {
                raw
            }
        }
    )*};
}

values! {
    impl[T: Pod + Send] T as T;
    impl[] bool as Bool;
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

#[inline(always)]
fn as_it_is(_: &mut [u64; 2]) -> bool {
    true
}

/// Each is made from `$all`, a `*mut [T]`, which borrows for `$a`. Cells and atomics are laid out as their elements.
macro_rules! memory {
    ($a:lifetime, $all:ident; $([$($generics:tt)*] $type:ty = $within:ty, $parameter:ident, $reach:ident, $admit:expr, $take:expr;)*) => {$(
        impl<$($generics)*> Takes<$parameter<T>> for $type {
            type Within<$a> = $within;
            const REACH: Reach = Reach::$reach;

            #[inline(always)]
            fn admit(raw: &mut [u64; 2]) -> bool {
                $admit(raw)
            }

            #[inline(always)]
            #[allow(unused_unsafe, reason = "raw pointers need none")]
            unsafe fn take<$a>(raw: [u64; 2]) -> Self::Within<$a> {
                let $all = elements::<T>(raw);
                // SAFETY: the caller lends the elements, with the access that the parameter stands for.
                unsafe { $take }
            }
        }
    )*};
}

memory! {
    'a, all;
    [T: Pod] &[T] = &'a [T], In, Borrowed, any_number::<T>, &*all;
    [T: Pod] &[ReadCell<T>] = &'a [ReadCell<T>], In, Seen, any_number::<T>, &*(all as *const [_]);
    [T: Pod] &[Cell<T>] = &'a [Cell<T>], Out, Seen, any_number::<T>, &*(all as *const [_]);
    [T: Number, S: Scoped] &[Atomic<T, S>] = &'a [Atomic<T, S>], Out, Seen, any_number::<T>, &*(all as *const [_]);

    [T: Pod] &T = &'a T, InPtr, Borrowed, at_least_one, &*all.cast();
    [T: Pod] &ReadCell<T> = &'a ReadCell<T>, InPtr, Seen, at_least_one, &*all.cast();
    [T: Pod] &Cell<T> = &'a Cell<T>, OutPtr, Seen, at_least_one, &*all.cast();
    [T: Number, S: Scoped] &Atomic<T, S> = &'a Atomic<T, S>, OutPtr, Seen, at_least_one, &*all.cast();

    [T: Pod] PerThread<'_, T> = PerThread<'a, T>, Out, Borrowed, any_number::<T>, PerThread::new(all.cast(), all.len());
    [T: Pod, const N: usize] PerThreadChunks<'_, T, N> = PerThreadChunks<'a, T, N>, Out, Borrowed, any_number::<T>,
        PerThreadChunks::new(all.cast(), all.len());

    [T: Pod] *const T = *const T, InPtr, Raw, as_it_is, all.cast_const().cast();
    [T: Pod] *mut T = *mut T, OutPtr, Raw, as_it_is, all.cast();
    [T: Pod] *const [T] = *const [T], In, Raw, as_it_is, all.cast_const();
    [T: Pod] *mut [T] = *mut [T], Out, Raw, as_it_is, all;
}

impl<T: Pod> Takes<OutPages<T>> for Paged<'_, T> {
    type Within<'a> = Paged<'a, T>;
    const REACH: Reach = Reach::Seen;

    #[inline(always)]
    unsafe fn take<'a>(raw: [u64; 4]) -> Self::Within<'a> {
        // SAFETY: the contract is the same.
        unsafe { OutPages::<T>::simulate(raw) }
    }
}

impl<T: Pod> Takes<InPages<T>> for ReadPaged<'_, T> {
    type Within<'a> = ReadPaged<'a, T>;
    const REACH: Reach = Reach::Borrowed;

    #[inline(always)]
    unsafe fn take<'a>(raw: [u64; 4]) -> Self::Within<'a> {
        // SAFETY: the contract is the same.
        unsafe { InPages::<T>::simulate(raw) }
    }
}
