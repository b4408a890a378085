//! Python call stacks, each stored once however many blocks it allocated.

use std::sync::Arc;

/// One call in a Python stack. Its text is the file's own: escape it before showing it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    /// The function's name; empty if it was not recorded.
    pub function: Arc<str>,
    /// The source file; empty if it was not recorded.
    pub file: Arc<str>,
    /// The line in that file; zero if it was not recorded.
    pub line: u32,
}

/// A position among the frames of [`Stacks`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FrameIndex(pub u32);

/// A position among the stacks of [`Stacks`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StackIndex(pub u32);

impl StackIndex {
    /// The stack with no frames.
    pub const EMPTY: Self = Self(0);
}

/// The distinct frames and stacks of one trace.
#[derive(Debug)]
pub struct Stacks {
    pub frames: Vec<Frame>,
    /// Starts with [`StackIndex::EMPTY`].
    pub stacks: Vec<Box<[FrameIndex]>>,
}

impl Stacks {
    /// For a format that records no frames.
    pub fn none() -> Self {
        Self { frames: Vec::new(), stacks: vec![Box::default()] }
    }

    pub fn frames(&self, stack: StackIndex) -> impl ExactSizeIterator<Item = &Frame> {
        let stack = &self.stacks[stack.0 as usize];
        stack.iter().map(|frame| &self.frames[frame.0 as usize])
    }
}
