//! What one device's lock guards: its blocks, pools and segments, and the figures that count them.

#![forbid(unsafe_code)]

use std::collections::{BTreeMap, HashMap};
use std::ffi::c_int;

use rustc_hash::FxBuildHasher;
use tidegate::__private::{BarePiece, Extent, QueuedWork, SizeClass, Streams};
use tidegate::{Device, DeviceAddress, RawStream, Stream};

use super::history::{self, Action, Note};
use super::nodes::{Ancestry, CapturedWork};
use super::pool::{Kind, Memory, Pool};
use super::routes::Routes;
use super::segments::{Label, Segments};
use super::settings;
use super::stats::Stats;
use super::types::{PoolId, StreamName};
use crate::failure::{Failure, Result};

#[derive(Clone, Debug)]
pub struct Block {
    pub memory: Extent,
    pub requested: usize,
    pub pool: PoolId,
    pub kind: Kind,
    pub note: Note,
}

pub struct Live {
    pub block: Block,
    /// None in a private pool.
    pub piece: Option<BarePiece>,
    /// The other streams that have been recorded, as the library knows them and as PyTorch does.
    pub recorded: Streams,
    pub recorded_names: Vec<StreamName>,
}

/// A freed block whose recorded streams had work.
pub struct Waiting {
    pub block: Block,
    pub work: QueuedWork,
    /// The same work, if it is all in one capture and the block may be used again there.
    captured: Option<CapturedWork>,
}

pub struct Books {
    pub device: c_int,
    owner: &'static Device,
    pub stats: Stats,
    pub live: HashMap<DeviceAddress, Live, FxBuildHasher>,
    pub waiting: BTreeMap<DeviceAddress, Waiting>,
    /// Which of those was asked about last.
    asked_last: DeviceAddress,
    pub segments: Segments,
    pub pools: BTreeMap<PoolId, Pool>,
    pub routes: Routes,
    ancestry: Ancestry,
    /// How many pieces have come from suppliers.
    supplied: i32,
    /// Pieces that pools have shed, and the work that they wait for.
    pub leaving: Vec<(QueuedWork, Vec<Memory>)>,
    /// PyTorch's own streams, as far as they have been seen.
    pub streams: HashMap<RawStream, &'static Stream, FxBuildHasher>,
    /// The most that the cache has held when garbage was collected, since it was last emptied.
    pub collected_at: usize,
    /// The devices that all of the cache's memory is open to.
    pub peers: Vec<&'static Device>,
}

impl Books {
    pub fn new(device: c_int, owner: &'static Device) -> Self {
        let (stats, live, waiting, pools, routes, ancestry, leaving, streams, collected_at, peers) = Default::default();
        let (segments, asked_last, supplied) = (Segments::new(device), DeviceAddress::NULL, 0);
        Self {
            device,
            owner,
            stats,
            live,
            waiting,
            asked_last,
            segments,
            pools,
            routes,
            ancestry,
            supplied,
            leaving,
            streams,
            collected_at,
            peers,
        }
    }

    pub fn pool(&mut self, id: PoolId) -> Result<&mut Pool> {
        self.pools.get_mut(&id).ok_or_else(|| Failure::invalid(format!("there is no {id:?} on device {}", self.device)))
    }

    /// Enters a new block.
    #[inline(always)]
    pub fn enter(&mut self, block: Block, piece: Option<BarePiece>) {
        if !self.waiting.is_empty() {
            self.complete_within(block.memory);
        }
        let Block { memory, requested, kind: Kind { class, .. }, .. } = block;
        self.stats.allocated.add(class, memory.bytes);
        self.stats.active.add(class, memory.bytes);
        self.stats.requested.change(class, requested as i64);
        self.record(Action::Alloc, &block, &block.note);
        self.live.insert(memory.start, Live { block, piece, recorded: Streams::default(), recorded_names: Vec::new() });
    }

    /// Frees a block that has been taken out of `live`, and returns the streams that were recorded for it.
    #[inline(always)]
    pub fn free(&mut self, Live { block, piece, recorded, recorded_names }: Live) -> Vec<StreamName> {
        if let Some(piece) = piece {
            piece.free(self.owner, &recorded);
        }
        let note = Note::current().or(&block.note);
        self.stats.allocated.remove(block.kind.class, block.memory.bytes);
        self.record(Action::FreeRequested, &block, &note);
        if recorded.is_empty() {
            self.complete(&block, &note);
        } else {
            let calls = (block.pool != PoolId::SHARED).then(settings::graph_calls).flatten();
            let captured = calls.and_then(|calls| calls.work_of(recorded_names.iter().map(|name| name.handle)));
            self.waiting.insert(block.memory.start, Waiting { block, work: recorded.work(), captured });
        }
        recorded_names
    }

    #[inline]
    fn complete(&mut self, block: &Block, note: &Note) {
        self.stats.active.remove(block.kind.class, block.memory.bytes);
        self.stats.requested.change(block.kind.class, -(block.requested as i64));
        self.record(Action::FreeCompleted, block, note);
        if let Some(pool) = self.pools.get_mut(&block.pool) {
            pool.free.insert(block.memory, block.kind);
        }
    }

    /// The next block that is waiting, in turn, so that a stalled stream holds up no other's.
    #[inline]
    pub fn next_waiting(&mut self) -> Option<(DeviceAddress, QueuedWork)> {
        let next = self.waiting.range(self.asked_last.byte_add(1)..).next().or_else(|| self.waiting.first_key_value());
        let (&start, Waiting { work, .. }) = next?;
        self.asked_last = start;
        Some((start, work.clone()))
    }

    /// Ends the wait of the block that now starts here, if its work is known to be over.
    pub fn complete_if_over(&mut self, start: DeviceAddress) {
        if self.waiting.get(&start).is_some_and(|waiting| waiting.work.is_over()) {
            self.complete_at(start);
        }
    }

    /// Ends the waits of those blocks of `stream` whose captured work its next node will follow.
    pub fn complete_in_capture(&mut self, stream: RawStream) {
        let Some(followed) = settings::graph_calls().and_then(|calls| self.ancestry.of(stream, calls)) else { return };
        let is_followed = |_: &DeviceAddress, waiting: &mut Waiting| {
            waiting.block.kind.stream == stream && waiting.captured.as_ref().is_some_and(|work| followed.covers(work))
        };
        for (_, Waiting { block, .. }) in Vec::from_iter(self.waiting.extract_if(.., is_followed)) {
            self.complete(&block, &block.note);
        }
    }

    pub fn complete_at(&mut self, start: DeviceAddress) {
        self.waiting.remove(&start).inspect(|Waiting { block, .. }| self.complete(block, &block.note));
    }

    /// For memory that the library has found another use for, which it does only behind the work on it.
    fn complete_within(&mut self, memory: Extent) {
        while let Some((&start, Waiting { block, .. })) = self.waiting.range(..memory.end()).next_back()
            && block.memory.end() > memory.start
        {
            self.complete_at(start);
        }
    }

    pub fn relabel(&mut self, memory: Extent, label: Option<Label>) {
        self.complete_within(memory);
        self.segments.relabel(memory, label, &mut self.stats);
    }

    /// Gives a pool a new piece.
    pub fn add_piece(&mut self, id: PoolId, memory: Memory, stream: RawStream, class: SizeClass, merges: bool) {
        // NCCL registers a pool's segments in this order, which must be the same on every rank.
        let (extent, supplied) = (memory.extent(), matches!(memory, Memory::Supplied(_)).then_some(self.supplied));
        self.supplied = self.supplied.saturating_add(supplied.is_some().into());
        let kind = self.pools.entry(id).or_default().add(memory, stream, class, merges);
        self.relabel(extent, Some(Label { pool: id, kind, supplied }));
    }

    /// Takes out the pieces that are leaving, and whose work is known to be over.
    pub fn take_left(&mut self) -> Vec<Memory> {
        let left: Vec<_> =
            self.leaving.extract_if(.., |(work, _)| work.is_over()).flat_map(|(_, pieces)| pieces).collect();
        for memory in &left {
            let label = matches!(memory, Memory::Cached(_)).then(|| Label::shared(SizeClass::Large));
            self.relabel(memory.extent(), label);
        }
        left
    }

    #[inline]
    fn record(&self, action: Action, block: &Block, note: &Note) {
        let asked = Extent { bytes: block.requested, ..block.memory };
        history::record(action, self.device, asked, block.kind.stream, block.pool, note);
    }
}
