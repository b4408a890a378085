//! Stream-ordered allocation from the device's current driver pool, as with `cudaMallocAsync`.
//!
//! A pool keeps what is freed to it, so the ledger is charged for the most that tidegate has had out of it at once, until it
//! is trimmed. `frees` estimates how much of that a given stream can have again.

mod frees;
mod pools;

pub use pools::DriverPools;
