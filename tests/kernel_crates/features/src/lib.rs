//! A kernel for each feature of `tidegate-device`. None has any `unsafe`.

#![forbid(unsafe_code)]

pub mod atomics;
pub mod blocks;
pub mod convergence;
pub mod grid;
pub mod numbers;
pub mod packed;
pub mod parameters;
pub mod threads;
pub mod tuples;
