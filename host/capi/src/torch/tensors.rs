//! Allocating a tensor's block, from the cache or a private pool; recording the streams that use it; and freeing it.

#![forbid(unsafe_code)]

use std::ffi::c_int;
use std::num::NonZeroUsize;

use tidegate::__private::{Extent, RawAllocation, Reuse, SizeClass, out_of_memory};
use tidegate::{Device, DeviceAddress, Error, Stream};

use super::allocator::Allocator;
use super::history::{self, Action};
use super::pool::{Kind, Piece};
use super::state::{BlockInfo, State};
use super::types::PoolId;
use super::{settings, sharing};
use crate::blocks::{Block, LIVE};
use crate::devices;
use crate::failure::{Failure, Result, Status};
use crate::tensor::{Context, TorchStream};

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
}

impl Request {
    #[inline]
    fn block(self, memory: Extent, pool: PoolId, kind: Kind) -> BlockInfo {
        BlockInfo { memory, requested: self.requested, pool, kind, context: Context::current() }
    }

    #[inline(always)]
    fn serve_with(self, allocation: RawAllocation, state: &mut State) -> Usage {
        let memory = allocation.extent();
        let kind = Kind { stream: self.stream.handle, class: SizeClass::of(self.bytes), piece: None };
        state.insert(self.block(memory, PoolId::SHARED, kind), Some(allocation), self.device);
        Usage::new(state, memory)
    }

    /// None if the pool has no free memory that suits it.
    fn serve_from(self, pool: PoolId, state: &mut State) -> Option<Usage> {
        let (memory, kind) = state.pools.get_mut(&pool)?.take(self.bytes, self.stream.handle)?;
        state.insert(self.block(memory, pool, kind), None, self.device);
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
        let request =
            Request { device: self.device, requested, bytes: settings::rounded(requested), stream, permanent, pool };
        if let (None, Some(stream)) = (pool, permanent)
            && let Some(allocation) = RawAllocation::cached(stream, request.bytes, Reuse::AsInPyTorch)
        {
            return Ok(request.serve_with(allocation, &mut state));
        }
        drop(state);
        self.allocate_slowly(request, reclaim)
    }

    #[inline(never)]
    fn allocate_slowly(&self, request: Request, reclaim: impl Fn()) -> Result<Usage> {
        let _capture = self.capture_of(request.stream);
        let attempt = || {
            if sharing::has_sent() {
                reclaim();
            }
            request.pool.map_or_else(|| self.allocate_shared(request), |pool| self.allocate_in(pool, request))
        };
        match attempt() {
            Err(failure) if failure.status == Status::OutOfMemory => self.retry(request, attempt),
            outcome => outcome,
        }
    }

    fn allocate_shared(&self, request: Request) -> Result<Usage> {
        let reserved = || self.state().stats.reserved.bytes.all.current;
        let before = reserved();
        let allocation = self.allocate_raw(request.permanent, request.stream, request.bytes)?;
        if reserved() > before {
            // The block is good whatever becomes of this, and a fault will show again.
            _ = self.collect_garbage();
        }
        Ok(request.serve_with(allocation, &mut self.state()))
    }

    fn allocate_in(&self, id: PoolId, request: Request) -> Result<Usage> {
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
                let buffer = self.idle_stream.alloc(bytes).map_err(|error| match error {
                    // The only memory left is behind work that a capture keeps us from waiting for.
                    Error::Capturing { .. } => out_of_memory(self.device, bytes),
                    error => error,
                })?;
                self.idle_stream.synchronize().map(|()| Piece::Cached(buffer))?
            }
        };
        let (mut state, class) = (self.state(), SizeClass::of(request.bytes));
        state.add_piece(id, piece, request.stream.handle, class, self.device.info().virtual_memory);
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
