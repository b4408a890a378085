//! A Llama language model on tidegate.
//!
//! [`model`] is the forward pass, and [`generate`] the loop around it. The kernels are in the crate `llama-kernels`.

pub mod attention;
pub mod cache;
pub mod checkpoint;
pub mod config;
pub mod disaggregate;
pub mod generate;
mod keys;
pub mod launch;
pub mod model;
mod products;
mod sampler;
pub mod tokenizer;
mod weights;

/// The length that `len` elements take on the device.
fn padded(len: usize) -> usize {
    len.next_multiple_of(kernels::PADDING)
}
