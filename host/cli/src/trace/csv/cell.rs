//! What the text of a cell means.

use std::num::IntErrorKind;

use crate::trace::error::NumberFault;
use crate::trace::types::Op;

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

/// Reads `1024`, `0x400`, `1024.0`, `1 024` and `1,048,576`, but not `1,024` or `1.02E+03`.
pub fn number(text: &str) -> Result<u64, NumberFault> {
    if let Ok(number) = text.parse() {
        return Ok(number);
    }
    if let Some(hex) = text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        return digits(hex, 16);
    }
    if text.contains(['e', 'E']) && text.replace(',', ".").parse::<f64>().is_ok() {
        return Err(NumberFault::Exponent);
    }
    if text.split_once(['.', ',']).is_some_and(|groups| are_thousands(&<[_; 2]>::from(groups))) {
        return Err(NumberFault::Ambiguous);
    }
    let (whole, decimals) = text.split_once('.').unwrap_or((text, ""));
    let groups =
        if whole.contains(',') { Vec::from_iter(whole.split(',')) } else { whole.split_whitespace().collect() };
    if decimals.bytes().all(|digit| digit == b'0') && (groups.len() == 1 || are_thousands(&groups)) {
        return digits(&groups.concat(), 10);
    }
    Err(NumberFault::NotWhole)
}

fn are_thousands(groups: &[&str]) -> bool {
    matches!(groups, [first, rest @ ..] if (1..=3).contains(&first.len()) && rest.iter().all(|group| group.len() == 3))
}

fn digits(text: &str, radix: u32) -> Result<u64, NumberFault> {
    u64::from_str_radix(text, radix).map_err(|error| match error.kind() {
        IntErrorKind::PosOverflow => NumberFault::TooLarge,
        _ => NumberFault::NotWhole,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_with_one_meaning_are_read() {
        let plain = ["1048576", "+1048576", "001048576", "0x100000", "1048576.0", "1048576.000"];
        let grouped = ["1,048,576", "1,048,576.00", "1 048 576", "1\u{a0}048\u{a0}576", "1\u{202f}048\u{202f}576"];
        for text in [&plain[..], &grouped].concat() {
            assert_eq!(number(text), Ok(1_048_576), "{text}");
        }
        assert_eq!(["1 000", "1,000.0"].map(number), [Ok(1000); 2]);
        assert_eq!(number("18446744073709551615"), Ok(u64::MAX));
    }

    #[test]
    fn any_other_is_refused_with_its_cause() {
        for (fault, texts) in [
            (NumberFault::Ambiguous, &["1,024", "1.024", "512.000", "2,000"][..]),
            (NumberFault::Exponent, &["1.20634E+10", "1,2E+10", "1e6", "2.565e+02"]),
            (NumberFault::NotWhole, &["1.5", "-1", "4KiB", "12 34", "1,000,0", ".0", "0x", "NaN"]),
            (NumberFault::NotWhole, &["1.000.000", "1 024,000", "1.024,000", "1024,000", "1,024.5"]),
            (NumberFault::TooLarge, &["18446744073709551616"]),
        ] {
            texts.iter().for_each(|text| assert_eq!(number(text), Err(fault), "{text}"));
        }
    }
}
