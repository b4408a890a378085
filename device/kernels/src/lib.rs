//! tidegate's built-in kernels, a file for each family. Their launchers are in `tidegate`, which pins this crate's exact
//! version. It has no API of its own.

pub mod copy;
pub mod delay;
pub mod fill;
pub mod graph;
pub mod pages;
pub mod sequence;
mod share;
