//! Stream-safe GPU memory and synchronisation, testable without a GPU.
//!
//! Passing `&buffer` to a [`Stream`] is a read and `&mut buffer` a write, on any stream and from any
//! thread. tidegate adds the waits that are missing, and reuses a dropped buffer's memory only after
//! its work.
//!
//! ```
//! use tidegate::Device;
//!
//! let device = Device::simulated()?; // or Device::from_env(), Device::cuda(0)
//! let (upload, compute) = (device.stream()?, device.stream()?);
//!
//! let x = upload.upload(&[1.0f32, 2.0, 3.0])?;
//! let y = compute.alloc_copy(&x)?; // waits for the upload by itself
//! drop(x);                         // reused only once `compute` has read it
//! assert_eq!(compute.download(&y)?, [1.0, 2.0, 3.0]);
//! # Ok::<(), tidegate::Error>(())
//! ```
//!
//! | To | Start at |
//! |---|---|
//! | open a device, limit its memory, read statistics | [`Device`] |
//! | allocate, copy and launch | [`Stream`], [`Buffer`], [`PinnedBuffer`] |
//! | hand work from one thread to another | [`CpuGpuEvent`], [`ContextProgress`] |
//! | capture work once, and replay it | [`Stream::capture`], [`CapturedGraph`] |
//! | give up memory, and take it back at the same addresses | [`MemoryGroup`] |
//! | hand memory and progress to another process | [`Link`] |
//! | run your own kernels | [`Module::get`], and the crates `tidegate-device` and `tidegate-build` |
//! | run other compilers' kernels, or call another library | [`Kernel`], [`RawScope`] |
//! | wait for memory instead of failing | [`WorkBeside`], [`WorkerPool`] |
//! | write memory from the CPU while kernels run | [`HostAccessibleAllocator`] |
//! | test without a GPU | [`Simulation`] |
//!
//! The `cuda` feature adds real GPUs. It links the CUDA driver, so building with it needs the toolkit. The `cudarc` feature
//! shares streams and memory with that crate.

// Imports run one way: each module uses only those above it.

mod id;
mod primitives;
mod size;

mod error;

mod driver;

mod wait;

mod timeline;

mod allocator;

mod stream;

mod buffer;

mod graph;

mod kernel;
mod sync;

mod builtin;

mod copy;

mod sleep;

mod interop;
#[cfg(target_os = "linux")]
mod link;
mod sim;
mod worker_pool;

mod open;

#[cfg(all(test, loom))]
mod loom_tests;

pub use allocator::{HostAccessibleBackend, MemoryStats, PinnedPool, PinnedStats, Role, Source, WorkBeside, WorkGuard};
pub use buffer::{
    AllocOptions, Buffer, GrowableBuffer, HostAccessible, HostAccessibleAllocator, HostAccessibleBuffer, Matrix,
    MatrixMut, Memory, OnDevice, Pinned, PinnedBuffer, PinnedVec, Readable, SharedSlice, View, ViewMut, Writable,
};
pub use builtin::{CsrGraph, DeviceGraph, Mismatches, Scalar, Stall, Verification};
/// What a buffer's elements and a kernel's plain arguments must be. Derive it with `bytemuck`.
pub use bytemuck::Pod;
pub use driver::{DeviceInfo, Dim3, DriverCall, DriverCalls, LaunchConfig, Priority, RawStream};
pub use error::{
    Error, KernelBug, KernelReport, KernelThread, MemoryAccess, RaceKind, RaceReport, Refused, Result, SourceLine,
    ThreadAction,
};
pub use graph::{CapturedGraph, GraphPool};
pub use id::{DeviceAddress, DeviceId, StreamId};
#[cfg(feature = "cudarc")]
pub use interop::CudarcScope;
pub use interop::{MemoryScope, RawScope, SimulatedMemory};
pub use kernel::{
    Argument, Arguments, Bool, In, InMap, InPagedMap, InPages, InPtr, Kernel, KernelOf, Kernels, Module, Out, OutMap,
    OutPages, OutPtr, PageSet, PagedMatrix, Pages, PagesPtr, Parameter, ReadPages, Signature, SignatureOf,
};
#[cfg(target_os = "linux")]
pub use link::{Link, LinkListener, Loan, Parcel};
pub use open::DeviceSpec;
pub use sim::{FailedSeed, Simulation, SimulationOptions};
pub use sleep::{Contents, MemoryGroup};
pub use stream::{CurrentStreamGuard, Device, Event, Stream};
pub use sync::{ContextProgress, CpuGpuEvent, CpuGpuRecorder, ProgressRecorder};
/// The `half` crate's type, which kernels know too.
pub use tidegate_device::{bf16, f16};
/// Floats of 8 bits, which kernels know too.
pub use tidegate_device::{f8e4m3, f8e5m2};
pub use wait::WaitMode;
pub use worker_pool::{Job, WorkerPool, WorkerPoolOptions};

#[doc(hidden)]
pub use interop::capi as __private;

#[cfg(doctest)]
mod manual;
