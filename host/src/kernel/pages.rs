//! A paged cache as one argument: pages that are listed for one launch, or a set.

use std::iter;
use std::panic::AssertUnwindSafe;

use bytemuck::Pod;
use once_cell::sync::OnceCell;
use tidegate_device::__private::PageAccess;

use super::page_set::{PageSet, SetTable};
use super::parameter::sealed::{Passed, Passes};
use super::parameter::{InPages, InPtr, OutPages, OutPtr};
use crate::buffer::{Buffer, Operand, Readable, Region, Writable};
use crate::driver::{Access, Members};
use crate::error::Result;
use crate::id::DeviceAddress;
use crate::stream::Stream;

/// The argument for a paged cache: the kernel gets the cache's base address, and only the listed pages are
/// tracked. Other threads can use the other pages meanwhile.
///
/// The pages are parts of one buffer, from [`into_chunks`](crate::Buffer::into_chunks), and the kernel learns which
/// to use from its other arguments. One that takes `Paged<T>` can reach only those that are listed, which must be of
/// one length. For one that takes a pointer, whoever binds it vouches for that.
///
/// Each launch looks at every page. For a kernel that takes `Paged<T>`, it also uploads a byte for each page up to the last that
/// is listed. For many pages that seldom change, use a [`PageSet`].
///
/// ```
/// use tidegate::{LaunchConfig, Pages};
/// use tidegate_device::prelude::*;
///
/// #[kernel]
/// fn copy_page(cache: Paged<f32>, from: usize, to: usize) {
///     let i = thread::global_index();
///     cache.page_mut(to)[i].set(cache.page(from)[i].get());
/// }
///
/// # let device = tidegate::Device::simulated()?;
/// # let module = device.load_kernels(tidegate::Kernels::SIMULATED_ONLY)?;
/// let copy_page = module.get(copy_page)?;
/// let stream = device.stream()?;
/// let cache = stream.alloc_zeroed::<f32>(3 * 4)?;
/// let base = cache.address();
/// let mut pages = cache.into_chunks(4)?;
///
/// let [from, _, to] = &mut pages[..] else { unreachable!() };
/// stream.launch(&copy_page, LaunchConfig::new(1, 4), (Pages::new(base, &[from], &mut [to]), 0, 2))?;
/// stream.synchronize()?;
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Debug)]
pub struct Pages<'a, R, W> {
    listing: Listing,
    read: &'a [R],
    written: &'a mut [W],
}

/// As [`Pages`], for a kernel that only reads: one that takes `ReadPaged<T>` or `*const T`.
///
/// ```
/// let stream = tidegate::Device::simulated()?.stream()?;
/// let cache = stream.alloc_zeroed::<f32>(3 * 4)?;
/// let (base, pages) = (cache.address(), cache.into_chunks(4)?);
/// let last_two = tidegate::ReadPages::new(base, &pages[1..]);
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Debug)]
pub struct ReadPages<'a, R> {
    listing: Listing,
    read: &'a [R],
}

/// Passes a [`PageSet`] to a kernel that takes the cache's address: `PagesPtr(&set)` for an [`InPtr`], and
/// `PagesPtr(&mut set)` for an [`OutPtr`]. Whoever binds the kernel vouches that it touches only the set's pages.
#[derive(Debug)]
pub struct PagesPtr<S>(pub S);

#[derive(Debug)]
struct Listing {
    base: DeviceAddress,
    /// Once it has been passed to a kernel that checks: a [`PageAccess`] for each page.
    table: AssertUnwindSafe<OnceCell<Buffer<u8>>>,
}

impl Listing {
    fn new(base: DeviceAddress) -> Self {
        Self { base, table: AssertUnwindSafe::default() }
    }

    fn pointer<'a>(&self, mut pages: impl Iterator<Item = Operand<'a>>) -> Result<[u64; 2]> {
        pages.try_for_each(|page| page.region.offset_in(self.base).map(drop)).map(|()| [self.base.get(), 0])
    }

    fn paged<'a, T>(&self, stream: &Stream, pages: impl Iterator<Item = Operand<'a>>) -> Result<[u64; 4]> {
        let (mut page_bytes, mut table) = (None, Vec::new());
        for Operand { region, access } in pages {
            let page = region.page_number(self.base, *page_bytes.get_or_insert(region.extent.bytes))?;
            table.resize(table.len().max(page + 1), PageAccess::Unlisted as u8);
            table[page] = if access == Access::Write { PageAccess::Write } else { PageAccess::Read } as u8;
        }
        let upload = || stream.at_once().and_then(|now| now.finish(now.upload(&table)?));
        Ok(paged::<T>(self.base, page_bytes.unwrap_or(0), self.table.get_or_try_init(upload)?))
    }

    fn table(&self) -> Option<Operand<'_>> {
        self.table.get().map(|table| Region::of(table).read())
    }
}

#[inline]
fn paged<T>(base: DeviceAddress, page_bytes: usize, table: &Buffer<u8>) -> [u64; 4] {
    // An empty buffer's address is null, which a slice's may not be.
    [base.get(), (page_bytes / size_of::<T>()) as u64, table.address().get().max(1), table.len() as u64]
}

impl<'a, R, W> Pages<'a, R, W> {
    /// The cache that begins at `base`, of which the kernel reads the pages in `read`, and may read and
    /// write those in `written`. The launch fails if they are not all in the allocation that has `base`.
    pub fn new(base: DeviceAddress, read: &'a [R], written: &'a mut [W]) -> Self {
        Self { listing: Listing::new(base), read, written }
    }

    fn listed<T>(&self) -> impl Iterator<Item = Operand<'_>>
    where
        R: Readable<T>,
        W: Writable<T>,
    {
        let read = self.read.iter().map(|page| Region::of(page).read());
        read.chain(self.written.iter().map(|page| Region::of(page).write()))
    }
}

impl<'a, R> ReadPages<'a, R> {
    /// The cache that begins at `base`, of which the kernel reads these pages.
    pub fn new(base: DeviceAddress, pages: &'a [R]) -> Self {
        Self { listing: Listing::new(base), read: pages }
    }

    fn listed<T>(&self) -> impl Iterator<Item = Operand<'_>>
    where
        R: Readable<T>,
    {
        self.read.iter().map(|page| Region::of(page).read())
    }
}

macro_rules! listed {
    ($([$($generics:tt)*] $argument:ty: $pointer:ident, $paged:ident;)*) => {$(
        impl<T: Pod, $($generics)*> Passes<$pointer<T>> for $argument {
            fn raw(&self, _: &Stream) -> Result<[u64; 2]> {
                self.listing.pointer(self.listed())
            }

            fn operands(&self) -> impl Iterator<Item = Operand<'_>> {
                self.listed()
            }

            fn cache(&self) -> Option<DeviceAddress> {
                Some(self.listing.base)
            }
        }

        impl<T: Pod, $($generics)*> Passes<$paged<T>> for $argument {
            fn raw(&self, stream: &Stream) -> Result<[u64; 4]> {
                self.listing.paged::<T>(stream, self.listed())
            }

            fn operands(&self) -> impl Iterator<Item = Operand<'_>> {
                self.listed().chain(self.listing.table())
            }

            fn cache(&self) -> Option<DeviceAddress> {
                Some(self.listing.base)
            }
        }
    )*};
}

listed! {
    [R: Readable<T>, W: Writable<T>] Pages<'_, R, W>: OutPtr, OutPages;
    [R: Readable<T>] ReadPages<'_, R>: InPtr, InPages;
}

/// `$table` is the set's [`SetTable`], and `$raw` what the driver is given for it.
macro_rules! sets {
    ($this:ident, $it:ident; $([$($generics:tt)*] $argument:ty: $parameter:ty, $access:ident, $table:expr, $raw:expr;)*) => {$(
        impl<$($generics)*> Passes<$parameter> for $argument {
            #[inline]
            fn raw(&$this, stream: &Stream) -> Result<<$parameter as Passed>::Raw> {
                let $it: &SetTable = $table;
                // Only the table would be opened to another device.
                stream.device().context().check_same($it.on_device.device_id()).map(|()| $raw)
            }

            #[inline(always)]
            fn operands(&$this) -> impl Iterator<Item = Operand<'_>> {
                iter::once(Region::of(&$table.on_device).$access())
            }

            fn cache(&$this) -> Option<DeviceAddress> {
                Some($table.base)
            }

            fn members(&$this) -> Option<Members> {
                Some($table.on_host.clone())
            }
        }
    )*};
}

sets! {
    self, it;
    [T: Pod] &PageSet<T>: InPages<T>, read, &self.table, paged::<T>(it.base, it.page_bytes, &it.on_device);
    [T: Pod] &mut PageSet<T>: OutPages<T>, write, &self.table, paged::<T>(it.base, it.page_bytes, &it.on_device);
    [T: Pod] PagesPtr<&PageSet<T>>: InPtr<T>, read, &self.0.table, [it.base.get(), 0];
    [T: Pod] PagesPtr<&mut PageSet<T>>: OutPtr<T>, write, &self.0.table, [it.base.get(), 0];
    [] &SetTable: InPages<u8>, read, self, paged::<u8>(it.base, it.page_bytes, &it.on_device);
    // This write needs no `&mut`, so no `SetTable` may leave the crate. The callers here have `&mut` to its set.
    [] &SetTable: OutPages<u8>, write, self, paged::<u8>(it.base, it.page_bytes, &it.on_device);
}
