//! Sizes, times and counts, as people type them and read them.

use std::fmt;
use std::iter::Sum;
use std::str::FromStr;
use std::time::Duration;

use indicatif::{BinaryBytes, HumanCount};
use serde::Serialize;

/// A number of bytes. It prints rounded, in binary units.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Bytes(pub u64);

impl Bytes {
    /// A size that the library reports.
    pub fn of(bytes: usize) -> Self {
        Self(bytes as u64)
    }

    /// A size to give the library, which refuses the largest `usize` as it would any larger one.
    pub fn get(self) -> usize {
        usize::try_from(self.0).unwrap_or(usize::MAX)
    }

    pub fn saturating_add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }

    /// How many times `other` this is, unless `other` is nothing.
    pub fn over(self, other: Self) -> Option<f64> {
        (other.0 > 0).then(|| self.0 as f64 / other.0 as f64)
    }

    /// Prints as `1.50 KiB (1,536 bytes)`.
    pub fn in_full(self) -> String {
        if self.0 < 1024 { self.to_string() } else { format!("{self} ({} bytes)", HumanCount(self.0)) }
    }
}

/// Sizes may come from a file, so the sum saturates.
impl Sum for Bytes {
    fn sum<I: Iterator<Item = Self>>(sizes: I) -> Self {
        sizes.fold(Self(0), Self::saturating_add)
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&BinaryBytes(self.0).to_string())
    }
}

impl FromStr for Bytes {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // Docker takes `8G` as 8 GiB and Kubernetes as 8 GB, so either guess would surprise someone.
        let is_ambiguous = text.trim_end().ends_with(|last: char| "KMGTPE".contains(last.to_ascii_uppercase()));
        match parse_size::parse_size(text.trim()) {
            Ok(_) if is_ambiguous => Err("write the unit in full: GiB counts in 1024s, and GB in 1000s"),
            Ok(bytes) => Ok(Self(bytes)),
            Err(parse_size::Error::PosOverflow) => Err("that is more bytes than 64 bits can count"),
            Err(_) => Err("expected a number of bytes, or a size such as 512MiB, 1.5GiB or 8GB"),
        }
    }
}

/// A time that prints, and goes into JSON, as milliseconds.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Millis(f64);

impl From<Duration> for Millis {
    fn from(time: Duration) -> Self {
        Self(time.as_nanos() as f64 / 1e6)
    }
}

impl fmt::Display for Millis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{:.3} ms", self.0))
    }
}

/// Prints as `1 layer` or `1,024 layers`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{} {noun}{}", HumanCount(number as u64), if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gb_is_decimal_gib_is_binary_and_plain_counts_are_exact_beyond_what_a_float_holds() {
        let texts = ["8GB", "8GiB", "1.5 mib", "9007199254740993", "18446744073709551615"];
        let sizes = [8_000_000_000, 8 << 30, 3 << 19, (1 << 53) + 1, u64::MAX];
        assert_eq!(texts.map(str::parse), sizes.map(|size| Ok(Bytes(size))));
    }

    #[test]
    fn a_size_with_no_single_meaning_is_refused() {
        for text in ["8G", "8m", "", "-1", "1,024", "GiB", "18446744073709551616"] {
            assert!(text.parse::<Bytes>().is_err(), "{text:?}");
        }
    }
}
