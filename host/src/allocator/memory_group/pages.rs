//! The pages behind a group's pieces. A page is listed for as long as a piece touches it, whether it is mapped or not.

use std::collections::BTreeMap;
use std::ops::RangeBounds;
use std::sync::Arc;

use super::addresses::Addresses;
use crate::allocator::ledger::{Held, Ledger};
use crate::allocator::observer::SizeClass;
use crate::allocator::out_of_memory::MemorySpace;
use crate::driver::{Extent, GRANULE, SharedDriver};
use crate::error::Result;
use crate::id::DeviceAddress;
use crate::timeline::Context;

pub struct Pages {
    context: Arc<Context>,
    ledger: Arc<Ledger>,
    pub(super) addresses: Addresses,
    /// By first address.
    all: BTreeMap<DeviceAddress, Page>,
    /// The last that was given out.
    cut: Cut,
    /// Pieces that nothing uses any more. Each keeps its addresses until its pages have gone.
    retired: Vec<Extent>,
    /// The other devices that every page is opened to.
    peers: Vec<SharedDriver>,
}

/// Tells one shortening of a growable piece from another.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Cut(u64);

struct Page {
    extent: Extent,
    class: SizeClass,
    /// How many pieces touch it.
    pieces: usize,
    /// Set while it is mapped.
    held: Option<Held>,
    /// Set if it is beyond the end of its growable piece, and only waits for its work.
    cut: Option<Cut>,
}

impl Page {
    fn unmapped(extent: Extent, class: SizeClass) -> Self {
        Self { extent, class, pieces: 0, held: None, cut: None }
    }

    fn set_cut(&mut self, cut: Option<Cut>) {
        self.cut = cut;
        self.held.iter_mut().for_each(|held| held.set_leaving(cut.is_some()));
    }
}

impl Pages {
    pub fn new(context: &Arc<Context>, ledger: &Arc<Ledger>) -> Self {
        let (addresses, all, cut, retired, peers) = Default::default();
        Self { context: context.clone(), ledger: ledger.clone(), addresses, all, cut, retired, peers }
    }

    /// Places a piece of `bytes` and maps its pages, unless the limit or the device has no room.
    pub fn add_piece(&mut self, space: &impl MemorySpace, bytes: usize) -> Result<Option<Extent>> {
        self.release_retired()?;
        let (piece, class) = (self.addresses.take(&**self.context.driver(), bytes)?, SizeClass::of(bytes));
        for extent in pages_of(piece) {
            self.all.entry(extent.start).or_insert(Page::unmapped(extent, class)).pieces += 1;
        }
        let mapped = pages_of(piece).try_fold(true, |so_far, page| Ok(so_far && self.map(space, page)?));
        if !matches!(mapped, Ok(true)) {
            // SAFETY: nothing has been told of the piece.
            unsafe { self.retire([piece]) }?;
        }
        mapped.map(|is_mapped| is_mapped.then_some(piece))
    }

    /// Gives back these pieces' addresses, and the pages that no other piece touches. Returns the bytes that were unmapped.
    /// Whatever a failure leaves goes with the next call.
    ///
    /// # Safety
    /// No buffer or unfinished work may use the pieces.
    pub unsafe fn retire(&mut self, pieces: impl IntoIterator<Item = Extent>) -> Result<usize> {
        self.retired.extend(pieces);
        self.release_retired()
    }

    fn release_retired(&mut self) -> Result<usize> {
        let mut unmapped = 0;
        while let Some(&piece) = self.retired.last() {
            for page in pages_of(piece) {
                if self.all[&page.start].pieces == 1 {
                    // SAFETY: only this piece touches the page, and whoever retired it vouched that it is idle.
                    unmapped += unsafe { self.unmap(page) }?;
                }
            }
            for page in pages_of(piece) {
                self.page(page).pieces -= 1;
                if self.page(page).pieces == 0 {
                    self.all.remove(&page.start);
                }
            }
            self.addresses.give_back(piece);
            self.retired.pop();
        }
        Ok(unmapped)
    }

    /// The bytes of a growable piece's `granules` that are not mapped.
    pub fn missing(&self, granules: Extent) -> usize {
        let mapped = self.all.range(granules.addresses()).filter_map(|(_, page)| page.held.as_ref());
        granules.bytes - mapped.map(Held::bytes).sum::<usize>()
    }

    /// Gives a growable piece a page for each of `granules`: one that it has cut off, or else a new one. Returns false if the
    /// limit or the device has no room for them all.
    pub fn add_granules(&mut self, space: &impl MemorySpace, granules: Extent) -> Result<bool> {
        let cut = self.next_cut();
        let mut each = (0..granules.bytes).step_by(GRANULE).map(|offset| granules.start.byte_add(offset));
        let mapped = each.try_fold(true, |so_far, start| {
            let extent = Extent { start, bytes: GRANULE };
            let new = || Page { cut: Some(cut), ..Page::unmapped(extent, SizeClass::Large) };
            Ok(so_far && (self.all.entry(start).or_insert_with(new).held.is_some() || self.map(space, extent)?))
        });
        if matches!(mapped, Ok(true)) {
            self.all.range_mut(granules.addresses()).for_each(|(_, page)| page.set_cut(None));
        } else {
            // SAFETY: nothing has been told of the new pages.
            unsafe { self.release_cut(granules.addresses(), |it| it == cut) }?;
        }
        mapped
    }

    /// Notes that a growable piece no longer has `granules`.
    pub fn cut(&mut self, granules: Extent) -> Cut {
        let cut = self.next_cut();
        self.all.range_mut(granules.addresses()).for_each(|(_, page)| page.set_cut(Some(cut)));
        cut
    }

    fn next_cut(&mut self) -> Cut {
        self.cut.0 += 1;
        self.cut
    }

    /// Gives back the pages at `addresses` that are still cut off, if their cut is `chosen`.
    ///
    /// # Safety
    /// No unfinished work may use them.
    pub unsafe fn release_cut(
        &mut self,
        addresses: impl RangeBounds<DeviceAddress>,
        chosen: impl Fn(Cut) -> bool,
    ) -> Result<()> {
        let pages = self.all.range(addresses).filter(|(_, page)| page.cut.is_some_and(&chosen));
        let mut left: Vec<_> = pages.map(|(_, page)| page.extent).collect();
        while let Some(&page) = left.last() {
            // SAFETY: the contract is the same.
            if let Err(error) = unsafe { self.unmap(page) } {
                // They may never go, so no request must wait for them.
                left.iter().for_each(|&page| self.page(page).held.iter_mut().for_each(|held| held.set_leaving(false)));
                return Err(error);
            }
            self.all.remove(&page.start);
            left.pop();
        }
        Ok(())
    }

    /// Every page, lowest first.
    pub fn list(&self) -> Vec<Extent> {
        self.all.values().map(|page| page.extent).collect()
    }

    /// Maps a listed page, unless it is mapped already. Returns false if the limit or the device has no room.
    pub fn map(&mut self, space: &impl MemorySpace, page: Extent) -> Result<bool> {
        if self.page(page).held.is_some() {
            return Ok(true);
        }
        // SAFETY: a listed page lies in a range of ours, and this one is not mapped.
        let mapped = space.hold(page.bytes, || unsafe { self.context.driver().map(page) })?;
        let Some(((), held)) = mapped else { return Ok(false) };
        self.page(page).held = Some(held);
        self.report(page)?;
        self.peers.iter().try_for_each(|peer| self.open(peer, page).map(drop)).map(|()| true)
    }

    /// Unmaps a listed page, if it is mapped, and returns the bytes that went.
    ///
    /// # Safety
    /// No unfinished work may use it, and none may be queued before it is mapped again.
    pub unsafe fn unmap(&mut self, page: Extent) -> Result<usize> {
        if self.page(page).held.is_some() {
            self.ledger.observer.get().inspect(|observer| observer.losing(page));
            // SAFETY: it is one whole page of ours, and the caller vouches that it is idle.
            unsafe { self.context.driver().unmap(page) }.inspect_err(|_| _ = self.report(page))?;
        }
        Ok(self.page(page).held.take().map_or(0, |held| held.bytes()))
    }

    /// Lets `peer` reach every page, now and whenever one is mapped, since its graphs outlast a sleep. False if it cannot.
    pub fn open_to(&mut self, peer: &SharedDriver) -> Result<bool> {
        if !self.peers.iter().any(|known| known.info().id == peer.info().id) {
            for page in self.all.values().filter(|page| page.held.is_some()) {
                if !self.open(peer, page.extent)? {
                    return Ok(false);
                }
            }
            self.peers.push(peer.clone());
        }
        Ok(true)
    }

    /// Gives back the addresses, once every piece has been retired.
    pub fn release_addresses(&mut self) -> Result<()> {
        assert!(self.all.is_empty(), "a group's addresses outlast its pieces");
        // SAFETY: only a listed page is ever mapped.
        unsafe { self.addresses.release(&**self.context.driver()) }
    }

    /// `page` must be mapped.
    fn open(&self, peer: &SharedDriver, page: Extent) -> Result<bool> {
        // SAFETY: the page stays mapped while `self` is borrowed.
        unsafe { peer.open_peer_memory(self.context.info().id, page) }
    }

    fn report(&self, page: Extent) -> Result<()> {
        self.ledger.observer.get().map_or(Ok(()), |observer| observer.gained(page, self.all[&page.start].class))
    }

    fn page(&mut self, page: Extent) -> &mut Page {
        self.all.get_mut(&page.start).expect("a piece's pages are listed")
    }
}

/// The granules that lie wholly inside `piece`, as one page, and then each other granule that it touches.
fn pages_of(piece: Extent) -> impl Iterator<Item = Extent> {
    let touched = piece.granules_touched();
    let first = piece.granules_within().unwrap_or(Extent { bytes: GRANULE, ..touched });
    [first].into_iter().chain(touched.outside(first).into_iter().flatten())
}
