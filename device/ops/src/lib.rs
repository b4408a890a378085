//! The matrix product and the attention of `tidegate-ops`, as functions for a kernel to call. They are safe Rust over the public API of
//! `tidegate-device`.
//!
//! Start at [`matmul`] to give a product an epilogue of your own.

#![forbid(unsafe_code)]

pub mod attention;
pub mod matmul;
