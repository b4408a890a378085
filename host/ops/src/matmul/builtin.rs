//! The products that only store their sums.

use std::any::Any;

use tidegate::{Error, Matrix, MatrixMut, Module, Readable, Result, Stream, View, bf16, f8e4m3, f8e5m2, f16};
use tidegate::{In, InMap, Out, OutMap};
use tidegate_device::tile::{Element, Factor};
use tidegate_ops_device::matmul::*;
use tidegate_ops_kernels::matmul::matmul;

use super::{Matmul, MatmulInputs, MatmulKernels};
use crate::ops::Ops;

type Builtin<T> = (
    InMap<T>,
    InMap<T>,
    Schedule,
    Out<u32>,
    Out<f32>,
    In<f32>,
    In<f32>,
    OutMap<<T as MatmulType>::Narrow>,
    OutMap<f32>,
);

/// A type of operand: [`bf16`], [`f16`](struct@f16), and on Hopper [`f8e4m3`] and [`f8e5m2`].
pub trait MatmulType: Factor {
    /// The type of 16 bits that its products can be stored as: itself, or for fp8, `bf16`.
    type Narrow: Element;
}

/// What products of `T` can be stored as: `f32`, or [`T::Narrow`](MatmulType::Narrow).
pub trait ResultOf<T: MatmulType>: Element {
    /// The kernel's two outputs, of which it is one.
    #[doc(hidden)]
    fn outputs(c: MatrixMut<'_, Self>) -> (Option<MatrixMut<'_, T::Narrow>>, Option<MatrixMut<'_, f32>>);
}

impl<T: MatmulType> ResultOf<T> for f32 {
    fn outputs(c: MatrixMut<'_, f32>) -> (Option<MatrixMut<'_, T::Narrow>>, Option<MatrixMut<'_, f32>>) {
        (None, Some(c))
    }
}

/// A `MatmulKernels` for each type of operand.
pub struct BuiltinProducts(Vec<Box<dyn Any + Send + Sync>>);

macro_rules! builtin {
    ($($operand:ty, $narrow:ty: [$($tiling:ty, $width:tt, $is_for_hopper:tt;)*])*) => {
        $(
            impl MatmulType for $operand {
                type Narrow = $narrow;
            }

            impl ResultOf<$operand> for $narrow {
                fn outputs(c: MatrixMut<'_, Self>) -> (Option<MatrixMut<'_, Self>>, Option<MatrixMut<'_, f32>>) {
                    (Some(c), None)
                }
            }
        )*

        impl BuiltinProducts {
            pub fn load(module: &Module) -> Result<Self> {
                Ok(Self(vec![$({
                    let mut kernels = MatmulKernels::<Builtin<$operand>>::new();
                    $(if module.has_wgmma() || !$is_for_hopper {
                        kernels = kernels.with::<$tiling>(module.get(matmul::<$operand, $narrow, $tiling, $width, $is_for_hopper>)?);
                    })*
                    Box::new(kernels)
                }),*]))
            }
        }
    };
}
tidegate_ops_kernels::with_matmul_instances!(builtin);

impl Ops {
    /// Queues `c = a · b`, with any sizes, strides and batches. For weights that are stored as PyTorch stores them, `b` is
    /// `weights.matrix(outputs, inputs)?.transposed()`. [`Matmul`] has the details, and the [crate](crate) an example.
    pub fn matmul<T: MatmulType, U: ResultOf<T>>(
        &self,
        stream: &Stream,
        a: Matrix<'_, T>,
        b: Matrix<'_, T>,
        c: MatrixMut<'_, U>,
    ) -> Result<()> {
        let (product, [.., row_stride, column_stride]) = (self.plan_matmul(a, b)?, c.strides());
        // Only dense rows are stored quickly.
        if row_stride == 1 && column_stride > 1 && product.check_result(&c).is_ok() {
            return self.plan_matmul(b.transposed(), a.transposed())?.store(stream, c.transposed());
        }
        product.store(stream, c)
    }

    /// Plans `a · b`. It fails if the shapes do not agree, or the card cannot multiply the type.
    pub fn plan_matmul<'a, T: MatmulType>(
        &'a self,
        a: Matrix<'a, T>,
        b: Matrix<'a, T>,
    ) -> Result<Matmul<'a, T, Builtin<T>>> {
        if size_of::<T>() == 1 && !self.has_wgmma() {
            return Err(Error::unavailable("a product of fp8", "it needs Hopper, which has compute capability 9.0"));
        }
        let kernels = self.products.0.iter().find_map(|kernels| kernels.downcast_ref());
        self.plan_matmul_on(kernels.expect("each type has its kernels"), a, b)
    }
}

impl<T: MatmulType> Matmul<'_, T, Builtin<T>> {
    /// Queues the product, and stores it to `c`, which must have its [shape](Self::shape). That is quickest if its rows are
    /// [aligned](MatrixMut::is_aligned), and are multiples of 16 bytes long.
    pub fn store<U: ResultOf<T>>(self, stream: &Stream, c: MatrixMut<'_, U>) -> Result<()> {
        let none = stream.alloc(0)?;
        self.queue(stream, [none.view(..)?; 2], c)
    }

    /// As [`store`](Self::store), for fp8. Each sum is first multiplied by its row's scale and its column's. Either list may be one scale
    /// for all, and every matrix of a batch has the same.
    pub fn store_scaled<U: ResultOf<T>>(
        self,
        stream: &Stream,
        row_scales: &impl Readable<f32>,
        column_scales: &impl Readable<f32>,
        c: MatrixMut<'_, U>,
    ) -> Result<()> {
        const { assert!(size_of::<T>() == 1, "only products of fp8 have scales") };
        let ([.., rows, columns], lens) = (self.shape(), [row_scales.len(), column_scales.len()]);
        if ![1, rows].contains(&lens[0]) || ![1, columns].contains(&lens[1]) {
            return Err(Error::invalid(format!(
                "a result of {rows} by {columns} takes so many scales, or 1 of either kind, and not {lens:?}"
            )));
        }
        self.queue(stream, [row_scales.view(..)?, column_scales.view(..)?], c)
    }

    fn check_result<U: Element>(&self, c: &MatrixMut<'_, U>) -> Result<()> {
        match c.shape() == self.shape() {
            true => Ok(()),
            false => Err(Error::invalid(format!(
                "the product has the shape {:?}, and its result {:?}",
                self.shape(),
                c.shape()
            ))),
        }
    }

    fn queue<U: ResultOf<T>>(
        self,
        stream: &Stream,
        [rows, columns]: [View<'_, f32>; 2],
        c: MatrixMut<'_, U>,
    ) -> Result<()> {
        self.check_result(&c)?;
        let (narrow, wide) = U::outputs(c);
        self.launch_with(stream, |kernel, config, MatmulInputs { a, b, schedule, arrivals, parts }| {
            stream.launch(kernel, config, (a, b, schedule, arrivals, parts, &rows, &columns, narrow, wide))
        })
    }
}
