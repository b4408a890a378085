//! Random code, run eagerly and then as graphs, with the user's writes between the runs.
//!
//! A buffer that the code allocates and does not drop outlives the capture. For the eager runs, it is allocated once
//! beforehand. Work touches only the start of each of a buffer's cells, so that large buffers are cheap.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Duration;

use proptest::collection;
use proptest::prelude::*;
use proptest::sample::select;
use test_kernels::features::{self, parameters};
use tidegate::{Buffer, ContextProgress, Device, Error, GraphPool, Kernel, LaunchConfig, Out, Result, Stream};

use crate::library::library_copy;
use crate::support::{GRANULE, KIB};

const CELLS: usize = 3;
const WORDS: usize = 64;
/// The first has a buffer that all the graphs share, and the others are for what each allocates.
const SLOTS: usize = 4;
const GRAPHS: usize = 3;
const OPERATIONS: usize = 30;

/// How many times the eager code's memory must be enough.
const MULTIPLE: usize = 4;

#[derive(Clone, Debug)]
pub struct Program {
    codes: Vec<Code>,
    /// Each with the stream that it is on.
    steps: Vec<(usize, Step)>,
}

#[derive(Clone, Debug)]
struct Code {
    operations: Vec<Operation>,
    /// Which of its own slots it returns.
    returned: [bool; SLOTS],
    is_pooled: bool,
    room: Room,
}

/// What the limit leaves for a capture.
#[derive(Clone, Copy, Debug)]
enum Room {
    Unlimited,
    Enough,
    /// So many quarters of what the code takes eagerly. The capture may be refused.
    Quarters(usize),
}

type Slot = usize;
/// A slot, and a cell of its buffer.
type Cell = (Slot, usize);

/// Any may come anywhere: one that does not apply, or that would read stale memory, does nothing.
#[derive(Clone, Copy, Debug)]
enum Operation {
    Allocate {
        slot: Slot,
        cell_words: usize,
    },
    Drop(Slot),
    Fill(Cell),
    AddOne(Cell),
    Copy {
        from: Cell,
        to: Cell,
        by: Copier,
    },
    /// Replaces the slot's buffer with a chain of others, whose cells each grow by `growth` words.
    Chain {
        slot: Slot,
        links: usize,
        growth: isize,
        by: Copier,
    },
    /// Lends a whole buffer for writing, to a library that leaves it as it was.
    Lend(Slot),
    AskAddress(Slot),
    SplitAndJoin(Cell),
    Sleep,
    Layer,
}

#[derive(Clone, Copy, Debug)]
enum Copier {
    Copy,
    Gather,
    Library,
}

/// A step runs one of the codes, or writes to a buffer that the user holds.
#[derive(Clone, Copy, Debug)]
enum Step {
    Run { code: usize },
    Write { buffer: usize, cell: usize },
}

pub fn program() -> impl Strategy<Value = Program> {
    let (slot, cell) = (|| 1..SLOTS, || (0..SLOTS, 0..CELLS));
    let by = || select(&[Copier::Copy, Copier::Copy, Copier::Gather, Copier::Library][..]);
    let cell_words = select(&[WORDS, WORDS, 16 * KIB, 64 * KIB, 100 * KIB + WORDS][..]);
    let chain = (slot(), 1..25usize, select(&[0, 0, 64, 2048, -64, -2048][..]), by());
    let operation = prop_oneof![
        6 => (slot(), cell_words).prop_map(|(slot, cell_words)| Operation::Allocate { slot, cell_words }),
        2 => slot().prop_map(Operation::Drop),
        5 => cell().prop_map(Operation::Fill),
        3 => cell().prop_map(Operation::AddOne),
        8 => (cell(), cell(), by()).prop_map(|(from, to, by)| Operation::Copy { from, to, by }),
        2 => chain.prop_map(|(slot, links, growth, by)| Operation::Chain { slot, links, growth, by }),
        2 => slot().prop_map(Operation::Lend),
        2 => slot().prop_map(Operation::AskAddress),
        1 => cell().prop_map(Operation::SplitAndJoin),
        1 => select(&[Operation::Sleep, Operation::Layer][..]),
    ];
    let room = prop_oneof![Just(Room::Unlimited), Just(Room::Enough), (3..8usize).prop_map(Room::Quarters)];
    let code = (collection::vec(operation, 0..=OPERATIONS), any::<[bool; SLOTS]>(), any::<bool>(), room)
        .prop_map(|(operations, returned, is_pooled, room)| Code { operations, returned, is_pooled, room });
    let step = prop_oneof![
        (0..GRAPHS).prop_map(|code| Step::Run { code }),
        (0..GRAPHS * SLOTS, 0..CELLS).prop_map(|(buffer, cell)| Step::Write { buffer, cell }),
    ];
    (collection::vec(code, 1..=GRAPHS), collection::vec((0..2usize, step), 1..12))
        .prop_map(|(codes, steps)| Program { codes, steps })
}

/// Panics unless the graphs leave what the eager code does in each buffer that the user holds.
pub fn check(device: &Device, program: &Program) -> Result<()> {
    let (streams, pool) = ([device.stream()?, device.stream()?], GraphPool::new());
    let add_one = device.load_kernels(features::KERNELS)?.get(parameters::add_one)?;
    let mut eager = vec![streams[0].alloc(CELLS * WORDS)?];
    let mut captured = vec![streams[0].alloc(CELLS * WORDS)?];

    let mut graphs = Vec::new();
    for code in &program.codes {
        // A first run, on a buffer of its own, shows what the code returns and how much memory it takes.
        let (stream, mut scratch) = (&streams[0], streams[0].alloc(CELLS * WORDS)?);
        let before = (device.reset_peaks(), device.memory_stats().live_bytes).1;
        let (origins, returned): (Vec<_>, Vec<_>) =
            run(stream, &add_one, code, &mut scratch, &[], Vec::new())?.into_iter().unzip();
        let bytes = device.memory_stats().peak_live_bytes - before;

        device.synchronize().and_then(|()| device.trim())?;
        let room = match code.room {
            Room::Unlimited => None,
            // Small and large blocks each end in a page that is not full.
            Room::Enough => Some(MULTIPLE * bytes + 2 * GRANULE).filter(|_| device.info().virtual_memory),
            Room::Quarters(quarters) => Some((bytes * quarters / 4).next_multiple_of(GRANULE)),
        };
        device.set_memory_limit(room.map(|room| device.memory_stats().held_bytes + room))?;
        let pool = if code.is_pooled { pool.clone() } else { GraphPool::new() };
        let capture =
            stream.capture_in(&pool, |stream| run(stream, &add_one, code, &mut captured[0], &origins, Vec::new()));
        device.set_memory_limit(None)?;
        let (graph, survivors) = match capture {
            Err(Error::OutOfMemory { .. }) if matches!(code.room, Room::Quarters(_)) => continue,
            outcome => outcome?,
        };
        graphs.push((code, graph, origins, eager.len()));
        eager.extend(returned);
        captured.extend(survivors.into_iter().map(|(_, buffer)| buffer));
    }

    let count = eager.len();
    let writes = (0..count * CELLS).map(|it| (0, Step::Write { buffer: it / CELLS, cell: it % CELLS }));
    for ((stream, step), value) in writes.chain(program.steps.iter().copied()).zip((1..).map(|it| it << 16)) {
        let stream = &streams[stream];
        match step {
            Step::Write { buffer, cell } => {
                for buffer in [&mut eager[buffer % count], &mut captured[buffer % count]] {
                    stream.fill(&mut buffer.view_mut(words(buffer.len(), cell))?, value)?;
                }
            }
            Step::Run { code } => {
                let Some((code, graph, origins, first)) = graphs.get(code % program.codes.len()) else { continue };
                let own = eager.drain(*first..first + origins.len()).collect();
                let own = run(stream, &add_one, code, &mut eager[0], origins, own)?;
                eager.splice(first..first, own.into_iter().map(|(_, buffer)| buffer));
                stream.replay(graph)?;
            }
        }
    }
    for (number, cell) in (0..count).flat_map(|number| (0..CELLS).map(move |cell| (number, cell))) {
        let read = |buffer: &Buffer<u32>| streams[1].download(&buffer.view(words(buffer.len(), cell))?);
        assert_eq!(read(&captured[number])?, read(&eager[number])?, "cell {cell} of buffer {number}");
    }
    Ok(())
}

fn words(len: usize, cell: usize) -> Range<usize> {
    cell * (len / CELLS)..cell * (len / CELLS) + WORDS
}

/// Which of a run's allocations a buffer is.
type Origin = usize;

struct Local {
    buffer: Buffer<u32>,
    origin: Origin,
    is_defined: [bool; CELLS],
}

struct Run<'a> {
    stream: &'a Stream,
    add_one: &'a Kernel<(Out<u32>,)>,
    slots: [Option<Local>; SLOTS],
    allocated: usize,
    /// The allocations that are returned, and so have contents from the start.
    returned: &'a [Origin],
    /// Their buffers, if they have been allocated beforehand.
    ready: HashMap<Origin, Buffer<u32>>,
}

/// Runs or captures `code`, and gives what it returns.
fn run(
    stream: &Stream,
    add_one: &Kernel<(Out<u32>,)>,
    code: &Code,
    shared: &mut Buffer<u32>,
    returned: &[Origin],
    ready: Vec<Buffer<u32>>,
) -> Result<Vec<(Origin, Buffer<u32>)>> {
    let ready = returned.iter().copied().zip(ready).collect();
    let mut run = Run { stream, add_one, slots: Default::default(), allocated: 0, returned, ready };
    let buffer = std::mem::replace(shared, stream.alloc(0)?);
    run.slots[0] = Some(Local { buffer, origin: 0, is_defined: [true; CELLS] });
    let (mut recorder, mut layers) = (ContextProgress::pair(stream.device(), OPERATIONS).0, 0..);
    let outcome = code.operations.iter().zip(1..).try_for_each(|(&operation, value)| match operation {
        Operation::Layer => recorder.record(layers.next().unwrap(), stream),
        _ => run.apply(operation, value),
    });
    *shared = run.slots[0].take().unwrap().buffer;
    let kept =
        run.slots.into_iter().zip(code.returned).filter_map(|(local, is_returned)| local.filter(|_| is_returned));
    outcome.map(|()| kept.map(|local| (local.origin, local.buffer)).collect())
}

impl Run<'_> {
    fn apply(&mut self, operation: Operation, value: u32) -> Result<()> {
        let stream = self.stream;
        match operation {
            Operation::Allocate { slot, cell_words } => {
                self.slots[slot] = None;
                self.slots[slot] = Some(self.allocate(cell_words)?);
            }
            Operation::Drop(slot) => self.slots[slot] = None,
            Operation::Fill((slot, cell)) => {
                let Some(Local { buffer, is_defined, .. }) = &mut self.slots[slot] else { return Ok(()) };
                stream.fill(&mut buffer.view_mut(words(buffer.len(), cell))?, value)?;
                is_defined[cell] = true;
            }
            Operation::AddOne((slot, cell)) => {
                if let Some(Local { buffer, .. }) = self.slots[slot].as_mut().filter(|it| it.is_defined[cell]) {
                    let mut view = buffer.view_mut(words(buffer.len(), cell))?;
                    stream.launch(self.add_one, LaunchConfig::new(1, WORDS as u32), (&mut view,))?;
                }
            }
            Operation::Copy { from, to, by } => {
                if let Ok([Some(source), Some(target)]) = self.slots.get_disjoint_mut([from.0, to.0]) {
                    copy(stream, (source, from.1), (target, to.1), by)?;
                }
            }
            Operation::Chain { slot, links, growth, by } => {
                for _ in 0..links {
                    let Some(link) = self.slots[slot].take() else { break };
                    let mut next =
                        self.allocate((link.buffer.len() / CELLS).saturating_add_signed(growth).max(WORDS))?;
                    (0..CELLS).try_for_each(|cell| copy(stream, (&link, cell), (&mut next, cell), by))?;
                    self.slots[slot] = Some(next);
                }
            }
            Operation::Lend(slot) => {
                let lend = |local: &mut Local| stream.borrow_raw(|scope| scope.write(&mut local.buffer).map(drop));
                self.slots[slot].iter_mut().try_for_each(lend)?;
            }
            Operation::AskAddress(slot) => self.slots[slot].iter().for_each(|local| _ = local.buffer.address()),
            Operation::SplitAndJoin((slot, cell)) => {
                let Some(Local { buffer, is_defined, .. }) = &mut self.slots[slot] else { return Ok(()) };
                let mut rest = buffer.split_off(words(buffer.len(), cell).start)?;
                let filled = stream.fill(&mut rest.view_mut(..WORDS)?, value);
                buffer.join(rest)?;
                is_defined[cell] = filled.map(|()| true)?;
            }
            Operation::Sleep | Operation::Layer => stream.sleep(Duration::ZERO)?,
        }
        Ok(())
    }

    fn allocate(&mut self, cell_words: usize) -> Result<Local> {
        self.allocated += 1;
        let origin = self.allocated;
        let buffer = self.ready.remove(&origin).map_or_else(|| self.stream.alloc(CELLS * cell_words), Ok)?;
        Ok(Local { buffer, origin, is_defined: [self.returned.contains(&origin); CELLS] })
    }
}

fn copy(stream: &Stream, (source, from): (&Local, usize), (target, to): (&mut Local, usize), by: Copier) -> Result<()> {
    if !source.is_defined[from] {
        return Ok(());
    }
    let (from, range) = (source.buffer.view(words(source.buffer.len(), from))?, words(target.buffer.len(), to));
    target.is_defined[to] = true;
    match by {
        Copier::Copy => stream.copy(&from, &mut target.buffer.view_mut(range)?),
        Copier::Gather => stream.gather(&[from], &mut target.buffer.view_mut(range)?),
        // The library is lent all the rest too.
        Copier::Library => library_copy(stream, &from, &mut target.buffer.view_mut(range.start..)?),
    }
}
