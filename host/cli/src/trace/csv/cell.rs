//! What the text of a cell means.

use std::num::IntErrorKind;

use crate::trace::types::Op;

/// Marks that some countries put between thousands and others before decimals.
const POINTS: [char; 2] = ['.', ','];
/// Marks, besides spaces, that only ever stand between thousands.
const SPACERS: [char; 3] = ['\'', '\u{2019}', '_'];

// Why a cell is not taken as a number.
const NOT_WHOLE: &str = "is not a whole number of zero or more; write plain digits, with no unit or separator";
const AMBIGUOUS: &str = "is ambiguous, as its separator could mark thousands or decimals; write plain digits";
const ROUNDED: &str = "may have been rounded, as its exponent hides digits; export it with all of them";
const TOO_LARGE: &str = "is too large: it overflows 64 bits";

/// Takes off padding, and the quotes that the parser leaves on when padding comes before them.
pub fn bare(cell: &str) -> &str {
    // Pasted text brings spaces of no width, and some exporters still end a file with Ctrl-Z.
    let is_padding = |c: char| c.is_whitespace() || matches!(c, '\u{200b}' | '\x1a');
    let text = cell.trim_matches(is_padding);
    let quoted = text.strip_prefix('"').and_then(|text| text.strip_suffix('"'));
    quoted.map_or(text, |text| text.trim_matches(is_padding))
}

pub fn op(text: &str) -> Option<Op> {
    [("alloc", Op::Alloc), ("free", Op::Free)]
        .into_iter()
        .find_map(|(name, op)| text.eq_ignore_ascii_case(name).then_some(op))
}

/// Reads the spellings that mean the same in every country: `1024`, `0x400`, `1024.0`, `1 024`, `1,048,576` and `1.024E+03`,
/// but not `1,024` or `1.02E+03`.
pub fn number(text: &str) -> Result<u64, &'static str> {
    if let Ok(number) = text.parse() {
        return Ok(number);
    }
    if let Some(hex) = text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        return digits(hex, 16);
    }
    if let Some((mantissa, exponent)) = text.split_once(['e', 'E'])
        && let Ok(exponent) = exponent.parse()
    {
        let (whole, decimals) = mantissa.split_once(POINTS).unwrap_or((mantissa, ""));
        let (shifted, fraction) = decimals.split_at_checked(exponent).ok_or(ROUNDED)?;
        let is_whole = fraction.bytes().all(|digit| digit == b'0');
        return if is_whole { digits(&[whole, shifted].concat(), 10) } else { Err(NOT_WHOLE) };
    }
    let (whole, decimals) = split_off_zero_decimals(text);
    let is_mark = |c: &char| c.is_whitespace() || POINTS.contains(c) || SPACERS.contains(c);
    let Some(mark) = whole.chars().find(is_mark) else { return digits(whole, 10) };
    let groups: Vec<_> =
        if mark.is_whitespace() { whole.split_whitespace().collect() } else { whole.split(mark).collect() };
    if !are_thousands(&groups) || decimals.starts_with(mark) {
        return Err(NOT_WHOLE);
    }
    let number = digits(&groups.concat(), 10)?;
    if POINTS.contains(&mark) && groups.len() == 2 && decimals.is_empty() { Err(AMBIGUOUS) } else { Ok(number) }
}

/// Splits off the `.0` or `,0` of a column that has been through floats. Three zeros could be a group of thousands.
fn split_off_zero_decimals(text: &str) -> (&str, &str) {
    let could_be_thousands =
        text.ends_with(",000") || text.ends_with(".000") && are_thousands(&Vec::from_iter(text.split('.')));
    match text.trim_end_matches('0').strip_suffix(POINTS) {
        Some(whole) if !could_be_thousands => text.split_at(whole.len()),
        _ => (text, ""),
    }
}

fn are_thousands(groups: &[&str]) -> bool {
    matches!(groups, [first, rest @ ..] if (1..=3).contains(&first.len()) && rest.iter().all(|group| group.len() == 3))
}

fn digits(text: &str, radix: u32) -> Result<u64, &'static str> {
    u64::from_str_radix(text, radix).map_err(|error| match error.kind() {
        IntErrorKind::PosOverflow => TOO_LARGE,
        _ => NOT_WHOLE,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_with_one_meaning_are_read() {
        let plain = ["1048576", "+1048576", "001048576", "0x100000", "1048576.", "1048576.000"];
        let floats = ["1048576.0", "1048576,00", "1,048,576.00", "1.048.576,0", "1.048576E+06", "1.048576000000e+06"];
        let grouped =
            ["1,048,576", "1.048.576", "1 048 576", "1\u{a0}048\u{a0}576", "1\u{202f}048\u{202f}576", "1'048'576"];
        for text in [&plain[..], &floats, &grouped].concat() {
            assert_eq!(number(text), Ok(1_048_576), "{text}");
        }
        assert_eq!(["1 000", "1,000.0", "1,000.000"].map(number), [Ok(1000); 3]);
        assert_eq!(["1.000.000", "8,0"].map(number), [Ok(1_000_000), Ok(8)]);
        assert_eq!(number("18446744073709551615"), Ok(u64::MAX));
    }

    #[test]
    fn any_other_is_refused_with_its_cause() {
        for (fault, texts) in [
            (AMBIGUOUS, &["1,024", "1.024", "512.000", "2,000"][..]),
            (ROUNDED, &["1.20634E+10", "1,2E+10", "1e6"]),
            (NOT_WHOLE, &["1.5", "-1", "4KiB", "12 34", "1,000,0", ".0", "0x", "NaN"]),
            (NOT_WHOLE, &["2.565e+02", "1 024,000", "1.024,000", "1024,000", "1,024.5"]),
            (TOO_LARGE, &["18446744073709551616"]),
        ] {
            texts.iter().for_each(|text| assert_eq!(number(text), Err(fault), "{text}"));
        }
    }
}
