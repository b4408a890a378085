//! Working beside other CUDA libraries, which queue work that tidegate cannot see.
//!
//! | Module | Job |
//! |---|---|
//! | `methods` | What `Stream` and `Device` offer for this |
//! | `raw_scope` | Lending our stream and buffers for one call |
//! | `simulated_memory` | What the simulated device runs in place of that call |
//! | `transient` | Recognising streams that their owner may destroy at any time |
//! | `capi` | All that only the C interface and the PyTorch plug-in need |

pub mod capi;
mod methods;
mod raw_scope;
mod simulated_memory;
mod transient;

pub use raw_scope::RawScope;
pub use simulated_memory::SimulatedMemory;
