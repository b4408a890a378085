//! Places in a trace's file, for messages and reports.

use std::fmt;

/// Where in the file a step came from. It reads well after "at": "does not fit at line 12".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// A physical line of a CSV file, from one, as an editor counts them.
    Line(u32),
    /// An entry of a snapshot's `device_traces[device]`, from zero, as Python counts them.
    Entry(u32),
    /// The block was already live when a snapshot's trace began.
    BeforeTrace,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Line(line) => write!(f, "line {line}"),
            Self::Entry(entry) => write!(f, "entry {entry}"),
            Self::BeforeTrace => f.write_str("a block from before the trace began"),
        }
    }
}
