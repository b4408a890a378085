//! What one device's lock guards: its statistics, pools, segments, groups and pending frees.
//!
//! A tensor enters and leaves the table of live blocks only under this lock, so that a snapshot agrees with the statistics
//! and the history.

#![forbid(unsafe_code)]

use std::collections::{BTreeMap, HashMap};
use std::ffi::c_int;
use std::num::NonZeroUsize;
use std::sync::Weak;

use rangemap::RangeMap;
use rustc_hash::FxBuildHasher;
use tidegate::__private::{Extent, ImportedPages, QueuedWork, SizeClass};
use tidegate::{Contents, Device, DeviceAddress, MemoryGroup, RawStream, Stream};

use super::capture_reuse::{AncestorCache, CapturedWork};
use super::history::{self, Action};
use super::pool::{Kind, Piece, Pool};
use super::routes::Routes;
use super::segments::{Label, Segments};
use super::settings;
use super::stats::{BySize, Counters, Stat, Stats};
use super::types::PoolId;
use crate::blocks::{Block, LIVE, Memory, Owner};
use crate::failure::{Failure, Result};
use crate::tensor::{Context, Extras, GroupId, Tensor};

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
    pub groups: BTreeMap<GroupId, MemoryGroup>,
    /// The groups whose blocks are left out of the statistics and the history, and how each sleeps.
    asleep: BTreeMap<GroupId, Contents>,
    /// The labels of the pools' pieces that are in those groups. They are left out of the segments.
    sleeping_labels: RangeMap<DeviceAddress, Label>,
}

impl State {
    pub fn new(device: c_int) -> Self {
        Self { device, ..Self::default() }
    }

    pub fn pool(&mut self, id: PoolId) -> Result<&mut Pool> {
        self.pools.get_mut(&id).ok_or_else(|| Failure::invalid(format!("there is no {id:?} on device {}", self.device)))
    }

    pub fn reset_peaks(&mut self) {
        self.each_stat().for_each(Stat::reset_peak);
    }

    pub fn reset_sums(&mut self) {
        self.each_stat().for_each(Stat::reset_sums);
        self.stats.counters = Counters::default();
    }

    fn each_stat(&mut self) -> impl Iterator<Item = &mut Stat> {
        self.stats.each().chain(self.segments.by_pool.values_mut().flat_map(BySize::each))
    }

    /// Counts a new block, and adds it to the table.
    #[inline(always)]
    pub fn insert(&mut self, block: BlockInfo, memory: Memory, device: &'static Device) {
        if !self.pending.is_empty() {
            self.complete_within(block.memory);
        }
        if !self.is_asleep(block.kind.group) {
            self.count_allocation(&block, &block.context);
        }
        let BlockInfo { requested, kind: Kind { stream, .. }, context, .. } = block;
        let extras = context.0.is_some().then(|| Box::new(Extras { context, ..Extras::default() }));
        Block::insert(memory, device, Owner::Torch(Tensor { requested, stream, extras }));
    }

    #[inline(always)]
    fn count_allocation(&mut self, block: &BlockInfo, context: &Context) {
        self.record(Action::Alloc, block, context);
        self.stats.allocated.add(block.kind.class, block.memory.bytes);
        self.stats.active.add(block.kind.class, block.memory.bytes);
        self.stats.requested.change(block.kind.class, block.requested.get() as i64);
    }

    #[inline(always)]
    fn count_free_request(&mut self, block: &BlockInfo, context: &Context) {
        self.stats.allocated.remove(block.kind.class, block.memory.bytes);
        self.record(Action::FreeRequested, block, context);
    }

    #[inline(always)]
    fn count_completion(&mut self, block: &BlockInfo, context: &Context) {
        self.stats.active.remove(block.kind.class, block.memory.bytes);
        self.stats.requested.change(block.kind.class, -(block.requested.get() as i64));
        self.record(Action::FreeCompleted, block, context);
    }

    /// Frees the tensor of `device` that starts here, if there is one. Returns its memory, and its extras.
    #[inline(always)]
    pub fn free(&mut self, start: DeviceAddress, device: &Device) -> Option<(Extent, Option<Box<Extras>>)> {
        let live = LIVE.remove(start.get(), 1, |block| block.is_tensor() && block.device == device)?;
        let (block, (recorded, extras)) = (self.describe(&live)?, live.free());
        let (memory, context) = (block.memory, Context::current().or(&block.context));
        if self.is_asleep(block.kind.group) {
            self.return_to_pool(&block);
            return Some((memory, extras));
        }
        self.count_free_request(&block, &context);
        if let Some(work) = recorded {
            let calls = (block.pool != PoolId::SHARED).then(settings::graph_calls_for_reuse).flatten();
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

    /// The tensor of `device` that starts here.
    pub fn tensor_at(&self, start: DeviceAddress, device: &Device) -> Option<BlockInfo> {
        let is_ours = |block: &Block| block.is_tensor() && block.device == device;
        LIVE.with_covering(start.get(), is_ours, |block| self.describe(block))?
    }

    /// None if it is no tensor.
    #[inline(always)]
    fn describe(&self, block: &Block) -> Option<BlockInfo> {
        let Owner::Torch(Tensor { requested, stream, ref extras }) = block.owner else { return None };
        let (memory, context) = (block.extent(), extras.as_ref().map(|extras| extras.context.clone()));
        let Label { pool, kind, .. } =
            if block.is_pooled() { self.pool_label(memory) } else { Label::shared(SizeClass::of(memory.bytes)) };
        let kind = Kind { stream, group: kind.group.or(block.group()), ..kind };
        Some(BlockInfo { memory, requested, pool, kind, context: context.unwrap_or_default() })
    }

    /// The label of memory that a pool has.
    pub fn pool_label(&self, memory: Extent) -> Label {
        let label = self.sleeping_labels.get(&memory.start).copied();
        label.unwrap_or_else(|| self.segments.around(memory.start).expect("a pool's pieces are among the segments").1)
    }

    #[inline]
    fn complete(&mut self, block: &BlockInfo, context: &Context) {
        self.count_completion(block, context);
        self.return_to_pool(block);
    }

    #[inline]
    fn return_to_pool(&mut self, block: &BlockInfo) {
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
        let Some(ancestors) = settings::graph_calls_for_reuse().and_then(|calls| self.ancestors.of(stream, calls))
        else {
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
    pub fn add_piece(&mut self, id: PoolId, piece: Piece, kind: Kind, has_virtual_memory: bool) {
        // NCCL registers a pool's segments in this order, which must be the same on every rank.
        let (extent, custom) = (piece.extent(), matches!(piece, Piece::Custom(_)).then_some(self.custom_pieces));
        self.custom_pieces = self.custom_pieces.saturating_add(custom.is_some().into());
        let kind = self.pools.entry(id).or_default().add(piece, kind, has_virtual_memory);
        let label = Label { pool: id, kind, custom };
        if self.is_asleep(kind.group) {
            self.sleeping_labels.insert(extent.addresses(), label);
        } else {
            self.relabel(extent, Some(label));
        }
    }

    /// Takes out the pieces that are being given back, and whose work is known to be over.
    pub fn take_released(&mut self) -> Vec<Piece> {
        let released: Vec<_> =
            self.releasing.extract_if(.., |(work, _)| work.is_over()).flat_map(|(_, pieces)| pieces).collect();
        for piece in &released {
            let label = matches!(piece, Piece::Cached(_)).then(|| Label::shared(SizeClass::Large));
            if self.sleeping_labels.contains_key(&piece.extent().start) {
                self.sleeping_labels.remove(piece.extent().addresses());
            } else {
                self.relabel(piece.extent(), label);
            }
        }
        released
    }

    #[inline]
    pub fn record(&self, action: Action, block: &BlockInfo, context: &Context) {
        let asked = Extent { bytes: block.requested.get(), ..block.memory };
        history::record(action, self.device, asked, block.kind.stream, block.pool, context);
    }
}

/// # Groups
impl State {
    #[inline]
    pub fn is_asleep(&self, group: Option<GroupId>) -> bool {
        group.is_some_and(|group| self.asleep.contains_key(&group))
    }

    /// Counts a group's tensors as freed, and its pools' memory as the cache's. This must come before its pages go.
    pub fn note_sleep(&mut self, group: GroupId, contents: Contents, device: &Device) {
        if let Some(known) = self.asleep.get_mut(&group) {
            return *known = if contents == Contents::Keep { *known } else { contents };
        }
        for block in self.tensors_of(group, device) {
            self.count_free_request(&block, &Context::current());
            self.count_completion(&block, &Context::current());
        }
        for (memory, label) in Vec::from_iter(self.segments.iter().filter(|(_, it)| it.kind.group == Some(group))) {
            self.sleeping_labels.insert(memory.addresses(), label);
            // Its pending frees stay so, since their work has yet to be waited for.
            self.segments.relabel(self.device, memory, Some(Label::shared(SizeClass::Large)), &mut self.stats);
        }
        self.asleep.insert(group, contents);
    }

    /// Undoes `note_sleep`, once the pages are back. Returns how the group slept, unless it was awake.
    pub fn note_wake(&mut self, group: GroupId, device: &Device) -> Option<Contents> {
        let contents = self.asleep.remove(&group)?;
        let labels = self.sleeping_labels.iter().filter(|(_, label)| label.kind.group == Some(group));
        for (memory, label) in Vec::from_iter(labels.map(|(run, &label)| (Extent::between(run.start, run.end), label)))
        {
            self.sleeping_labels.remove(memory.addresses());
            self.segments.relabel(self.device, memory, Some(label), &mut self.stats);
        }
        self.tensors_of(group, device).iter().for_each(|block| self.count_allocation(block, &Context::current()));
        Some(contents)
    }

    /// Whether any live tensor of a group has gone to another process.
    pub fn has_sent_from(&self, group: GroupId, device: &Device) -> bool {
        let mut has_sent = false;
        let is_in_group = |block: &Block| self.describe(block).is_some_and(|it| it.kind.group == Some(group));
        LIVE.for_each(|block| has_sent |= block.device == device && block.was_sent() && is_in_group(block));
        has_sent
    }

    /// Lowest first.
    fn tensors_of(&self, group: GroupId, device: &Device) -> Vec<BlockInfo> {
        let mut tensors = self.live(device);
        tensors.retain(|block| block.kind.group == Some(group));
        tensors.sort_unstable_by_key(|block| block.memory.start);
        tensors
    }
}
