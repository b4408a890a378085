//! Reads a pickle's opcodes and their arguments, and keeps count of the bytes.

use std::io::{self, BufRead, BufReader, Read};

use anyhow::{Context, Result, ensure};

use super::literal::{Damaged, decimal_int};
use crate::trace::source::{BUFFER_BYTES, TRUNCATED, explain};

pub struct Input<R> {
    reader: BufReader<R>,
    /// How many bytes have been read.
    pub offset: u64,
    /// The last argument of varying length; kept to reuse its memory.
    argument: Vec<u8>,
}

impl<R: Read> Input<R> {
    pub fn new(content: R) -> Self {
        Self { reader: BufReader::with_capacity(BUFFER_BYTES, content), offset: 0, argument: Vec::new() }
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.reader.read_exact(&mut bytes).map_err(explain)?;
        self.offset += N as u64;
        Ok(bytes)
    }

    /// An unsigned little-endian integer of `N` bytes.
    pub fn unsigned<const N: usize>(&mut self) -> Result<u64> {
        let mut bytes = [0; 8];
        bytes[..N].copy_from_slice(&self.array::<N>()?);
        Ok(u64::from_le_bytes(bytes))
    }

    /// An argument that follows its own length, which takes `N` bytes.
    pub fn counted<const N: usize>(&mut self) -> Result<&[u8]> {
        let length = self.unsigned::<N>()?;
        // The length may be damaged, so memory is taken only as the bytes arrive.
        self.argument.clear();
        let mut argument = self.reader.by_ref().take(length);
        ensure!(argument.read_to_end(&mut self.argument)? as u64 == length, TRUNCATED);
        self.offset += length;
        Ok(&self.argument)
    }

    /// An argument that runs to the end of its line.
    pub fn line(&mut self) -> Result<&[u8]> {
        self.argument.clear();
        self.offset += self.reader.read_until(b'\n', &mut self.argument)? as u64;
        self.argument.strip_suffix(b"\n").context(TRUNCATED)
    }

    /// A position in the memo, in decimal.
    pub fn decimal_index(&mut self) -> Result<u64> {
        let index = decimal_int(self.line()?)?.and_then(|int| int.try_into().ok());
        Ok(index.ok_or(Damaged("a memo index is out of range"))?)
    }

    /// Passes over what follows the pickle, as Python does. Gzip checks its sum only at the end.
    pub fn finish(&mut self) -> io::Result<()> {
        io::copy(&mut self.reader, &mut io::sink()).map(drop)
    }
}
