//! The simulated device as a tool for finding bugs.

#[path = "../support/mod.rs"]
pub mod support;

mod race_checker;
mod schedules;
