//! Reads an allocation trace from a file into a validated [`Trace`].
//!
//! Two formats are known by their content, plain or gzipped: the project's own CSV ([`csv`]) and
//! PyTorch's memory snapshots ([`snapshot`], decoded by [`pickle`]). Both feed one [`builder`], so
//! whoever replays or draws a trace need not care where it came from, nor check it again.
//!
//! Files come from other people. Reading streams them, runs nothing, never recurses on their
//! structure, and stops at the first of the [`limits`] that it meets. An error is one line, which
//! says what was found, where, and what to try.

mod builder;
mod csv;
mod frames;
mod layout;
mod limits;
mod lookalike;
mod origin;
mod pickle;
mod snapshot;
mod source;
#[cfg(test)]
pub mod tests;
mod types;
mod warning;

use std::io::{self, Read};

use anyhow::{Result, anyhow};

pub use self::frames::Frame;
pub use self::layout::{Layout, Segment, Summary};
use self::limits::Limit;
pub use self::origin::Origin;
pub use self::types::{Op, Recording, Step, Trace};

/// Reads the trace in `file`, which may be a pipe. `length` is what is known of its size beforehand: zero for a pipe.
///
/// `device` picks one GPU of a snapshot; the default is the one with the most entries.
pub fn read(file: impl Read, length: u64, device: Option<usize>) -> Result<Trace> {
    let (head, content) = source::open(file)?;
    if pickle::is_pickle(&head) {
        let content = source::cap(content, length, limits::PICKLE_BYTES, Limit::PickleBytes)?;
        return snapshot::read(pickle::decode(content)?, device);
    }
    let trace = match device {
        Some(_) => Err(anyhow!("only a snapshot has devices to choose from, and this is text; drop --trace-device")),
        None => source::cap(content, length, limits::CSV_BYTES, Limit::CsvBytes)
            .and_then(|content| csv::read(source::decode(&head, content))),
    };
    trace.map_err(|error| match lookalike(&head) {
        Some(kind) => anyhow!("this is {kind}; to record a snapshot, {}", snapshot::HOW_TO_RECORD),
        None => error,
    })
}

/// What the text that starts with `head` is, unless it was meant as a CSV trace.
fn lookalike(head: &[u8]) -> Option<&'static str> {
    let text = io::read_to_string(source::decode(head, head)).ok()?;
    lookalike::describe(&text).filter(|_| !csv::has_header(&text))
}
