//! GPU kernels in safe Rust. One function is the GPU's code, the host's signature, and what the simulated device
//! runs and checks.
//!
//! ```
//! use tidegate_device::prelude::*;
//!
//! #[kernel]
//! pub fn saxpy(a: f32, x: &[f32], y: PerThread<f32>) {
//!     for (i, y) in y {
//!         *y += a * x[i];
//!     }
//! }
//! ```
//!
//! `tidegate-build` compiles a crate of these for a GPU, and `tidegate` launches them.
//!
//! | To | Start at |
//! |---|---|
//! | declare a kernel | [`kernel`] |
//! | write results | [`PerThread`], [`PerThreadChunks`], [`Cell`], [`Atomic`], [`Paged`] |
//! | learn which thread this is, or wait for the block | [`thread`] |
//! | share memory within a block | [`shared!`], [`shared::dynamic`] |
//! | shuffle, vote, reduce and scan within a warp | [`Lanes`] |
//! | reduce, scan, sort, load and store within a block | [`Block`] |
//! | move 16 bytes at a time, or steer the caches | [`Wide`], [`mem`] |
//! | compute | the methods of `f32` and `f64`, [`fast`], [`Half`], [`Pair`], [`dp4a`] |
//! | multiply matrices on the tensor cores | [`pipeline`] and [`tile`]; for one warp, [`mma`] |
//! | begin before the kernel ahead has ended | [`overlap`] |
//!
//! Renamed to `cuda_std`, this crate also builds kernels that were written for rust-cuda.

#![cfg_attr(target_arch = "nvptx64", no_std, allow(incomplete_features, internal_features))]
#![cfg_attr(target_arch = "nvptx64", feature(abi_unadjusted, asm_experimental_arch, link_llvm_intrinsics))]
#![cfg_attr(target_arch = "nvptx64", feature(const_type_name, core_intrinsics, repr_simd, rustc_attrs, stdarch_nvptx))]
#![cfg_attr(target_arch = "nvptx64", feature(allow_internal_unstable, optimize_attribute, specialization))]

extern crate alloc;

// Each public module is written once, over the same few primitives from one of two back ends.
#[cfg_attr(target_arch = "nvptx64", path = "gpu/mod.rs")]
#[cfg_attr(not(target_arch = "nvptx64"), path = "sim/mod.rs")]
mod backend;
#[cfg(not(target_arch = "nvptx64"))]
mod description;
#[cfg(not(target_arch = "nvptx64"))]
mod library;
mod operations;
mod panic_record;
mod parameter;

pub mod atomic;
pub mod block;
mod cell;
mod dot;
pub mod fast;
pub mod float;
pub mod mem;
pub mod misc;
mod order;
pub mod overlap;
mod paged;
mod per_thread;
pub mod pipeline;
pub mod ptr;
pub mod shared;
mod tensor_cores;
pub mod thread;
pub mod tile;
pub mod warp;
mod wide;

pub use atomic::{Atomic, AtomicCell};
pub use block::Block;
pub use bytemuck::Pod;
pub use cell::{Cell, ReadCell};
pub use dot::{DotWith, dp4a};
pub use float::{FloatExt, GpuFloat, Half, Pair, f8e4m3, f8e5m2};
pub use half::{bf16, f16};
pub use order::{Order, SortKey};
pub use overlap::Late;
pub use paged::{Paged, ReadPaged};
pub use per_thread::{PerThread, PerThreadChunks};
pub use tensor_cores::mma;
/// Puts a static in `constant` or `shared` memory, as rust-cuda does.
///
/// Each block has its own of a shared one, which does not get the initial value. So any use of it is `unsafe`, even
/// without `mut`; [`shared!`] is the safe way. A module can have 64 KiB of constant ones, which no kernel may write.
pub use tidegate_macros::address_space;
/// Makes a function a kernel. The host names it to `Module::get`, or if it is an `unsafe fn`, to
/// `Module::get_unchecked`. It cannot be called, so put code that kernels share in plain functions.
///
/// | Parameter | The host passes | The kernel can | In `Kernel<..>` |
/// |---|---|---|---|
/// | any `T: Pod`; `bool` | the value | | `T`; `Bool` |
/// | `&[T]` | `&buffer` | read any element | `In<T>` |
/// | `&[`[`ReadCell<T>`]`]` | `&buffer` | read any element, and the simulated device sees each read | `In<T>` |
/// | [`PerThread<T>`], [`PerThreadChunks<T, N>`] | `&mut buffer` | borrow its thread's own elements | `Out<T>` |
/// | `&[`[`Cell<T>`]`]` | `&mut buffer` | get and set any element | `Out<T>` |
/// | `&[`[`Atomic<T>`]`]` | `&mut buffer` | update any element atomically | `Out<T>` |
/// | `&T`; `&Cell<T>`, `&Atomic<T>` | the same, not empty | do the same to the first element | `InPtr<T>`; `OutPtr<T>` |
/// | [`Paged<T>`] | `Pages`, `&mut page_set` | use the pages that the launch lists | `OutPages<T>` |
/// | [`ReadPaged<T>`] | `ReadPages`, `&page_set` | read those pages | `InPages<T>` |
/// | [`TensorMap<T>`](tile::TensorMap); [`TensorMapMut<T>`](tile::TensorMapMut) | `Matrix`; `MatrixMut` | load tiles; store them | `InMap<T>`; `OutMap<T>` |
/// | [`PagedMap<T>`](tile::PagedMap) | `PagedMatrix` | load tiles from the pages of a set | `InPagedMap<T>` |
/// | `*const T`; `*mut T` | `&buffer`; `&mut buffer` or `Pages` | do what `unsafe` allows | `InPtr<T>`; `OutPtr<T>` |
/// | [`Late<P>`], for memory | what it passes for `P` | use it after [`overlap::wait_for_earlier`] | as for `P` |
///
/// A kernel has up to 24 parameters, of 32,764 bytes in all. Over 4,096 bytes needs a driver for CUDA 12.1. Its name must
/// be the only one of its crate.
///
/// | Option | Meaning |
/// |---|---|
/// | `max_threads = N` | No block has more threads, so the compiler may use more registers. A larger launch is refused. |
/// | `min_blocks = N` | Use few enough registers for this many such blocks to fit on a multiprocessor. |
/// | `unroll` | Unroll even long loops of a fixed length, so that the arrays which they index stay in registers. |
/// | `stack = BYTES` | The stack that each thread has for recursion. Without it, there is room for a dozen levels, and for 4 to 16 KiB. |
/// | `instances(<..>, ..)` | The instances of a generic kernel. In the PTX, `scale::<f32, 4>` is `scale_f32_4`. |
///
/// A thread's whole stack can be 511 KiB. The simulated device reports an overflow later than a GPU does, since the host's
/// frames have other sizes: at 544 KiB, plus 16 times what the kernel asks for.
///
/// ```
/// use std::ops::MulAssign;
/// use tidegate_device::prelude::*;
///
/// #[kernel(max_threads = 256, instances(<f32, 4>, <f64, 2>))]
/// pub fn scale<T: Pod + MulAssign, const N: usize>(factor: T, numbers: PerThreadChunks<T, N>) {
///     for (_, chunk) in numbers {
///         chunk.iter_mut().for_each(|number| *number *= factor);
///     }
/// }
/// ```
///
/// # The kernel's type
///
/// On the host, the kernel's name is also a type. `KernelOf<scale<f32, 4>>` is what `Module::get` returns for that
/// instance, and `scale::Args { factor, numbers }` names a launch's arguments. A parameter that is a pattern has the field
/// `parameter_N`, counted from 0.
///
/// So a kernel and a module of one name cannot be in one scope, as they are after `mod scale; pub use scale::scale;`. Rename
/// the module, or make it public and drop the `use`. A link in rustdoc needs brackets, as in ``[`scale()`]``. Where this
/// crate is renamed to `cuda_std`, kernels get no type.
pub use tidegate_macros::kernel;
pub use tidegate_macros::{externally_visible, gpu_only};
#[cfg(feature = "vek")]
pub use vek;
pub use warp::Lanes;
pub use wide::{AsWide, Packed, Wide};
pub use {glam, half};

#[doc(inline)]
pub use crate::__shared as shared;
#[cfg(target_arch = "nvptx64")]
pub use crate::{__print as print, __println as println};
pub use core::{assert_eq, assert_ne};
#[cfg(not(target_arch = "nvptx64"))]
pub use std::{print, println};

/// What most kernels need.
pub mod prelude {
    pub use alloc::{
        borrow::ToOwned,
        boxed::Box,
        format,
        rc::Rc,
        string::{String, ToString},
        vec::Vec,
    };
    pub use core::sync::atomic::Ordering;

    #[doc(no_inline)]
    pub use crate::__shared as shared;
    pub use crate::{
        AsWide, Atomic, AtomicCell, Block, Cell, Half, Lanes, Late, Paged, PerThread, PerThreadChunks, Pod, ReadCell,
        ReadPaged, Wide,
    };
    pub use crate::{assert_eq, assert_ne, bf16, f16, kernel, print, println, thread, warp::lane_id};
}

/// For this crate's macros, and for `tidegate`, which pins its exact version. It is not part of the API.
#[doc(hidden)]
pub mod __private {
    pub use tidegate_macros::unique;

    pub use crate::backend::exports::*;
    #[cfg(not(target_arch = "nvptx64"))]
    pub use crate::description::{Description, Entry, IntoTuple, KernelType, Returns, Safe, Unsafe, identity};
    #[cfg(not(target_arch = "nvptx64"))]
    pub use crate::library::{
        EXPORTED, ExportedKernel, ExportedParameter, INTERFACE, InterfaceFunction, KernelsFunction, NotExported,
    };
    pub use crate::paged::{PageAccess, RawPages};
    pub use crate::panic_record::PanicRecord;
    pub use crate::parameter::{
        Class, Form, FormName, KernelParameter, Kind, Layout, Probe, Reach, Unknown, elements, form,
    };
    pub use crate::shared::allocate;
    pub use crate::tile::map::{Geometry, RawMap};
}
