//! The receiving side of a link.
//!
//! The link's thread, in `reader`, gives each message to `peer`, which fills the `inbox`. `buffer` makes what has come ready
//! for use, and `import` maps the allocation that it lies in. Futures that wait to receive are in a `future_queue`.

mod buffer;
mod future_queue;
mod import;
pub mod inbox;
mod peer;
pub mod reader;
