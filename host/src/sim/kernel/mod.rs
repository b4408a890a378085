//! Runs a launch that has reached the head of its stream.
//!
//! `tidegate-device` runs the threads, and checks each access through its own types. What it cannot see is judged here,
//! by its effects: on the memory around the arguments (`guards`), and on the results of a second run (`strict`).

mod guards;
mod operand;
mod runner;
mod strict;

pub use runner::{KernelLaunch, Runner};
