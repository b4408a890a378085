//! Reads the text of PTX, from any compiler. `tidegate-build` edits what it has read and prints it again, and `tidegate`
//! learns from it what a module's kernels take.
//!
//! It knows only where functions begin and end, and refuses nothing: judging the code is left to the driver.
//!
//! This crate is a part of those two, which pin its exact version. It has no API of its own.

mod function;
mod module;
mod text;

pub use function::Function;
pub use module::{Item, Module};
pub use text::{code, declared_alignment, declared_bytes, rename, version, words};
