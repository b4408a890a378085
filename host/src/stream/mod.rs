//! The handles that users hold: devices, streams and events, and which stream a thread is on.
//!
//! [`Device`] is in `device`, and its methods that give streams in `create`. [`Stream`] is in `handle`. `current`,
//! `capturing` and `grouping` are the calling thread's state.
//!
//! The layers above add the rest of their methods, in the `methods.rs` of `buffer`, `copy`, `kernel`, `builtin`, `graph`, `sync` and
//! `interop`.

mod at_once;
pub mod capturing;
mod create;
mod current;
mod device;
mod event;
pub mod grouping;
mod handle;

pub use current::CurrentStreamGuard;
pub use device::Device;
pub use event::Event;
pub use handle::Stream;
