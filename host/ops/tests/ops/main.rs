//! The operations agree with plain references, on the device that `TIDEGATE_DEVICE` picks: in Hopper's form, and in that of older cards.

#[path = "../../../../tests/support/mod.rs"]
pub mod support;

mod arrays;
mod attention;
mod matmul;
mod setting;
