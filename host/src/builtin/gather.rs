//! Copying scattered pages with one call.

use bytemuck::Pod;
use tidegate_kernels::pages::TILE_BYTES;

use super::table::{Builtins, share_out, whole_card};
use crate::buffer::{Buffer, Readable, Region, View, ViewMut, Writable};
use crate::driver::LaunchConfig;
use crate::error::{Error, Result};
use crate::id::DeviceAddress;
use crate::kernel::{Argument, InPages, OutPages, PageSet, Pages, ReadPages, SetBytes, check_distinct};
use crate::stream::{Stream, capturing};

/// Enough to fill the link to the host, and few enough to leave the card to other work.
const THREADS_FOR_THE_LINK: u32 = 32 << 10;

/// Some pages of a cache, in the order that they are copied.
struct Selection {
    numbers: Vec<u64>,
    page_bytes: usize,
}

impl Selection {
    /// With the address that they are numbered from.
    fn of(pages: &[Region<'_>]) -> Result<(DeviceAddress, Self)> {
        let base = pages.iter().map(|page| page.extent.start).min().unwrap_or(DeviceAddress::NULL);
        let page_bytes = pages.first().map_or(0, |page| page.extent.bytes);
        let numbers = pages.iter().map(|page| page.page_number(base, page_bytes).map(|number| number as u64));
        Ok((base, Self { numbers: numbers.collect::<Result<_>>()?, page_bytes }))
    }

    fn in_set<T: Pod>(set: &PageSet<T>, numbers: &[usize]) -> Result<Self> {
        set.check_members(numbers)?;
        Ok(Self { numbers: numbers.iter().map(|&number| number as u64).collect(), page_bytes: set.table.page_bytes })
    }

    /// The launch for a copy to or from `run`, and the numbers on the device.
    #[track_caller]
    fn prepare<T>(&self, stream: &Stream, run: Region<'_>) -> Result<(LaunchConfig, Buffer<u64>)> {
        let (bytes, info) = (self.numbers.len().saturating_mul(self.page_bytes), stream.device().info());
        if bytes != run.extent.bytes {
            return Err(Error::LengthMismatch {
                expected: bytes / size_of::<T>(),
                found: run.extent.bytes / size_of::<T>(),
            });
        }
        let tiles = self.numbers.len() * self.page_bytes.div_ceil(TILE_BYTES);
        let threads = tiles.saturating_mul(whole_card(info, 1).block()[0] as usize);
        let config = match run.place.on_host {
            true => share_out(info, threads, THREADS_FOR_THE_LINK.min(info.resident_threads)),
            false => whole_card(info, threads),
        };
        let _at_once = capturing::suspend();
        Ok((config, stream.upload(&self.numbers)?))
    }
}

impl Stream {
    /// Queues one kernel that copies `pages` to `to`, one after another. They are parts of one cache, of one length, in
    /// any order. `to` may be pinned.
    ///
    /// ```
    /// let stream = tidegate::Device::simulated()?.stream()?;
    /// let pages = stream.upload(&[0, 0, 1, 1, 2, 2])?.into_chunks(2)?;
    /// let mut exported = stream.device().alloc_pinned(4)?;
    /// stream.gather(&[&pages[2], &pages[0]], &mut exported)?;
    /// assert_eq!(exported.read()?, [2, 2, 0, 0]);
    /// # Ok::<(), tidegate::Error>(())
    /// ```
    #[track_caller]
    pub fn gather<T: Pod>(&self, pages: &[impl Readable<T>], to: &mut impl Writable<T>) -> Result<()> {
        let regions: Vec<_> = pages.iter().map(Region::of).collect();
        let ((base, selection), pages) =
            (Selection::of(&regions)?, Vec::from_iter(regions.into_iter().map(View::<u8>::new)));
        self.gather_bytes(ReadPages::new(base, &pages), &selection, to)
    }

    /// The reverse of [`gather`](Self::gather).
    #[track_caller]
    pub fn scatter<T: Pod>(&self, from: &impl Readable<T>, pages: &mut [impl Writable<T>]) -> Result<()> {
        let regions: Vec<_> = pages.iter().map(Region::of).collect();
        let (base, selection) = Selection::of(&regions)?;
        let mut pages: Vec<_> = regions.into_iter().map(ViewMut::<u8>::new).collect();
        self.scatter_bytes(from, &selection, Pages::<View<'_, u8>, _>::new(base, &[], &mut pages))
    }

    /// As [`gather`](Self::gather), for the pages of `set` that have these numbers. It is a read of the whole set.
    /// A graph that has it is refused a replay while any of them is out of the set.
    #[track_caller]
    pub fn gather_from_set<T: Pod>(
        &self,
        set: &PageSet<T>,
        numbers: &[usize],
        to: &mut impl Writable<T>,
    ) -> Result<()> {
        self.gather_bytes(SetBytes(&set.table), &Selection::in_set(set, numbers)?, to)?;
        set.table.require(self, numbers)
    }

    /// The reverse of [`gather_from_set`](Self::gather_from_set).
    #[track_caller]
    pub fn scatter_to_set<T: Pod>(
        &self,
        from: &impl Readable<T>,
        set: &mut PageSet<T>,
        numbers: &[usize],
    ) -> Result<()> {
        check_distinct(numbers)?;
        self.scatter_bytes(from, &Selection::in_set(set, numbers)?, SetBytes(&set.table))?;
        set.table.require(self, numbers)
    }

    #[track_caller]
    fn gather_bytes<T>(
        &self,
        cache: impl Argument<InPages<u8>>,
        pages: &Selection,
        to: &mut impl Writable<T>,
    ) -> Result<()> {
        let to = Region::of(to);
        let (config, numbers) = pages.prepare::<T>(self, to)?;
        self.launch(&Builtins::of(self.device()).gather, config, (cache, &numbers, &mut ViewMut::<u8>::new(to)))
    }

    #[track_caller]
    fn scatter_bytes<T>(
        &self,
        from: &impl Readable<T>,
        pages: &Selection,
        cache: impl Argument<OutPages<u8>>,
    ) -> Result<()> {
        let from = Region::of(from);
        let (config, numbers) = pages.prepare::<T>(self, from)?;
        self.launch(&Builtins::of(self.device()).scatter, config, (&View::<u8>::new(from), &numbers, cache))
    }
}
