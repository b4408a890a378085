//! The pages behind a group's pieces. A page is listed for as long as a piece touches it, whether it is mapped or not.

use std::collections::BTreeMap;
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
    addresses: Addresses,
    /// By first address.
    all: BTreeMap<DeviceAddress, Page>,
    /// The bytes of those that are mapped.
    held: Held,
    /// Pieces that nothing uses any more. Each keeps its addresses until its pages have gone.
    retired: Vec<Extent>,
    /// The other devices that every page is opened to.
    peers: Vec<SharedDriver>,
}

#[derive(Clone, Copy)]
struct Page {
    extent: Extent,
    class: SizeClass,
    /// How many pieces touch it.
    pieces: usize,
    is_mapped: bool,
}

impl Pages {
    pub fn new(context: &Arc<Context>, ledger: &Arc<Ledger>) -> Self {
        let ((addresses, all, retired, peers), held) = (Default::default(), Held::nothing(ledger));
        Self { context: context.clone(), ledger: ledger.clone(), addresses, all, held, retired, peers }
    }

    /// Places a piece of `bytes` and maps its pages, unless the limit or the device has no room.
    pub fn add_piece(&mut self, space: &impl MemorySpace, bytes: usize) -> Result<Option<Extent>> {
        self.release_retired()?;
        let (piece, class) = (self.addresses.take(&**self.context.driver(), bytes)?, SizeClass::of(bytes));
        for extent in pages_of(piece) {
            self.all.entry(extent.start).or_insert(Page { extent, class, pieces: 0, is_mapped: false }).pieces += 1;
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
        let before = self.held.bytes();
        self.retired.extend(pieces);
        self.release_retired().map(|()| before - self.held.bytes())
    }

    fn release_retired(&mut self) -> Result<()> {
        while let Some(&piece) = self.retired.last() {
            for page in pages_of(piece) {
                if self.all[&page.start].pieces == 1 {
                    // SAFETY: only this piece touches the page, and whoever retired it vouched that it is idle.
                    unsafe { self.unmap(page) }?;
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
        Ok(())
    }

    /// Every page, lowest first.
    pub fn list(&self) -> Vec<Extent> {
        self.all.values().map(|page| page.extent).collect()
    }

    /// Maps a listed page, unless it is mapped already. Returns false if the limit or the device has no room.
    pub fn map(&mut self, space: &impl MemorySpace, page: Extent) -> Result<bool> {
        if self.page(page).is_mapped {
            return Ok(true);
        }
        // SAFETY: a listed page lies in a range of ours, and this one is not mapped.
        let mapped = space.hold(page.bytes, || unsafe { self.context.driver().map(page) })?;
        let Some(((), held)) = mapped else { return Ok(false) };
        self.held.absorb(held);
        self.page(page).is_mapped = true;
        self.report(page)?;
        self.peers.iter().try_for_each(|peer| self.open(peer, page).map(drop)).map(|()| true)
    }

    /// Unmaps a listed page, if it is mapped.
    ///
    /// # Safety
    /// No unfinished work may use it, and none may be queued before it is mapped again.
    pub unsafe fn unmap(&mut self, page: Extent) -> Result<()> {
        if self.page(page).is_mapped {
            self.ledger.observer.get().inspect(|observer| observer.losing(page));
            // SAFETY: it is one whole page of ours, and the caller vouches that it is idle.
            unsafe { self.context.driver().unmap(page) }.inspect_err(|_| _ = self.report(page))?;
            self.page(page).is_mapped = false;
            drop(self.held.split_off(page.bytes));
        }
        Ok(())
    }

    /// Lets `peer` reach every page, now and whenever one is mapped, since its graphs outlast a sleep. False if it cannot.
    pub fn open_to(&mut self, peer: &SharedDriver) -> Result<bool> {
        if !self.peers.iter().any(|known| known.info().id == peer.info().id) {
            for page in self.all.values().filter(|page| page.is_mapped) {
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
