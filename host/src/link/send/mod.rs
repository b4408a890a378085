//! The sending side of a link.
//!
//! `buffer` and `progress` turn what a user sends into messages for the `outbox`. Each message names a value of a `counter`,
//! of which `counters` keeps one for each stream. `exit` keeps the process alive until they have been reached.

pub mod buffer;
mod counter;
mod counters;
mod exit;
pub mod loans;
pub mod outbox;
pub mod progress;
