//! Turns a file into its content: undoes gzip, caps the size, decodes text, and explains what goes wrong.
//!
//! Nothing here seeks, so a pipe reads like a file.

use std::io::{self, Cursor, ErrorKind, Read};

use anyhow::{Result, bail, ensure};
use encoding_rs::{UTF_8, UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

use super::limits::Limit;

/// How much a format should ask for at a time, which is also how often progress is reported.
pub const BUFFER_BYTES: usize = 64 << 10;

/// Enough of a file's start to tell what it is.
const HEAD_BYTES: u64 = 64 << 10;

pub const TRUNCATED: &str = "the file is truncated: it ends in the middle of its data; copy or record it again";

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

/// A copy of the first of a file's decompressed bytes, and a reader of them all.
pub fn open<'a>(file: impl Read + 'a) -> Result<(Vec<u8>, Box<dyn Read + 'a>)> {
    let (mut head, mut content) = peek(file)?;
    if head.starts_with(GZIP) {
        (head, content) = peek(MultiGzDecoder::new(content))?;
    }
    ensure!(!head.is_empty(), "the file is empty; expected a CSV trace or a PyTorch memory snapshot");
    if let Some((_, kind)) = FOREIGN.iter().find(|(magic, _)| head.starts_with(magic)) {
        bail!("this is {kind}; expected a CSV trace or a PyTorch memory snapshot, plain or gzipped");
    }
    Ok((head, content))
}

/// Makes `content` fail with `limit` once it has given more than `most` bytes.
///
/// `length` is the file's size if known, so that a huge one is refused without being read.
pub fn cap(mut content: impl Read, length: u64, most: u64, limit: Limit) -> Result<impl Read> {
    ensure!(length <= most, limit);
    let mut total = 0;
    Ok(ReadFn(move |buffer: &mut [u8]| {
        let count = content.read(buffer)?;
        total += count as u64;
        if total > most { Err(io::Error::other(limit)) } else { Ok(count) }
    }))
}

/// `content`, which starts with `head`, as UTF-8. Bytes of a legacy code page become U+FFFD, which no number holds.
pub fn decode<R: Read>(head: &[u8], content: R) -> impl Read + use<R> {
    // The format allows UTF-16 with no byte-order mark.
    let unmarked = match head {
        [0, ..] => UTF_16BE,
        [_, 0, ..] => UTF_16LE,
        _ => UTF_8,
    };
    DecodeReaderBytesBuilder::new().encoding(Some(unmarked)).bom_override(true).build(content)
}

/// Says what an error of the file or of gzip means. One that has been explained already stays as it is.
pub fn explain(error: io::Error) -> io::Error {
    match error.kind() {
        _ if error.raw_os_error().is_some() => io::Error::other(format!("cannot be read: {error}")),
        ErrorKind::UnexpectedEof => io::Error::other(TRUNCATED),
        ErrorKind::InvalidInput => io::Error::other(format!("the gzip data is damaged ({error}); copy the file again")),
        _ => error,
    }
}

/// The first bytes of `reader`, and a reader that still starts with them. Its errors are explained.
fn peek<'a>(mut reader: impl Read + 'a) -> io::Result<(Vec<u8>, Box<dyn Read + 'a>)> {
    let mut reader = ReadFn(move |buffer: &mut [u8]| reader.read(buffer).map_err(explain));
    let mut head = Vec::new();
    reader.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
    Ok((head.clone(), Box::new(Cursor::new(head).chain(reader))))
}

/// A closure as a reader.
struct ReadFn<F>(F);

impl<F: FnMut(&mut [u8]) -> io::Result<usize>> Read for ReadFn<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0(buffer)
    }
}
