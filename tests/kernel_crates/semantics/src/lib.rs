//! Ordinary Rust, which must mean in a kernel what it means on the host. None of it has any `unsafe`.

#![forbid(unsafe_code)]
#![allow(missing_docs, reason = "each operation is its own description")]
#![allow(clippy::all, reason = "the operations are written as they come, odd ones too")]

extern crate alloc;

#[macro_use]
pub mod operation;

pub mod atomics;
pub mod data;
pub mod layouts;
pub mod numbers;
pub mod stack;
