//! A node as it is recorded, before the driver is given it.

use std::panic::Location as Caller;

use crate::driver::{Access, Extent, Location, Origin, RawEvent, RawNode, Work};
use crate::error::Result;
use crate::id::DeviceAddress;

/// A node's place in the order of capture.
pub type NodeId = usize;

/// Whether some work's operands say all that it depends on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Visibility {
    Clear,
    /// It follows every node before it, and every node after it follows it.
    Opaque,
}

pub struct Node {
    pub name: String,
    pub caller: &'static Caller<'static>,
    /// No extent is empty. Until placement, a temporary's are at its provisional addresses, so no two temporaries conflict.
    pub accesses: Vec<(Extent, Access)>,
    /// For a kernel that may overlap its parents: the last so many `accesses` are the reads before `wait_for_earlier`.
    pub early_reads: Option<usize>,
    pub visibility: Visibility,
}

/// Gives the real address for a provisional one, and any other as it is.
pub type Relocate<'a> = &'a dyn Fn(DeviceAddress) -> DeviceAddress;

/// Work that relocates its addresses, and then passes itself on to be made a node.
pub type Deferred = Box<dyn Fn(Relocate<'_>, &dyn Fn(Work<'_>) -> Result<RawNode>) -> Result<RawNode>>;

/// What a node does.
pub enum Action {
    Work(Origin, Deferred),
    Record(RawEvent),
    Library(LibraryWork),
}

/// Nodes that the driver has captured from another library.
pub struct LibraryWork {
    /// Those that follow no other of them, each with the parents that it has so far.
    pub first: Vec<(RawNode, Vec<RawNode>)>,
    pub last: Vec<RawNode>,
}

impl Action {
    pub fn copy(origin: Origin, from: Location, to: Location, bytes: usize) -> Self {
        let work: Deferred = Box::new(move |relocate, add| {
            let [from, to] = [from, to].map(|end| Location { address: relocate(end.address), ..end });
            add(Work::Copy { from, to, bytes })
        });
        Self::Work(origin, work)
    }
}
