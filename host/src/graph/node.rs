//! A node as it is recorded, before the driver is given it.

use std::panic::Location as Caller;

use crate::driver::{Access, Extent, Launch, Location, Origin, RawEvent, RawNode};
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

/// Takes a launch to the driver.
pub type PassLaunch<'a> = &'a mut dyn FnMut(&Launch<'_>) -> Result<()>;

/// A kernel and its arguments, whatever their types.
pub trait NodeLaunch: Send {
    fn relocate(&mut self, relocate: Relocate<'_>);

    fn pass(&self, to: PassLaunch<'_>) -> Result<()>;

    /// Whether each of its operands that [follows a length](crate::buffer::Region::followed) is to. Otherwise none is.
    fn follows_lengths(&self) -> bool;

    /// As `pass`, with the present lengths, unless those are what it last passed.
    fn pass_if_resized(&mut self, to: PassLaunch<'_>) -> Result<()>;
}

/// What a node does.
pub enum Action {
    Launch(Origin, Box<dyn NodeLaunch>),
    Copy { origin: Origin, from: Location, to: Location, bytes: usize },
    Record(RawEvent),
    Library(LibraryWork),
}

/// Nodes that the driver has captured from another library.
pub struct LibraryWork {
    /// Those that follow no other of them, each with the parents that it has so far.
    pub first: Vec<(RawNode, Vec<RawNode>)>,
    pub last: Vec<RawNode>,
}
