//! One application of an operation, as its closure sees it.

use std::cell::Cell;
use std::fmt;

use candle_core::{DType, Layout, Shape, WithDType};
use tidegate::{Error, Pod, Result, Stream, View, ViewMut};

/// The inputs of an [`Operation`](crate::Operation), and the means to make its output. The [crate](crate) has an example.
pub struct Call<'a> {
    pub(crate) name: &'static str,
    pub(crate) stream: &'a Stream,
    pub(crate) inputs: &'a [Input<'a>],
    /// Makes so many zeros of a type.
    pub(crate) allocate: &'a dyn Fn(DType, usize) -> Result<ViewMut<'a, u8>>,
    pub(crate) output_shape: Cell<Option<Shape>>,
}

pub(crate) struct Input<'a> {
    pub dtype: DType,
    pub layout: &'a Layout,
    /// All of its storage, of which the layout may have only a part.
    pub bytes: View<'a, u8>,
}

impl<'a> Call<'a> {
    /// The stream to launch on. On a GPU it is candle's.
    pub fn stream(&self) -> &'a Stream {
        self.stream
    }

    /// The shape of an input. They are counted from 0, and one that the operation was not given panics.
    pub fn shape(&self, input: usize) -> &'a Shape {
        self.inputs[input].layout.shape()
    }

    /// The type of its elements, for picking an instance of a generic kernel.
    pub fn dtype(&self, input: usize) -> DType {
        self.inputs[input].dtype
    }

    /// Its elements. It fails if they are of another type, or are not contiguous.
    pub fn input<T: WithDType + Pod>(&self, input: usize) -> Result<View<'a, T>> {
        let refuse = |problem: String| Error::invalid(format!("input {input} of `{}` {problem}", self.name));
        let Input { dtype, layout, bytes } = self.inputs.get(input).ok_or_else(|| refuse("was not given".into()))?;
        if *dtype != T::DTYPE {
            return Err(refuse(format!("has elements of {}, not {}", dtype.as_str(), T::DTYPE.as_str())));
        }
        let scattered = || refuse(format!("has the strides {:?}; call `contiguous()`", layout.stride()));
        let (start, end) = layout.contiguous_offsets().ok_or_else(scattered)?;
        let bytes: &'a View<'a, u8> = bytes;
        bytes.view(start * size_of::<T>()..end * size_of::<T>())?.cast()
    }

    /// Makes the result, which begins as zeros. An operation has exactly one.
    pub fn output<T: WithDType + Pod>(&self, shape: impl Into<Shape>) -> Result<ViewMut<'a, T>> {
        let shape = shape.into();
        match self.output_shape.replace(Some(shape.clone())) {
            None => (self.allocate)(T::DTYPE, shape.elem_count())?.cast(),
            Some(_) => Err(Error::invalid(format!("`{}` has made its one output already", self.name))),
        }
    }
}

impl fmt::Debug for Call<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call").field("name", &self.name).field("stream", self.stream).finish_non_exhaustive()
    }
}

/// Evaluates `$work` with `$T` as the type of a `DType`.
macro_rules! with_type {
    ($dtype:expr, $T:ident => $work:expr) => {
        with_type!(@ $dtype, $T => $work, U8 u8, U32 u32, I16 i16, I32 i32, I64 i64, F16 tidegate::f16, BF16 tidegate::bf16, F32 f32, F64 f64)
    };
    (@ $dtype:expr, $T:ident => $work:expr, $($variant:ident $type:ty),*) => {
        match $dtype {
            $(candle_core::DType::$variant => {
                type $T = $type;
                $work
            })*
            other => Err(tidegate::Error::invalid(format!("a kernel cannot be given elements of {}", other.as_str()))),
        }
    };
}
pub(crate) use with_type;

/// For candle's errors, inside a call.
pub(crate) fn from_candle(error: candle_core::Error) -> Error {
    Error::invalid(error.to_string())
}
