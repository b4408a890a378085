//! Allocating a tensor's block, from the cache, a group or a private pool; recording the streams that use it; and freeing it.

#![forbid(unsafe_code)]

use std::ffi::c_int;
use std::num::NonZeroUsize;

use tidegate::__private::{Extent, GroupAllocation, RawAllocation, Reuse, SizeClass, out_of_memory};
use tidegate::{Device, DeviceAddress, Error, MemoryGroup, RawStream, Stream};

use super::allocator::Allocator;
use super::history::{self, Action};
use super::pool::{Kind, Piece};
use super::state::{BlockInfo, State};
use super::types::PoolId;
use super::{groups, settings, sharing};
use crate::blocks::{Block, LIVE, Memory};
use crate::devices::{self, ALIGNMENT};
use crate::failure::{Failure, Result, Status};
use crate::tensor::{CaptureId, Context, GroupId, TorchStream};

/// A block that has been allocated or freed, and its device's totals afterwards, for PyTorch's profiler.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Usage {
    pub block: DeviceAddress,
    bytes: usize,
    allocated: i64,
    reserved: i64,
    device: c_int,
}

impl Usage {
    #[inline]
    fn new(State { stats, device, .. }: &State, Extent { start: block, bytes }: Extent) -> Self {
        let (allocated, reserved) = (stats.allocated.bytes.all.current, stats.reserved.bytes.all.current);
        Self { block, bytes, allocated, reserved, device: *device }
    }
}

/// Where a block was allocated, by which PyTorch judges whether a copy of it can be put off.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Origin {
    stream: RawStream,
    device: c_int,
    capture: CaptureId,
    is_pooled: bool,
}

impl Origin {
    /// None for a block in a group, since a copy that still shared its memory would sleep with it.
    pub fn of(start: DeviceAddress) -> Option<Self> {
        let (state, block) = Allocator::find_tensor(start).filter(|(_, block)| block.kind.group.is_none())?;
        let capture = LIVE.with_covering(start.get(), Block::is_tensor, |block| block.capture())?;
        Some(Self { stream: block.kind.stream, device: state.device, capture, is_pooled: block.pool != PoolId::SHARED })
    }
}

#[derive(Clone, Copy)]
struct Request {
    device: &'static Device,
    requested: NonZeroUsize,
    /// After rounding.
    bytes: usize,
    stream: TorchStream,
    /// The same stream, if it is never destroyed.
    permanent: Option<&'static Stream>,
    pool: Option<PoolId>,
    group: Option<GroupId>,
}

impl Request {
    #[inline]
    fn block(self, memory: Extent, pool: PoolId, kind: Kind) -> BlockInfo {
        BlockInfo { memory, requested: self.requested, pool, kind, context: Context::current() }
    }

    #[inline(always)]
    fn kind(self) -> Kind {
        Kind { stream: self.stream.handle, class: SizeClass::of(self.bytes), piece: None, group: self.group }
    }

    #[inline(always)]
    fn serve_with(self, memory: Memory, state: &mut State) -> Usage {
        let extent = memory.extent();
        state.insert(self.block(extent, PoolId::SHARED, self.kind()), memory, self.device);
        Usage::new(state, extent)
    }

    /// None if the pool has no free memory that suits it.
    fn serve_from(self, pool: PoolId, state: &mut State) -> Option<Usage> {
        let taken = state.pools.get_mut(&pool)?.take(self.bytes, self.stream.handle, self.group)?;
        Some(self.serve_with_pooled(pool, taken, state))
    }

    fn serve_with_pooled(self, pool: PoolId, (memory, kind): (Extent, Kind), state: &mut State) -> Usage {
        state.insert(self.block(memory, pool, kind), Memory::pooled(memory), self.device);
        if let Some(calls) = state.routes.has_marked().then(settings::graph_calls).flatten() {
            let capture = calls.capture_of(self.stream.handle);
            LIVE.with_covering(memory.start.get(), Block::is_tensor, |block| block.note_capture(capture));
        }
        Usage::new(state, memory)
    }
}

impl Allocator {
    /// `reclaim` has PyTorch free what other processes have finished with.
    #[inline]
    pub fn allocate(&self, requested: NonZeroUsize, stream: TorchStream, reclaim: impl Fn()) -> Result<Usage> {
        let mut state = self.state();
        if !state.pending.is_empty() {
            self.complete_some(state);
            state = self.state();
        }
        let request = self.request(&mut state, requested, stream);
        if let Request { pool: None, group: None, permanent: Some(stream), .. } = request
            && let Some(allocation) = RawAllocation::cached(stream, request.bytes, Reuse::AsInPyTorch)
        {
            return Ok(request.serve_with(Memory::Cached(allocation), &mut state));
        }
        drop(state);
        self.allocate_slowly(request, None, reclaim)
    }

    /// As `allocate`, at `start`. That must be free memory of the pool that the request is routed to, or else of the cache.
    pub fn allocate_at(
        &self,
        start: DeviceAddress,
        requested: NonZeroUsize,
        stream: TorchStream,
        reclaim: impl Fn(),
    ) -> Result<Usage> {
        let request = self.request(&mut self.state(), requested, stream);
        if !start.get().is_multiple_of(ALIGNMENT as u64) || start.get() > i64::MAX as u64 {
            return Err(Failure::invalid(format!(
                "{start} is not a device's address that is aligned to {ALIGNMENT} bytes"
            )));
        }
        self.allocate_slowly(request, Some(Extent { start, bytes: request.bytes }), reclaim)
    }

    #[inline(always)]
    fn request(&self, state: &mut State, requested: NonZeroUsize, stream: TorchStream) -> Request {
        let (pool, permanent) = (state.routes.pool_for(self.device, stream.handle), self.permanent(state, stream));
        let (bytes, group) = (settings::rounded(requested), groups::current());
        Request { device: self.device, requested, bytes, stream, permanent, pool, group }
    }

    #[inline(never)]
    fn allocate_slowly(&self, request: Request, place: Option<Extent>, reclaim: impl Fn()) -> Result<Usage> {
        let _capture = self.capture_of(request.stream);
        let group = request.group.map(|id| self.awake_group(id)).transpose()?;
        let attempt = || {
            if sharing::has_sent() {
                reclaim();
            }
            match (request.pool, place) {
                (Some(pool), None) => self.allocate_in(pool, request, group.as_ref()),
                (None, None) => self.allocate_shared(request, group.as_ref()),
                (Some(pool), Some(place)) => self.place_in(pool, request, place),
                (None, Some(place)) => self.place_shared(request, place),
            }
        };
        match attempt() {
            Err(failure) if failure.status == Status::OutOfMemory => self.retry(request, place.is_none(), attempt),
            outcome => outcome,
        }
    }

    fn allocate_shared(&self, request: Request, group: Option<&MemoryGroup>) -> Result<Usage> {
        let reserved = || self.state().stats.reserved.bytes.all.current;
        let before = reserved();
        let (bytes, reuse) = (request.bytes, Reuse::AsInPyTorch);
        let memory = self.allocate_on(request.permanent, request.stream, |stream| match request.group.zip(group) {
            Some((id, group)) => GroupAllocation::allocate(group, stream, bytes).map(|it| Memory::grouped(id, it)),
            None => {
                let cached = RawAllocation::cached(stream, bytes, reuse);
                cached.map_or_else(|| RawAllocation::allocate(stream, bytes, reuse), Ok).map(Memory::Cached)
            }
        })?;
        if reserved() > before {
            // The block is good whatever becomes of this, and a fault will show again.
            _ = self.collect_garbage();
        }
        Ok(request.serve_with(memory, &mut self.state()))
    }

    fn allocate_in(&self, id: PoolId, request: Request, group: Option<&MemoryGroup>) -> Result<Usage> {
        if let Some(usage) = request.serve_from(id, &mut self.state()) {
            return Ok(usage);
        }
        self.complete_all();
        let mut state = self.state();
        state.complete_in_capture(request.stream.handle);
        if let Some(usage) = request.serve_from(id, &mut state) {
            return Ok(usage);
        }
        let pool = state.pool(id)?;
        let (bytes, custom) = (pool.piece_for(request.bytes), pool.custom.clone());
        drop(state);

        let piece = match custom {
            Some(custom) => custom.allocate(bytes)?,
            None => {
                let allocate = || self.idle_stream.alloc(bytes);
                let buffer = group.map_or_else(allocate, |group| group.run(allocate)).map_err(|error| match error {
                    // The only memory left is behind work that a capture keeps us from waiting for.
                    Error::Capturing { .. } => out_of_memory(self.device, bytes),
                    error => error,
                })?;
                self.idle_stream.synchronize().map(|()| Piece::Cached(buffer))?
            }
        };
        let mut state = self.state();
        state.add_piece(id, piece, request.kind(), self.device.info().virtual_memory);
        Ok(request.serve_from(id, &mut state).expect("the new piece serves the request"))
    }

    fn place_shared(&self, request: Request, place: Extent) -> Result<Usage> {
        if request.group.is_some() {
            return Err(Failure::invalid(
                "a memory group chooses its own addresses, so in one, only a graph or a MemPool can allocate at an exact address",
            ));
        }
        let take = |stream: &Stream| RawAllocation::at(stream, place, Reuse::AsInPyTorch);
        let allocation = self.take_fixed(place, || self.allocate_on(request.permanent, request.stream, take))?;
        Ok(request.serve_with(Memory::Cached(allocation), &mut self.state()))
    }

    fn place_in(&self, id: PoolId, request: Request, place: Extent) -> Result<Usage> {
        self.complete_all();
        let mut state = self.state();
        state.complete_in_capture(request.stream.handle);
        let taken = state.pool(id)?.take_at(place, request.stream.handle, request.group);
        let taken = taken.ok_or_else(|| Failure::not_free(place, &format!("for this stream and group, {id:?}")))?;
        Ok(request.serve_with_pooled(id, taken, &mut state))
    }

    /// The library has done all that it can. What is left is the memory of pools, and for a custom allocator, the cache.
    #[cold]
    fn retry(&self, request: Request, may_borrow: bool, attempt: impl FnOnce() -> Result<Usage>) -> Result<Usage> {
        let mut state = self.state();
        let usable = state.pools.iter().filter(|(_, pool)| pool.use_on_oom && may_borrow && request.pool.is_none());
        let usable: Vec<_> = usable.map(|(&id, _)| id).collect();
        if let Some(usage) = usable.into_iter().find_map(|id| request.serve_from(id, &mut state)) {
            return Ok(usage);
        }
        state.stats.counters.retries += 1;
        drop(state);

        self.release_pools(PoolId::SHARED)?;
        if request.pool.is_some_and(|id| self.state().pools.get(&id).is_some_and(|pool| pool.custom.is_some())) {
            self.release_cache(usize::MAX)?;
        }
        attempt().inspect_err(|Failure { status, .. }| {
            if *status == Status::OutOfMemory {
                self.note_out_of_memory(request);
            }
        })
    }

    fn note_out_of_memory(&self, Request { requested, bytes, stream, pool, .. }: Request) {
        if self.rejects(requested.get()) {
            return self.state().stats.counters.rejections += 1;
        }
        // PyTorch's history has the device's free bytes in place of an address.
        let asked = Extent { start: DeviceAddress::new(self.device.free_memory().unwrap_or(0) as u64), bytes };
        let (mut state, pool) = (self.state(), pool.unwrap_or(PoolId::SHARED));
        state.stats.counters.ooms += 1;
        history::record(Action::OutOfMemory, state.device, asked, stream.handle, pool, &Context::current());
    }

    /// Notes that a stream of this device uses the block at `start`, which may be a peer's. PyTorch also calls it for
    /// memory that is not ours.
    pub fn record_stream(&self, start: DeviceAddress, user: TorchStream) -> Result<()> {
        let record = |stream: &Stream| {
            LIVE.with_covering(start.get(), Block::is_tensor, |block| block.record(stream, Some(user)));
            Ok(())
        };
        match self.with_stream(user, record) {
            // Another library's stream cannot be told from others while it is under capture, so it counts as all of them.
            Err(Error::Capturing { .. }) => Ok(record(&self.whole_device)?),
            outcome => Ok(outcome?),
        }
    }

    /// Frees a block of any device.
    #[inline]
    pub fn free(start: DeviceAddress) -> Result<Usage> {
        for allocator in Self::opened() {
            let mut state = allocator.state();
            let Some((memory, extras)) = state.free(start, allocator.device) else { continue };
            let usage = Usage::new(&state, memory);
            drop(state);
            // Each recorded stream gets its event now. A later one would cover later work too. And another library's stream
            // may be gone by then, so that the event would have to cover the whole device.
            for &user in extras.iter().flat_map(|extras| &extras.users) {
                Self::if_open(user.device).map(|allocator| allocator.with_stream(user, Stream::record_event));
            }
            return Ok(usage);
        }
        devices::refuse_child()?;
        Err(Failure::unknown_pointer(start, "the start of"))
    }
}
