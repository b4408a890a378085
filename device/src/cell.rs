//! Elements that any thread may reach.
//!
//! A cell moves a plain value and lends no reference to it. So a race gives a wrong value, and reaches no other memory.

use core::cell::UnsafeCell;
use core::fmt;
use core::ops::Deref;

use bytemuck::Pod;

use crate::atomic::{AtomicCell, Number};
use crate::backend;

/// An element that any thread may get and set, by value. A kernel takes `&[Cell<T>]` to write wherever it likes, and
/// shared memory is made of these. They compile to plain loads and stores.
///
/// If one thread sets a cell that another uses, a barrier must come between them, or atomics that release and
/// acquire. Otherwise they race: a GPU gives wrong values and nothing worse, and the simulated device reports it.
///
/// ```
/// use tidegate_device::prelude::*;
///
/// #[kernel]
/// pub fn scatter(values: &[f32], places: &[u32], out: &[Cell<f32>]) {
///     let i = thread::global_index();
///     if let Some((&value, &place)) = values.get(i).zip(places.get(i)) {
///         out[place as usize].set(value);
///     }
/// }
/// ```
#[repr(transparent)]
pub struct Cell<T>(ReadCell<T>);

/// An element that can only be got. Every [`Cell`] is one too.
///
/// As a parameter, `&[ReadCell<T>]` is a `&[T]` whose every read the simulated device sees.
#[repr(transparent)]
pub struct ReadCell<T>(UnsafeCell<T>);

impl<T: Pod> ReadCell<T> {
    /// The value.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn get(&self) -> T {
        // SAFETY: no reference to a cell's value is ever made, and any bytes are a `T`.
        unsafe { backend::get(self.0.get()) }
    }
}

impl<T: Pod> Cell<T> {
    /// The value. It is [`ReadCell::get`], under a path that suits `cells.iter().map(Cell::get)`.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn get(&self) -> T {
        self.0.get()
    }

    /// Replaces the value.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn set(&self, value: T) {
        // SAFETY: a `Cell` is only ever made over writable memory, and no reference to its value is.
        unsafe { backend::set(self.0.0.get(), value) }
    }

    /// As [`set`](Self::set), for something that will not be read soon. It asks the caches to evict it first.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn set_streaming(&self, value: T) {
        // SAFETY: as for `set`.
        unsafe { backend::set_streaming(self.0.0.get(), value) }
    }

    /// Gets the value, and sets what `change` makes of it. That is not atomic.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn update(&self, change: impl FnOnce(T) -> T) {
        self.set(change(self.get()));
    }

    /// The same element, for atomic operations. Those race with `get` and `set`, and not with one another.
    #[inline(always)]
    pub fn atomic(&self) -> &AtomicCell<T>
    where
        T: Number,
    {
        // SAFETY: the element is aligned to its size, writable, and borrowed for as long.
        unsafe { AtomicCell::at(self.0.0.get()) }
    }
}

impl<T> Deref for Cell<T> {
    type Target = ReadCell<T>;

    #[inline(always)]
    fn deref(&self) -> &ReadCell<T> {
        &self.0
    }
}

impl<T: Pod + fmt::Debug> fmt::Debug for ReadCell<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.get().fmt(f)
    }
}

impl<T: Pod + fmt::Debug> fmt::Debug for Cell<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
