//! The receiving side of a link.
//!
//! The link's thread, in `reader`, gives each message to `peer`, which fills the `inbox`. A buffer waits there as a `buffer`,
//! in an allocation that is an `import`. Futures that receive queue in a `wait_list`.

mod buffer;
mod import;
pub mod inbox;
mod peer;
pub mod reader;
mod wait_list;
