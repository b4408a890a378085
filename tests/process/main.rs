//! What affects or measures a whole process, and so runs again in a child; and what crosses between processes.

#[path = "../support/mod.rs"]
pub mod support;

mod addresses;
mod endings;
mod killing;
mod links;
mod soak;
