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
mod record;
#[cfg(test)]
mod tests;

pub use self::heap::{Heap, Value};
pub use self::machine::{Pickle, decode};
pub use self::record::{Record, list};

/// Whether a file that starts with `head` is a pickle.
pub fn is_pickle(head: &[u8]) -> bool {
    match head {
        // Protocols 2 and up announce themselves.
        [0x80] | [0x80, ..0x20, ..] => true,
        // Protocol 1 opens a dict or a list with a byte that no title starts with.
        [b'}' | b']', ..] => true,
        // Protocol 0 is text, and "(draft)" is a title, so look at the next opcode as well.
        [b'(', b'd' | b'l', rest @ ..] => matches!(rest, [b'p', b'0'..=b'9', ..] | [b'V' | b'(' | b'.', ..]),
        _ => false,
    }
}
