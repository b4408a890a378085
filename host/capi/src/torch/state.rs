//! What one device's lock guards: its statistics, pools, segments and pending frees.
//!
//! A tensor enters and leaves the table of live blocks only under this lock, so that a snapshot agrees with the statistics
//! and the history.

#![forbid(unsafe_code)]

use std::collections::{BTreeMap, HashMap};
use std::ffi::c_int;
use std::num::NonZeroUsize;
use std::sync::Weak;

use rustc_hash::FxBuildHasher;
use tidegate::__private::{Extent, ImportedPages, QueuedWork, RawAllocation, SizeClass};
use tidegate::{Device, DeviceAddress, RawStream, Stream};

use super::capture_reuse::{AncestorCache, CapturedWork};
use super::history::{self, Action};
use super::pool::{Kind, Piece, Pool};
use super::routes::Routes;
use super::segments::{Label, Segments};
use super::settings;
use super::stats::Stats;
use super::types::PoolId;
use crate::blocks::{Block, LIVE, Memory, Owner};
use crate::failure::{Failure, Result};
use crate::tensor::{Context, Extras, Tensor};

/// What the statistics, the history and a pool need to know of a block, whether it is live or not.
#[derive(Clone, Debug)]
pub struct BlockInfo {
    pub memory: Extent,
    pub requested: NonZeroUsize,
    pub pool: PoolId,
    pub kind: Kind,
    pub context: Context,
}

/// A freed block whose recorded streams had work.
pub struct PendingFree {
    pub block: BlockInfo,
    pub work: QueuedWork,
    /// The same work, if it is all in one capture and the block may be used again there.
    captured: Option<CapturedWork>,
}

#[derive(Default)]
pub struct State {
    pub device: c_int,
    pub stats: Stats,
    pub pending: BTreeMap<DeviceAddress, PendingFree>,
    /// Where the search for the next of those to ask about begins.
    cursor: u64,
    pub segments: Segments,
    pub pools: BTreeMap<PoolId, Pool>,
    pub routes: Routes,
    ancestors: AncestorCache,
    /// How many pieces have come from custom allocators.
    custom_pieces: i32,
    /// Pieces that unused pools are giving back, and the work that they wait for.
    pub releasing: Vec<(QueuedWork, Vec<Piece>)>,
    /// PyTorch's own streams, as far as they have been seen.
    pub streams: HashMap<RawStream, &'static Stream, FxBuildHasher>,
    /// The most that the cache has held when garbage was collected, since it was last emptied.
    pub collected_at: usize,
    /// The devices that all of the cache's memory is open to.
    pub peers: Vec<&'static Device>,
    /// Other processes' pages, by their encoded handles. While a mapping is in use, so is a block of the sender's that
    /// touches each of its pages, and so the same handle still names the same pages.
    pub imports: BTreeMap<Vec<u8>, Weak<ImportedPages>>,
}

impl State {
    pub fn new(device: c_int) -> Self {
        Self { device, ..Self::default() }
    }

    pub fn pool(&mut self, id: PoolId) -> Result<&mut Pool> {
        self.pools.get_mut(&id).ok_or_else(|| Failure::invalid(format!("there is no {id:?} on device {}", self.device)))
    }

    /// Counts a new block, and adds it to the table. It has no `allocation` if it is in a private pool.
    #[inline(always)]
    pub fn insert(&mut self, block: BlockInfo, allocation: Option<RawAllocation>, device: &'static Device) {
        if !self.pending.is_empty() {
            self.complete_within(block.memory);
        }
        self.record(Action::Alloc, &block, &block.context);
        let BlockInfo { memory, requested, kind: Kind { stream, class, .. }, context, .. } = block;
        self.stats.allocated.add(class, memory.bytes);
        self.stats.active.add(class, memory.bytes);
        self.stats.requested.change(class, requested.get() as i64);
        let extras = context.0.is_some().then(|| Box::new(Extras { context, ..Extras::default() }));
        let memory = allocation.map_or(Memory::Pooled(memory), Memory::Cached);
        Block::insert(memory, device, Owner::Torch(Tensor { requested, stream, extras }));
    }

    /// Frees the tensor of `device` that starts here, if there is one. Returns its memory, and its extras.
    #[inline(always)]
    pub fn free(&mut self, start: DeviceAddress, device: &Device) -> Option<(Extent, Option<Box<Extras>>)> {
        let live = LIVE.remove(start.get(), 1, |block| block.is_tensor() && block.device == device)?;
        let (block, (recorded, extras)) = (self.describe(&live)?, live.free());
        let (memory, context) = (block.memory, Context::current().or(&block.context));
        self.stats.allocated.remove(block.kind.class, memory.bytes);
        self.record(Action::FreeRequested, &block, &context);
        if let Some(work) = recorded {
            let calls = (block.pool != PoolId::SHARED).then(settings::graph_calls).flatten();
            let users = extras.iter().flat_map(|extras| &extras.users);
            let captured = calls.and_then(|calls| calls.work_of(users.map(|user| user.handle)));
            self.pending.insert(start, PendingFree { block, work, captured });
        } else {
            self.complete(&block, &context);
        }
        Some((memory, extras))
    }

    /// The tensors of `device`, in no order.
    pub fn live(&self, device: &Device) -> Vec<BlockInfo> {
        let mut live = Vec::new();
        LIVE.for_each(|block| live.extend((block.device == device).then(|| self.describe(block)).flatten()));
        live
    }

    /// None if it is no tensor.
    #[inline(always)]
    fn describe(&self, block: &Block) -> Option<BlockInfo> {
        let Owner::Torch(Tensor { requested, stream, ref extras }) = block.owner else { return None };
        let (memory, context) = (block.extent(), extras.as_ref().map(|extras| extras.context.clone()));
        let Label { pool, kind, .. } =
            if block.is_pooled() { self.pool_label(memory) } else { Label::shared(SizeClass::of(memory.bytes)) };
        Some(BlockInfo { memory, requested, pool, kind: Kind { stream, ..kind }, context: context.unwrap_or_default() })
    }

    /// The label of memory that a pool has.
    pub fn pool_label(&self, memory: Extent) -> Label {
        self.segments.around(memory.start).expect("a pool's pieces are among the segments").1
    }

    #[inline]
    fn complete(&mut self, block: &BlockInfo, context: &Context) {
        self.stats.active.remove(block.kind.class, block.memory.bytes);
        self.stats.requested.change(block.kind.class, -(block.requested.get() as i64));
        self.record(Action::FreeCompleted, block, context);
        if let Some(pool) = self.pools.get_mut(&block.pool) {
            pool.free.insert(block.memory, block.kind);
        }
    }

    /// The next pending free, round robin, so that a stalled stream holds up no other's.
    #[inline]
    pub fn next_pending(&mut self) -> Option<(DeviceAddress, QueuedWork)> {
        let next =
            self.pending.range(DeviceAddress::new(self.cursor)..).next().or_else(|| self.pending.first_key_value());
        let (&start, PendingFree { work, .. }) = next?;
        self.cursor = start.get() + 1;
        Some((start, work.clone()))
    }

    /// Completes the free of the block that now starts here, if its work is known to be over.
    pub fn complete_if_over(&mut self, start: DeviceAddress) {
        if self.pending.get(&start).is_some_and(|pending| pending.work.is_over()) {
            self.complete_at(start);
        }
    }

    /// Completes the frees of those blocks of `stream` whose captured work its next node will follow.
    pub fn complete_in_capture(&mut self, stream: RawStream) {
        let Some(ancestors) = settings::graph_calls().and_then(|calls| self.ancestors.of(stream, calls)) else {
            return;
        };
        let is_followed = |_: &DeviceAddress, pending: &mut PendingFree| {
            pending.block.kind.stream == stream && pending.captured.as_ref().is_some_and(|work| ancestors.covers(work))
        };
        for (_, PendingFree { block, .. }) in Vec::from_iter(self.pending.extract_if(.., is_followed)) {
            self.complete(&block, &block.context);
        }
    }

    pub fn complete_at(&mut self, start: DeviceAddress) {
        self.pending.remove(&start).inspect(|PendingFree { block, .. }| self.complete(block, &block.context));
    }

    /// Completes the frees in memory that the library is using again, which it does only behind the work on it.
    fn complete_within(&mut self, memory: Extent) {
        while let Some((&start, PendingFree { block, .. })) = self.pending.range(..memory.end()).next_back()
            && block.memory.end() > memory.start
        {
            self.complete_at(start);
        }
    }

    pub fn relabel(&mut self, memory: Extent, label: Option<Label>) {
        self.complete_within(memory);
        self.segments.relabel(self.device, memory, label, &mut self.stats);
    }

    /// Gives a pool a new piece.
    pub fn add_piece(
        &mut self,
        id: PoolId,
        piece: Piece,
        stream: RawStream,
        class: SizeClass,
        has_virtual_memory: bool,
    ) {
        // NCCL registers a pool's segments in this order, which must be the same on every rank.
        let (extent, custom) = (piece.extent(), matches!(piece, Piece::Custom(_)).then_some(self.custom_pieces));
        self.custom_pieces = self.custom_pieces.saturating_add(custom.is_some().into());
        let kind = self.pools.entry(id).or_default().add(piece, stream, class, has_virtual_memory);
        self.relabel(extent, Some(Label { pool: id, kind, custom }));
    }

    /// Takes out the pieces that are being given back, and whose work is known to be over.
    pub fn take_released(&mut self) -> Vec<Piece> {
        let released: Vec<_> =
            self.releasing.extract_if(.., |(work, _)| work.is_over()).flat_map(|(_, pieces)| pieces).collect();
        for piece in &released {
            let label = matches!(piece, Piece::Cached(_)).then(|| Label::shared(SizeClass::Large));
            self.relabel(piece.extent(), label);
        }
        released
    }

    #[inline]
    fn record(&self, action: Action, block: &BlockInfo, context: &Context) {
        let asked = Extent { bytes: block.requested.get(), ..block.memory };
        history::record(action, self.device, asked, block.kind.stream, block.pool, context);
    }
}
