//! The buffers that a capture allocates, while it is under way.
//!
//! Each begins at a provisional address, and is placed when the capture ends and its whole life is known. The exception
//! is one whose address is given out, to another library or by `address`. That is *fixed* in real memory at once, and
//! since anything may then reach it, the memory passes from one to the next only across an opaque node.

use std::collections::BTreeSet;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Weak};

use super::pieces::{Pieces, if_room};
use super::pool::GraphPool;
use crate::allocator::ALIGNMENT;
use crate::buffer::Region;
use crate::buffer::in_graphs::{GraphEntry, TemporaryId};
use crate::buffer::temporary::{Placer, Temporary};
use crate::driver::Extent;
use crate::error::{Error, Result};
use crate::graph::node::{NodeId, Visibility};
use crate::id::DeviceAddress;
use crate::primitives::Mutex;
use crate::stream::Stream;
use crate::wait::Deadline;

/// Provisional addresses begin here, far above any device's.
const PROVISIONAL: DeviceAddress = DeviceAddress::new(1 << 62);

pub struct Temporaries {
    this: Weak<dyn Placer>,
    graph: GraphEntry,
    pub pieces: Pieces,
    /// By id, which is by rising provisional address too.
    pub all: Vec<Record>,
    drops: (Sender<TemporaryId>, Receiver<TemporaryId>),
    live_bytes: usize,
    /// The most that the same code has live when it runs eagerly.
    pub peak_bytes: usize,
    /// The node that work goes to next.
    pub node: NodeId,
    /// The nodes that are opaque, or that are to be made so.
    pub opaque: BTreeSet<NodeId>,
    /// Why nothing more can be fixed.
    pub failure: Option<Error>,
}

pub struct Record {
    pub provisional: Extent,
    pub temporary: Weak<Temporary>,
    first_use: Option<NodeId>,
    pub fixed: Option<Fixed>,
}

impl Record {
    /// The memory that it takes.
    pub fn bytes(&self) -> usize {
        self.provisional.bytes.next_multiple_of(ALIGNMENT)
    }
}

#[derive(Clone, Copy)]
pub struct Fixed {
    pub extent: Extent,
    /// The first node that may use it.
    pub since: NodeId,
    /// The first that no longer may, once it has been dropped.
    pub until: Option<NodeId>,
    /// Whether an earlier temporary had some of the memory.
    pub is_reused: bool,
    /// Whether `address` has given it out, so that nodes which do not name it may use it.
    pub is_disclosed: bool,
    /// Whether that was before its first use, so that the user may keep the address.
    pub is_final: bool,
}

impl Temporaries {
    /// They are shared, since any thread may ask for a buffer's address.
    pub fn new(stream: &Stream, graph: GraphEntry, pool: &GraphPool) -> Arc<Mutex<Self>> {
        Arc::new_cyclic(|this: &Weak<Mutex<Self>>| {
            let (this, pieces, drops) = (this.clone(), Pieces::new(stream, pool), mpsc::channel());
            let (all, live_bytes, peak_bytes, node, opaque, failure) = Default::default();
            Mutex::new(Self { this, graph, pieces, all, drops, live_bytes, peak_bytes, node, opaque, failure })
        })
    }

    /// Fails unless `stream` can add to the capture.
    pub fn check_stream(&self, stream: &Stream) -> Result<()> {
        self.pieces.stream.device().enter()?.check_same(stream.device().id())?;
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn allocate(&mut self, bytes: usize, deadline: Deadline) -> Result<Arc<Temporary>> {
        self.collect();
        let live_bytes = self.live_bytes.saturating_add(bytes.next_multiple_of(ALIGNMENT));
        self.pieces.reserve(live_bytes, deadline)?;
        (self.live_bytes, self.peak_bytes) = (live_bytes, self.peak_bytes.max(live_bytes));
        // With a gap, an empty view at the end of one is not taken for the start of the next.
        let start =
            self.all.last().map_or(PROVISIONAL, |last| last.provisional.start.byte_add(last.bytes() + ALIGNMENT));
        let id = TemporaryId(self.all.len());
        let temporary = Arc::new(Temporary::new(id, self.graph, self.this.clone(), start, self.drops.0.clone()));
        let provisional = Extent { start, bytes };
        self.all.push(Record { provisional, temporary: Arc::downgrade(&temporary), first_use: None, fixed: None });
        Ok(temporary)
    }

    /// Fails for another capture's.
    pub fn check(&self, temporary: &Temporary) -> Result<()> {
        temporary.capture.ptr_eq(&self.this).then_some(()).ok_or_else(Temporary::refusal)
    }

    /// Notes that the next node uses `region`, which has passed `check`. Returns its bytes as the node knows them.
    pub fn note_use(&mut self, region: Region<'_>) -> Extent {
        let Some(temporary) = region.temporary else { return region.extent };
        let record = &mut self.all[temporary.id.0];
        record.first_use.get_or_insert(self.node);
        let offset = region.extent.start.bytes_from(region.allocation);
        Extent { start: record.provisional.start.byte_add(offset), ..region.extent }
    }

    /// Work goes to the next node until `end_node`. A temporary that is dropped meanwhile may have been used by it.
    pub fn begin_node(&mut self, visibility: Visibility) {
        self.collect();
        self.opaque.extend((visibility == Visibility::Opaque).then_some(self.node));
    }

    pub fn end_node(&mut self) {
        self.collect();
        self.node += 1;
    }

    /// Moves a temporary to real memory, unless it is there already.
    pub fn fix(&mut self, temporary: &Temporary, is_disclosed: bool) -> Result<()> {
        self.collect();
        let (bytes, Record { first_use, fixed, .. }) =
            (self.all[temporary.id.0].bytes(), &mut self.all[temporary.id.0]);
        if let Some(fixed) = fixed {
            fixed.is_disclosed |= is_disclosed;
            return Ok(());
        }
        let (since, is_final) = (first_use.unwrap_or(self.node), is_disclosed && first_use.is_none());
        // All the nodes before this one come before every use of the temporary.
        let behind = self.opaque.range(..=since).next_back().map_or(0, |&opaque| since.min(opaque + 1));
        let extent = self.find_room(bytes, [behind, since], is_final)?;
        let vacated = self.pieces.occupy(extent);
        self.opaque.extend(vacated.is_some_and(|vacated| vacated > behind).then_some(since));
        self.all[temporary.id.0].fixed =
            Some(Fixed { extent, since, until: None, is_reused: vacated.is_some(), is_disclosed, is_final });
        temporary.move_to(extent.start);
        Ok(())
    }

    /// Memory that is free from `behind` on costs nothing, and from `since` on, one more opaque node. A final address
    /// had better be of new memory, and if it is of another graph's, it cannot be kept.
    fn find_room(&mut self, bytes: usize, [behind, since]: [NodeId; 2], is_final: bool) -> Result<Extent> {
        let (is_wasteful, pieces) = (self.pieces.own_bytes() > 2 * self.peak_bytes, &mut self.pieces);
        let cheap = (is_wasteful || !is_final).then(|| pieces.find(bytes, behind, is_final)).flatten();
        if let Some(found) = cheap.or_else(|| is_wasteful.then(|| pieces.find(bytes, since, is_final))?) {
            return Ok(found);
        }
        let found = if_room(pieces.grow(bytes, bytes, Deadline::now()))?.or_else(|| pieces.find(bytes, since, false));
        found.map_or_else(|| pieces.grow(bytes, bytes, Deadline::Never), Ok)
    }

    /// Takes note of those that have been dropped.
    pub fn collect(&mut self) {
        let vacated = self.node + usize::from(self.opaque.contains(&self.node));
        while let Ok(TemporaryId(id)) = self.drops.1.try_recv() {
            self.live_bytes -= self.all[id].bytes();
            if let Some(fixed) = &mut self.all[id].fixed {
                fixed.until = Some(vacated);
                self.pieces.vacate(fixed.extent, vacated);
            }
        }
    }
}

impl Placer for Mutex<Temporaries> {
    fn allocate(&self, stream: &Stream, bytes: usize, deadline: Deadline) -> Result<Arc<Temporary>> {
        let mut temporaries = self.lock();
        temporaries.check_stream(stream).and_then(|()| temporaries.allocate(bytes, deadline))
    }

    fn disclose(&self, temporary: &Temporary) {
        let mut temporaries = self.lock();
        if temporaries.failure.is_none() {
            temporaries.failure = temporaries.fix(temporary, true).err();
        }
    }
}
