//! The CSV trace format. Traces are kept for years, so whatever the manual allows must always read.
//!
//! ```text
//! op,id,size,stream
//! alloc,7,1048576,0
//! free,7,1048576,0
//! ```
//!
//! | Column | Holds |
//! |---|---|
//! | `op` | `alloc`, or `free` at the point where the block became reusable |
//! | `id` | A number that names the block until its free, and may then name another |
//! | `size` | The bytes requested. A free repeats its alloc's, or leaves the cell empty |
//! | `stream` | Any number. A free may leave it empty; with no such column there is one stream |
//!
//! Blocks need not be freed. How a spreadsheet or an editor saved the file makes no difference:
//! [`rows`] absorbs line ends, [`header`] titles, separators and the order of columns, and [`cell`]
//! padding and the spellings of a number that have only one meaning.

mod cell;
mod header;
mod rows;
#[cfg(test)]
mod tests;

use std::io::Read;

use csv::StringRecord;

use super::builder::{Alloc, Builder, Free, StreamName};
use super::error::{Excerpt, Name, Problem, Result};
use super::limits::{self, Limit};
use super::origin::Origin;
use super::stacks::{StackIndex, Stacks};
use super::types::{Op, Trace};
use crate::units::Bytes;

/// `text` is UTF-8.
pub fn read(text: impl Read) -> Result<Trace> {
    let (header, mut parser) = header::find(text)?;
    let (mut builder, mut cells, mut idle_rows) = (Builder::new(), StringRecord::new(), 0);

    while let Some(origin) = parser.get_mut().advance()? {
        // The parser would pass over an empty line, and take the next for this one.
        let is_blank = parser.get_ref().rest() == b"\n" || {
            rows::read_cells(&mut parser, &mut cells)?;
            header::filled_width(&cells) == 0
        };
        let texts = if is_blank { Ok(None) } else { header.select(&cells) };
        match texts.map_err(|problem| problem.at(origin))? {
            Some(texts) => add_step(&mut builder, texts, origin).map_err(|problem| problem.at(origin))?,
            None if idle_rows == limits::IDLE_ROWS => return Err(Problem::from(Limit::IdleRows).at(origin)),
            None => idle_rows += 1,
        }
    }
    let trace = builder.finish(Stacks::none(), None);
    if trace.steps().is_empty() { Err(Problem::NoSteps) } else { Ok(trace) }
}

pub fn has_header(text: &str) -> bool {
    header::find(text.as_bytes()).is_ok()
}

fn add_step(builder: &mut Builder, [op, id, size, stream]: [&str; 4], origin: Origin) -> Result<()> {
    if op.is_empty() {
        return Err(Problem::EmptyCell("op"));
    }
    let op = cell::op(op).ok_or_else(|| Problem::UnknownOp(Excerpt::of(op)))?;
    let name = Name::Id(number("id", id)?.ok_or(Problem::EmptyCell("id"))?);
    let (size, stream) = (number("size", size)?.map(Bytes), number("stream", stream)?.map(StreamName));
    match (op, size, stream) {
        (Op::Free, ..) => builder.free(Free { name, size, stream }, origin),
        (Op::Alloc, Some(size), Some(stream)) => {
            builder.alloc(Alloc { name, size, stream, stack: StackIndex::EMPTY }, origin)
        }
        (Op::Alloc, None, _) => Err(Problem::EmptyCell("size")),
        (Op::Alloc, _, None) => Err(Problem::EmptyCell("stream")),
    }
}

/// The number in a cell of `column`, or nothing if the cell is empty.
fn number(column: &'static str, text: &str) -> Result<Option<u64>> {
    if text.is_empty() {
        return Ok(None);
    }
    let explain = |fault| Problem::Number { column, text: Excerpt::of(text), fault };
    cell::number(text).map(Some).map_err(explain)
}
