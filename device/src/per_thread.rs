//! Outputs that are dealt out among the threads, so that no two can reach one element.
//!
//! A `&mut [T]` in a thousand threads is undefined behaviour, so outputs have types of their own. These hand out elements by
//! the thread's index, which cannot be forged. The other way to write is a `Cell`.

use core::marker::PhantomData;
use core::slice;

use crate::{backend, thread};

/// An output of which each thread borrows its own elements: element [`global_index`](thread::global_index), and then
/// one in every [`global_count`](thread::global_count).
///
/// It iterates over those, each with its index, so a `for` loop covers the whole output in a launch of any shape.
///
/// ```
/// use tidegate_device::prelude::*;
///
/// #[kernel]
/// pub fn squares(out: PerThread<u64>) {
///     for (i, out) in out {
///         *out = (i * i) as u64;
///     }
/// }
/// ```
#[derive(Debug)]
pub struct PerThread<'a, T>(PerThreadChunks<'a, T, 1>);

/// As [`PerThread`], with the output cut into chunks of `N` elements. The last may be shorter.
///
/// It iterates over this thread's chunks, each with the index of its first element.
#[derive(Debug)]
pub struct PerThreadChunks<'a, T, const N: usize> {
    start: *mut T,
    len: usize,
    next_chunk: usize,
    stride: usize,
    elements: PhantomData<&'a mut [T]>,
}

impl<'a, T> PerThread<'a, T> {
    /// # Safety
    /// As for [`PerThreadChunks::new`].
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn new(start: *mut T, len: usize) -> Self {
        // SAFETY: the contract is the same.
        Self(unsafe { PerThreadChunks::new(start, len) })
    }

    /// How many elements the whole output has, among all the threads. Unlike [`ExactSizeIterator::len`], it
    /// does not count what is left for this thread, and iterating does not change it.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether the whole output has no elements. A thread can have none of one that is not empty.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// This thread's first element and its index, unless the output has fewer elements than that. It suits a launch
    /// that has a thread for each.
    #[inline(always)]
    pub fn mine(mut self) -> Option<(usize, &'a mut T)> {
        self.next()
    }
}

impl<'a, T, const N: usize> PerThreadChunks<'a, T, N> {
    /// # Safety
    /// The elements must be the launch's alone for `'a`, and each thread must make this call at most once for them.
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn new(start: *mut T, len: usize) -> Self {
        const { assert!(N > 0, "a chunk cannot be empty") };
        Self { start, len, next_chunk: thread::global_index(), stride: thread::global_count(), elements: PhantomData }
    }

    /// How many elements the whole output has, in all the threads' chunks. Unlike [`ExactSizeIterator::len`], it
    /// does not count what is left for this thread, and iterating does not change it.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the whole output has no elements. A thread can have none of one that is not empty.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// This thread's first chunk and the index of its first element, unless the output has fewer chunks than that.
    #[inline(always)]
    pub fn mine(mut self) -> Option<(usize, &'a mut [T])> {
        self.next()
    }
}

impl<'a, T> Iterator for PerThread<'a, T> {
    type Item = (usize, &'a mut T);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        self.0.next().and_then(|(index, chunk)| Some((index, chunk.first_mut()?)))
    }
}

impl<'a, T, const N: usize> Iterator for PerThreadChunks<'a, T, N> {
    type Item = (usize, &'a mut [T]);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        let chunk = self.next_chunk;
        if chunk >= self.len.div_ceil(N) {
            return None;
        }
        self.next_chunk = chunk + self.stride;
        backend::note_progress();
        let first = chunk * N;
        // SAFETY: the chunk is in bounds, and its number is given once, to the one thread whose index it is
        // congruent to.
        Some((first, unsafe { slice::from_raw_parts_mut(self.start.add(first), N.min(self.len - first)) }))
    }
}
