//! A layer's products, in the form that suits a pass's count of tokens.

mod narrow;
mod tiled;

use tidegate::{Buffer, PageSet, Result, View, ViewMut, bf16};

pub use self::narrow::{Narrow, NarrowKernels};
pub use self::tiled::{Tiled, TiledKernels};
use crate::weights::Matrix;

/// Each form keeps the residual, and norms it, in its own way. Every `gain` is that of the norm which comes next.
pub trait Products {
    /// Starts the residual.
    fn embed(&mut self, embedding: &Matrix, tokens: &Buffer<u32>, gain: &Buffer<bf16>) -> Result<()>;

    /// Makes the queries, and puts the keys and the values in the cache.
    fn project_heads(&mut self, weights: &Matrix, heads: Heads<'_>) -> Result<()>;

    /// Adds the product with `x` to the residual.
    fn project_back(&mut self, weights: &Matrix, x: &Buffer<bf16>, gain: &Buffer<bf16>) -> Result<()>;

    /// The gated half of the MLP.
    fn gate(&mut self, weights: &Matrix, hidden: &mut Buffer<bf16>) -> Result<()>;

    /// The logits of as many of the last tokens as there is room for.
    fn unembed(&mut self, weights: &Matrix, logits: ViewMut<'_, f32>) -> Result<()>;
}

/// Where a layer's heads go, and what places and rotates them.
pub struct Heads<'a> {
    pub layout: kernels::attention::Layout,
    pub frequencies: &'a Buffer<f32>,
    pub positions: &'a Buffer<u32>,
    pub tables: &'a View<'a, u32>,
    pub queries: &'a mut Buffer<bf16>,
    pub cache: &'a mut PageSet<bf16>,
}
