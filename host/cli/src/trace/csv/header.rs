//! Finds the header below any title, and learns from it the separator and the columns.

use std::io::Read;

use super::cells::{Cells, Column};
use super::lines::Lines;
use super::op::parse_op;
use crate::trace::error::{Excerpt, Problem, Result};
use crate::trace::limits;

const SEPARATORS: [u8; 4] = *b",;\t|";
const NAMES: [&str; 4] = ["op", "id", "size", "stream"];

/// Which cell of a row holds what.
pub struct Header {
    pub op: Column,
    pub id: Column,
    pub size: Column,
    pub stream: Option<Column>,
    /// The cells up to the last one that has a name, whether or not we read it.
    width: usize,
}

/// Reads up to the end of the header. Returns it with the splitter that suits the file.
pub fn find(lines: &mut Lines<impl Read>) -> Result<(Header, Cells)> {
    let mut splitters = Vec::from(SEPARATORS.map(Cells::new));
    // A title may mention two of our names, so a faulty header counts only if no sound one follows.
    let mut near_miss = None;

    for _ in 0..=limits::TITLE_LINES {
        if !lines.advance()? {
            break;
        }
        let origin = lines.origin();
        if let Some(separator) = declared_separator(lines.text()) {
            splitters.truncate(SEPARATORS.len());
            splitters.push(Cells::new(separator));
            continue;
        }
        for (index, cells) in splitters.iter_mut().enumerate() {
            cells.split_line(lines.text());
            if looks_like_step(cells) {
                return Err(near_miss.unwrap_or_else(|| Problem::StepAboveHeader.at(origin)));
            }
            if !looks_like_header(cells) {
                continue;
            }
            // The name of an extra column may run over several lines.
            cells.read_row(lines)?;
            match Header::parse(cells) {
                Ok(header) => return Ok((header, splitters.swap_remove(index))),
                Err(problem) => near_miss = Some(problem.at(origin)),
            }
            break;
        }
    }
    Err(near_miss.unwrap_or(Problem::NoHeader))
}

/// The separator in Excel's `sep=;` line.
fn declared_separator(line: &[u8]) -> Option<u8> {
    let line = line.strip_prefix(b"\"").unwrap_or(line);
    let (key, rest) = line.split_at_checked(4)?;
    let separator = rest.first().copied()?;
    key.eq_ignore_ascii_case(b"sep=").then_some(separator)
}

fn looks_like_header(cells: &Cells) -> bool {
    let present = |name: &&str| columns_named(cells, name).next().is_some();
    NAMES.into_iter().filter(present).count() >= 2
}

/// Passing over such a line as a title would silently lose a step.
fn looks_like_step(cells: &Cells) -> bool {
    let numbers = cells.iter().filter(|(_, text)| text.parse::<u64>().is_ok());
    numbers.count() >= 2 && cells.iter().any(|(_, text)| parse_op(&text).is_some())
}

fn columns_named(cells: &Cells, name: &str) -> impl Iterator<Item = Column> {
    let cells = cells.iter();
    cells.filter_map(|(column, text)| text.eq_ignore_ascii_case(name).then_some(column))
}

impl Header {
    fn parse(cells: &Cells) -> Result<Self> {
        let optional = |name| {
            let mut columns = columns_named(cells, name);
            match (columns.next(), columns.next()) {
                (first, None) => Ok(first),
                _ => Err(Problem::RepeatedColumn(name)),
            }
        };
        let required = |name| optional(name)?.ok_or(Problem::MissingColumn(name));
        let header = Self {
            op: required("op")?,
            id: required("id")?,
            size: required("size")?,
            stream: optional("stream")?,
            width: filled_width(cells),
        };

        // Ignoring a `stream_id` column would silently put everything on one stream.
        let mut names = cells.iter().map(|(_, text)| text);
        if header.stream.is_none()
            && let Some(name) = names.find(|name| name.to_lowercase().contains("stream"))
        {
            return Err(Problem::MisnamedStream(Excerpt::of(&name)));
        }
        Ok(header)
    }

    /// The columns that are read, in the order of [`NAMES`].
    fn columns(&self) -> impl Iterator<Item = Column> {
        [self.op, self.id, self.size].into_iter().chain(self.stream)
    }

    /// Whether a row is this header again, as it is where files were joined.
    pub fn is_repeated_in(&self, cells: &Cells) -> bool {
        let mut named = self.columns().zip(NAMES);
        named.all(|(column, name)| cells.get(column).eq_ignore_ascii_case(name))
    }

    /// Refuses a row that was cut short, or whose cells were shifted by an unquoted `1,024`.
    pub fn check_width(&self, cells: &Cells) -> Result<()> {
        let (found, expected) = (cells.count(), self.width);
        let too_few = self.columns().any(|c| c.0 >= found);
        let too_many = found > expected && filled_width(cells) > expected;
        if too_few || too_many {
            return Err(Problem::CellCount { found, expected });
        }
        Ok(())
    }
}

/// The number of cells, less the empty ones at the end.
fn filled_width(cells: &Cells) -> usize {
    let filled = cells.iter().filter(|(_, text)| !text.is_empty());
    filled.last().map_or(0, |(column, _)| column.0 + 1)
}
