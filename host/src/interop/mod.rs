//! Working beside other CUDA libraries, which queue work that tidegate cannot see.
//!
//! | Module | Job |
//! |---|---|
//! | `streams` | Using another library's streams |
//! | `raw_scope`, `foreign_memory` | Lending our buffers to another library, and adopting its memory |
//! | `raw_body` | What the simulated device runs in place of another library's call |
//! | `capi` | All that only the C interface and the PyTorch plug-in need |

pub mod capi;
mod foreign_memory;
mod raw_body;
mod raw_scope;
mod streams;

pub use capi as private;
pub use capi::QueuedWork;
pub use raw_body::SimulatedMemory;
pub use raw_scope::RawScope;
