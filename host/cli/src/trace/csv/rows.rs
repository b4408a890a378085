//! Feeds text to the `csv` crate's parser, a line at a time.
//!
//! Given the whole file, that parser would count only line feeds, place a row before the blank lines above it, buffer a row of
//! any length, and take the rest of the file for one cell after a quote that never closes.

use std::io::{self, BufRead, BufReader, Read};

use csv::{Reader, ReaderBuilder};

use crate::trace::limits::{self, Limit};
use crate::trace::origin::Origin;
use crate::trace::source::BUFFER_BYTES;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub fn parser<R: Read>(separator: u8, text: R) -> Reader<R> {
    ReaderBuilder::new().delimiter(separator).has_headers(false).flexible(true).from_reader(text)
}

/// UTF-8 text, with its lines numbered as an editor numbers them.
pub struct Lines<R> {
    text: BufReader<R>,
    /// The current row's lines, each with a line feed at its end, and how much of that the parser has been given.
    row: Vec<u8>,
    given: usize,
    /// The numbers of the row's first and last lines.
    first: u32,
    last: u32,
}

impl<R: Read> Lines<R> {
    pub fn new(text: R) -> Self {
        Self { text: BufReader::with_capacity(BUFFER_BYTES, text), row: Vec::new(), given: 0, first: 0, last: 0 }
    }

    /// Begins a row with the next line, if there is one, and says where that is.
    pub fn advance(&mut self) -> io::Result<Option<Origin>> {
        self.row.clear();
        (self.given, self.first) = (0, self.last.saturating_add(1));
        let has_line = self.append_line()?;
        // Joining files, or saving one again, leaves marks that the decoder takes as text.
        while self.rest().starts_with(BYTE_ORDER_MARK) {
            self.given += BYTE_ORDER_MARK.len();
        }
        Ok(has_line.then_some(Origin::Line(self.first)))
    }

    /// What the parser has not been given of the current line.
    pub fn rest(&self) -> &[u8] {
        &self.row[self.given..]
    }

    /// Returns whether there was another.
    fn append_line(&mut self) -> io::Result<bool> {
        let (start, mut ending) = (self.row.len(), None);
        while ending.is_none()
            && let buffer @ [_, ..] = self.text.fill_buf()?
        {
            let length = buffer.iter().position(|byte| matches!(byte, b'\r' | b'\n')).unwrap_or(buffer.len());
            ending = buffer.get(length).copied();
            self.row.extend_from_slice(&buffer[..length]);
            self.text.consume(length + usize::from(ending.is_some()));
            if self.row.len() > limits::ROW_BYTES {
                return Err(io::Error::other(format!("line {}: {}", self.first, Limit::RowBytes)));
            }
        }
        if ending == Some(b'\r') && self.text.fill_buf()?.starts_with(b"\n") {
            self.text.consume(1);
        }
        let has_line = ending.is_some() || self.row.len() > start;
        self.row.push(b'\n');
        self.last = self.last.saturating_add(1);
        Ok(has_line)
    }
}

/// The parser asks for more than a row's first line only while a quote is open.
impl<R: Read> Read for Lines<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.rest().is_empty() && !self.append_line()? {
            let message = format!("line {}: a quote opens here and never closes; close it or delete it", self.first);
            return Err(io::Error::other(message));
        }
        self.rest().read(buffer).inspect(|count| self.given += count)
    }
}
