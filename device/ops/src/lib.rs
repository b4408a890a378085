//! The operations of `tidegate-ops`, as functions for a kernel to call. They are safe Rust over the public API of
//! `tidegate-device`.
//!
//! Start at [`matmul`] to give a product an epilogue of your own, and at [`arrays`] to reduce, scan or select by your own Rust.

#![forbid(unsafe_code)]

pub mod arrays;
pub mod attention;
pub mod matmul;
