//! A paged cache, of which a launch may use only some pages.

use core::marker::PhantomData;
use core::slice;

use bytemuck::Pod;

use crate::backend;
use crate::cell::{Cell, ReadCell};

/// The pages of a cache that the host listed for this launch, by their numbers within the cache.
///
/// Other threads of the host may be using the other pages, so asking for one of those panics, on a GPU too.
///
/// ```
/// use tidegate_device::prelude::*;
///
/// /// Sets page `to` to the sum of the pages in `table`.
/// #[kernel]
/// pub fn sum_pages(cache: Paged<f32>, table: &[u32], to: u32) {
///     let i = thread::global_index();
///     if let Some(sum) = cache.page_mut(to as usize).get(i) {
///         sum.set(table.iter().map(|&page| cache.page(page as usize)[i].get()).sum());
///     }
/// }
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Paged<'a, T> {
    base: *mut T,
    page_len: usize,
    /// A [`PageAccess`] for each page, up to the last that is listed.
    table: &'a [u8],
    pages: PhantomData<&'a [Cell<T>]>,
}

/// As [`Paged`], for pages that the launch only reads, and so gets as plain slices.
///
/// ```
/// use tidegate_device::prelude::*;
///
/// /// Sets each element of `firsts` to the first of its page.
/// #[kernel]
/// pub fn first_of_each(cache: ReadPaged<f32>, table: &[u32], firsts: PerThread<f32>) {
///     for (i, first) in firsts {
///         *first = cache.page(table[i] as usize)[0];
///     }
/// }
/// ```
#[derive(Clone, Copy, Debug)]
pub struct ReadPaged<'a, T>(Paged<'a, T>);

impl<'a, T: Pod> ReadPaged<'a, T> {
    /// # Safety
    /// As for [`Paged::new`], and nothing may write the pages for `'a`.
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn new(base: *const T, pages: RawPages) -> Self {
        // SAFETY: the contract is the same, and no page is ever asked for as written.
        Self(unsafe { Paged::new(base.cast_mut(), pages) })
    }

    /// How many elements a page has.
    #[inline(always)]
    pub fn page_len(&self) -> usize {
        self.0.page_len
    }

    /// A page that is listed.
    #[inline(always)]
    #[track_caller]
    pub fn page(&self, page: usize) -> &'a [T] {
        // SAFETY: the launch may read the page, and nothing writes it.
        unsafe { slice::from_raw_parts(self.0.start_of(page, PageAccess::Read), self.0.page_len) }
    }
}

/// What a launch may do to a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum PageAccess {
    /// Nothing.
    Unlisted,
    /// Read it.
    Read,
    /// Read and write it.
    Write,
}

/// What the host passes after a cache's address.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct RawPages {
    /// The elements in each page.
    pub page_len: usize,
    /// A [`PageAccess`] for each page.
    pub table: *const u8,
    /// How many pages the table has.
    pub pages: usize,
}

impl<'a, T: Pod> Paged<'a, T> {
    /// # Safety
    /// For `'a`, the table must be readable, and the launch must have the access that it gives to each page.
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn new(base: *mut T, RawPages { page_len, table, pages }: RawPages) -> Self {
        // SAFETY: the caller gives a readable table.
        Self { base, page_len, table: unsafe { slice::from_raw_parts(table, pages) }, pages: PhantomData }
    }

    /// How many elements a page has.
    #[inline(always)]
    pub fn page_len(&self) -> usize {
        self.page_len
    }

    /// A page that is listed, as read or as written.
    #[inline(always)]
    #[track_caller]
    pub fn page(&self, page: usize) -> &'a [ReadCell<T>] {
        // SAFETY: the launch may read the page, and a cell is laid out as its element.
        unsafe { slice::from_raw_parts(self.start_of(page, PageAccess::Read).cast(), self.page_len) }
    }

    /// A page that is listed as written.
    #[inline(always)]
    #[track_caller]
    pub fn page_mut(&self, page: usize) -> &'a [Cell<T>] {
        // SAFETY: the launch may write the page, and a cell is laid out as its element.
        unsafe { slice::from_raw_parts(self.start_of(page, PageAccess::Write).cast(), self.page_len) }
    }

    #[inline(always)]
    #[track_caller]
    fn start_of(&self, page: usize, needed: PageAccess) -> *mut T {
        if self.table.get(page).is_none_or(|&listed| listed < needed as u8) {
            backend::unlisted_page(page, needed);
        }
        self.base.wrapping_add(page * self.page_len)
    }
}
