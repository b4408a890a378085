//! A paged cache as one argument.

use std::marker::PhantomData;
use std::panic::AssertUnwindSafe;
use std::ptr;

use bytemuck::Pod;
use once_cell::sync::OnceCell;
use tidegate_device::__private::{PageAccess, RawPages};
use tidegate_device::Paged;

use super::parameter::sealed::{Passed, Passes};
use super::parameter::{OutPtr, Parameter, Pointers, elements, located};
use crate::driver::{Access, Formal, Locate, Reach};
use crate::error::{Error, Result};
use crate::id::DeviceAddress;
use crate::memory::{Buffer, Operand, Readable, Region, Writable};
use crate::stream::Stream;

/// The argument for a paged cache: the kernel gets the cache's base address, and only the listed pages are
/// tracked. Other threads can use the other pages meanwhile.
///
/// The pages are parts of one buffer, from [`into_chunks`](crate::Buffer::into_chunks), and the kernel learns which
/// to use from its other arguments. One that takes `Paged<T>` can reach only those that are listed, which must be of
/// one length. For one that takes a pointer, whoever binds it vouches for that.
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
    base: DeviceAddress,
    read: &'a [R],
    written: &'a mut [W],
    /// For [`OutPages`], once it has been passed: a [`PageAccess`] for each page.
    table: AssertUnwindSafe<OnceCell<Buffer<u8>>>,
}

impl<'a, R, W> Pages<'a, R, W> {
    /// The cache that begins at `base`, of which the kernel reads the pages in `read`, and may read and
    /// write those in `written`. The launch fails if they are not all in the allocation that has `base`.
    pub fn new(base: DeviceAddress, read: &'a [R], written: &'a mut [W]) -> Self {
        Self { base, read, written, table: AssertUnwindSafe::default() }
    }

    fn listed<T>(&self) -> impl Iterator<Item = Operand<'_>>
    where
        R: Readable<T>,
        W: Writable<T>,
    {
        let read = self.read.iter().map(|page| Region::of(page).read());
        read.chain(self.written.iter().map(|page| Region::of(page).write()))
    }

    /// How many bytes into the cache `page` begins.
    fn offset_of(&self, page: Region<'_>) -> Result<usize> {
        let (start, base) = (page.extent.start, self.base);
        if (page.allocation..=start).contains(&base) {
            return Ok(start.bytes_from(base));
        }
        Err(Error::invalid(format!("the page at {start} is not part of the cache at {base}")))
    }
}

impl<T: Pod, R: Readable<T>, W: Writable<T>> Passes<OutPtr<T>> for Pages<'_, R, W> {
    fn raw(&self, _: &Stream) -> Result<[u64; 2]> {
        self.listed().try_for_each(|page| self.offset_of(page.region).map(drop)).map(|()| [self.base.get(), 0])
    }

    fn operands(&self) -> impl Iterator<Item = Operand<'_>> {
        self.listed()
    }

    fn cache(&self) -> Option<DeviceAddress> {
        Some(self.base)
    }
}

/// The parameter for a kernel's `Paged<T>`, which is passed [`Pages`]. Each launch uploads a byte for each page, up to
/// the last that is listed.
#[derive(Debug)]
pub struct OutPages<T>(PhantomData<T>);

impl<T: Pod> Passed for OutPages<T> {
    /// The cache's address, and the words of a [`RawPages`].
    type Raw = [u64; 4];
    const SIZES: &[usize] = &[size_of::<u64>(), size_of::<RawPages>()];
    const FORMAL: Formal = Formal { name: None, element_bytes: size_of::<T>(), reach: Reach::Seen };

    #[inline(always)]
    fn point_at([base, pages @ ..]: &[u64; 4], pointers: &mut Pointers) {
        pointers.extend([ptr::from_ref(base).cast(), ptr::from_ref(pages).cast()]);
    }

    fn locate([base, page_len, table, pages]: [u64; 4], locate: Locate) -> [u64; 4] {
        [located(base, locate), page_len, located(table, locate), pages]
    }
}

impl<T: Pod> Parameter for OutPages<T> {
    type Simulated<'a> = Paged<'a, T>;

    #[inline(always)]
    unsafe fn simulate<'a>([base, page_len, table, pages]: [u64; 4]) -> Self::Simulated<'a> {
        let table = elements::<u8>([table, pages]);
        let pages = RawPages { page_len: page_len as usize, table: table.cast(), pages: table.len() };
        // SAFETY: the caller lends the table, and the pages that it lists.
        unsafe { Paged::new(elements::<T>([base, 0]).cast(), pages) }
    }
}

impl<T: Pod, R: Readable<T>, W: Writable<T>> Passes<OutPages<T>> for Pages<'_, R, W> {
    fn raw(&self, stream: &Stream) -> Result<[u64; 4]> {
        let (page_bytes, mut table) = (self.listed().next().map_or(0, |page| page.region.extent.bytes), Vec::new());
        for Operand { region, access } in self.listed() {
            let (offset, bytes) = (self.offset_of(region)?, region.extent.bytes);
            let Some(page) = offset.checked_div(bytes).filter(|page| bytes == page_bytes && page * bytes == offset)
            else {
                return Err(Error::invalid(format!(
                    "the {bytes} bytes at {} are not one of the pages of {page_bytes} bytes that start at {}",
                    region.extent.start, self.base
                )));
            };
            table.resize(table.len().max(page + 1), PageAccess::Unlisted as u8);
            table[page] = if access == Access::Write { PageAccess::Write } else { PageAccess::Read } as u8;
        }
        let table = self.table.get_or_try_init(|| stream.upload(&table))?;
        // An empty buffer's address is null, which a slice's may not be.
        Ok([self.base.get(), (page_bytes / size_of::<T>()) as u64, table.address().get().max(1), table.len() as u64])
    }

    fn operands(&self) -> impl Iterator<Item = Operand<'_>> {
        self.listed().chain(self.table.get().map(|table| Region::of(table).read()))
    }

    fn cache(&self) -> Option<DeviceAddress> {
        Some(self.base)
    }
}
