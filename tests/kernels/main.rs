//! Kernels: tidegate's own, its graphs, and those that users write.

#[path = "../support/mod.rs"]
pub mod support;

mod builtin_kernels;
mod graphs;
#[path = "released/main.rs"]
mod released;
mod user_kernels;
