//! The functions that the adapter calls. `python/tidegate/adapter.h` is generated from them.
//!
//! Only the Python package calls them, and it gives valid pointers, so those are references here.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::num::{NonZeroU32, NonZeroUsize};
use std::slice;

use tidegate::__private::{Extent, PagesHandle, largest_allocation, reservation_of};
use tidegate::{Contents, DeviceAddress};

use super::allocator::{Allocator, budget};
use super::checkpoint::Checkpoint;
use super::history::{self, Action, HistorySettings, Tracker};
use super::pool::{CustomAllocator, Pool};
use super::restoring::{Reservation, Reserve, SavedSegment};
use super::routes::Filter;
use super::settings::{self, Settings};
use super::sharing::{self, Import};
use super::snapshot::Sink;
use super::stats::{BySize, Stats};
use super::tensors::{Origin, Usage};
use super::types::PoolId;
use super::{groups, sleep};
use crate::devices;
use crate::failure::{Failure, Result, Status, status_of};
use crate::tensor::{Context, GroupId, Object, TorchStream};

/// Raise it whenever a function or a type of the adapter's header changes.
pub const VERSION: u32 = 5;

/// A result, which is written only if the call succeeds.
type Out<'a, T> = &'a mut MaybeUninit<T>;

/// Runs a function's body, and stores what it gives.
#[inline]
fn store<T>(place: Out<'_, T>, body: impl FnOnce() -> Result<T>) -> Status {
    status_of(|| body().map(|value| _ = place.write(value)))
}

/// A list of the adapter's, and its function for adding to it.
#[repr(C)]
struct List<T> {
    target: *mut c_void,
    push: extern "C" fn(*mut c_void, T),
}

impl<T> List<T> {
    fn extend(&self, values: impl IntoIterator<Item = T>) {
        values.into_iter().for_each(|value| (self.push)(self.target, value));
    }
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_version() -> u32 {
    VERSION
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_configure(settings: &Settings) {
    settings::set(*settings);
}

// Blocks

/// `reclaim` has PyTorch free the blocks that other processes have finished with.
#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_allocate(
    bytes: NonZeroUsize,
    stream: TorchStream,
    context: Object,
    reclaim: extern "C" fn(),
    usage: Out<'_, Usage>,
) -> Status {
    Context::during(context, || store(usage, || Allocator::of(stream.device)?.allocate(bytes, stream, || reclaim())))
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_allocate_at(
    start: DeviceAddress,
    bytes: NonZeroUsize,
    stream: TorchStream,
    context: Object,
    reclaim: extern "C" fn(),
    usage: Out<'_, Usage>,
) -> Status {
    let allocate = || Allocator::of(stream.device)?.allocate_at(start, bytes, stream, || reclaim());
    Context::during(context, || store(usage, allocate))
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_free(block: DeviceAddress, context: Object, usage: Out<'_, Usage>) -> Status {
    Context::during(context, || store(usage, || Allocator::free(block)))
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_record_stream(block: DeviceAddress, stream: TorchStream) -> Status {
    status_of(|| Allocator::of(stream.device)?.record_stream(block, stream))
}

/// Returns whether it has given one.
#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_origin_of(block: DeviceAddress, origin: Out<'_, Origin>) -> bool {
    Origin::of(block).map(|found| origin.write(found)).is_some()
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_empty_cache(pool: PoolId, context: Object) -> Status {
    Context::during(context, || status_of(|| Allocator::opened().try_for_each(|allocator| allocator.empty_cache(pool))))
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_segment_of(
    address: DeviceAddress,
    start: Out<'_, DeviceAddress>,
    bytes: Out<'_, usize>,
) -> Status {
    store(start, || {
        let (_, segment, _) =
            Allocator::find_segment(address).ok_or_else(|| Failure::unknown_pointer(address, "inside"))?;
        bytes.write(segment.bytes);
        Ok(segment.start)
    })
}

/// The reserved addresses around one of a segment. A device that has no virtual memory reserves none, and gives zeros.
#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_reservation_of(
    device: c_int,
    address: DeviceAddress,
    bytes: Out<'_, usize>,
) -> DeviceAddress {
    let reservation = Allocator::if_open(device).and_then(|allocator| reservation_of(allocator.device, address));
    let reservation = reservation.unwrap_or(Extent { start: DeviceAddress::NULL, bytes: 0 });
    bytes.write(reservation.bytes);
    reservation.start
}

/// # Safety
/// `segments` must point to `count` of them.
#[unsafe(no_mangle)]
unsafe extern "C" fn tidegate_torch_restore_segments(
    pool: PoolId,
    stream: TorchStream,
    reservation: Reservation,
    segments: *const SavedSegment,
    count: usize,
    reserve: Reserve,
    context: Object,
) -> Status {
    // SAFETY: the contract is the same.
    let segments = if count == 0 { &[] } else { unsafe { slice::from_raw_parts(segments, count) } };
    let restore = || Allocator::of(stream.device)?.restore_segments(pool, stream, reservation, segments, reserve);
    Context::during(context, || status_of(restore))
}

// Limits and statistics

#[repr(C)]
struct MemoryInfo {
    largest_block: usize,
    free: usize,
    /// The limit, or `total` if that is less.
    budget: usize,
    total: usize,
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_memory_info(device: c_int, info: Out<'_, MemoryInfo>) -> Status {
    store(info, || {
        let device = Allocator::of(device)?.device;
        let (largest_block, free) = (largest_allocation(device)?, device.free_memory()?);
        Ok(MemoryInfo { largest_block, free, budget: budget(device), total: device.info().total_bytes })
    })
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_set_fraction(device: c_int, fraction: f64) -> Status {
    // Opening it later would apply the fraction of the settings over this one.
    status_of(|| Allocator::of(device).and_then(|_| devices::limit_to_fraction(device, fraction)))
}

/// Whether a request for `bytes`, which has just not fitted, was counted as rejected.
#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_was_rejected(device: c_int, bytes: usize) -> bool {
    Allocator::if_open(device).is_some_and(|allocator| allocator.rejects(bytes))
}

/// Neither this nor the resets open a device.
#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_stats(device: c_int, stats: Out<'_, Stats>) -> Status {
    let allocator = Allocator::if_open(device);
    store(stats, || Ok(allocator.inspect(|it| it.complete_all()).map(|it| it.state().stats).unwrap_or_default()))
}

#[repr(C)]
struct PoolStats {
    pool: PoolId,
    reserved_bytes: BySize,
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_pool_stats(device: c_int, pools: List<PoolStats>) {
    let by_pool = Allocator::if_open(device).map(|allocator| allocator.state().segments.by_pool.clone());
    pools.extend(by_pool.into_iter().flatten().map(|(pool, reserved_bytes)| PoolStats { pool, reserved_bytes }));
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_reset_peaks(device: c_int) {
    Allocator::if_open(device).inspect(|allocator| allocator.state().reset_peaks());
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_reset_sums(device: c_int) {
    Allocator::if_open(device).inspect(|allocator| allocator.state().reset_sums());
}

// Private pools

/// Makes the pool if need be, and adds a user.
#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_hold_pool(device: c_int, pool: PoolId, custom: CustomAllocator) -> Status {
    status_of(|| {
        Allocator::of(device)?.state().pools.entry(pool).or_insert_with(|| Pool::new(custom)).users += 1;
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
extern "C" fn tidegate_torch_set_use_on_oom(device: c_int, pool: PoolId, use_on_oom: bool) -> Status {
    with_pool(device, pool, |pool| pool.use_on_oom = use_on_oom)
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_set_no_split(device: c_int, pool: PoolId) -> Status {
    with_pool(device, pool, |pool| pool.no_split = true)
}

fn with_pool(device: c_int, pool: PoolId, work: impl FnOnce(&mut Pool)) -> Status {
    status_of(|| Allocator::of(device)?.state().pool(pool).map(work))
}

/// Sends the requests that `filter` accepts to the pool, which it makes if need be, and adds a user. `captured` is null,
/// unless the route is for a capture of that stream.
#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_begin_route(
    device: c_int,
    pool: PoolId,
    filter: Filter,
    captured: Option<&TorchStream>,
) -> Status {
    status_of(|| Allocator::of(device)?.begin_route(pool, filter, captured.copied()))
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_end_route(device: c_int, pool: PoolId) -> Status {
    status_of(|| Allocator::of(device)?.state().routes.end(pool))
}

/// `current` is the current stream of the device that a capture has just begun on.
#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_mark_capture(current: TorchStream) -> Status {
    status_of(|| Allocator::of(current.device).map(|allocator| allocator.mark_capture(current)))
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_unmark_capture(device: c_int) {
    Allocator::if_open(device).inspect(|allocator| allocator.state().routes.unmark(allocator.device));
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_has_marked_capture(device: c_int) -> bool {
    Allocator::if_open(device).is_some_and(|allocator| allocator.state().routes.has_marked())
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_checkpoint(device: c_int, pool: PoolId, checkpoint: Out<'_, Box<Checkpoint>>) -> Status {
    store(checkpoint, || Allocator::of(device).and_then(|it| it.state().checkpoint(pool, it.device)).map(Box::new))
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_checkpoint_blocks(checkpoint: &Checkpoint, blocks: List<DeviceAddress>) {
    blocks.extend(checkpoint.starts());
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_restore(
    device: c_int,
    checkpoint: &Checkpoint,
    context: Object,
    before: Out<'_, Box<Checkpoint>>,
) -> Status {
    let restore = || Allocator::of(device).and_then(|it| it.state().restore(checkpoint, it.device)).map(Box::new);
    Context::during(context, || store(before, restore))
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_drop_checkpoint(_checkpoint: Box<Checkpoint>) {}

// Groups. They are numbered from 1, and 0 stands for none.

fn group_from(number: u32) -> Option<GroupId> {
    NonZeroU32::new(number).map(GroupId)
}

fn number_of(group: Option<GroupId>) -> u32 {
    group.map_or(0, |GroupId(number)| number.get())
}

/// # Safety
/// `name` must be a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn tidegate_torch_add_group(name: *const c_char, group: Out<'_, u32>) -> Status {
    // SAFETY: the contract is the same.
    let name = unsafe { CStr::from_ptr(name) };
    store(group, || groups::add(name.to_string_lossy().into()).map(|id| number_of(Some(id))))
}

/// Sends the calling thread's requests to `group`, and returns the one that they went to.
#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_switch_group(group: u32) -> u32 {
    number_of(groups::switch_to(group_from(group)))
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_group_of(block: DeviceAddress) -> u32 {
    number_of(Allocator::find_tensor(block).and_then(|(_, block)| block.kind.group))
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_sleep(group: u32, discard: bool, context: Object) -> Status {
    let contents = if discard { Contents::Discard } else { Contents::Keep };
    Context::during(context, || status_of(|| group_from(group).map_or(Ok(()), |id| sleep::sleep(id, contents))))
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_wake(group: u32, context: Object) -> Status {
    Context::during(context, || status_of(|| group_from(group).map_or(Ok(()), sleep::wake)))
}

// History

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_set_history(settings: HistorySettings, clear: bool) {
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

/// Adds an entry for a live block, which has `context`.
#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_annotate_block(block: DeviceAddress, context: Object) -> Status {
    let annotate = || {
        let (state, block) =
            Allocator::find_tensor(block).ok_or_else(|| Failure::unknown_pointer(block, "the start of"))?;
        state.record(Action::Annotate, &block, &Context::current());
        Ok(())
    };
    Context::during(context, || status_of(annotate))
}

/// Shows `contexts` that of a live block's allocation, if it has one.
#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_context_of(block: DeviceAddress, contexts: List<*const c_void>) {
    let context = Allocator::find_tensor(block).and_then(|(_, block)| block.context.0);
    contexts.extend(context.as_deref().map(Object::as_ptr));
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_snapshot(pool: PoolId, with_history: bool, sink: &Sink) -> Status {
    status_of(|| {
        for allocator in Allocator::opened() {
            allocator.complete_all();
            let events = allocator.state().snapshot(pool, with_history, allocator.device, sink);
            sink.take_events(&events);
        }
        if with_history {
            sink.take_annotations();
        }
        Ok(())
    })
}

// Other processes and devices

/// Gives no handle for a block from a pool's custom allocator, and `offset` is then into what that gave.
#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_share(block: DeviceAddress, handle: List<u8>, offset: Out<'_, usize>) -> Status {
    store(offset, || {
        let (pages, offset) = sharing::share(block)?;
        handle.extend(pages.into_iter().flat_map(PagesHandle::encode));
        Ok(offset)
    })
}

/// # Safety
/// `handle` must have `length` bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn tidegate_torch_import(
    device: c_int,
    handle: *const c_char,
    length: usize,
    start: Out<'_, DeviceAddress>,
    import: Out<'_, Box<Import>>,
) -> Status {
    // SAFETY: the contract is the same.
    let handle = unsafe { slice::from_raw_parts(handle.cast(), length) };
    store(import, || Import::open(device, handle).inspect(|import| _ = start.write(import.start())).map(Box::new))
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_drop_import(import: Box<Import>) {
    import.close();
}

#[unsafe(no_mangle)]
extern "C" fn tidegate_torch_enable_peer(reader: c_int, owner: c_int) -> Status {
    status_of(|| sharing::enable_peer(reader, owner))
}
