//! The Python package's extension: it checks a call's arrays against a signature, and launches on them.
//!
//! The arrays stay their library's. On a GPU each is adopted for one call, on that library's current stream, so all ordering is the
//! library's own. Nothing here allocates device memory, waits, or unloads a module, so nothing can spoil a capture or starve the
//! library's allocator. Arrays on the host are copied to a new simulated device and back.
//!
//! The wheel has two builds of it, since one with `cuda` does not load without a driver. `_native.pyi` has what Python sees.
//!
//! | Module | Job |
//! |---|---|
//! | `error` | Exceptions |
//! | `number` | The types that Rust and Python both have, and a kernel's types in those terms |
//! | `array` | Reading what a tensor or an array is |
//! | `call` | The checks of all a call's arrays together, and running it where they are |
//! | `library`, `kernel` | A built kernel crate, and its kernels |
//! | `operations` | Those of `tidegate-ops` |

#![allow(missing_debug_implementations, reason = "no Rust uses this crate")]

mod array;
mod call;
mod error;
mod kernel;
mod library;
mod number;
mod operations;

#[pyo3::pymodule(name = "_native")]
mod native {
    #[pymodule_export]
    use crate::call::{check, keep_if_captured, set_simulation};
    #[pymodule_export]
    use crate::error::KernelError;
    #[pymodule_export]
    use crate::kernel::{Kernel, Launch};
    #[pymodule_export]
    use crate::library::{compile_ptx, open_library};
    #[pymodule_export]
    use crate::operations::operate;
}
