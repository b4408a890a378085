//! Working beside other CUDA libraries, which queue work that tidegate cannot see.
//!
//! | Module | Job |
//! |---|---|
//! | `methods` | What `Stream` and `Device` offer for this |
//! | `raw_scope` | Lending our stream and buffers for one call |
//! | `adopted`, `memory_scope` | Their memory, for good or for some calls |
//! | `cust`, `cudarc` | The same in those crates' own types |
//! | `simulated_memory` | What the simulated device runs in place of that call |
//! | `transient` | Recognising streams that their owner may destroy at any time |
//! | `capi` | All that only the C interface and the Python package need |

mod adopted;
pub mod capi;
#[cfg(feature = "cudarc")]
mod cudarc;
#[cfg(feature = "cuda")]
mod cust;
mod memory_scope;
mod methods;
mod raw_scope;
mod simulated_memory;
mod transient;

#[cfg(feature = "cudarc")]
pub use self::cudarc::CudarcScope;
pub use memory_scope::MemoryScope;
pub use raw_scope::RawScope;
pub use simulated_memory::SimulatedMemory;

#[cfg(any(feature = "cuda", feature = "cudarc"))]
fn refuse_simulated(device: crate::DeviceId, library: &str) -> crate::Result<()> {
    match device.is_simulated() {
        true => Err(crate::Error::unavailable(format!("{library} on the simulated device"), "it needs a GPU")),
        false => Ok(()),
    }
}
