//! Decodes a Python pickle of plain data, in any protocol from 0 to 5, without running anything.
//!
//! A pickle is a program for a stack machine. The [`machine`] here has only the instructions that
//! build data; it refuses those that import or call. What it builds lies flat in a [`Heap`], where
//! containers refer to one another by index. So a shared reference costs one word, a cycle is
//! harmless, and neither decoding nor dropping recurses. Decoders that build a tree copy what is
//! shared, and a snapshot shares nearly everything.

mod heap;
mod input;
mod literal;
mod machine;
mod opcode;
#[cfg(test)]
mod tests;

use std::io::Read;

pub use heap::{ContainerId, Heap, TextId, Value};
pub use machine::Pickle;

use super::error::Result;

pub fn decode(content: impl Read) -> Result<Pickle> {
    let pickle = machine::Machine::new(content).run()?;
    pickle.heap.check_nesting(pickle.root)?;
    Ok(pickle)
}
