//! Finds the header below any title, and learns from it the separator and the columns.

use std::io::Read;

use csv::{Reader, StringRecord};

use super::cell::{self, bare};
use super::rows::{self, Lines};
use crate::trace::error::{Excerpt, Problem, Result};
use crate::trace::limits;

const SEPARATORS: [u8; 4] = *b",;\t|";
const NAMES: [&str; 4] = ["op", "id", "size", "stream"];

pub struct Header {
    /// Where each of [`NAMES`] is in a row. Only `stream` may be missing.
    columns: [Option<usize>; 4],
    /// The cells up to the last one that has a name, whether or not it is read.
    width: usize,
}

/// Reads up to the end of the header. Returns it with the parser that suits the file.
pub fn find<R: Read>(text: R) -> Result<(Header, Reader<Lines<R>>)> {
    let (mut lines, mut cells) = (Lines::new(text), StringRecord::new());
    // A title may mention two of our names, so a faulty header counts only if no sound one follows.
    let mut near_miss = None;

    for _ in 0..=limits::TITLE_LINES {
        let Some(origin) = lines.advance()? else { break };
        for separator in SEPARATORS {
            if !lines.rest().contains(&separator) {
                continue;
            }
            rows::read_cells(&mut rows::parser(separator, lines.rest()), &mut cells)?;
            if looks_like_step(&cells) {
                return Err(near_miss.unwrap_or_else(|| Problem::StepAboveHeader.at(origin)));
            }
            if NAMES.iter().filter(|name| columns_named(&cells, name).next().is_some()).count() >= 2 {
                // The name of an extra column may run over several lines.
                let mut parser = rows::parser(separator, lines);
                rows::read_cells(&mut parser, &mut cells)?;
                match Header::parse(&cells) {
                    Ok(header) => return Ok((header, parser)),
                    Err(problem) => (near_miss, lines) = (Some(problem.at(origin)), parser.into_inner()),
                }
            }
        }
    }
    Err(near_miss.unwrap_or(Problem::NoHeader))
}

/// Passing over such a line as a title would silently lose a step.
fn looks_like_step(cells: &StringRecord) -> bool {
    let texts = || cells.iter().map(bare);
    texts().filter(|text| cell::number(text).is_ok()).count() >= 2 && texts().any(|text| cell::op(text).is_some())
}

fn columns_named(cells: &StringRecord, name: &str) -> impl Iterator<Item = usize> {
    (0..cells.len()).filter(move |&column| bare(&cells[column]).eq_ignore_ascii_case(name))
}

/// The number of cells, less the empty ones at the end.
pub fn filled_width(cells: &StringRecord) -> usize {
    (0..cells.len()).rfind(|&column| !bare(&cells[column]).is_empty()).map_or(0, |last| last + 1)
}

impl Header {
    fn parse(cells: &StringRecord) -> Result<Self> {
        let mut columns = [None; 4];
        for (column, name) in columns.iter_mut().zip(NAMES) {
            *column = match Vec::from_iter(columns_named(cells, name))[..] {
                [only] => Some(only),
                [_, _, ..] => return Err(Problem::RepeatedColumn(name)),
                [] if name != "stream" => return Err(Problem::MissingColumn(name)),
                // Ignoring a `stream_id` column would silently put everything on one stream.
                [] => match cells.iter().find(|other| other.to_lowercase().contains(name)) {
                    Some(other) => return Err(Problem::MisnamedStream(Excerpt::of(bare(other)))),
                    None => None,
                },
            };
        }
        Ok(Self { columns, width: filled_width(cells) })
    }

    /// A row's op, id, size and stream, or nothing if it is this header again, as it is where files were joined.
    ///
    /// It refuses a row that was cut short, or whose cells were shifted by an unquoted `1,024`.
    pub fn select<'a>(&self, cells: &'a StringRecord) -> Result<Option<[&'a str; 4]>> {
        let is_short = self.columns.iter().flatten().any(|&column| column >= cells.len());
        let miscounted = Problem::CellCount { found: cells.len(), expected: self.width };
        if is_short {
            return Err(miscounted);
        }
        // With no column for it, there is one stream.
        let texts = self.columns.map(|column| column.map_or("0", |column| bare(&cells[column])));
        if (0..NAMES.len())
            .all(|index| self.columns[index].is_none() || texts[index].eq_ignore_ascii_case(NAMES[index]))
        {
            return Ok(None);
        }
        if cells.len() > self.width && filled_width(cells) > self.width { Err(miscounted) } else { Ok(Some(texts)) }
    }
}
