//! Random safe programs. Any step may come anywhere: one that does not apply does nothing.

use std::ops::Range;
use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::{collection, option};
use tidegate::{DriverCall, Source};

use crate::support::{KIB, MIB};

pub const STREAMS: usize = 3;
pub const SLOTS: usize = 5;
pub const GRAPHS: usize = 2;
pub const NODES: usize = 6;
const MOST_CELLS: usize = 6;
const STEPS_IN_ALL_THREADS: usize = 80;

#[derive(Clone, Debug)]
pub struct Program {
    /// The most device memory that it may hold.
    pub limit: Option<usize>,
    /// The steps of each thread, each with the stream that it is on.
    pub threads: Vec<Vec<(StreamIndex, Step)>>,
}

/// Each is an index into the player's table of them.
type SlotIndex = usize;
type StreamIndex = usize;
type GraphIndex = usize;

#[derive(Clone, Debug)]
pub enum Step {
    /// Replaces the slot's buffer with a new one, and writes its first cell.
    Allocate(SlotIndex, Kind, Shape),
    Drop(SlotIndex),
    /// Moves the buffer's upper part to the next slot.
    Split(Cell),
    /// Takes back the next slot's buffer, if it is the part that follows.
    Join(SlotIndex),
    /// Makes the buffer read-only, with a second owner in the next slot.
    Share(SlotIndex),
    RecordStream(SlotIndex),
    Write(Cell, Writer),
    /// From the first to the second.
    Copy(Cell, Cell),
    Check(Cell, Reader),
    Sleep(Duration),
    Stall,
    ReleaseStalls,
    WaitStream(StreamIndex),
    RecordEvent,
    WaitEvent,
    Query,
    Synchronize,
    ReplaceStream(StreamKind),
    Trim,
    /// Replaces a graph with a new one.
    Capture {
        graph: GraphIndex,
        is_pooled: bool,
        nodes: Vec<Node>,
    },
    Replay(GraphIndex),
}

/// What a graph does.
#[derive(Clone, Copy, Debug)]
pub enum Node {
    Write(Cell, Writer),
    /// By way of this many temporaries.
    Copy {
        from: Cell,
        to: Cell,
        relays: usize,
    },
    /// Copies to a new buffer, which takes the next slot when the capture has ended.
    Result(Cell),
    Layer,
}

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Device(Source),
    Pinned,
    PinnedInPlace,
    HostAccessible,
}

/// A buffer is a row of cells. Work touches only the start of each, so that large buffers are cheap.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub cells: usize,
    pub cell_bytes: usize,
}

/// A cell of the buffer in a slot. The index wraps around.
#[derive(Clone, Copy, Debug)]
pub struct Cell {
    pub slot: usize,
    pub index: usize,
}

#[derive(Clone, Copy, Debug)]
pub enum Writer {
    Fill,
    SlowFill(Duration),
    /// In place if the host can reach the buffer, and otherwise by an upload.
    Host,
}

#[derive(Clone, Copy, Debug)]
pub enum Reader {
    /// Its verdict is collected at the end, so the host runs ahead.
    Kernel,
    /// In place if the host can reach the buffer, and otherwise by a download.
    Host,
}

#[derive(Clone, Copy, Debug)]
pub enum StreamKind {
    New,
    /// Its raw handle has been handed out.
    Exposed,
    Adopted,
    Default,
}

/// What a simulated device is like. A GPU is what it is.
#[derive(Clone, Debug)]
pub struct Machine {
    pub seed: u64,
    pub is_explored: bool,
    /// Whether there is a second device, which has one of the streams.
    pub has_peer: bool,
    pub virtual_memory: bool,
    /// Whether the program's limit is the size of the card, which gives no warning before it is full.
    pub limit_is_the_card: bool,
}

pub fn program(threads: Range<usize>) -> impl Strategy<Value = Program> {
    let steps = collection::vec((0..STREAMS, step()), 0..STEPS_IN_ALL_THREADS / threads.start);
    let limit = option::weighted(0.6, (2..=8usize).prop_map(|pages| pages * 2 * MIB));
    (limit, collection::vec(steps, threads)).prop_map(|(limit, threads)| Program { limit, threads })
}

pub fn machine() -> impl Strategy<Value = Machine> {
    use proptest::bool::weighted;
    (any::<u64>().no_shrink(), weighted(0.7), weighted(0.15), weighted(0.75), weighted(0.3)).prop_map(
        |(seed, is_explored, has_peer, virtual_memory, limit_is_the_card)| Machine {
            seed,
            is_explored,
            has_peer,
            virtual_memory,
            limit_is_the_card,
        },
    )
}

/// Driver calls that are to fail: a kind, and which of that kind.
pub fn failures() -> impl Strategy<Value = Vec<(DriverCall, u64)>> {
    // Two at most, because a background free gives up after its third failure.
    collection::vec((select(DriverCall::ALL), 1..6u64), 1..=2)
}

fn step() -> impl Strategy<Value = Step> {
    let slot = || 0..SLOTS;
    let delay = || (0..200u64).prop_map(Duration::from_micros);
    let writer = prop_oneof![2 => Just(Writer::Fill), 1 => delay().prop_map(Writer::SlowFill), 1 => Just(Writer::Host)];
    let node = prop_oneof![
        3 => (cell(), writer.clone()).prop_map(|(cell, writer)| Node::Write(cell, writer)),
        5 => (cell(), cell(), 0..4usize).prop_map(|(from, to, relays)| Node::Copy { from, to, relays }),
        1 => cell().prop_map(Node::Result),
        1 => Just(Node::Layer),
    ];
    let capture = (0..GRAPHS, any::<bool>(), collection::vec(node, 0..=NODES));
    let reader = prop_oneof![4 => Just(Reader::Kernel), 1 => Just(Reader::Host)];
    let stream_kind = select(&[StreamKind::New, StreamKind::Exposed, StreamKind::Adopted, StreamKind::Default][..]);
    prop_oneof![
        20 => (slot(), kind_and_shape()).prop_map(|(slot, (kind, shape))| Step::Allocate(slot, kind, shape)),
        4 => slot().prop_map(Step::Drop),
        5 => (slot(), 0..MOST_CELLS).prop_map(|(slot, index)| Step::Split(Cell { slot, index })),
        5 => slot().prop_map(Step::Join),
        1 => slot().prop_map(Step::Share),
        1 => slot().prop_map(Step::RecordStream),
        14 => (cell(), writer).prop_map(|(cell, writer)| Step::Write(cell, writer)),
        12 => (cell(), cell()).prop_map(|(from, to)| Step::Copy(from, to)),
        16 => (cell(), reader).prop_map(|(cell, reader)| Step::Check(cell, reader)),
        2 => delay().prop_map(Step::Sleep),
        4 => Just(Step::Stall),
        5 => capture.prop_map(|(graph, is_pooled, nodes)| Step::Capture { graph, is_pooled, nodes }),
        12 => (0..GRAPHS).prop_map(Step::Replay),
        2 => (0..STREAMS).prop_map(Step::WaitStream),
        2 => stream_kind.prop_map(Step::ReplaceStream),
        3 => select(vec![Step::RecordEvent, Step::WaitEvent]),
        6 => select(vec![Step::ReleaseStalls, Step::Query, Step::Synchronize, Step::Trim]),
    ]
}

/// Mostly the first, so that accesses meet.
fn cell() -> impl Strategy<Value = Cell> {
    (0..SLOTS, prop_oneof![2 => Just(0), 1 => 0..MOST_CELLS]).prop_map(|(slot, index)| Cell { slot, index })
}

fn kind_and_shape() -> impl Strategy<Value = (Kind, Shape)> {
    // Round sizes make the cells of a new buffer fall on those of the old, and the odd one cuts pages.
    const ANY: &[usize] = &[256, 256, 256 * KIB, 768 * KIB + 256, MIB];
    let of = |kind, sizes: &'static [usize]| {
        (1..=MOST_CELLS, select(sizes)).prop_map(move |(cells, cell_bytes)| (kind, Shape { cells, cell_bytes }))
    };
    prop_oneof![
        22 => of(Kind::Device(Source::Caching), ANY),
        4 => of(Kind::Device(Source::DriverPool), ANY),
        1 => of(Kind::Device(Source::Plain), ANY),
        4 => of(Kind::Pinned, &[256]),
        1 => of(Kind::HostAccessible, &[256]),
        1 => of(Kind::PinnedInPlace, &[256]),
    ]
}
