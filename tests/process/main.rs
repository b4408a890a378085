//! What affects or measures a whole process, and so runs again in a child; and what crosses between processes.

#[path = "../support/mod.rs"]
pub mod support;

#[expect(dead_code, reason = "no test here needs the peak")]
#[path = "../support/heap.rs"]
mod heap;

mod addresses;
mod descriptors;
mod endings;
mod forks;
mod killing;
mod link_waits;
mod links;
mod listeners;
mod peers;
mod senders;
mod soak;
mod stopped;
