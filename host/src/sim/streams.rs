//! The simulated device's streams and events.

use std::time::Duration;

use super::Simulated;
use super::agenda::{Record, SimStreamId};
use super::machine::{Operation, State};
use super::memory::Object;
use crate::driver::{DriverCall, EventKind, Priority, RawEvent, RawStream, StreamCalls, StreamSerial};
use crate::error::Result;

impl Simulated {
    pub(super) fn stream_id(&self, state: &State, stream: RawStream, kind: DriverCall) -> Result<SimStreamId> {
        match stream {
            RawStream::DEFAULT => Ok(state.cards[self.index()].default_stream),
            _ => state.stream_of_handle.get(&stream).copied().ok_or_else(|| self.invalid(kind)),
        }
    }

    /// The event's latest record. One never recorded has none, and counts as finished.
    fn record(&self, state: &State, event: RawEvent, kind: DriverCall) -> Result<Option<Record>> {
        state.events.get(&event).cloned().ok_or_else(|| self.invalid(kind))
    }

    pub(super) fn queue_record(&self, state: &mut State, stream: SimStreamId, event: RawEvent) {
        let record = Record::default();
        state.events.insert(event, Some(record.clone()));
        self.checker().order(|order| order.record(event, stream));
        self.machine.enqueue(state, stream, Operation::Record(record));
    }

    pub(super) fn queue_wait(&self, state: &mut State, stream: SimStreamId, event: RawEvent) {
        if let Some(record) = state.events[&event].clone() {
            self.checker().order(|order| order.wait(stream, event));
            self.machine.enqueue(state, stream, Operation::Wait(record));
        }
    }
}

impl StreamCalls for Simulated {
    /// Priorities are ignored: they promise no order, so no program may depend on them.
    fn create_stream(&self, _: Priority) -> Result<RawStream> {
        let mut state = self.enter(DriverCall::CreateStream)?;
        self.charge(&mut state, Object::Stream, DriverCall::CreateStream)?;
        let id = state.open_stream(self.index());
        let stream = state.spare_stream_handles.pop().unwrap_or(RawStream(id.serial));
        state.stream_of_handle.insert(stream, id);
        Ok(stream)
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        let mut state = self.enter(DriverCall::DestroyStream)?;
        let id = state.stream_of_handle.remove(&stream).ok_or_else(|| self.invalid(DriverCall::DestroyStream))?;
        state.spare_stream_handles.push(stream);
        self.refund(&mut state, Object::Stream);
        for id in state.graphs.remove_stream(id).into_iter().chain([id]) {
            self.checker().order(|order| order.destroy_stream(id));
            state.close_stream(id);
        }
        Ok(())
    }

    unsafe fn owns_stream(&self, stream: RawStream) -> Result<bool> {
        let state = self.enter(DriverCall::Other)?;
        Ok(self.stream_id(&state, stream, DriverCall::Other)?.device == self.index())
    }

    unsafe fn is_capturing(&self, stream: RawStream) -> Result<bool> {
        let state = self.enter(DriverCall::QueryStream)?;
        Ok(state.stream_of_handle.get(&stream).is_some_and(|&id| state.graphs.is_capturing(id)))
    }

    unsafe fn identify_stream(&self, stream: RawStream) -> Result<Option<StreamSerial>> {
        let state = self.enter(DriverCall::QueryStream)?;
        let id = self.stream_id(&state, stream, DriverCall::QueryStream)?;
        Ok((!state.graphs.is_capturing(id)).then_some(StreamSerial(id.serial as u64)))
    }

    fn create_event(&self, _: EventKind) -> Result<RawEvent> {
        let mut state = self.enter(DriverCall::CreateEvent)?;
        self.charge(&mut state, Object::Event, DriverCall::CreateEvent)?;
        let event = RawEvent(state.next_handle());
        state.events.insert(event, None);
        Ok(event)
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()> {
        let mut state = self.enter(DriverCall::DestroyEvent)?;
        self.checker().order(|order| order.destroy_event(event));
        state.events.remove(&event).ok_or_else(|| self.invalid(DriverCall::DestroyEvent))?;
        self.refund(&mut state, Object::Event);
        Ok(())
    }

    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        let mut state = self.enter(DriverCall::RecordEvent)?;
        let id = self.stream_id(&state, stream, DriverCall::RecordEvent)?;
        self.spoil_captures(&mut state, DriverCall::RecordEvent, |captured| captured == id)?;
        self.record(&state, event, DriverCall::RecordEvent)?;
        self.queue_record(&mut state, id, event);
        Ok(())
    }

    unsafe fn record_event_on_device(&self, event: RawEvent) -> Result<()> {
        let mut state = self.enter(DriverCall::RecordEvent)?;
        self.spoil_captures(&mut state, DriverCall::RecordEvent, |captured| captured.device == self.index())?;
        let record = self.machine.record_on_device(&mut state, self.index());
        *state.events.get_mut(&event).ok_or_else(|| self.invalid(DriverCall::RecordEvent))? = Some(record);
        self.checker().order(|order| order.record_on_device(event, self.index()));
        Ok(())
    }

    unsafe fn query_event(&self, event: RawEvent) -> Result<bool> {
        let mut state = self.enter(DriverCall::QueryEvent)?;
        let Some(record) = self.record(&state, event, DriverCall::QueryEvent)? else { return Ok(true) };
        state.run_for_query(&record);
        self.check_fault(&state)?;
        let Some(&finished) = record.get() else { return Ok(false) };
        state.now = state.now.max(finished);
        self.checker().order(|order| order.see(event));
        Ok(true)
    }

    unsafe fn peek_at_event(&self, event: RawEvent) -> Result<bool> {
        let mut state = self.enter(DriverCall::QueryEvent)?;
        let record = self.record(&state, event, DriverCall::QueryEvent)?;
        let is_finished = record.is_none_or(|record| state.run_until(&record));
        self.check_fault(&state).map(|()| is_finished)
    }

    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        let mut state = self.enter(DriverCall::WaitEvent)?;
        let id = self.stream_id(&state, stream, DriverCall::WaitEvent)?;
        self.spoil_captures(&mut state, DriverCall::WaitEvent, |captured| captured == id)?;
        self.record(&state, event, DriverCall::WaitEvent)?;
        self.queue_wait(&mut state, id, event);
        Ok(())
    }

    unsafe fn elapsed(&self, start: RawEvent, end: RawEvent) -> Result<Duration> {
        let state = self.enter(DriverCall::Other)?;
        let time = |event| {
            let record = self.record(&state, event, DriverCall::Other)?;
            record.and_then(|record| record.get().copied()).ok_or_else(|| self.invalid(DriverCall::Other))
        };
        Ok(time(end)?.saturating_sub(time(start)?))
    }
}
