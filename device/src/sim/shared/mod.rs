//! A block's shared memory, in its three forms: `shared!`, dynamic, and `#[address_space(shared)]` statics.

mod addresses;
mod memory;
mod statics;

pub use addresses::{Memory, is_shared};
pub use memory::{Key, SharedMemory, StaticBytes};
pub use statics::{PLAIN_STATICS, PlainStatic, Statics, is_in_static};
