//! Allocating a tensor's block, from the cache, a group or a private pool; recording the streams that use it; and freeing it.

#![forbid(unsafe_code)]

use std::ffi::c_int;
use std::num::NonZeroUsize;

use tidegate::__private::{Extent, GroupAllocation, RawAllocation, Reuse, SizeClass, out_of_memory};
use tidegate::{Device, DeviceAddress, Error, MemoryGroup, Stream};

use super::allocator::Allocator;
use super::history::{self, Action};
use super::pool::{Kind, Piece};
use super::state::{BlockInfo, State};
use super::types::PoolId;
use super::{groups, settings, sharing};
use crate::blocks::{Block, LIVE, Memory};
use crate::devices;
use crate::failure::{Failure, Result, Status};
use crate::tensor::{Context, GroupId, TorchStream};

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
        let (memory, kind) = state.pools.get_mut(&pool)?.take(self.bytes, self.stream.handle, self.group)?;
        state.insert(self.block(memory, pool, kind), Memory::pooled(memory), self.device);
        Some(Usage::new(state, memory))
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
        let (pool, permanent) = (state.routes.pool_for(self.device, stream.handle), self.permanent(&mut state, stream));
        let (bytes, group) = (settings::rounded(requested), groups::current());
        let request = Request { device: self.device, requested, bytes, stream, permanent, pool, group };
        if let (None, None, Some(stream)) = (pool, group, permanent)
            && let Some(allocation) = RawAllocation::cached(stream, request.bytes, Reuse::AsInPyTorch)
        {
            return Ok(request.serve_with(Memory::Cached(allocation), &mut state));
        }
        drop(state);
        self.allocate_slowly(request, reclaim)
    }

    #[inline(never)]
    fn allocate_slowly(&self, request: Request, reclaim: impl Fn()) -> Result<Usage> {
        let _capture = self.capture_of(request.stream);
        let group = request.group.map(|id| self.awake_group(id)).transpose()?;
        let attempt = || {
            if sharing::has_sent() {
                reclaim();
            }
            match request.pool {
                Some(pool) => self.allocate_in(pool, request, group.as_ref()),
                None => self.allocate_shared(request, group.as_ref()),
            }
        };
        match attempt() {
            Err(failure) if failure.status == Status::OutOfMemory => self.retry(request, attempt),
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

    /// The library has done all that it can. What is left is the memory of pools, and for a custom allocator, the cache.
    #[cold]
    fn retry(&self, request: Request, attempt: impl FnOnce() -> Result<Usage>) -> Result<Usage> {
        let mut state = self.state();
        let usable = state.pools.iter().filter(|(_, pool)| pool.use_on_oom && request.pool.is_none());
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

    fn note_out_of_memory(&self, Request { bytes, stream, pool, .. }: Request) {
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
