//! What a link receives, and the steps of receiving each kind.

use std::alloc::Layout;
use std::sync::Arc;

use bytemuck::Pod;

use super::inbox::{Inbox, Parcels};
use super::incoming::IncomingBuffer;
use crate::buffer::{Buffer, SharedSlice};
use crate::error::{Error, Result};
use crate::sync::ContextProgress;
use crate::wait::Deadline;

/// What a [`Link`](super::Link) can receive. Each kind comes in the order that it was sent, and none waits for another kind
/// to be received.
///
/// | The other process calls | Receive a |
/// |---|---|
/// | [`lend`](super::Link::lend) | [`SharedSlice<T>`] |
/// | [`hand_over`](super::Link::hand_over) | [`Buffer<T>`] |
/// | [`send_progress`](super::Link::send_progress) | [`ContextProgress`] |
pub trait Parcel: Sealed {}

impl<P: Sealed> Parcel for P {}

pub trait Sealed: Sized {
    #[doc(hidden)]
    fn receive_from(inbox: &Inbox, deadline: Deadline) -> Result<Self>;

    #[doc(hidden)]
    fn await_from(inbox: &Inbox) -> impl Future<Output = Result<Self>> + Send;
}

impl Sealed for ContextProgress {
    fn receive_from(inbox: &Inbox, deadline: Deadline) -> Result<Self> {
        loop {
            let (number, pass) = inbox.passes.first(deadline)?;
            if inbox.passes.take(number) {
                return Ok(pass);
            }
        }
    }

    async fn await_from(inbox: &Inbox) -> Result<Self> {
        let _place = inbox.passes.futures.enter().await;
        loop {
            let (number, pass) = inbox.passes.first_async().await?;
            if inbox.passes.take(number) {
                return Ok(pass);
            }
        }
    }
}

impl<T: Pod> Sealed for Buffer<T> {
    fn receive_from(inbox: &Inbox, deadline: Deadline) -> Result<Self> {
        receive_buffer(&inbox.handed_over, deadline)
    }

    async fn await_from(inbox: &Inbox) -> Result<Self> {
        await_buffer(&inbox.handed_over).await
    }
}

impl<T: Pod> Sealed for SharedSlice<T> {
    fn receive_from(inbox: &Inbox, deadline: Deadline) -> Result<Self> {
        receive_buffer(&inbox.lent, deadline).map(Buffer::into_shared)
    }

    async fn await_from(inbox: &Inbox) -> Result<Self> {
        await_buffer(&inbox.lent).await.map(Buffer::into_shared)
    }
}

type Buffers = Parcels<Arc<IncomingBuffer>>;

fn receive_buffer<T: Pod>(parcels: &Buffers, deadline: Deadline) -> Result<Buffer<T>> {
    loop {
        let (number, incoming) = parcels.first(deadline)?;
        let prepared = incoming.prepare(Layout::new::<T>(), deadline);
        if let Some(outcome) = finish(parcels, number, &incoming, prepared) {
            return outcome;
        }
    }
}

async fn await_buffer<T: Pod>(parcels: &Buffers) -> Result<Buffer<T>> {
    let _place = parcels.futures.enter().await;
    loop {
        let (number, incoming) = parcels.first_async().await?;
        let prepared = incoming.prepare_async(Layout::new::<T>()).await;
        if let Some(outcome) = finish(parcels, number, &incoming, prepared) {
            return outcome;
        }
    }
}

/// None if another thread has got there first, and the caller is to try again.
fn finish<T: Pod>(
    parcels: &Buffers,
    number: u64,
    incoming: &IncomingBuffer,
    prepared: Result<()>,
) -> Option<Result<Buffer<T>>> {
    match (prepared, incoming.loss()) {
        (Ok(()), _) => parcels.take(number).then(|| Ok(incoming.take())),
        // Those behind it may be whole.
        (Err(_), Some(loss)) => parcels.take(number).then_some(Err(loss)),
        // What took the room was this very buffer.
        (Err(Error::OutOfMemory { .. }), None) if incoming.is_prepared() => None,
        (Err(error), None) => Some(Err(error)),
    }
}
