//! The kernels for scalars, and picking those for a type.

use std::any::TypeId;

use tidegate::{KernelOf, Module, Result, bf16, f16};
use tidegate_ops_device::arrays::sort::{ANY, Bits};
use tidegate_ops_device::arrays::{Binning, Fold};
use tidegate_ops_kernels::arrays::Of;
use tidegate_ops_kernels::arrays::folds::{First, FloatSum, Sum, reduce, scan, scan_segments};
use tidegate_ops_kernels::arrays::histogram::{Bins, FloatBins, histogram};
use tidegate_ops_kernels::arrays::select::{Within, select, select_flagged};
use tidegate_ops_kernels::arrays::sort::{count_digits, sort_pass, sort_short};
use tidegate_ops_kernels::arrays::top_k::{top_k_count, top_k_gather};

use super::{HistogramKernel, ReduceKernel, ScanKernel, SegmentsKernel, SelectKernel};

pub struct ArrayKernels {
    pub(super) u8: OfSize<u8>,
    pub(super) u16: OfSize<u16>,
    pub(super) u32: OfSize<u32>,
    pub(super) u64: OfSize<u64>,
    pub(super) f16: Arithmetic<Of<FloatSum, f16>, Of<FloatBins, f16>>,
    pub(super) bf16: Arithmetic<Of<FloatSum, bf16>, Of<FloatBins, bf16>>,
    pub(super) f32: Arithmetic<Of<FloatSum, f32>, Of<FloatBins, f32>>,
    pub(super) f64: Arithmetic<Of<FloatSum, f64>, Of<FloatBins, f64>>,
}

/// Those for every type of the size of `K`.
pub(super) struct OfSize<K: Bits>
where
    Of<Bins, K>: Binning,
{
    pub integers: Arithmetic<Of<Sum, K>, Of<Bins, K>>,
    pub first: Folds<Of<First, K>>,
    pub within: SelectKernel<Of<Within, K>>,
    pub flagged: KernelOf<select_flagged<K>>,
    pub sorts: Sorts<K>,
}

/// Those that compute with the numbers.
pub(super) struct Arithmetic<S: Fold, B: Binning> {
    pub sum: Folds<S>,
    pub histogram: HistogramKernel<B>,
}

pub(super) struct Folds<F: Fold> {
    pub reduce: ReduceKernel<F>,
    pub scan: ScanKernel<F>,
    pub segments: SegmentsKernel<F>,
}

pub(super) struct Sorts<K: Bits> {
    pub by_bytes: Sorter<K, u8>,
    pub by_words: Sorter<K, u32>,
    pub top_k_count: KernelOf<top_k_count<K>>,
    pub top_k_gather: KernelOf<top_k_gather<K>>,
}

/// It moves values in pieces of `P`.
pub(super) struct Sorter<K: Bits, P: Bits> {
    pub count_digits: KernelOf<count_digits<K>>,
    pub pass: KernelOf<sort_pass<K, P, ANY>>,
    /// A number of pieces, and the instance for just that.
    pub special_pass: (usize, KernelOf<sort_pass<K, P, ANY>>),
    pub short: [KernelOf<sort_short<K, P, 0>>; 2],
}

impl ArrayKernels {
    pub fn load(module: &Module) -> Result<Self> {
        Ok(Self {
            u8: OfSize::load(module)?,
            u16: OfSize::load(module)?,
            u32: OfSize::load(module)?,
            u64: OfSize::load(module)?,
            f16: Arithmetic::load(module)?,
            bf16: Arithmetic::load(module)?,
            f32: Arithmetic::load(module)?,
            f64: Arithmetic::load(module)?,
        })
    }
}

impl<K: Bits> OfSize<K>
where
    Of<Bins, K>: Binning,
{
    fn load(module: &Module) -> Result<Self> {
        Ok(Self {
            integers: Arithmetic::load(module)?,
            first: Folds::load(module)?,
            within: module.get(select::<Of<Within, K>>)?,
            flagged: module.get(select_flagged::<K>)?,
            sorts: Sorts {
                by_bytes: Sorter::load::<0>(module)?,
                by_words: Sorter::load::<1>(module)?,
                top_k_count: module.get(top_k_count::<K>)?,
                top_k_gather: module.get(top_k_gather::<K>)?,
            },
        })
    }
}

impl<S: Fold, B: Binning> Arithmetic<S, B> {
    fn load(module: &Module) -> Result<Self> {
        Ok(Self { sum: Folds::load(module)?, histogram: module.get(histogram::<B>)? })
    }
}

impl<F: Fold> Folds<F> {
    fn load(module: &Module) -> Result<Self> {
        Ok(Self {
            reduce: module.get(reduce::<F>)?,
            scan: module.get(scan::<F>)?,
            segments: module.get(scan_segments::<F>)?,
        })
    }
}

impl<K: Bits, P: Bits> Sorter<K, P> {
    fn load<const PIECES: u32>(module: &Module) -> Result<Self> {
        Ok(Self {
            count_digits: module.get(count_digits::<K>)?,
            pass: module.get(sort_pass::<K, P, ANY>)?,
            special_pass: (PIECES as usize, module.get(sort_pass::<K, P, PIECES>)?),
            short: [module.get(sort_short::<K, P, 0>)?, module.get(sort_short::<K, P, 1>)?],
        })
    }
}

pub(super) fn is<T: 'static, U: 'static>() -> bool {
    TypeId::of::<T>() == TypeId::of::<U>()
}

/// Evaluates `$work` with the kernels for the size of the scalar `$T`.
macro_rules! by_size {
    ($ops:ident, $T:ty, $kernels:ident => $work:expr) => {
        by_size!(@ $ops, $T, $kernels => $work, u8 u16 u32 u64)
    };
    (@ $ops:ident, $T:ty, $kernels:ident => $work:expr, $($bits:ident)*) => {
        $(if const { size_of::<$T>() == size_of::<$bits>() } {
            let $kernels = &$ops.arrays.$bits;
            $work
        } else)* {
            unreachable!("a scalar has one of these sizes")
        }
    };
}
pub(super) use by_size;

/// Evaluates `$work` with the [`Arithmetic`] for `$T` if that is a float, and otherwise `$for_integers`.
macro_rules! by_float {
    ($ops:ident, $T:ty, $kernels:ident => $work:expr, else $for_integers:expr) => {
        by_float!(@ $ops, $T, $kernels => $work, $for_integers, f16 bf16 f32 f64)
    };
    (@ $ops:ident, $T:ty, $kernels:ident => $work:expr, $for_integers:expr, $($float:ident)*) => {
        $(if $crate::arrays::kernels::is::<$T, $float>() {
            let $kernels = &$ops.arrays.$float;
            $work
        } else)* {
            $for_integers
        }
    };
}
pub(super) use by_float;
