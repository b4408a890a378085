//! The simulated device's streams and events.

use std::sync::Arc;
use std::time::Duration;

use super::device::{Call, Simulated};
use crate::driver::{DriverCall, EventKind, Priority, RawEvent, RawStream, StreamCalls, StreamSerial};
use crate::error::Result;
use crate::sim::executor::Record;
use crate::sim::machine::Object;

/// The event's latest record. One never recorded has none, and counts as finished.
fn latest(call: &Call<'_>, event: RawEvent) -> Result<Option<Arc<Record>>> {
    call.events.get(&event).cloned().ok_or_else(|| call.invalid())
}

impl StreamCalls for Simulated {
    /// Priorities are ignored: they promise no order, so no program may depend on them.
    fn create_stream(&self, _: Priority) -> Result<RawStream> {
        let mut call = self.enter(DriverCall::CreateStream)?;
        call.charge(Object::Stream)?;
        let id = call.open_stream(self.index);
        let stream = call.spare_stream_handles.pop().unwrap_or(RawStream(id.serial));
        call.streams.insert(stream, id);
        Ok(stream)
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        let mut call = self.enter(DriverCall::DestroyStream)?;
        let id = call.streams.remove(&stream).ok_or_else(|| call.invalid())?;
        call.spare_stream_handles.push(stream);
        call.refund(Object::Stream);
        for id in call.graphs.helpers.remove(&id).into_iter().flatten().chain([id]) {
            self.checker().order(|order| order.destroy_stream(id));
            call.executor.close_stream(id);
        }
        Ok(())
    }

    unsafe fn owns_stream(&self, stream: RawStream) -> Result<bool> {
        Ok(self.enter(DriverCall::Other)?.stream(stream)?.device == self.index)
    }

    unsafe fn is_capturing(&self, stream: RawStream) -> Result<bool> {
        let call = self.enter(DriverCall::QueryStream)?;
        Ok(call.streams.get(&stream).is_some_and(|id| call.graphs.captures.contains_key(id)))
    }

    unsafe fn identify_stream(&self, stream: RawStream) -> Result<Option<StreamSerial>> {
        let mut call = self.enter(DriverCall::QueryStream)?;
        let id = call.stream(stream)?;
        Ok((!call.graphs.captures.contains_key(&id)).then_some(StreamSerial(id.serial as u64)))
    }

    fn create_event(&self, _: EventKind) -> Result<RawEvent> {
        let mut call = self.enter(DriverCall::CreateEvent)?;
        let event = RawEvent(call.charge(Object::Event)?);
        call.events.insert(event, None);
        Ok(event)
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()> {
        self.call(DriverCall::DestroyEvent, |call| call.events.remove(&event).map(|_| call.refund(Object::Event)))
    }

    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        let mut call = self.enter(DriverCall::RecordEvent)?;
        let id = call.uncaptured_stream(stream)?;
        latest(&call, event).map(|_| call.record_event(event, id))
    }

    unsafe fn record_event_on_device(&self, event: RawEvent) -> Result<()> {
        let mut call = self.enter(DriverCall::RecordEvent)?;
        call.invalidate_captures(|captured| captured.device == self.index)?;
        latest(&call, event)?;
        let record = call.record_on_device();
        call.events.insert(event, Some(record));
        Ok(())
    }

    unsafe fn query_event(&self, event: RawEvent) -> Result<bool> {
        let mut call = self.enter(DriverCall::QueryEvent)?;
        let Some(record) = latest(&call, event)? else { return Ok(true) };
        call.executor.run_for_query(&record);
        call.check_fault()?;
        let Some(finished) = record.time() else { return Ok(false) };
        call.executor.now = call.executor.now.max(finished);
        self.checker().order(|order| order.see(&record.follows));
        Ok(true)
    }

    unsafe fn peek_at_event(&self, event: RawEvent) -> Result<bool> {
        let mut call = self.enter(DriverCall::QueryEvent)?;
        let is_finished = latest(&call, event)?.is_none_or(|record| call.executor.run_until(&record));
        call.check_fault().map(|()| is_finished)
    }

    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        let mut call = self.enter(DriverCall::WaitEvent)?;
        let id = call.uncaptured_stream(stream)?;
        latest(&call, event)?.inspect(|record| call.wait(id, record));
        Ok(())
    }

    unsafe fn elapsed(&self, start: RawEvent, end: RawEvent) -> Result<Duration> {
        let call = self.enter(DriverCall::Other)?;
        let time = |event| latest(&call, event)?.and_then(|record| record.time()).ok_or_else(|| call.invalid());
        Ok(time(end)?.saturating_sub(time(start)?))
    }
}
