//! The Python call stack that allocated a block of a snapshot.
//!
//! A page shows the frames of only a few blocks, so they stay in the pickle until they are asked for. They only label a
//! picture, so an odd one is left out rather than refused.

use super::pickle::{Heap, Record, Value};

/// How the files of C++ frames end. By default PyTorch records dozens around the Python ones.
const NATIVE_FILES: [&str; 10] = ["??", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".so", ".S"];

/// One call. Its text is the file's own: escape it before showing it. What was not recorded is empty or zero.
#[derive(Debug, PartialEq, Eq)]
pub struct Frame<'a> {
    pub function: &'a str,
    pub file: &'a str,
    pub line: u32,
}

impl<'a> Frame<'a> {
    /// None unless `value` is a frame of Python's.
    pub fn read(heap: &'a Heap, value: Value) -> Option<Self> {
        let frame = Record::new(heap, value, "a frame").ok()?;
        let file = frame.text("filename").ok()?;
        let is_native = |file: &str| file.is_empty() || NATIVE_FILES.iter().any(|end| file.ends_with(end));
        (!file.is_some_and(is_native)).then(|| Self {
            function: frame.text("name").ok().flatten().unwrap_or_default(),
            file: file.unwrap_or_default(),
            line: frame.get("line").and_then(|line| heap.int(line)?.try_into().ok()).unwrap_or(0),
        })
    }
}
