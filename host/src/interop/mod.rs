//! Other libraries' streams and memory, and what PyTorch's plug-in needs.

mod bare;
mod foreign_memory;
mod plug_in;
pub mod private;
mod raw_body;
mod raw_scope;
mod work;

pub use bare::{BarePiece, Reuse};
pub use plug_in::{Hush, Insides};
pub use raw_body::SimulatedMemory;
pub use raw_scope::RawScope;
pub use work::{QueuedWork, Streams};
