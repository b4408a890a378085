//! The C interface, called from Rust and from programs in C and C++.

mod entries;
mod programs;
