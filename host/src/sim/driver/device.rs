//! One simulated device, and what all of its driver calls have in common.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;

use crate::driver::{CallCounter, DeviceInfo, Driver, DriverCall, Extent, Origin, RawEvent, RawStream};
use crate::error::{Error, Result};
use crate::id::{DeviceAddress, DeviceId};
use crate::primitives::{MutexGuard, sleep, thread_number};
use crate::sim::address_space::AddressSpace;
use crate::sim::checker::{Actor, Checker, Clock, SimStreamId};
use crate::sim::executor::{Fault, Operation, Record, Request, Work};
use crate::sim::machine::{Card, Machine, Object, State};
use crate::size::MIB;

// CUDA's error codes.
const INVALID_VALUE: u32 = 1;
const CAPTURE_UNSUPPORTED: u32 = 900;
const UNKNOWN: u32 = 999;

/// What a device sets aside for each kind of object, beyond its stated size. Any more come out of its memory.
const SET_ASIDE: usize = 16 * MIB;

/// One device of a machine.
pub struct Simulated {
    pub(super) machine: Arc<Machine>,
    pub(super) index: usize,
    info: DeviceInfo,
    calls: CallCounter,
}

/// A driver call in progress. It has the machine's lock, and derefs to its state.
pub(super) struct Call<'a> {
    pub device: &'a Simulated,
    kind: DriverCall,
    state: MutexGuard<'a, State>,
}

impl Simulated {
    pub fn new(machine: &Arc<Machine>, ordinal: u32) -> Self {
        let info = DeviceInfo {
            id: DeviceId::simulated(machine.id, ordinal),
            name: "simulated device".into(),
            total_bytes: machine.options.memory,
            compute_capability: None,
            newest_ptx: (u32::MAX, 0),
            multiprocessors: machine.options.multiprocessors,
            resident_threads: 1,
            virtual_memory: machine.options.virtual_memory,
            driver_pools: true,
            watchdog: false,
            shareable_memory: machine.options.virtual_memory && cfg!(target_os = "linux"),
            rdma: false,
            uuid: ordinal.into(),
        };
        Self { machine: machine.clone(), index: ordinal as usize, info, calls: CallCounter::default() }
    }

    pub(super) fn checker(&self) -> &Checker {
        &self.machine.checker
    }

    /// Begins a driver call. It fails if the device has faulted, or if this call was chosen to fail.
    pub(super) fn enter(&self, kind: DriverCall) -> Result<Call<'_>> {
        self.enter_many(kind, 1)
    }

    /// Makes a whole driver call, whose arguments are invalid if `work` gives nothing.
    pub(super) fn call<T>(&self, kind: DriverCall, work: impl FnOnce(&mut Call<'_>) -> Option<T>) -> Result<T> {
        let mut call = self.enter(kind)?;
        work(&mut call).ok_or_else(|| call.invalid())
    }

    /// As `enter`, for what a real driver would take `count` calls over.
    pub(super) fn enter_many(&self, kind: DriverCall, count: u64) -> Result<Call<'_>> {
        self.machine.process.check()?;
        self.calls.count(kind, count, None);
        let mut call = self.lock(kind);
        while call.card().frees > 0 && waits_behind_a_free(kind) {
            call = call.pause();
        }
        call.check_fault()?;
        let failures = &mut call.card().failures;
        let chosen = failures.len();
        failures.retain_mut(|(its, skip)| *its != kind || skip.checked_sub(count).map(|left| *skip = left).is_some());
        if failures.len() < chosen { Err(call.error(UNKNOWN, "the simulation made this call fail")) } else { Ok(call) }
    }

    /// As `enter`, but neither counted nor checked.
    pub(super) fn lock(&self, kind: DriverCall) -> Call<'_> {
        Call { device: self, kind, state: self.machine.state.lock() }
    }
}

impl Call<'_> {
    pub fn card(&mut self) -> &mut Card {
        &mut self.state.cards[self.device.index]
    }

    pub fn space(&mut self) -> &mut AddressSpace {
        &mut self.executor.space
    }

    /// Lets other threads have the machine for a moment.
    pub fn pause(self) -> Self {
        drop(self.state);
        sleep(Duration::from_micros(200));
        self.device.lock(self.kind)
    }

    pub fn error(&self, code: u32, message: &str) -> Error {
        Error::Driver { device: self.device.info.id, call: self.kind.name(), code, message: message.into() }
    }

    /// CUDA's answer to a handle or an address that it does not know.
    pub fn invalid(&self) -> Error {
        self.error(INVALID_VALUE, "invalid argument")
    }

    pub fn check_fault(&self) -> Result<()> {
        let Some(Fault { cause, report }) = self.executor.faults.get(&self.device.index) else { return Ok(()) };
        // Whoever is told of the fault knows that the device's work will never run.
        self.device.checker().order(|order| order.forget_device(self.device.index));
        Err(Error::Fault { device: self.device.info.id, cause: cause.clone(), report: report.clone() })
    }

    /// The device's free memory.
    pub fn room(&self) -> usize {
        let Simulated { index, info, .. } = self.device;
        let objects = self.cards[*index].object_bytes.values().map(|bytes| bytes.saturating_sub(SET_ASIDE));
        info.total_bytes - self.executor.space.used(*index) - objects.sum::<usize>()
    }

    /// Takes the memory for a new object, and returns a handle for it.
    pub fn charge(&mut self, object: Object) -> Result<usize> {
        let room = self.room();
        let used = self.card().object_bytes.entry(object).or_default();
        if (object as usize).saturating_sub(SET_ASIDE.saturating_sub(*used)) > room {
            return Err(self.error(Error::OUT_OF_MEMORY, "out of memory"));
        }
        *used += object as usize;
        Ok(self.next_handle())
    }

    pub fn refund(&mut self, object: Object) {
        *self.card().object_bytes.entry(object).or_default() -= object as usize;
    }

    pub fn stream(&mut self, stream: RawStream) -> Result<SimStreamId> {
        match stream {
            RawStream::DEFAULT => Ok(self.cards[self.device.index].default_stream),
            RawStream::PER_THREAD => {
                let key = (self.device.index, thread_number());
                let id = self.per_thread_streams.get(&key).copied().unwrap_or_else(|| self.state.open_stream(key.0));
                Ok(*self.per_thread_streams.entry(key).or_insert(id))
            }
            _ => self.streams.get(&stream).copied().ok_or_else(|| self.invalid()),
        }
    }

    /// As `stream`, for a call that a capture does not allow.
    pub fn uncaptured_stream(&mut self, stream: RawStream) -> Result<SimStreamId> {
        let id = self.stream(stream)?;
        self.invalidate_captures(|captured| captured == id).map(|()| id)
    }

    /// Fails if the call `touches` any stream that is under capture.
    pub fn invalidate_captures(&mut self, touches: impl Fn(SimStreamId) -> bool) -> Result<()> {
        let touched = self.graphs.captures.iter_mut().filter(|(stream, _)| touches(**stream));
        match touched.map(|(_, capture)| capture.is_invalidated = true).count() {
            0 => Ok(()),
            _ => Err(self.error(CAPTURE_UNSUPPORTED, "operation not permitted when stream is capturing")),
        }
    }

    pub fn enqueue(&mut self, stream: SimStreamId, operation: Operation) {
        if self.executor.enqueue(stream, operation) {
            self.device.machine.wake_background(self);
        }
    }

    /// Checks work, and queues it if it is sound.
    pub fn queue_work(&mut self, stream: SimStreamId, origin: Origin, mut request: Request) -> Result<()> {
        let mut actor = Actor::Copy(origin);
        if let Request::Launch(launch) = &mut request {
            launch.add_pages_of_sets();
            actor = Actor::Kernel(launch.name.clone(), origin);
        }
        let accesses = request.accesses();
        let buffers = self.device.checker().work(stream, actor, &accesses)?;
        let seed = if let Request::Launch(_) = request { self.executor.schedule.launch_seed() } else { 0 };
        self.enqueue(stream, Operation::Work(Box::new(Work { origin, request, accesses, buffers, seed })));
        Ok(())
    }

    pub fn record(&mut self, stream: SimStreamId) -> Arc<Record> {
        self.record_following(stream, self.device.checker().order(|order| order.end_of([stream])))
    }

    pub fn record_event(&mut self, event: RawEvent, stream: SimStreamId) {
        let record = self.record(stream);
        self.events.insert(event, Some(record));
    }

    /// A record behind all the work that the device has now. It is made on a stream of its own, which waits for every other.
    pub fn record_on_device(&mut self) -> Arc<Record> {
        let device = self.device.index;
        let own = self.open_stream(device);
        for stream in self.executor.busy_streams(device) {
            let tail = self.record_following(stream, Clock::new());
            self.enqueue(own, Operation::Wait(tail));
        }
        let record = self.record_following(own, self.device.checker().order(|order| order.end_of_device(device)));
        self.executor.close_stream(own);
        record
    }

    fn record_following(&mut self, stream: SimStreamId, follows: Clock) -> Arc<Record> {
        let record = Record::new(follows);
        self.enqueue(stream, Operation::Record(record.clone()));
        record
    }

    pub fn wait(&mut self, stream: SimStreamId, record: &Arc<Record>) {
        self.device.checker().order(|order| order.wait(stream, &record.follows));
        self.enqueue(stream, Operation::Wait(record.clone()));
    }
}

impl Deref for Call<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for Call<'_> {
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}

/// The calls that need the lock which CUDA holds while a free waits for the device.
fn waits_behind_a_free(kind: DriverCall) -> bool {
    use DriverCall::*;
    matches!(kind, Launch | LaunchGraph | Copy | CreateStream | CreateEvent | Allocate | Pin | Load)
}

impl Driver for Simulated {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn calls(&self) -> &CallCounter {
        &self.calls
    }

    fn check_health(&self) -> Result<()> {
        self.enter(DriverCall::Other).map(drop)
    }

    fn check_frees(&self) -> Result<()> {
        self.checker().take_unreported()
    }

    fn note_free_due(&self, start: DeviceAddress) {
        let mut call = self.lock(DriverCall::Other);
        if call.check_fault().is_ok()
            && let Some(allocation) = call.space().allocation_at(start)
        {
            self.checker().free(None, allocation);
        }
    }

    fn lend_for_writing(&self, extent: Extent) {
        self.checker().assume_written(extent);
    }

    fn treat_as_one_buffer(&self, extent: Extent, is_on: bool) {
        self.checker().treat_as_one_buffer(extent, is_on);
    }

    fn note_gate_opened(&self, word: DeviceAddress) {
        let mut state = self.machine.state.lock();
        state.executor.queue.open_gate(word);
        self.machine.wake_background(&mut state);
    }
}
