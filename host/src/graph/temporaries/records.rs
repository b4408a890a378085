//! What a capture knows of its temporaries while it is under way.
//!
//! A node that does not name a fixed temporary may still reach it by its address. So its memory passes to the next one only
//! across an opaque node, which orders everything before it against everything after.

use std::collections::BTreeSet;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Weak};

use super::pool::GraphPool;
use super::slabs::{Slabs, if_room};
use crate::allocator::{ALIGNMENT, Group};
use crate::buffer::Region;
use crate::buffer::in_graphs::{GraphId, TemporaryId};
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
    graph: GraphId,
    pub slabs: Slabs,
    /// By id, which is by rising provisional address too.
    pub all: Vec<Record>,
    /// Any thread may drop a temporary, even one that holds this lock, so drops are queued for `collect`.
    drops: (Sender<TemporaryId>, Receiver<TemporaryId>),
    live_bytes: usize,
    /// The most that the same code has live when it runs eagerly.
    pub peak_bytes: usize,
    /// The node that work goes to next.
    node: NodeId,
    /// The nodes that are opaque, or that are to be made so.
    pub opaque: BTreeSet<NodeId>,
    /// Set once fixing one has failed, or the capture has ended. Nothing more is fixed then.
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

/// The real memory that a temporary was given before its capture ended.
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
    pub has_public_address: bool,
    /// Whether that was before its first use. The user may then rely on it, so it must not move.
    pub keeps_address: bool,
}

impl Temporaries {
    /// They are shared, since any thread may ask for a buffer's address.
    pub fn new(stream: &Stream, graph: GraphId, pool: &GraphPool) -> Arc<Mutex<Self>> {
        Arc::new_cyclic(|this: &Weak<Mutex<Self>>| {
            let (this, slabs, drops) = (this.clone(), Slabs::new(stream, pool), mpsc::channel());
            let (all, live_bytes, peak_bytes, node, opaque, failure) = Default::default();
            Mutex::new(Self { this, graph, slabs, all, drops, live_bytes, peak_bytes, node, opaque, failure })
        })
    }

    /// Fails unless `stream` can add to the capture.
    pub fn check_stream(&self, stream: &Stream) -> Result<()> {
        self.slabs.stream.device().enter()?.check_same(stream.device().id())?;
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn allocate(&mut self, bytes: usize, deadline: Deadline) -> Result<Arc<Temporary>> {
        self.collect();
        let live_bytes = self.live_bytes.saturating_add(bytes.next_multiple_of(ALIGNMENT));
        self.slabs.reserve(live_bytes, deadline)?;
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

    /// Notes that the next node uses `region`, which has passed `check`. Returns its extent, at the provisional address if it is a temporary.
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
    pub fn fix(&mut self, temporary: &Temporary, has_public_address: bool) -> Result<()> {
        self.collect();
        let record = &mut self.all[temporary.id.0];
        if let Some(fixed) = &mut record.fixed {
            fixed.has_public_address |= has_public_address;
            return Ok(());
        }
        let (bytes, since) = (record.bytes(), record.first_use.unwrap_or(self.node));
        let keeps_address = has_public_address && record.first_use.is_none();
        // Every use of the temporary already follows all the nodes before this one.
        let ordered = self.opaque.range(..=since).next_back().map_or(0, |&opaque| since.min(opaque + 1));
        let extent = self.find_room(bytes, ordered, since, keeps_address)?;
        let vacated = self.slabs.occupy(extent);
        if vacated.is_some_and(|vacated| vacated > ordered) {
            self.opaque.insert(since);
        }
        self.all[temporary.id.0].fixed =
            Some(Fixed { extent, since, until: None, is_reused: vacated.is_some(), has_public_address, keeps_address });
        temporary.move_to(extent.start);
        Ok(())
    }

    /// Memory that is free by the node `ordered` can be reused as it is. Memory that is free only by `since` makes that node
    /// opaque, so growing is better until the graph has too much. A temporary that must keep its address prefers to grow too,
    /// since if it survives, it can stay only in a slab of this graph's, and needs copies if others have used that.
    fn find_room(&mut self, bytes: usize, ordered: NodeId, since: NodeId, keeps_address: bool) -> Result<Extent> {
        let (has_too_much, slabs) = (self.slabs.own_bytes > 2 * self.peak_bytes, &mut self.slabs);
        let reused = if has_too_much {
            slabs.find(bytes, ordered, keeps_address).or_else(|| slabs.find(bytes, since, keeps_address))
        } else {
            (!keeps_address).then(|| slabs.find(bytes, ordered, false)).flatten()
        };
        if let Some(reused) = reused {
            return Ok(reused);
        }
        let found = if_room(slabs.grow(bytes, bytes, Deadline::now()))?.or_else(|| slabs.find(bytes, since, false));
        found.map_or_else(|| slabs.grow(bytes, bytes, Deadline::Never), Ok)
    }

    /// Takes note of those that have been dropped.
    pub fn collect(&mut self) {
        let vacated = self.node + usize::from(self.opaque.contains(&self.node));
        while let Ok(TemporaryId(id)) = self.drops.1.try_recv() {
            self.live_bytes -= self.all[id].bytes();
            if let Some(fixed) = &mut self.all[id].fixed {
                fixed.until = Some(vacated);
                self.slabs.vacate(fixed.extent, vacated);
            }
        }
    }
}

impl Placer for Mutex<Temporaries> {
    fn allocate(&self, stream: &Stream, bytes: usize, deadline: Deadline) -> Result<Arc<Temporary>> {
        let mut temporaries = self.lock();
        temporaries.check_stream(stream).and_then(|()| temporaries.allocate(bytes, deadline))
    }

    fn group(&self) -> Option<Arc<Group>> {
        self.lock().slabs.group.clone()
    }

    fn disclose(&self, temporary: &Temporary) {
        let mut temporaries = self.lock();
        if temporaries.failure.is_none() {
            temporaries.failure = temporaries.fix(temporary, true).err();
        }
    }
}
