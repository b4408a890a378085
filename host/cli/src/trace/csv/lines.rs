//! Physical lines of text, numbered as an editor numbers them whatever ends or encodes them.
//!
//! The `csv` crate's reader is not used because it counts only line feeds, places a record before
//! the blank lines above it, and buffers a row of any length.

use std::io::{BufRead, BufReader, Read};

use encoding_rs::Encoding;
use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};

use crate::trace::error::{Problem, Result};
use crate::trace::limits::{self, Limit};
use crate::trace::source::BUFFER_BYTES;
use crate::trace::types::Origin;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// What DOS and some exporters still put after the last line.
const END_OF_FILE_MARK: &[u8] = b"\x1a";

pub struct Lines<R> {
    reader: BufReader<DecodeReaderBytes<R, Vec<u8>>>,
    /// The current line, without its end. UTF-8, unless the file is in a legacy code page.
    text: Vec<u8>,
    number: u32,
    /// The current line ended with CR, so an LF that follows belongs to it.
    ended_with_cr: bool,
}

impl<R: Read> Lines<R> {
    /// Starts before the first line. A byte-order mark overrides `encoding`.
    pub fn new(content: R, encoding: Option<&'static Encoding>) -> Self {
        let decoded = DecodeReaderBytesBuilder::new().encoding(encoding).bom_override(true).build(content);
        Self {
            reader: BufReader::with_capacity(BUFFER_BYTES, decoded),
            text: Vec::new(),
            number: 0,
            ended_with_cr: false,
        }
    }

    pub fn text(&self) -> &[u8] {
        // Joining or saving files again leaves marks that the decoder takes as text.
        let mut text = &self.text[..];
        while let Some(rest) = text.strip_prefix(BYTE_ORDER_MARK) {
            text = rest;
        }
        text
    }

    pub fn origin(&self) -> Origin {
        Origin::Line(self.number)
    }

    /// Moves to the next line, and says whether there is one.
    pub fn advance(&mut self) -> Result<bool> {
        if self.ended_with_cr && self.reader.fill_buf()?.starts_with(b"\n") {
            self.reader.consume(1);
        }
        self.ended_with_cr = false;
        self.text.clear();
        self.number = self.number.checked_add(1).ok_or(Limit::CsvBytes)?;

        loop {
            let buffer = self.reader.fill_buf()?;
            if buffer.is_empty() {
                return Ok(!self.text.is_empty() && self.text != END_OF_FILE_MARK);
            }
            let end = buffer.iter().position(|byte| matches!(byte, b'\r' | b'\n'));
            let length = end.unwrap_or(buffer.len());
            if self.text.len() + length > limits::ROW_BYTES {
                return Err(Problem::from(Limit::RowBytes).at(self.origin()));
            }
            self.text.extend_from_slice(&buffer[..length]);
            if let Some(end) = end {
                self.ended_with_cr = buffer[end] == b'\r';
                self.reader.consume(end + 1);
                return Ok(true);
            }
            self.reader.consume(length);
        }
    }
}
