//! What a link receives, and the steps of receiving each kind.

use std::alloc::Layout;
use std::sync::Arc;

use bytemuck::Pod;

use super::inbox::{Inbox, Parcels};
use super::incoming::IncomingBuffer;
use crate::error::Result;
use crate::memory::{Buffer, SharedSlice};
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

fn receive_buffer<T: Pod>(parcels: &Parcels<Arc<IncomingBuffer>>, deadline: Deadline) -> Result<Buffer<T>> {
    loop {
        let (number, incoming) = parcels.first(deadline)?;
        incoming.prepare(Layout::new::<T>(), deadline)?;
        if parcels.take(number) {
            return Ok(incoming.take());
        }
    }
}

async fn await_buffer<T: Pod>(parcels: &Parcels<Arc<IncomingBuffer>>) -> Result<Buffer<T>> {
    let _place = parcels.futures.enter().await;
    loop {
        let (number, incoming) = parcels.first_async().await?;
        incoming.prepare_async(Layout::new::<T>()).await?;
        if parcels.take(number) {
            return Ok(incoming.take());
        }
    }
}
