//! The kernels of a Llama language model. A layer is five of them:
//!
//! | Kernel | Does |
//! |---|---|
//! | [`layer::project_heads()`] | RMS norm, the product that gives queries, keys and values, and rotary positions |
//! | [`attention::attend()`] | Attention over the paged cache |
//! | [`layer::project_back()`] | The output product, added to the residual |
//! | [`layer::gate()`] | RMS norm, and the gated half of the MLP |
//! | [`layer::project_back()`] | The other half, added to the residual |
//!
//! Every kernel may overlap the one before it. So each takes what kernels write as `Late`, and only weights and tables as they are.

#![forbid(unsafe_code)]

pub mod attention;
pub mod layer;
pub mod matrix;
pub mod norm;
pub mod sampling;
