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

use anyhow::{Context, Result, anyhow, bail, ensure};
use csv::StringRecord;

use super::builder::{Builder, Name, Request};
use super::limits::{self, Limit};
use super::origin::Origin;
use super::types::{Block, Op, Trace};
use crate::output::excerpt;
use crate::units::Bytes;

/// `text` is UTF-8.
pub fn read(text: impl Read) -> Result<Trace> {
    let (header, mut parser) = header::find(text)?;
    let (mut builder, mut cells, mut idle_rows) = (Builder::default(), StringRecord::new(), 0);

    while let Some(origin) = parser.get_mut().advance()? {
        // The parser would pass over an empty line, and take the next for this one.
        let is_blank = parser.get_ref().rest() == b"\n" || {
            parser.read_record(&mut cells)?;
            header::filled_width(&cells) == 0
        };
        let texts = if is_blank { Ok(None) } else { header.select(&cells) };
        match texts.context(origin)? {
            Some(texts) => add_step(&mut builder, texts, origin).context(origin)?,
            None if idle_rows == limits::IDLE_ROWS => bail!("{origin}: {}", Limit::IdleRows),
            None => idle_rows += 1,
        }
    }
    ensure!(!builder.trace.steps.is_empty(), "there are no steps below the header; add rows such as `alloc,0,1024,0`");
    Ok(builder.trace)
}

pub fn has_header(text: &str) -> bool {
    header::find(text.as_bytes()).is_ok()
}

fn add_step(builder: &mut Builder, [op, id, size, stream]: [&str; 4], origin: Origin) -> Result<()> {
    let empty = |column| anyhow!("the {column} is empty; only a free may leave out its size and stream");
    ensure!(!op.is_empty(), empty("op"));
    let op = cell::op(op).with_context(|| format!("the op is {}; expected `alloc` or `free`", excerpt(op)))?;
    let name = Name::Id(number("id", id)?.ok_or_else(|| empty("id"))?);
    let (size, stream) = (number("size", size)?.map(Bytes), number("stream", stream)?);
    if op == Op::Free {
        return builder.free(name, size, stream, origin);
    }
    let block = Block { size: size.ok_or_else(|| empty("size"))?, frames: None };
    builder.alloc(Request { name, block, stream: stream.ok_or_else(|| empty("stream"))? }, origin)
}

/// The number in a cell of `column`, or nothing if the cell is empty.
fn number(column: &str, text: &str) -> Result<Option<u64>> {
    let number = (!text.is_empty()).then(|| cell::number(text)).transpose();
    number.map_err(|fault| anyhow!("the {column} {} {fault}", excerpt(text)))
}
