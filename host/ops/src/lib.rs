//! Matrix products, attention, scans and sorts for [`tidegate`], on safe Rust kernels. They are tracked and can be captured like any
//! launch, and they run on the simulated device too.
//!
//! ```
//! use tidegate::{Device, bf16};
//! use tidegate_ops::Ops;
//!
//! let device = Device::simulated()?;
//! let (ops, stream) = (Ops::load(&device)?, device.stream()?);
//!
//! let x = stream.upload(&[1.0, 2.0, 3.0, 4.0].map(bf16::from_f32))?;
//! let mut y = stream.alloc::<f32>(4)?;
//! ops.matmul(&stream, x.matrix(2, 2)?, x.matrix(2, 2)?.transposed(), y.matrix_mut(2, 2)?)?;
//! assert_eq!(stream.download(&y)?, [5.0, 11.0, 11.0, 25.0]);
//! # Ok::<(), tidegate::Error>(())
//! ```
//!
//! | To | Start at |
//! |---|---|
//! | multiply matrices | [`Ops::matmul`]; for scales, scratch and tiles, [`Matmul`] |
//! | finish a product's sums with your own Rust | [`MatmulKernels`] |
//! | attend | [`Attention`] |
//! | sum, scan, select or count | [`Ops::reduce`], [`Ops::scan`], [`Ops::select`], [`Ops::histogram`] |
//! | do those by your own Rust | [`tidegate_ops_device::arrays`] |
//! | sort, or find the top k | [`Ops::sort`], [`Ops::top_k`] |
//!
//! A GPU needs compute capability 8.0, and fp8 needs Hopper. The kernels come compiled, so only Rust of your own needs `rust-src`.

#![forbid(unsafe_code)]

mod arrays;
mod attention;
mod matmul;
mod ops;
mod repack;
mod scratch;

pub use arrays::{
    ArrayOp, Direction, HistogramKernel, Keep, ReduceKernel, Reduction, Scan, ScanKernel, SegmentsKernel, SelectKernel,
};
pub use attention::{Attention, AttentionType, KeysAndValues};
pub use matmul::{Matmul, MatmulInputs, MatmulKernels, MatmulType, Plan, ResultOf};
pub use ops::Ops;
pub use scratch::Scratch;
/// The ways to cut a product into tiles, and the means to write an epilogue.
pub use tidegate_ops_device::matmul as tiles;

#[cfg(doctest)]
#[doc = include_str!(concat!("../../../", "docs/matmul-and-attention.md"))]
struct MatmulAndAttention;

#[cfg(doctest)]
#[doc = include_str!(concat!("../../../", "docs/scans-and-sorts.md"))]
struct ScansAndSorts;
