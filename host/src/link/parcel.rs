//! The types that a link can receive.

use std::alloc::Layout;

use bytemuck::Pod;

use super::receive::inbox::{Item, Kind};
use crate::buffer::{Buffer, SharedSlice};
use crate::sync::ContextProgress;

/// What a [`Link`](super::Link) can receive. Each kind comes in the order that it was sent, and none waits for another kind
/// to be received.
///
/// | The other process calls | Receive a |
/// |---|---|
/// | [`lend`](super::Link::lend) | [`SharedSlice<T>`] |
/// | [`hand_over`](super::Link::hand_over) | [`Buffer<T>`] |
/// | [`send_progress`](super::Link::send_progress) | [`ContextProgress`] |
#[expect(private_bounds, reason = "only these types can be received")]
pub trait Parcel: FromItem {}

impl<P: FromItem> Parcel for P {}

pub(super) trait FromItem: Sized {
    const KIND: Kind;
    const ELEMENT: Layout;

    /// `item` has been received from the queue of `KIND`, for `ELEMENT`.
    fn from_item(item: Item) -> Self;
}

impl FromItem for ContextProgress {
    const KIND: Kind = Kind::Progress;
    const ELEMENT: Layout = Layout::new::<()>();

    fn from_item(item: Item) -> Self {
        if let Item::Progress(progress) = item { progress } else { unreachable!("its queue has only passes") }
    }
}

impl<T: Pod> FromItem for Buffer<T> {
    const KIND: Kind = Kind::HandedOver;
    const ELEMENT: Layout = Layout::new::<T>();

    fn from_item(item: Item) -> Self {
        item.buffer().expect("its queue has only buffers").take()
    }
}

impl<T: Pod> FromItem for SharedSlice<T> {
    const KIND: Kind = Kind::Lent;
    const ELEMENT: Layout = Layout::new::<T>();

    fn from_item(item: Item) -> Self {
        Buffer::from_item(item).into_shared()
    }
}
