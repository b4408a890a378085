//! Finds races between a launch's threads, and reads of what nothing has written.
//!
//! It judges accesses by the order that the kernel asked for, never by the order in which they ran, so a lucky run is
//! reported like an unlucky one. An `access` is looked up among the `regions`, whose `shadow` has a history for each element.
//! It races with any in that history that conflicts with it, and that the `order` does not put before it.

mod access;
mod asynchronous;
mod clock;
mod order;
mod regions;
mod shadow;

pub use access::{Access, Kind};
pub use clock::Time;
pub use regions::{Checker, Region};
