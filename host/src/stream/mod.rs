//! The handles that users hold: devices, streams and events, and which stream a thread is on.
//!
//! Allocating, copying and launching are methods of [`Stream`] too, added in `memory` and `ops`.

mod current;
mod device;
mod event;
mod foreign;
mod handle;
mod lease;

pub use current::CurrentStreamGuard;
pub use device::Device;
pub use event::Event;
pub use handle::Stream;
