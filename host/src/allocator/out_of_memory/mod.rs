//! What a request does when it does not fit: one sequence, for every source of device memory and for pinned memory.
//!
//! 1. An *attempt* does all that needs no waiting: it reuses what is idle, moves pages, and trims the other caches.
//! 2. The request joins the `waitlist`, and repeats the attempt while the frees that were pending go through,
//! 3. and then while [work beside](super::work_beside) may still give memory back.
//! 4. Other threads may have taken what those frees gave, so a failure proves nothing yet. The request is refused only if
//!    a count shows that it cannot fit, or if it fails with nothing pending while `admission` holds the others back.
//!
//! `request` has these steps, and `space` what they need to know of the memory.
//!
//! Threads and futures wait on the same list, and take the same steps. They poll, so a free has nobody to wake, and memory
//! that another program frees is seen too. While the list is not empty the allocators' fast paths are closed, so that no
//! new request takes what an older one is waiting for.

mod admission;
mod request;
mod space;
mod waitlist;

pub use request::{obtain, obtain_async};
pub use space::MemorySpace;
pub use waitlist::{Demand, Kind, Waitlist};
