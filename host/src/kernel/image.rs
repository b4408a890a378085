//! The driver takes a module with no length and believes its header, so a truncated file is caught here.

use crate::error::{Error, Result};

const ELF: &[u8] = b"\x7fELF";
const FATBIN: &[u8] = &0xba55_ed50_u32.to_le_bytes();

pub fn check_whole(image: &[u8]) -> Result<()> {
    let field = |offset: usize, size: usize| {
        Some(image.get(offset..offset + size)?.iter().rev().fold(0u64, |value, &byte| value << 8 | u64::from(byte)))
    };
    // Where an ELF table ends, from the header's fields for its start, its entry size and its count.
    let table_end = |start, entry, count| field(start, 8)?.checked_add(field(entry, 2)? * field(count, 2)?);
    let (kind, end) = match image.get(..4) {
        Some(ELF) => (
            "cubin",
            table_end(32, 54, 56).zip(table_end(40, 58, 60)).map(|(segments, sections)| segments.max(sections)),
        ),
        Some(FATBIN) => ("fatbin", field(6, 2).zip(field(8, 8)).and_then(|(header, body)| header.checked_add(body))),
        _ if str::from_utf8(image).is_ok_and(|text| text.contains(".version")) => return Ok(()),
        _ => return Err(Error::BadModule { log: "it is not PTX, a cubin or a fatbin".into() }),
    };
    match end {
        Some(end) if end <= image.len() as u64 => Ok(()),
        _ => Err(Error::BadModule { log: format!("the {kind} is cut short at {} bytes", image.len()) }),
    }
}
