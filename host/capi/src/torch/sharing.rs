//! Tensors that go to other processes, and come from them.
//!
//! PyTorch counts the receivers of a block, and does not free it until they have all finished.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Weak};

use tidegate::__private::{Extent, ImportedPages, Insides, PageServer, PagesHandle, QueuedWork};
use tidegate::{Device, DeviceAddress};

use super::allocator::Allocator;
use super::types::lock;
use crate::failure::{Failure, Result};

/// Each device's, from the first time that it sends.
static SERVERS: Mutex<BTreeMap<c_int, PageServer>> = Mutex::new(BTreeMap::new());

/// By device and ticket. While a mapping is in use, so is a block of the sender's that touches each of its pages, and
/// so the same ticket still names the same pages.
type Imports = BTreeMap<(c_int, Vec<u8>), Weak<ImportedPages>>;
static IMPORTS: Mutex<Imports> = Mutex::new(BTreeMap::new());

static HAS_SENT: AtomicBool = AtomicBool::new(false);

/// Whether PyTorch may be keeping blocks for other processes.
pub fn has_sent() -> bool {
    HAS_SENT.load(SeqCst)
}

/// The ticket for the block at `start`, and how far into its pages the block begins. A block from a pool's own allocator
/// has no ticket, and is that far into what the allocator gave.
pub fn share(start: DeviceAddress) -> Result<(Option<PagesHandle>, usize)> {
    let found = Allocator::opened().find_map(|allocator| {
        let books = allocator.books();
        Some((allocator, books.device, books.live.get(&start)?.block.memory, books.segments.around(start)?))
    });
    let (allocator, device, memory, (segment, label)) =
        found.ok_or_else(|| Failure::unknown_pointer(start, "the start of"))?;
    HAS_SENT.store(true, SeqCst);
    if label.supplied.is_some() {
        return Ok((None, Extent::between(segment.start, start).bytes));
    }
    let mut servers = lock(&SERVERS);
    let server = match servers.entry(device) {
        Entry::Occupied(entry) => entry.into_mut(),
        Entry::Vacant(entry) => entry.insert(PageServer::start(allocator.device)?),
    };
    let ticket = server.ticket(memory);
    Ok((Some(ticket), Extent::between(ticket.pages.start, start).bytes))
}

pub fn import(device: c_int, handle: &[u8]) -> Result<Arc<ImportedPages>> {
    let (allocator, ticket, key) = (Allocator::of(device)?, PagesHandle::decode(handle)?, (device, handle.to_vec()));
    if let Some(pages) = lock(&IMPORTS).get(&key).and_then(Weak::upgrade) {
        return Ok(pages);
    }
    let pages = Arc::new(ImportedPages::open(allocator.device, ticket)?);
    lock(&IMPORTS).insert(key, Arc::downgrade(&pages));
    let peers = allocator.books().peers.clone();
    peers.into_iter().try_for_each(|peer| open(&pages, allocator, peer)).map(|()| pages)
}

/// Waits for the whole device, as PyTorch does: any stream may be using the pages, and the sender is about to be told that
/// it can use them again.
pub fn release(pages: Arc<ImportedPages>, handle: &[u8], device: c_int) {
    let Some(allocator) = Allocator::if_open(device) else { return };
    let work = QueuedWork::of(&allocator.any_stream);
    if work.wait().is_err() {
        pages.withhold(&work);
    }
    drop(pages);
    if let Entry::Occupied(entry) = lock(&IMPORTS).entry((device, handle.to_vec()))
        && entry.get().strong_count() == 0
    {
        entry.remove();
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
    imports.iter().try_for_each(|pages| open(pages, allocator, peer))
}

fn open(pages: &ImportedPages, owner: &Allocator, peer: &Device) -> Result<()> {
    // SAFETY: they are mapped while they are borrowed.
    Ok(unsafe { Insides(peer).open_peer_memory(owner.device, pages.extent()) }?)
}
