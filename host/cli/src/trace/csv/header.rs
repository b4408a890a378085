//! Finds the header below any title, and learns from it the separator and the columns.

use std::io::Read;

use anyhow::{Result, anyhow, bail, ensure};
use csv::{Reader, StringRecord};

use super::cell::{self, bare};
use super::rows::{self, Lines};
use crate::output::excerpt;
use crate::trace::limits::TITLE_LINES;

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
    let mut separators = SEPARATORS.to_vec();

    for _ in 0..=TITLE_LINES {
        let Some(origin) = lines.advance()? else { break };
        if let Some(separator) = declared_separator(lines.rest()) {
            separators.insert(0, separator);
            continue;
        }
        for &separator in &separators {
            if !lines.rest().contains(&separator) {
                continue;
            }
            rows::parser(separator, lines.rest()).read_record(&mut cells)?;
            if looks_like_step(&cells) {
                let early =
                    anyhow!("{origin}: a step comes before any header; put the line `op,id,size,stream` above it");
                return Err(near_miss.unwrap_or(early));
            }
            if NAMES.iter().filter(|name| columns_named(&cells, name).next().is_some()).count() >= 2 {
                // The name of an extra column may run over several lines.
                let mut parser = rows::parser(separator, lines);
                parser.read_record(&mut cells)?;
                match Header::parse(&cells) {
                    Ok(header) => return Ok((header, parser)),
                    Err(error) => (near_miss, lines) = (Some(error.context(origin)), parser.into_inner()),
                }
            }
        }
    }
    let missing = format!("no header `op,id,size,stream` in the first {TITLE_LINES} lines");
    Err(near_miss.unwrap_or(anyhow!("neither a PyTorch memory snapshot nor a CSV trace: {missing}")))
}

/// The separator in Excel's `sep=;` line.
fn declared_separator(line: &[u8]) -> Option<u8> {
    let (key, rest) = line.strip_prefix(b"\"").unwrap_or(line).split_at_checked(4)?;
    rest.first()
        .copied()
        .filter(|&separator| key.eq_ignore_ascii_case(b"sep=") && separator.is_ascii() && separator != b'\n')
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
                [_, _, ..] => bail!("the header has two `{name}` columns; rename or delete one"),
                [] if name != "stream" => bail!("the header has no `{name}` column; expected `op,id,size,stream`"),
                // Ignoring a `stream_id` column would silently put everything on one stream.
                [] => match cells.iter().map(bare).find(|other| other.to_lowercase().contains(name)).map(excerpt) {
                    Some(other) => {
                        bail!("the header has {other} but no `stream`; name it `stream` if it holds the streams")
                    }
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
        let (expected, found) = (self.width, cells.len());
        let miscounted = || {
            format!(
                "expected {expected} cells, as in the header, but found {found}; look for a missing or stray separator"
            )
        };
        ensure!(self.columns.iter().flatten().all(|&column| column < found), miscounted());
        // With no column for it, there is one stream.
        let texts = self.columns.map(|column| column.map_or("0", |column| bare(&cells[column])));
        let repeats_name =
            |index: usize| self.columns[index].is_none() || texts[index].eq_ignore_ascii_case(NAMES[index]);
        if (0..NAMES.len()).all(repeats_name) {
            return Ok(None);
        }
        ensure!(found <= expected || filled_width(cells) <= expected, miscounted());
        Ok(Some(texts))
    }
}
