//! The simulated device as a tool for finding bugs.

#[path = "../support/mod.rs"]
pub mod support;

mod kernel_blocks;
mod kernel_checker;
mod kernel_edges;
mod kernel_grid;
mod kernel_overlap;
mod kernel_soundness;
mod launching;
mod race_checker;
mod schedules;
