//! Reads an allocation trace from a file into a validated [`Trace`].
//!
//! Two formats are known by their content, plain or gzipped: the project's own CSV ([`csv`]) and
//! PyTorch's memory snapshots ([`snapshot`], decoded by [`pickle`]). Both feed one [`builder`], so
//! whoever replays or draws a trace need not care where it came from, nor check it again.
//!
//! Files come from other people. Reading streams them, runs nothing, never recurses on their
//! structure, and stops at the first of the [`limits`] that it meets.

mod builder;
mod csv;
mod error;
mod layout;
mod limits;
mod lookalike;
mod origin;
mod pickle;
mod snapshot;
mod source;
mod stacks;
#[cfg(test)]
pub mod tests;
mod types;
mod warning;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

pub use error::Error;
pub use layout::{Layout, Segment};
pub use origin::Origin;
pub use stacks::Frame;
pub use types::{Op, Recording, Step, Trace, TraceBlockIndex, TraceDevice};
pub use warning::Warning;

use error::{Problem, Result};
use lookalike::Lookalike;
use source::{Content, Format};

use crate::units::Bytes;

/// Reads the trace in the file at `path`, which may be a pipe.
///
/// `device` picks one GPU of a snapshot; the default is the one with the most entries. `progress`
/// is told, now and then, how many bytes of the file have been read. It counts them as they are
/// stored, so it ends at the file's length even when that is compressed.
pub fn read(path: &Path, device: Option<TraceDevice>, progress: impl FnMut(Bytes)) -> Result<Trace, Error> {
    let read_file = || {
        let file = File::open(path)?;
        let length = Bytes(file.metadata()?.len());
        read_from(source::metered(file, progress), length, device)
    };
    read_file().map_err(|problem| Error::new(path, problem))
}

/// `length` is what is known of the file's size beforehand: zero for a pipe.
fn read_from(file: impl Read, length: Bytes, device: Option<TraceDevice>) -> Result<Trace> {
    let Content { format, head, reader } = Content::identify(file)?;
    let content = format.cap(reader, length);
    match format {
        Format::Pickle => snapshot::read(pickle::decode(content?)?, device),
        Format::Text => {
            let trace = match device {
                Some(_) => Err(Problem::DeviceOfCsv),
                None => content.and_then(|content| csv::read(source::decode(&head, content))),
            };
            trace.map_err(|problem| lookalike(&head).map_or(problem, Problem::Lookalike))
        }
    }
}

/// What the text that starts with `head` is, unless it was meant as a CSV trace.
fn lookalike(head: &[u8]) -> Option<Lookalike> {
    let text = io::read_to_string(source::decode(head, head)).ok()?;
    Lookalike::of(&text).filter(|_| !csv::has_header(&text))
}
