//! For each granule of a heap that has large pages: the page that it is in, and a piece that begins in it.

use super::piece::PieceId;
use crate::driver::{Extent, GRANULE};
use crate::id::DeviceAddress;

/// It knows only the ranges that it has been given. Elsewhere, every page is taken to be one granule.
#[derive(Default)]
pub struct Granules(Vec<Range>);

struct Range {
    extent: Extent,
    /// A range's lowest piece keeps its identity.
    first: PieceId,
    /// As far up as any has been used.
    granules: Vec<Granule>,
}

#[derive(Clone, Copy, Default)]
struct Granule {
    /// How many granules its page has, or zero if it is vacant, and how many of them lie below it.
    length: u32,
    below: u32,
    /// Some piece that begins in it. There may be one although this is none.
    piece: Option<PieceId>,
}

/// Which granule from `start` on has `address`. It is vast if that is below `start`.
#[inline(always)]
fn index_from(start: DeviceAddress, address: DeviceAddress) -> usize {
    address.get().wrapping_sub(start.get()) as usize / GRANULE
}

impl Granules {
    pub fn add_range(&mut self, extent: Extent, first: PieceId) {
        self.0.push(Range { extent, first, granules: Vec::new() });
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn fill(&mut self, page: Extent) {
        let length = u32::try_from(page.bytes / GRANULE).expect("no page has 8 PiB");
        self.of(page).iter_mut().zip(0..).for_each(|(it, below)| (it.length, it.below) = (length, below));
    }

    pub fn vacate(&mut self, pages: Extent) {
        self.of(pages).iter_mut().for_each(|it| (it.length, it.below) = (0, 0));
    }

    /// The page that has `address`.
    #[inline(always)]
    pub fn page_at(&self, address: DeviceAddress) -> Option<Extent> {
        let (range, index) = self.find(address)?;
        let &Granule { length, below, .. } = range.granules.get(index).filter(|it| it.length > 0)?;
        let start = range.extent.start.byte_add((index - below as usize) * GRANULE);
        Some(Extent { start, bytes: length as usize * GRANULE })
    }

    /// The large page that would be shared by a piece that ends at `address` and one that begins there.
    #[inline(always)]
    pub fn page_across(&self, address: DeviceAddress) -> Option<Extent> {
        self.page_at(address).filter(|page| page.bytes > GRANULE && page.start < address)
    }

    /// The lowest place in `within` for a piece of `bytes` that would share no large page.
    #[inline]
    pub fn fit(&self, within: Extent, bytes: usize) -> Option<DeviceAddress> {
        let mut start = within.start;
        while start <= within.end() && bytes <= within.end().bytes_from(start) {
            let end = start.byte_add(bytes);
            let to_clear = |edge: DeviceAddress| Some(self.page_across(edge)?.end().bytes_from(edge));
            let Some(shift) = to_clear(start).or_else(|| to_clear(end)) else { return Some(start) };
            start = start.byte_add(shift);
        }
        None
    }

    #[inline(always)]
    pub fn note_start(&mut self, start: DeviceAddress, piece: PieceId) {
        if let Some(granule) = self.at(start) {
            granule.piece = Some(piece);
        }
    }

    #[inline(always)]
    pub fn forget_start(&mut self, start: DeviceAddress, piece: PieceId) {
        if let Some(granule) = self.at(start) {
            granule.piece = granule.piece.filter(|&known| known != piece);
        }
    }

    /// A piece that is near `address` in its range, unless that has no page.
    #[inline]
    pub fn piece_near(&self, address: DeviceAddress) -> Option<PieceId> {
        let (range, mut index) = self.find(address)?;
        range.granules.get(index).filter(|it| it.length > 0)?;
        loop {
            index -= range.granules[index].below as usize;
            match range.granules[index].piece {
                None if index > 0 => index -= 1,
                piece => return piece.or(Some(range.first)),
            }
        }
    }

    #[inline(always)]
    fn find(&self, address: DeviceAddress) -> Option<(&Range, usize)> {
        let mut indexes = self.0.iter().map(|range| (range, index_from(range.extent.start, address)));
        indexes.find(|&(range, index)| index < range.granules.len())
    }

    /// None if it is beyond every page that there has been.
    #[inline(always)]
    fn at(&mut self, address: DeviceAddress) -> Option<&mut Granule> {
        self.0.iter_mut().find_map(|range| range.granules.get_mut(index_from(range.extent.start, address)))
    }

    /// Those that `extent` touches.
    fn of(&mut self, extent: Extent) -> &mut [Granule] {
        let found = self.0.iter_mut().find(|range| range.extent.addresses().contains(&extent.start));
        let Some(Range { extent: range, granules, .. }) = found else { return &mut [] };
        let first = index_from(range.start, extent.start);
        let end = first + extent.bytes.div_ceil(GRANULE);
        if granules.len() < end {
            granules.resize(end, Granule::default());
        }
        &mut granules[first..end]
    }
}
