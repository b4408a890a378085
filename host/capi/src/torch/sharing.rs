//! Tensors that go to other processes, and come from them.
//!
//! A tensor is shared by its pages. PyTorch passes only a string, so the string names a socket of the sender's that gives
//! out their descriptors. PyTorch itself counts the receivers of a block, and does not free it until they have all finished.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Weak};

use tidegate::__private::{Extent, ImportedPages, PageServer, PagesHandle, QueuedWork, open_peer_memory};
use tidegate::{Device, DeviceAddress};

use super::allocator::Allocator;
use crate::blocks::{Block, LIVE};
use crate::failure::{Failure, Result, lock};

/// Each device's, from the first time that it sends.
static SERVERS: Mutex<BTreeMap<c_int, PageServer>> = Mutex::new(BTreeMap::new());

/// A device, and an encoded handle.
type ImportKey = (c_int, Vec<u8>);

/// While a mapping is in use, so is a block of the sender's that touches each of its pages, and
/// so the same handle still names the same pages.
static IMPORTS: Mutex<BTreeMap<ImportKey, Weak<ImportedPages>>> = Mutex::new(BTreeMap::new());

static HAS_SENT: AtomicBool = AtomicBool::new(false);

/// Whether PyTorch may be keeping blocks for other processes.
pub fn has_sent() -> bool {
    HAS_SENT.load(SeqCst)
}

/// The handle for the block at `start`, and how far into its pages the block begins. A block from a pool's custom allocator
/// has no handle, and is that far into what the allocator gave.
pub fn share(start: DeviceAddress) -> Result<(Option<PagesHandle>, usize)> {
    let found = Allocator::opened().find_map(|allocator| {
        let state = allocator.state();
        let segment = state.segments.around(start)?;
        Some((
            allocator,
            state.device,
            LIVE.with_covering(start.get(), Block::is_tensor, |block| block.extent())?,
            segment,
        ))
    });
    let (allocator, device, memory, (segment, label)) =
        found.ok_or_else(|| Failure::unknown_pointer(start, "the start of"))?;
    HAS_SENT.store(true, SeqCst);
    if label.custom.is_some() {
        return Ok((None, Extent::between(segment.start, start).bytes));
    }
    let mut servers = lock(&SERVERS);
    let server = match servers.entry(device) {
        Entry::Occupied(entry) => entry.into_mut(),
        Entry::Vacant(entry) => entry.insert(PageServer::start(allocator.device)?),
    };
    let handle = server.handle(memory);
    Ok((Some(handle), Extent::between(handle.pages.start, start).bytes))
}

/// Another process's pages, for as long as a storage here has them.
pub struct Import {
    pages: Arc<ImportedPages>,
    key: ImportKey,
}

impl Import {
    pub fn open(device: c_int, handle: &[u8]) -> Result<Self> {
        let (allocator, key) = (Allocator::of(device)?, (device, handle.to_vec()));
        if let Some(pages) = lock(&IMPORTS).get(&key).and_then(Weak::upgrade) {
            return Ok(Self { pages, key });
        }
        let pages = Arc::new(ImportedPages::open(allocator.device, PagesHandle::decode(handle)?)?);
        lock(&IMPORTS).insert(key.clone(), Arc::downgrade(&pages));
        let peers = allocator.state().peers.clone();
        peers.into_iter().try_for_each(|peer| open_to(peer, allocator, &pages))?;
        Ok(Self { pages, key })
    }

    pub fn start(&self) -> DeviceAddress {
        self.pages.extent().start
    }

    /// Waits for the whole device, as PyTorch does: any stream may be using the pages, and the sender is about to be told
    /// that it can use them again.
    pub fn close(self) {
        let Self { pages, key } = self;
        let Some(allocator) = Allocator::if_open(key.0) else { return };
        if QueuedWork::of(&allocator.whole_device).wait().is_err() {
            pages.withhold(&allocator.whole_device);
        }
        drop(pages);
        if let Entry::Occupied(entry) = lock(&IMPORTS).entry(key)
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
    let imports: Vec<_> = lock(&IMPORTS)
        .iter()
        .filter(|((device, _), _)| *device == owner)
        .filter_map(|(_, pages)| pages.upgrade())
        .collect();
    imports.iter().try_for_each(|pages| open_to(peer, allocator, pages))
}

fn open_to(peer: &Device, owner: &Allocator, pages: &ImportedPages) -> Result<()> {
    // SAFETY: they are mapped while they are borrowed.
    Ok(unsafe { open_peer_memory(peer, owner.device, pages.extent()) }?)
}
