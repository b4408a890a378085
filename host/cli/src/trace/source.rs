//! Turns a file into its content: counts progress, undoes gzip, tells the format, caps the size, decodes text.
//!
//! Nothing here seeks, so a pipe reads like a file.

use std::io::{self, Cursor, Read};

use encoding_rs::{UTF_8, UTF_16BE, UTF_16LE};
use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};
use flate2::read::MultiGzDecoder;

use super::error::{Problem, Result};
use super::limits::{self, Limit};
use crate::units::Bytes;

/// How much a format should ask for at a time, which is also how often progress is reported.
pub const BUFFER_BYTES: usize = 64 << 10;

/// Enough of a file's start to tell what it is.
const HEAD_BYTES: u64 = 64 << 10;

const GZIP: &[u8] = b"\x1f\x8b";

/// Files that are likely to be passed by mistake, and what to call them.
const FOREIGN: &[(&[u8], &str)] = &[
    (b"PK\x03\x04", "a zip archive, workbook or saved model"),
    (b"\xd0\xcf\x11\xe0", "an Excel workbook"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd"),
    (b"\xfd7zXZ", "compressed with xz"),
    (b"BZh", "compressed with bzip2"),
    (GZIP, "gzipped twice"),
    (b"\xff\xfe\0\0", "UTF-32 text"),
    (b"\0\0\xfe\xff", "UTF-32 text"),
];

#[derive(Clone, Copy)]
pub enum Format {
    Text,
    Pickle,
}

impl Format {
    fn of(head: &[u8]) -> Result<Self> {
        if let Some((_, name)) = FOREIGN.iter().find(|(magic, _)| head.starts_with(magic)) {
            return Err(Problem::Foreign(name));
        }
        Ok(match head {
            [] => return Err(Problem::Empty),
            // Protocols 2 and up announce themselves.
            [0x80] | [0x80, ..0x20, ..] => Self::Pickle,
            // Protocol 1 opens a dict or a list with a byte that no title starts with.
            [b'}' | b']', ..] => Self::Pickle,
            // Protocol 0 is text, and "(draft)" is a title, so look at the next opcode as well.
            [b'(', b'd' | b'l', b'p', b'0'..=b'9', ..] | [b'(', b'd' | b'l', b'V' | b'(' | b'.', ..] => Self::Pickle,
            _ => Self::Text,
        })
    }

    /// Makes `reader` fail with a [`Limit`] once it has given more than this format may hold.
    ///
    /// `length` is the file's size if known, so that a huge one is refused without being read.
    pub fn cap(self, reader: impl Read, length: Bytes) -> Result<impl Read> {
        let (most, limit) = match self {
            Self::Text => (Bytes(limits::CSV_BYTES), Limit::CsvBytes),
            Self::Pickle => (Bytes(limits::PICKLE_BYTES), Limit::PickleBytes),
        };
        let within_limit = move |size| if size > most { Err(Problem::Limit(limit)) } else { Ok(()) };
        within_limit(length)?;
        Ok(Watched::new(reader, move |total| within_limit(total).map_err(io::Error::other)))
    }
}

/// A file's decompressed bytes, from the first, and what they are.
pub struct Content<'a> {
    pub format: Format,
    /// A copy of what `reader` starts with.
    pub head: Vec<u8>,
    pub reader: Box<dyn Read + 'a>,
}

impl<'a> Content<'a> {
    pub fn identify(file: impl Read + 'a) -> Result<Self> {
        let (mut head, mut reader) = peek(file)?;
        if head.starts_with(GZIP) {
            (head, reader) = peek(MultiGzDecoder::new(reader))?;
        }
        Ok(Self { format: Format::of(&head)?, head, reader })
    }
}

/// `content`, which starts with `head`, as UTF-8. Bytes of a legacy code page become U+FFFD, which no number holds.
pub fn decode<R: Read>(head: &[u8], content: R) -> DecodeReaderBytes<R, Vec<u8>> {
    // The format allows UTF-16 with no byte-order mark.
    let unmarked = match head {
        [0, ..] => UTF_16BE,
        [_, 0, ..] => UTF_16LE,
        _ => UTF_8,
    };
    DecodeReaderBytesBuilder::new().encoding(Some(unmarked)).bom_override(true).build(content)
}

/// Tells `progress` the running total of the bytes read from `file`.
pub fn metered(file: impl Read, mut progress: impl FnMut(Bytes)) -> impl Read {
    Watched::new(file, move |total| {
        progress(total);
        Ok(())
    })
}

/// The first bytes of `reader`, and a reader that still starts with them.
fn peek<'a>(mut reader: impl Read + 'a) -> io::Result<(Vec<u8>, Box<dyn Read + 'a>)> {
    let mut head = Vec::new();
    reader.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
    Ok((head.clone(), Box::new(Cursor::new(head).chain(reader))))
}

/// A reader that shows its running total to a watcher, which may stop it.
struct Watched<R, F> {
    inner: R,
    total: Bytes,
    watcher: F,
}

impl<R, F: FnMut(Bytes) -> io::Result<()>> Watched<R, F> {
    fn new(inner: R, watcher: F) -> Self {
        Self { inner, total: Bytes(0), watcher }
    }
}

impl<R: Read, F: FnMut(Bytes) -> io::Result<()>> Read for Watched<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        self.total.0 += count as u64;
        (self.watcher)(self.total)?;
        Ok(count)
    }
}
