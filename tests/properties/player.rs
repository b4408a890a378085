//! Runs a program's steps on a device, and checks every read against the oracle.
//!
//! Threads run side by side. A step holds its slots' locks as the borrow rules demand, shared for a read
//! and alone for a write, and updates the oracle under them. So the oracle has the order that the threads
//! really took.

use std::panic::resume_unwind;
use std::sync::{Mutex, RwLock, RwLockWriteGuard};
use std::thread;
use std::time::Duration;

use tidegate::{
    AllocOptions, Device, Error, Event, GraphPool, HostAccessibleAllocator, Result, Stall, Stream, Verification,
};

use crate::graphs::CheckedGraph;
use crate::oracle::{CheckedBuffer, LiveBlocks, Memory, WORDS, fresh_value};
use crate::program::{Cell, GRAPHS, Kind, Program, Reader, SLOTS, STREAMS, Shape, Step, StreamKind, Writer};

/// Longer than the steps behind a stall take to queue. It is short because a thread, or the driver
/// itself, can come to wait for a stall that nobody is about to release.
const STALL_BOUND: Duration = Duration::from_millis(2);

type Slot = Option<CheckedBuffer>;

pub struct Player<'a> {
    program: &'a Program,
    has_peer: bool,
    /// Whether driver calls have been set to fail.
    expects_failures: bool,
    streams: [Mutex<Stream>; STREAMS],
    /// The streams whose handles have been adopted.
    lenders: Mutex<Vec<Stream>>,
    slots: [RwLock<Slot>; SLOTS],
    graphs: [Mutex<Option<CheckedGraph>>; GRAPHS],
    pool: GraphPool,
    live: LiveBlocks,
    event: Mutex<Option<Event>>,
    stalls: Mutex<Vec<Stall>>,
    verifications: Mutex<Vec<(Cell, Verification)>>,
}

/// Repeats `call` past the failures that were injected, of which each happens once.
pub fn retry<T>(expects_failures: bool, mut call: impl FnMut() -> Result<T>) -> Result<T> {
    let mut outcome = call();
    for _ in 0..2 {
        if expects_failures && matches!(outcome, Err(Error::Driver { .. })) {
            outcome = call();
        }
    }
    outcome
}

impl<'a> Player<'a> {
    pub fn new(devices: &[Device], program: &'a Program, expects_failures: bool) -> Result<Self> {
        let stream =
            |number: usize| retry(expects_failures, || devices[number % devices.len()].stream()).map(Mutex::new);
        Ok(Self {
            program,
            has_peer: devices.len() > 1,
            expects_failures,
            streams: [stream(0)?, stream(1)?, stream(2)?],
            lenders: Mutex::default(),
            slots: Default::default(),
            graphs: Default::default(),
            pool: GraphPool::new(),
            live: LiveBlocks::default(),
            event: Mutex::default(),
            stalls: Mutex::default(),
            verifications: Mutex::default(),
        })
    }

    /// Runs the program and drops its buffers without waiting. Then it calls `with_work_in_flight`, and
    /// only after that waits for the verdicts. The streams returned must live until all memory is freed.
    pub fn play(self, with_work_in_flight: impl FnOnce(&Stream) -> Result<()>) -> Result<Vec<Stream>> {
        let (first, others) = self.program.threads.split_first().expect("a program has a thread");
        thread::scope(|scope| {
            let others: Vec<_> = others.iter().map(|steps| scope.spawn(|| self.run(steps))).collect();
            self.run(first)?;
            others.into_iter().try_for_each(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)))
        })?;
        let last_reads = (0..SLOTS).map(|slot| (slot % STREAMS, Step::Check(Cell { slot, index: 0 }, Reader::Kernel)));
        self.run(&last_reads.collect::<Vec<_>>())?;

        drop((self.slots, self.graphs));
        with_work_in_flight(&self.streams[0].lock().unwrap())?;
        for (cell, verification) in self.verifications.into_inner().unwrap() {
            assert_eq!(retry(self.expects_failures, || verification.wait())?, None, "a kernel read {cell:?} wrong");
        }
        Ok(self.lenders.into_inner().unwrap())
    }

    fn run(&self, steps: &[(usize, Step)]) -> Result<()> {
        for (number, step) in steps {
            match self.step(*number, step.clone()) {
                // A step that fails must have changed nothing, so the oracle stands.
                Err(Error::Driver { .. }) if self.expects_failures => {}
                Err(Error::OutOfMemory { .. }) if self.program.limit.is_some() => {}
                Err(Error::WrongDevice { .. }) if self.has_peer => {}
                outcome => outcome?,
            }
        }
        self.release_stalls();
        Ok(())
    }

    fn step(&self, number: usize, step: Step) -> Result<()> {
        let stream = &self.stream(number);
        let device = stream.device();
        match step {
            Step::Allocate(slot, kind, shape) => {
                drop(self.slots[slot].write().unwrap().take());
                let mut buffer = CheckedBuffer::new(self.allocate(stream, kind, shape)?, shape, &self.live)?;
                self.write(stream, &mut buffer, 0, Writer::Fill)?;
                *self.slots[slot].write().unwrap() = Some(buffer);
            }
            Step::Drop(slot) => *self.slots[slot].write().unwrap() = None,
            Step::Split(Cell { slot, index }) => {
                let (mut lower, mut upper) = self.with_next(slot);
                if let Some(rest) = lower.as_mut().map(|buffer| buffer.split_off(index)).transpose()?.flatten() {
                    *upper = Some(rest);
                }
            }
            Step::Join(slot) => {
                let (mut lower, mut upper) = self.with_next(slot);
                if let (Some(lower), Some(next)) = (&mut *lower, &*upper)
                    && lower.is_followed_by(next)?
                {
                    lower.join(upper.take().unwrap())?;
                }
            }
            Step::Share(slot) => {
                let (mut first, mut second) = self.with_next(slot);
                if let Some(buffer) = first.take() {
                    [*first, *second] = buffer.into_two_owners().map(Some);
                }
            }
            Step::RecordStream(slot) => {
                self.slots[slot].read().unwrap().iter().try_for_each(|buffer| buffer.record_stream(stream))?;
            }
            Step::Write(Cell { slot, index }, writer) => {
                if let Some(buffer) = &mut *self.slots[slot].write().unwrap() {
                    self.write(stream, buffer, index, writer)?;
                }
            }
            Step::Copy(from, to) => self.copy(stream, from, to)?,
            Step::Check(cell, reader) => self.check(stream, cell, reader)?,
            Step::Sleep(duration) => stream.sleep(duration)?,
            Step::Stall => stream.stall(STALL_BOUND).map(|stall| self.stalls.lock().unwrap().push(stall))?,
            Step::ReleaseStalls => self.release_stalls(),
            Step::WaitStream(other) => stream.wait_stream(&self.stream(other))?,
            Step::RecordEvent => *self.event.lock().unwrap() = Some(stream.record_event()?),
            Step::WaitEvent => self.event.lock().unwrap().iter().try_for_each(|event| stream.wait_event(event))?,
            Step::Query => _ = stream.query()?,
            Step::Synchronize => {
                self.release_stalls();
                stream.synchronize()?;
            }
            Step::ReplaceStream(kind) => {
                *self.streams[number].lock().unwrap() = match kind {
                    StreamKind::New => device.stream()?,
                    StreamKind::Exposed => device.stream().inspect(|stream| _ = stream.expose_raw())?,
                    StreamKind::Adopted => self.adopt(device.stream()?)?,
                    StreamKind::Default => device.default_stream(),
                };
            }
            Step::Trim => _ = device.trim()?,
            Step::Capture { graph, is_pooled, nodes } => {
                self.release_stalls();
                let pool = if is_pooled { self.pool.clone() } else { GraphPool::new() };
                let mut slots = self.all_slots();
                let mut slots = slots.each_mut().map(|slot| &mut **slot);
                *self.graphs[graph].lock().unwrap() =
                    Some(CheckedGraph::capture(stream, &pool, &nodes, &mut slots, &self.live)?);
            }
            Step::Replay(graph) => {
                // The library needs no such locks. The oracle does, to know the order.
                let _slots = self.all_slots();
                self.graphs[graph].lock().unwrap().iter().try_for_each(|graph| graph.replay(stream))?;
            }
        }
        Ok(())
    }

    fn adopt(&self, lender: Stream) -> Result<Stream> {
        self.lenders.lock().unwrap().push(lender.clone());
        // SAFETY: the lender is kept until the program's streams and memory have gone.
        unsafe { lender.device().adopt_stream(lender.expose_raw()) }
    }

    fn allocate(&self, stream: &Stream, kind: Kind, shape: Shape) -> Result<Memory> {
        let (device, words) = (stream.device(), shape.cells * shape.cell_bytes / 4);
        let options = match kind {
            Kind::Device(source) => AllocOptions::new().source(source),
            Kind::Pinned => return device.alloc_pinned(words).map(Memory::Pinned),
            Kind::HostAccessible => {
                return HostAccessibleAllocator::new(device)?.alloc(words).map(Memory::HostAccessible);
            }
            Kind::PinnedInPlace => return Ok(Memory::Pinned(device.pin(vec![0; words])?)),
        };
        // First with the stalls in place, so that memory is reused behind unfinished work.
        let buffer = match stream.alloc_with(words, options.timeout(Duration::ZERO)) {
            Err(Error::OutOfMemory { .. }) => {
                self.release_stalls();
                stream.alloc_with(words, options)
            }
            outcome => outcome,
        };
        buffer.map(Memory::Device)
    }

    fn write(&self, stream: &Stream, buffer: &mut CheckedBuffer, cell: usize, writer: Writer) -> Result<()> {
        let (value, words) = (fresh_value(), buffer.words(cell));
        if let (Writer::Host, Memory::Pinned(pinned)) = (writer, &mut buffer.memory) {
            self.release_stalls();
            match pinned.write() {
                Err(Error::HeldByGraph) => pinned.write_at(words.start, &[value; WORDS])?,
                slice => slice?[words].fill(value),
            }
        } else if let (Writer::Host, Memory::HostAccessible(reachable)) = (writer, &mut buffer.memory) {
            self.release_stalls();
            reachable.write_at(words.start, &[value; WORDS])?;
        } else if !buffer.queue_write(stream, cell, value, writer)? {
            return Ok(());
        }
        buffer.value(cell).set(Some(value));
        Ok(())
    }

    fn copy(&self, stream: &Stream, from: Cell, to: Cell) -> Result<()> {
        if from.slot == to.slot {
            return Ok(());
        }
        let (source, mut target) = in_slot_order(
            from.slot < to.slot,
            || self.slots[from.slot].read().unwrap(),
            || self.slots[to.slot].write().unwrap(),
        );
        if let (Some(source), Some(target)) = (&*source, &mut *target)
            && let Some(mut view) = target.view_mut(to.index)?
        {
            stream.copy(&source.view(from.index)?, &mut view)?;
            target.value(to.index).set(source.value(from.index).get());
        }
        Ok(())
    }

    fn check(&self, stream: &Stream, cell: Cell, reader: Reader) -> Result<()> {
        let slot = self.slots[cell.slot].read().unwrap();
        let Some((buffer, value)) = slot.as_ref().and_then(|buffer| Some((buffer, buffer.value(cell.index).get()?)))
        else {
            return Ok(());
        };
        if let Reader::Kernel = reader {
            let verification = stream.verify_fill(&buffer.view(cell.index)?, value)?;
            self.verifications.lock().unwrap().push((cell, verification));
            return Ok(());
        }
        self.release_stalls();
        let (range, mut words) = (buffer.words(cell.index), vec![0; WORDS]);
        match &buffer.memory {
            Memory::Pinned(pinned) => match pinned.read() {
                Err(Error::HeldByGraph) => pinned.read_at(range.start, &mut words)?,
                slice => words = slice?[range].to_vec(),
            },
            Memory::HostAccessible(reachable) => reachable.read_at(range.start, &mut words)?,
            _ => words = stream.download(&buffer.view(cell.index)?)?,
        }
        assert_eq!(words, [value; WORDS], "the host read {cell:?} wrong");
        Ok(())
    }

    fn stream(&self, number: usize) -> Stream {
        self.streams[number].lock().unwrap().clone()
    }

    fn with_next(&self, slot: usize) -> (RwLockWriteGuard<'_, Slot>, RwLockWriteGuard<'_, Slot>) {
        let next = (slot + 1) % SLOTS;
        in_slot_order(slot < next, || self.slots[slot].write().unwrap(), || self.slots[next].write().unwrap())
    }

    fn all_slots(&self) -> [RwLockWriteGuard<'_, Slot>; SLOTS] {
        self.slots.each_ref().map(|slot| slot.write().unwrap())
    }

    fn release_stalls(&self) {
        self.stalls.lock().unwrap().clear();
    }
}

/// Takes two locks, the lower slot's first.
fn in_slot_order<A, B>(a_is_lower: bool, a: impl FnOnce() -> A, b: impl FnOnce() -> B) -> (A, B) {
    if a_is_lower {
        return (a(), b());
    }
    let b = b();
    (a(), b)
}
