//! The CSV trace format. Traces are kept for years, so whatever reads today must always read.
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
//! [`lines`] absorbs encodings and line ends, [`cells`] quotes and padding, [`header`] titles,
//! separators and the order of columns, and [`number`] the spellings that have only one meaning.

mod cells;
mod header;
mod lines;
mod number;
mod op;
#[cfg(test)]
mod tests;

use std::io::Read;

use encoding_rs::Encoding;

use self::cells::Cells;
use self::header::Header;
use self::lines::Lines;
use self::op::parse_op;
use super::builder::{Alloc, Builder, Free, StreamName};
use super::error::{Excerpt, Name, Problem, Result};
use super::limits::{self, Limit};
use super::stacks::{StackIndex, Stacks};
use super::types::{Op, Origin, Trace};
use crate::units::Bytes;

pub fn read(content: impl Read, encoding: Option<&'static Encoding>) -> Result<Trace> {
    let mut lines = Lines::new(content, encoding);
    let (header, mut cells) = header::find(&mut lines)?;
    let mut builder = Builder::new();
    let mut idle_rows = 0;

    while lines.advance()? {
        let origin = lines.origin();
        cells.read_row(&mut lines)?;
        if cells.are_blank() || header.is_repeated_in(&cells) {
            idle_rows += 1;
            if idle_rows > limits::IDLE_ROWS {
                return Err(Problem::from(Limit::IdleRows).at(origin));
            }
        } else {
            add_step(&mut builder, &header, &cells, origin).map_err(|p| p.at(origin))?;
        }
    }
    let trace = builder.finish(Stacks::none(), None);
    if trace.steps().is_empty() { Err(Problem::NoSteps) } else { Ok(trace) }
}

pub fn has_header(content: impl Read, encoding: Option<&'static Encoding>) -> bool {
    header::find(&mut Lines::new(content, encoding)).is_ok()
}

fn add_step(builder: &mut Builder, header: &Header, cells: &Cells, origin: Origin) -> Result<()> {
    header.check_width(cells)?;
    let op = cells.get(header.op);
    if op.is_empty() {
        return Err(Problem::EmptyCell("op"));
    }
    let op = parse_op(&op).ok_or_else(|| Problem::UnknownOp(Excerpt::of(&op)))?;
    let id = parse_number("id", &cells.get(header.id))?;
    let name = Name::Id(id.ok_or(Problem::EmptyCell("id"))?);
    let size = parse_number("size", &cells.get(header.size))?.map(Bytes);
    let stream = match header.stream {
        Some(column) => parse_number("stream", &cells.get(column))?.map(StreamName),
        None => Some(StreamName::default()),
    };

    match op {
        Op::Alloc => {
            let alloc = Alloc {
                name,
                size: size.ok_or(Problem::EmptyCell("size"))?,
                stream: stream.ok_or(Problem::EmptyCell("stream"))?,
                stack: StackIndex::EMPTY,
            };
            builder.alloc(alloc, origin)
        }
        Op::Free => builder.free(Free { name, size, stream }, origin),
    }
}

/// The number in a cell of `column`, or nothing if the cell is empty.
fn parse_number(column: &'static str, text: &str) -> Result<Option<u64>> {
    if text.is_empty() {
        return Ok(None);
    }
    let explain = |fault| Problem::Number { column, text: Excerpt::of(text), fault };
    number::parse(text).map(Some).map_err(explain)
}
