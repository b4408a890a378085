//! What a link receives, and how another process's memory becomes a buffer.

use std::alloc::Layout;
use std::collections::VecDeque;
use std::fmt;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use bytemuck::Pod;
use once_cell::sync::OnceCell;

use super::inbox::Waiting;
use super::message::{Elements, Message, Serial, bad};
use super::wire::Wire;
use crate::allocator::{Allocation, Storage};
use crate::driver::{Access, RawShareable};
use crate::error::Result;
use crate::memory::{Buffer, SharedSlice};
use crate::primitives::Mutex;
use crate::stream::Device;
use crate::sync::{ContextProgress, Promise};
use crate::timeline::Points;

/// What a [`Link`](super::Link) can receive. Each kind comes in the order that it was sent.
///
/// | The other process calls | Receive a |
/// |---|---|
/// | [`lend`](super::Link::lend) | [`SharedSlice<T>`] |
/// | [`hand_over`](super::Link::hand_over) | [`Buffer<T>`] |
/// | [`send_progress`](super::Link::send_progress) | [`ContextProgress`] |
pub trait Parcel: Sealed {}

impl<P: Sealed> Parcel for P {}

pub trait Sealed: Sized {
    /// What is next.
    #[doc(hidden)]
    fn next(waiting: &Waiting) -> Option<Next>;

    /// Takes what is next, if it has been made ready. This calls no driver.
    #[doc(hidden)]
    fn take(waiting: &mut Waiting) -> Option<Self>;
}

/// A parcel that has come, and the elements that it is wanted as.
pub struct Next(Option<(Arc<Consignment>, Layout)>);

impl Next {
    /// Makes it ready, if the other process's work on it has finished. Returns whether it has.
    pub fn prepare(&self) -> Result<bool> {
        self.0.as_ref().map_or(Ok(true), |(consignment, element)| consignment.prepare(*element))
    }
}

impl Sealed for ContextProgress {
    fn next(waiting: &Waiting) -> Option<Next> {
        waiting.passes.front().map(|_| Next(None))
    }

    fn take(waiting: &mut Waiting) -> Option<Self> {
        waiting.passes.pop_front()
    }
}

impl<T: Pod> Sealed for Buffer<T> {
    fn next(waiting: &Waiting) -> Option<Next> {
        waiting.moved.front().map(|next| Next(Some((next.clone(), Layout::new::<T>()))))
    }

    fn take(waiting: &mut Waiting) -> Option<Self> {
        Consignment::take_first(&mut waiting.moved)
    }
}

impl<T: Pod> Sealed for SharedSlice<T> {
    fn next(waiting: &Waiting) -> Option<Next> {
        waiting.lent.front().map(|next| Next(Some((next.clone(), Layout::new::<T>()))))
    }

    fn take(waiting: &mut Waiting) -> Option<Self> {
        Consignment::take_first(&mut waiting.lent).map(Buffer::into_shared)
    }
}

/// An allocation of another process.
pub struct Foreign {
    device: Device,
    /// The device that it is on.
    uuid: u128,
    descriptor: OwnedFd,
    bytes: usize,
    /// Its mapping for loans, which is kept for the next.
    borrowed: OnceCell<RawShareable>,
}

impl Foreign {
    pub fn new(device: &Device, uuid: u128, descriptor: OwnedFd, bytes: usize) -> Arc<Self> {
        Arc::new(Self { device: device.clone(), uuid, descriptor, bytes, borrowed: OnceCell::new() })
    }
}

impl Drop for Foreign {
    fn drop(&mut self) {
        if let Some(&raw) = self.borrowed.get() {
            let driver = self.device.context().driver().clone();
            // SAFETY: each loan kept this until its work had finished.
            self.device.context().janitor().after(Points::default(), move || unsafe { driver.release_shareable(raw) });
        }
    }
}

/// Returns a loan when it is dropped.
pub struct Receipt(Option<(Arc<Wire>, Serial)>);

impl Receipt {
    pub fn new(wire: Arc<Wire>, loan: Serial) -> Self {
        Self(Some((wire, loan)))
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|(wire, loan)| wire.send_after(Points::default(), Message::Return(loan)));
    }
}

/// A buffer on its way in.
pub struct Consignment {
    allocation: Arc<Foreign>,
    elements: Elements,
    promise: Promise,
    /// Held while it is mapped, so that only one thread does that.
    state: Mutex<State>,
    is_ready: AtomicBool,
}

enum State {
    /// With a receipt if it is lent.
    Sent(Option<Receipt>),
    Ready(Buffer<u8>),
    Taken,
}

impl Consignment {
    pub fn new(
        allocation: &Arc<Foreign>,
        elements: Elements,
        promise: Promise,
        receipt: Option<Receipt>,
    ) -> Result<Arc<Self>> {
        let Elements { offset, bytes, element_bytes, .. } = elements;
        if bytes == 0
            || !bytes.is_multiple_of(element_bytes)
            || offset.checked_add(bytes).is_none_or(|end| end > allocation.bytes)
        {
            return Err(bad(format!(
                "{bytes} bytes from {offset} are no elements of {element_bytes} in an allocation of {}",
                allocation.bytes
            )));
        }
        Ok(Arc::new(Self {
            allocation: allocation.clone(),
            elements,
            promise,
            state: Mutex::new(State::Sent(receipt)),
            is_ready: AtomicBool::new(false),
        }))
    }

    fn prepare(&self, element: Layout) -> Result<bool> {
        let (size, alignment) = (element.size(), element.align());
        let (Foreign { device, uuid, descriptor, bytes: footprint, borrowed }, context) =
            (&*self.allocation, self.allocation.device.context());
        let Elements { offset, bytes, element_bytes, .. } = self.elements;
        if *uuid != device.info().uuid {
            return Err(bad(format!(
                "its memory is on another device than {device}; open the link on that one, and copy from there"
            )));
        } else if element_bytes != size || !offset.is_multiple_of(alignment) {
            return Err(bad(format!(
                "its elements have {element_bytes} bytes, from byte {offset}, and were asked for as {size} bytes aligned to {alignment}"
            )));
        } else if !self.promise.poll()? {
            return Ok(false);
        }
        let mut state = self.state.lock();
        let State::Sent(receipt) = &mut *state else { return Ok(true) };
        let allocation = if receipt.is_some() {
            let import = || context.with_room(|| context.driver().import(descriptor.as_fd(), *footprint, Access::Read));
            let start = borrowed.get_or_try_init(import)?.extent.start.byte_add(offset);
            let storage = Borrowed { allocation: self.allocation.clone(), _receipt: receipt.take() };
            Allocation { start, inherited: Points::default(), owner: Box::new(storage).into() }
        } else {
            device.allocators().take_over(descriptor.as_fd(), *footprint, bytes)?
        };
        *state = State::Ready(Buffer::received(device, allocation, bytes));
        self.is_ready.store(true, SeqCst);
        Ok(true)
    }

    fn take_first<T: Pod>(queue: &mut VecDeque<Arc<Self>>) -> Option<Buffer<T>> {
        let suits = |first: &mut Arc<Self>| {
            let Elements { offset, element_bytes, .. } = first.elements;
            first.is_ready.load(SeqCst) && element_bytes == size_of::<T>() && offset.is_multiple_of(align_of::<T>())
        };
        let first = queue.pop_front_if(suits)?;
        let State::Ready(buffer) = std::mem::replace(&mut *first.state.lock(), State::Taken) else {
            unreachable!("it is ready")
        };
        Some(buffer.cast().expect("its elements suit"))
    }
}

struct Borrowed {
    allocation: Arc<Foreign>,
    _receipt: Option<Receipt>,
}

impl Storage for Borrowed {
    fn release(self: Box<Self>, after: Points) {
        let (janitor, mut kept) = (self.allocation.device.context().janitor().clone(), Some(self));
        janitor.soon_after(after, move || {
            kept.take();
            Ok(())
        });
    }
}

impl fmt::Debug for Next {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Next").finish_non_exhaustive()
    }
}
