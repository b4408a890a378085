//! Sends a buffer, with the work that the other process must wait for.

use std::sync::Arc;

use bytemuck::Pod;

use super::outbox::Outbox;
use crate::allocator::Source;
use crate::buffer::{AllocOptions, Buffer, Region};
use crate::driver::{Access, EventKind};
use crate::error::Result;
use crate::link::transport::message::{BufferMessage, SentBuffer, Serial};
use crate::link::transport::socket::SHORT_WAIT;
use crate::stream::Stream;
use crate::timeline::{Point, WHOLE_TICK};

/// Lends `buffer` if there is a `loan`, and otherwise hands it over.
pub fn send<T: Pod>(outbox: &Arc<Outbox>, stream: &Stream, buffer: &Buffer<T>, loan: Option<Serial>) -> Result<()> {
    let (call, access) = if loan.is_some() { ("lend", Access::Read) } else { ("hand_over", Access::Write) };
    let queue = stream.uncaptured(call)?;
    let (allocation, region, context) = (buffer.shareable()?, Region::of(buffer), outbox.device.context());
    context.check_same(region.place.device)?;
    context.check_same(stream.device().id())?;
    if !allocation.can_be_exported() {
        let mut copy =
            stream.alloc_with(buffer.len(), AllocOptions::new().source(Source::Shareable).timeout(SHORT_WAIT))?;
        return stream.copy(buffer, &mut copy).and_then(|()| send(outbox, stream, &copy, loan));
    }

    let mut work = buffer.order_before_sending(queue, access)?;
    // Work that another library has queued may be on the buffer too.
    work.extend(Some(queue.tail()).filter(|tail| tail.is_exposed()));
    work.forget_finished();
    let needs =
        |point: Point| Ok(BufferMessage::Needs(outbox.counters.until(point)?.threshold((point.count(), WHOLE_TICK))));
    let (needed, tail) = (work.iter().map(needs).collect::<Result<Vec<_>>>()?, queue.tail());
    let ready = outbox.promise((tail, (tail.count(), WHOLE_TICK)), Some(queue), || queue.mark(EventKind::Plain))?;

    let (offset, bytes) = (region.extent.start.bytes_from(allocation.raw.extent.start), region.extent.bytes);
    outbox.send_allocation(allocation, access == Access::Write, |allocation| {
        let sent = SentBuffer { loan, allocation, offset, bytes, element_bytes: size_of::<T>(), ready };
        needed.iter().copied().chain([BufferMessage::Sent(sent)])
    })
}
