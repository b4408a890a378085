//! The simulated device as a tool for finding bugs.

#[path = "../support/mod.rs"]
pub mod support;

mod kernel_checker;
mod kernel_edges;
mod race_checker;
mod schedules;
