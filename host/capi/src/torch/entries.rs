//! What the adapter calls. Each is declared and described in `adapter.h`.
//!
//! Only the Python package calls them, and it gives valid references, so those are parameters here.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::slice;
use std::sync::Arc;

use tidegate::__private::{ImportedPages, Insides, PagesHandle};
use tidegate::DeviceAddress;

use super::allocator::{Allocator, Receipt};
use super::checkpoint::Checkpoint;
use super::history::{self, Note, Tracker};
use super::pool::{Pool, Supplier};
use super::routes::Filter;
use super::settings::{self, FIRST_FRACTION, Settings};
use super::sharing;
use super::snapshot::Sink;
use super::stats::Stats;
use super::types::{Object, PoolId, StreamName};
use crate::devices;
use crate::failure::{Failure, Result, Status, status_of};

/// Changes whenever an entry or a type that crosses does.
const VERSION: u32 = 2;

/// Runs an entry's body, and stores what it gives.
#[inline]
fn answer<T>(place: Out<'_, T>, body: impl FnOnce() -> Result<T>) -> Status {
    status_of(|| body().map(|value| _ = place.write(value)))
}

type Out<'a, T> = &'a mut MaybeUninit<T>;

/// A function of the adapter's that is given values one by one, with its own first argument.
#[repr(C)]
struct Each<T> {
    target: *mut c_void,
    take: extern "C" fn(*mut c_void, T),
}

impl<T> Each<T> {
    fn give(&self, values: impl IntoIterator<Item = T>) {
        values.into_iter().for_each(|value| (self.take)(self.target, value));
    }
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_version() -> u32 {
    VERSION
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_allocate(
    bytes: usize,
    stream: StreamName,
    note: Object,
    reclaim: extern "C" fn(),
    receipt: Out<'_, Receipt>,
) -> Status {
    Note::during(note, || answer(receipt, || Allocator::of(stream.device)?.allocate(bytes, stream, || reclaim())))
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_free(block: DeviceAddress, note: Object, receipt: Out<'_, Receipt>) -> Status {
    let free = || match Allocator::free(block) {
        Some(receipt) => Ok(receipt),
        None if devices::are_inherited() => Err(tidegate::Error::Forked.into()),
        None => Err(Failure::unknown_pointer(block, "the start of")),
    };
    Note::during(note, || answer(receipt, free))
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_record_stream(block: DeviceAddress, stream: StreamName) -> Status {
    status_of(|| Allocator::of(stream.device)?.record_stream(block, stream))
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_empty_cache(pool: PoolId, note: Object) -> Status {
    Note::during(note, || status_of(|| Allocator::opened().try_for_each(|allocator| allocator.empty_cache(pool))))
}

#[repr(C)]
struct Room {
    largest_block: usize,
    free: usize,
    budget: usize,
    total: usize,
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_room(device: c_int, room: Out<'_, Room>) -> Status {
    answer(room, || {
        let device = Allocator::of(device)?.device;
        let (total, limit) = (device.info().total_bytes, device.memory_stats().limit_bytes);
        let budget = limit.map_or(total, |limit| limit.min(total));
        Ok(Room { largest_block: Insides(device).room()?, free: device.free_memory()?, budget, total })
    })
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_set_fraction(device: c_int, fraction: f64) -> Status {
    // Opening it later would set the first fraction again.
    status_of(|| Allocator::of(device).and_then(|_| devices::limit_to_fraction(device, fraction)))
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_set_first_fraction(fraction: f64) {
    _ = FIRST_FRACTION.set(fraction);
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_configure(settings: &Settings) {
    settings::set(*settings);
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_segment_of(
    address: DeviceAddress,
    start: Out<'_, DeviceAddress>,
    bytes: Out<'_, usize>,
) -> Status {
    answer(start, || {
        let found = Allocator::opened().find_map(|allocator| allocator.books().segments.around(address));
        let (segment, _) = found.ok_or_else(|| Failure::unknown_pointer(address, "inside"))?;
        bytes.write(segment.bytes);
        Ok(segment.start)
    })
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_stats(device: c_int, stats: Out<'_, Stats>) -> Status {
    let allocator = Allocator::if_open(device);
    answer(stats, || Ok(allocator.inspect(|it| it.complete_all()).map(|it| it.books().stats).unwrap_or_default()))
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_reset_peaks(device: c_int) {
    Allocator::if_open(device).inspect(|allocator| allocator.books().stats.reset_peaks());
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_reset_sums(device: c_int) {
    Allocator::if_open(device).inspect(|allocator| allocator.books().stats.reset_sums());
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_hold_pool(device: c_int, pool: PoolId, supplier: Supplier) -> Status {
    status_of(|| {
        let mut books = Allocator::of(device)?.books();
        books.pools.entry(pool).or_insert_with(|| Pool::supplied_by(supplier.if_any())).users += 1;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_release_pool(device: c_int, pool: PoolId) -> Status {
    with_pool(device, pool, |pool| pool.users = pool.users.saturating_sub(1))
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_pool_users(device: c_int, pool: PoolId, users: Out<'_, usize>) -> Status {
    with_pool(device, pool, |pool| _ = users.write(pool.users))
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_set_pool_lends(device: c_int, pool: PoolId, lends: bool) -> Status {
    with_pool(device, pool, |pool| pool.lends = lends)
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_set_pool_never_splits(device: c_int, pool: PoolId) -> Status {
    with_pool(device, pool, |pool| pool.never_splits = true)
}

fn with_pool(device: c_int, pool: PoolId, work: impl FnOnce(&mut Pool)) -> Status {
    status_of(|| Allocator::of(device)?.books().pool(pool).map(work))
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_begin_route(
    device: c_int,
    pool: PoolId,
    filter: Filter,
    captured: Option<&StreamName>,
) -> Status {
    status_of(|| Allocator::of(device)?.begin_route(pool, filter, captured.copied()))
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_end_route(device: c_int, pool: PoolId) -> Status {
    status_of(|| Allocator::of(device)?.books().routes.end(pool))
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_checkpoint(device: c_int, pool: PoolId, checkpoint: Out<'_, Box<Checkpoint>>) -> Status {
    answer(checkpoint, || Allocator::of(device)?.books().checkpoint(pool).map(Box::new))
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_checkpoint_blocks(checkpoint: &Checkpoint, blocks: Each<DeviceAddress>) {
    blocks.give(checkpoint.starts());
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_restore(
    device: c_int,
    checkpoint: &Checkpoint,
    note: Object,
    before: Out<'_, Box<Checkpoint>>,
) -> Status {
    Note::during(note, || answer(before, || Allocator::of(device)?.books().restore(checkpoint).map(Box::new)))
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_drop_checkpoint(_checkpoint: Box<Checkpoint>) {}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_set_history(settings: history::Settings, clear: bool) {
    history::configure(settings, clear);
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_set_tracker(tracker: Tracker) {
    history::set_tracker(tracker);
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_annotate(annotation: Object) {
    history::annotate(annotation);
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_snapshot(pool: PoolId, with_history: bool, sink: &Sink) -> Status {
    status_of(|| {
        for allocator in Allocator::opened() {
            allocator.complete_all();
            let snapshot = allocator.books().snapshot(pool, with_history);
            sink.take(&snapshot);
        }
        if with_history {
            sink.take_annotations();
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_share(block: DeviceAddress, handle: Each<u8>, offset: Out<'_, usize>) -> Status {
    answer(offset, || {
        let (ticket, offset) = sharing::share(block)?;
        handle.give(ticket.into_iter().flat_map(PagesHandle::encode));
        Ok(offset)
    })
}

/// Another process's pages, for as long as a storage here has them.
struct Import {
    pages: Arc<ImportedPages>,
    handle: Vec<u8>,
    device: c_int,
}

/// # Safety
/// `handle` must have `length` bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn tidegate_torch_import(
    device: c_int,
    handle: *const u8,
    length: usize,
    start: Out<'_, DeviceAddress>,
    import: Out<'_, Box<Import>>,
) -> Status {
    // SAFETY: the contract is the same.
    let handle = unsafe { slice::from_raw_parts(handle, length) };
    answer(import, || {
        let pages = sharing::import(device, handle)?;
        start.write(pages.extent().start);
        Ok(Box::new(Import { pages, handle: handle.to_vec(), device }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_drop_import(import: Box<Import>) {
    sharing::release(import.pages, &import.handle, import.device);
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_enable_peer(reader: c_int, owner: c_int) -> Status {
    status_of(|| sharing::enable_peer(reader, owner))
}
