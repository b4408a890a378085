//! Kernels: tidegate's own, its graphs, and those that users write.

#[path = "../support/mod.rs"]
pub mod support;

mod builtin_kernels;
mod corpus;
mod graphs;
mod numbers;
mod parameters;
#[path = "released/main.rs"]
mod released;
mod rust_cuda;
mod threads;
mod user_kernels;
