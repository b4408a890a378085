//! Tensors that go to other processes, and come from them.
//!
//! A tensor is shared by its pages. PyTorch passes only a string, so the string names a socket of the sender's that gives
//! out their descriptors. PyTorch itself counts the receivers of a block, and does not free it until they have all finished.

use std::collections::btree_map::Entry;
use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};

use tidegate::__private::{Extent, ImportedPages, PageServer, PagesHandle, QueuedWork, open_peer_memory};
use tidegate::{Device, DeviceAddress};

use super::allocator::Allocator;
use crate::blocks::{Block, LIVE};
use crate::devices;
use crate::failure::{Failure, Result};

static HAS_SENT: AtomicBool = AtomicBool::new(false);

/// Whether PyTorch may be keeping blocks for other processes.
pub fn has_sent() -> bool {
    HAS_SENT.load(SeqCst)
}

/// The handle for the block at `start`, and how far into its pages the block begins. A block from a pool's custom allocator
/// has no handle, and is that far into what the allocator gave.
pub fn share(start: DeviceAddress) -> Result<(Option<PagesHandle>, usize)> {
    let unknown = || Failure::unknown_pointer(start, "the start of");
    devices::refuse_child().map_err(|_| unknown())?;
    let memory = LIVE.with_covering(start.get(), Block::is_tensor, |block| block.extent()).ok_or_else(unknown)?;
    let asleep = || Failure::invalid("the tensor's memory group is asleep; wake it first");
    let (allocator, segment, label) = Allocator::find_segment(start).ok_or_else(asleep)?;
    LIVE.with_covering(start.get(), Block::is_tensor, Block::note_sent);
    HAS_SENT.store(true, SeqCst);
    if label.custom.is_some() {
        return Ok((None, Extent::between(segment.start, start).bytes));
    }
    let handle = allocator.page_server.get_or_try_init(|| PageServer::start(allocator.device))?.handle(memory);
    Ok((Some(handle), Extent::between(handle.pages.start, start).bytes))
}

/// Another process's pages, for as long as a storage here has them.
pub struct Import {
    pages: Arc<ImportedPages>,
    device: c_int,
    handle: Vec<u8>,
}

impl Import {
    pub fn open(device: c_int, handle: &[u8]) -> Result<Self> {
        let (allocator, handle) = (Allocator::of(device)?, handle.to_vec());
        if let Some(pages) = allocator.state().imports.get(&handle).and_then(Weak::upgrade) {
            return Ok(Self { pages, device, handle });
        }
        let pages = Arc::new(ImportedPages::open(allocator.device, PagesHandle::decode(&handle)?)?);
        allocator.state().imports.insert(handle.clone(), Arc::downgrade(&pages));
        let peers = allocator.state().peers.clone();
        peers.into_iter().try_for_each(|peer| open_to(peer, allocator, &pages))?;
        Ok(Self { pages, device, handle })
    }

    pub fn start(&self) -> DeviceAddress {
        self.pages.extent().start
    }

    /// Waits for the whole device, as PyTorch does: any stream may be using the pages, and the sender is about to be told
    /// that it can use them again.
    pub fn close(self) {
        let Self { pages, device, handle } = self;
        let Some(allocator) = Allocator::if_open(device) else { return };
        if QueuedWork::of(&allocator.whole_device).wait().is_err() {
            pages.withhold(&allocator.whole_device);
        }
        drop(pages);
        if let Entry::Occupied(entry) = allocator.state().imports.entry(handle)
            && entry.get().strong_count() == 0
        {
            entry.remove();
        }
    }
}

/// Lets the kernels of device `reader` reach all that device `owner` has or receives.
pub fn enable_peer(reader: c_int, owner: c_int) -> Result<()> {
    let (allocator, peer) = (Allocator::of(owner)?, Allocator::of(reader)?.device);
    allocator.open_to(peer)?;
    let imports: Vec<_> = allocator.state().imports.values().filter_map(Weak::upgrade).collect();
    imports.iter().try_for_each(|pages| open_to(peer, allocator, pages))
}

fn open_to(peer: &Device, owner: &Allocator, pages: &ImportedPages) -> Result<()> {
    // SAFETY: they are mapped while they are borrowed.
    Ok(unsafe { open_peer_memory(peer, owner.device, pages.extent()) }?)
}
