//! An operation, and candle's traits for it.

use std::fmt;
use std::sync::Arc;

use candle_core::{CpuStorage, CustomOp1, CustomOp2, CustomOp3, DType, Layout, Shape, Tensor};
use tidegate::{Error, Kernels, Module, Result, Stream, ViewMut};

use crate::call::{Call, Input};

/// A custom operation of one to three inputs, for `Tensor::apply_op1` and its kin. Clones share their loaded kernels, so make it
/// once. The [crate](crate) has an example.
///
/// `K` is whatever it launches: a kernel, or a tuple or a struct of them.
pub struct Operation<K> {
    name: &'static str,
    pub(crate) kernels: Kernels,
    pub(crate) bind: Arc<Bind<K>>,
    launch: Arc<Launch<K>>,
    backward: Option<Arc<Backward>>,
    #[cfg(feature = "cuda")]
    pub(crate) bound: Arc<crate::gpu::Bound<K>>,
}

type Bind<K> = dyn Fn(&Module) -> Result<K> + Send + Sync;
type Launch<K> = dyn Fn(&Call<'_>, &K) -> Result<()> + Send + Sync;
type Backward = dyn Fn(&[&Tensor], &Tensor, &Tensor) -> candle_core::Result<Vec<Option<Tensor>>> + Send + Sync;

impl<K> Operation<K> {
    /// `bind` gets what it needs of `kernels`, once for each device. `launch` makes the output of a [`Call`], and queues the work.
    ///
    /// Where either fails, or the simulated device finds a bug, candle's error wraps tidegate's.
    pub fn new(
        name: &'static str,
        kernels: Kernels,
        bind: impl Fn(&Module) -> Result<K> + Send + Sync + 'static,
        launch: impl Fn(&Call<'_>, &K) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self {
            name,
            kernels,
            bind: Arc::new(bind),
            launch: Arc::new(launch),
            backward: None,
            #[cfg(feature = "cuda")]
            bound: Arc::default(),
        }
    }

    /// Makes it differentiable. `backward` is given the inputs, the output and the output's gradient, and returns each input's.
    #[must_use]
    pub fn with_backward(
        self,
        backward: impl Fn(&[&Tensor], &Tensor, &Tensor) -> candle_core::Result<Vec<Option<Tensor>>> + Send + Sync + 'static,
    ) -> Self {
        Self { backward: Some(Arc::new(backward)), ..self }
    }

    /// Returns the shape of the output, which `allocate` has made.
    pub(crate) fn run<'a>(
        &self,
        bound: &K,
        stream: &'a Stream,
        inputs: &'a [Input<'a>],
        allocate: &'a dyn Fn(DType, usize) -> Result<ViewMut<'a, u8>>,
    ) -> Result<Shape> {
        let call = Call { name: self.name, stream, inputs, allocate, output_shape: None.into() };
        (self.launch)(&call, bound)?;
        call.output_shape.take().ok_or_else(|| Error::invalid(format!("`{}` has made no output", self.name)))
    }

    fn gradients<const N: usize>(
        &self,
        inputs: [&Tensor; N],
        output: &Tensor,
        of_output: &Tensor,
    ) -> candle_core::Result<[Option<Tensor>; N]> {
        let backward = self.backward.as_ref().ok_or(candle_core::Error::BackwardNotSupported { op: self.name })?;
        let wrong = |found: Vec<_>| {
            candle_core::Error::Msg(format!("`{}` has {N} inputs, and gave {} gradients", self.name, found.len()))
        };
        backward(&inputs, output, of_output)?.try_into().map_err(wrong)
    }
}

macro_rules! custom_op {
    ($Trait:ident($($storage:ident $layout:ident),*) -> $Gradients:ty) => {
        impl<K> $Trait for Operation<K> {
            fn name(&self) -> &'static str {
                self.name
            }

            fn cpu_fwd(&self, $($storage: &CpuStorage, $layout: &Layout),*) -> candle_core::Result<(CpuStorage, Shape)> {
                crate::host::apply(self, &[$(($storage, $layout)),*]).map_err(candle_core::Error::wrap)
            }

            #[cfg(feature = "cuda")]
            fn cuda_fwd(
                &self,
                $($storage: &candle_core::CudaStorage, $layout: &Layout),*
            ) -> candle_core::Result<(candle_core::CudaStorage, Shape)> {
                crate::gpu::apply(self, &[$(($storage, $layout)),*]).map_err(candle_core::Error::wrap)
            }

            #[allow(unused_parens, reason = "one gradient is in no tuple")]
            fn bwd(&self, $($storage: &Tensor,)* output: &Tensor, of_output: &Tensor) -> candle_core::Result<$Gradients> {
                self.gradients([$($storage),*], output, of_output).map(|[$($storage),*]| ($($storage),*))
            }
        }
    };
}

custom_op!(CustomOp1(a a_layout) -> Option<Tensor>);
custom_op!(CustomOp2(a a_layout, b b_layout) -> (Option<Tensor>, Option<Tensor>));
custom_op!(CustomOp3(a a_layout, b b_layout, c c_layout) -> (Option<Tensor>, Option<Tensor>, Option<Tensor>));

impl<K> Clone for Operation<K> {
    fn clone(&self) -> Self {
        Self {
            bind: self.bind.clone(),
            launch: self.launch.clone(),
            backward: self.backward.clone(),
            #[cfg(feature = "cuda")]
            bound: self.bound.clone(),
            ..*self
        }
    }
}

impl<K> fmt::Debug for Operation<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation").field("name", &self.name).finish_non_exhaustive()
    }
}
