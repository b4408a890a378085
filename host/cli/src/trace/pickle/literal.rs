//! The ways in which a pickle spells integers and strings.

use std::num::IntErrorKind;

/// What is wrong with a pickle that Python could not read either.
#[derive(Debug, thiserror::Error)]
#[error("the pickle is damaged: {0}; copy or record it again")]
pub struct Damaged(pub &'static str);

/// A little-endian integer in two's complement, or nothing if it is wider than 128 bits.
pub fn binary_int(bytes: &[u8]) -> Option<i128> {
    let negative = bytes.last().is_some_and(|top| top & 0x80 != 0);
    let mut extended = [if negative { 0xff } else { 0 }; 16];
    extended.get_mut(..bytes.len())?.copy_from_slice(bytes);
    Some(i128::from_le_bytes(extended))
}

/// An integer in decimal, or nothing if it is wider than 128 bits.
pub fn decimal_int(line: &[u8]) -> Result<Option<i128>, Damaged> {
    let digits = line.strip_suffix(b"L").unwrap_or(line);
    match String::from_utf8_lossy(digits).parse() {
        Ok(int) => Ok(Some(int)),
        Err(error) => match error.kind() {
            IntErrorKind::PosOverflow | IntErrorKind::NegOverflow => Ok(None),
            _ => Err(Damaged("a number is not made of digits")),
        },
    }
}

/// Python's `raw-unicode-escape`: Latin-1, with `\uXXXX` and `\UXXXXXXXX` for the rest.
pub fn escaped_text(mut line: &[u8]) -> Result<String, Damaged> {
    let mut text = String::new();
    loop {
        let (character, length) = match line {
            [] => return Ok(text),
            [b'\\', b'u', rest @ ..] => (code_point(rest.get(..4))?, 6),
            [b'\\', b'U', rest @ ..] => (code_point(rest.get(..8))?, 10),
            [byte, ..] => (char::from(*byte), 1),
        };
        text.push(character);
        line = &line[length..];
    }
}

fn code_point(hex: Option<&[u8]>) -> Result<char, Damaged> {
    let code = hex.and_then(|hex| u32::from_str_radix(str::from_utf8(hex).ok()?, 16).ok());
    let code = code.ok_or(Damaged("a string has a broken escape"))?;
    // Python keeps the undecodable bytes of a file name as lone surrogates.
    Ok(char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER))
}
