//! The pages that a gather or a scatter copies, and the shape of its launch.

use bytemuck::Pod;
use tidegate_kernels::pages::TILE_BYTES;

use super::table::{share_out, whole_card};
use crate::buffer::{Buffer, Region};
use crate::driver::LaunchConfig;
use crate::error::{Error, Result};
use crate::id::DeviceAddress;
use crate::kernel::PageSet;
use crate::stream::Stream;

/// Enough to fill the link to the host, and few enough to leave the card to other work.
const THREADS_FOR_THE_LINK: u32 = 32 << 10;

/// Some pages of a cache, in the order that they are copied.
pub struct Selection {
    numbers: Vec<u64>,
    page_bytes: usize,
}

impl Selection {
    /// With the address that they are numbered from.
    pub fn of(pages: &[Region<'_>]) -> Result<(DeviceAddress, Self)> {
        let base = pages.iter().map(|page| page.extent.start).min().unwrap_or(DeviceAddress::NULL);
        let page_bytes = pages.first().map_or(0, |page| page.extent.bytes);
        let numbers = pages.iter().map(|page| page.page_number(base, page_bytes).map(|number| number as u64));
        Ok((base, Self { numbers: numbers.collect::<Result<_>>()?, page_bytes }))
    }

    pub fn in_set<T: Pod>(set: &PageSet<T>, numbers: &[usize]) -> Result<Self> {
        set.check_members(numbers)?;
        Ok(Self { numbers: numbers.iter().map(|&number| number as u64).collect(), page_bytes: set.table.page_bytes })
    }

    /// The launch for a copy to or from `run`, and the numbers on the device.
    #[track_caller]
    pub fn prepare<T>(&self, stream: &Stream, run: Region<'_>) -> Result<(LaunchConfig, Buffer<u64>)> {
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
        let now = stream.at_once()?;
        now.finish((config, now.upload(&self.numbers)?))
    }
}
