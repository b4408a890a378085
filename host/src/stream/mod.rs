//! The handles that users hold: devices, streams and events, and which stream a thread is on.
//!
//! The layers above add their own methods to [`Stream`] and [`Device`], each in its folder's `methods.rs`.

pub mod capturing;
mod create;
mod current;
mod device;
mod event;
mod handle;

pub use current::CurrentStreamGuard;
pub use device::Device;
pub use event::Event;
pub use handle::Stream;
