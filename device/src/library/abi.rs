//! Slices, strings and closures, laid out so that code from two compilers agrees on them.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ops::Deref;
use std::{fmt, ptr, slice};

/// A `&[T]`.
#[repr(C)]
pub struct Slice<'a, T> {
    start: *const T,
    len: usize,
    borrow: PhantomData<&'a [T]>,
}

// SAFETY: it is a shared reference.
unsafe impl<T: Sync> Send for Slice<'_, T> {}
// SAFETY: likewise.
unsafe impl<T: Sync> Sync for Slice<'_, T> {}

impl<'a, T> Slice<'a, T> {
    pub fn of(elements: &'a [T]) -> Self {
        Self { start: elements.as_ptr(), len: elements.len(), borrow: PhantomData }
    }

    pub fn get(&self) -> &'a [T] {
        // SAFETY: they are the parts of such a reference.
        unsafe { slice::from_raw_parts(self.start, self.len) }
    }
}

impl<T> Deref for Slice<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.get()
    }
}

impl<T: fmt::Debug> fmt::Debug for Slice<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.get().fmt(f)
    }
}

/// A `&str`.
#[derive(Debug)]
#[repr(transparent)]
pub struct Text<'a>(Slice<'a, u8>);

impl<'a> Text<'a> {
    pub fn get(&self) -> &'a str {
        // SAFETY: they are the bytes of a `str`.
        unsafe { str::from_utf8_unchecked(self.0.get()) }
    }
}

impl<'a> From<&'a str> for Text<'a> {
    fn from(text: &'a str) -> Self {
        Self(Slice::of(text.as_bytes()))
    }
}

/// A `&dyn Fn(&A) -> R`, which must not panic.
#[repr(C)]
pub struct Callback<'a, A, R = ()> {
    closure: *const c_void,
    call: unsafe extern "C" fn(*const c_void, *const A) -> R,
    borrow: PhantomData<&'a ()>,
}

impl<'a, A, R> Callback<'a, A, R> {
    pub fn of<F: Fn(&A) -> R>(closure: &'a F) -> Self {
        unsafe extern "C" fn call<A, R, F: Fn(&A) -> R>(closure: *const c_void, argument: *const A) -> R {
            // SAFETY: the caller gives the closure that this came with, and a reference.
            unsafe { (*closure.cast::<F>())(&*argument) }
        }
        Self { closure: ptr::from_ref(closure).cast(), call: call::<A, R, F>, borrow: PhantomData }
    }

    /// # Safety
    /// `argument` must be an `A` but for its lifetimes, and the closure must be one that takes any.
    pub unsafe fn call<B>(&self, argument: &B) -> R {
        // SAFETY: the closure is borrowed, and the caller vouches for the argument.
        unsafe { (self.call)(self.closure, ptr::from_ref(argument).cast()) }
    }
}
