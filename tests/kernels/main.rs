//! Kernels: tidegate's own, its sparse graphs, and those that users write.

#[path = "../support/mod.rs"]
pub mod support;

mod allocations;
mod atomics;
mod blocks;
mod builtin_kernels;
mod corpus;
mod csr_graphs;
mod grid;
mod growable;
mod halves;
mod helpers;
mod named_arguments;
mod numbers;
mod packed;
mod pages;
mod parameters;
mod pipelines;
mod recent;
mod rust_cuda;
mod sanitizer;
mod semantics;
mod threads;
mod tiles;
mod tuples;
mod user_kernels;
