//! A buffer on its way in: it waits for the sender's work, is mapped, and if it is handed over, waits for room.

use std::alloc::Layout;
use std::sync::Arc;

use bytemuck::Pod;

use super::import::Import;
use crate::allocator::{Allocation, Storage};
use crate::buffer::Buffer;
use crate::driver::Access;
use crate::error::Result;
use crate::link::send::outbox::Outbox;
use crate::link::transport::message::{LogMessage, SentBuffer, Serial, bad};
use crate::primitives::Mutex;
use crate::sync::Promise;
use crate::timeline::Points;
use crate::wait::Wait;

/// Several threads may prepare one at once. The one that takes it from its queue gets it.
pub struct IncomingBuffer {
    import: Arc<Import>,
    sent: SentBuffer,
    /// For the sender's work on it.
    pub promise: Promise,
    state: Mutex<State>,
}

enum State {
    Lent(ReturnOnDrop),
    HandedOver,
    Ready(Buffer<u8>),
    Taken,
}

impl State {
    fn is_prepared(&self) -> bool {
        matches!(self, Self::Ready(_) | Self::Taken)
    }
}

impl IncomingBuffer {
    pub fn new(import: Arc<Import>, sent: SentBuffer, promise: Promise, outbox: &Arc<Outbox>) -> Result<Arc<Self>> {
        let SentBuffer { offset, bytes, element_bytes, .. } = sent;
        let loan = sent.loan.map(|loan| ReturnOnDrop(outbox.clone(), loan));
        if bytes == 0
            || !bytes.is_multiple_of(element_bytes)
            || offset.checked_add(bytes).is_none_or(|end| end > import.bytes)
        {
            return Err(bad(format!(
                "{bytes} bytes from {offset} are no elements of {element_bytes} in an allocation of {}",
                import.bytes
            )));
        }
        let state = match (loan, import.access, offset) {
            (Some(loan), Access::Read, _) => State::Lent(loan),
            (None, Access::Write, 0) => State::HandedOver,
            _ => return Err(bad("its memory was sent for another use")),
        };
        Ok(Arc::new(Self { import, sent, promise, state: Mutex::new(state) }))
    }

    /// Whether any thread has prepared it.
    pub fn is_prepared(&self) -> bool {
        self.state.lock().is_prepared()
    }

    /// Waits until it can be taken, as elements of this layout.
    pub async fn prepare(self: &Arc<Self>, element: Layout, wait: Wait) -> Result<()> {
        let context = self.import.device.context();
        self.check(element)?;
        self.promise.finished(context, wait).await?;
        // A future leaves the driver's calls to the reactor, but only the first loan from an allocation makes any.
        if matches!(wait, Wait::Blocking(_)) || self.import.access == Access::Read && self.import.is_mapped() {
            return self.map_and_find_room(wait).await;
        }
        let this = self.clone();
        context.reactor().run(None, async move { this.map_and_find_room(wait).await })?.await
    }

    /// It must have been prepared for `T`. This calls no driver.
    pub fn take<T: Pod>(&self) -> Buffer<T> {
        let State::Ready(buffer) = std::mem::replace(&mut *self.state.lock(), State::Taken) else {
            unreachable!("it has been prepared, and has left its queue once")
        };
        buffer.cast().expect("its elements have been checked")
    }

    fn check(&self, element: Layout) -> Result<()> {
        self.import.check_device()?;
        let (SentBuffer { offset, element_bytes, .. }, size, alignment) = (self.sent, element.size(), element.align());
        if element_bytes == size && offset.is_multiple_of(alignment) {
            return Ok(());
        }
        Err(bad(format!(
            "its elements have {element_bytes} bytes, from byte {offset}, and were asked for as {size} bytes aligned to {alignment}"
        )))
    }

    async fn map_and_find_room(&self, wait: Wait) -> Result<()> {
        let (allocators, bytes) = (self.import.device.allocators()?, self.import.bytes);
        match wait {
            _ if self.map()? => Ok(()),
            Wait::Blocking(deadline) => allocators.wait_for_room(bytes, deadline, || self.try_take_over()),
            Wait::Awaited => allocators.await_room(bytes, || self.try_take_over()).await,
        }
    }

    /// Returns whether it is now ready. Otherwise it needs room under the limit.
    fn map(&self) -> Result<bool> {
        let state = &mut *self.state.lock();
        if state.is_prepared() {
            return Ok(true);
        }
        let start = self.import.map()?.extent.start.byte_add(self.sent.offset);
        let State::Lent(_loan) = std::mem::replace(state, State::HandedOver) else { return Ok(false) };
        *state = self.ready(Allocation::idle(start, Borrowed { import: self.import.clone(), _loan }));
        Ok(true)
    }

    fn try_take_over(&self) -> Result<Option<()>> {
        let state = &mut *self.state.lock();
        if !matches!(state, State::HandedOver) {
            return Ok(Some(()));
        }
        Ok(self.import.try_take_over(self.sent.bytes)?.map(|allocation| *state = self.ready(allocation)))
    }

    fn ready(&self, allocation: Allocation) -> State {
        State::Ready(Buffer::received(&self.import.device, allocation, self.sent.bytes))
    }
}

/// Returns a loan when it is dropped, and keeps the link open until then.
struct ReturnOnDrop(Arc<Outbox>, Serial);

impl Drop for ReturnOnDrop {
    fn drop(&mut self) {
        self.0.notify(LogMessage::Return { loan: self.1 });
    }
}

struct Borrowed {
    import: Arc<Import>,
    _loan: ReturnOnDrop,
}

impl Storage for Borrowed {
    fn release(self: Box<Self>, after: Points) {
        let (reclaimer, mut kept) = (self.import.device.context().reclaimer().clone(), Some(self));
        reclaimer.soon_after(after, move || {
            kept.take();
            Ok(())
        });
    }
}
