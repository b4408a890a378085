//! What affects or measures a whole process. Each test runs again in a child.

#[path = "../support/mod.rs"]
pub mod support;

mod addresses;
mod endings;
mod soak;
