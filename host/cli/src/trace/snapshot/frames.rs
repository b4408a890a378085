//! Reads the `frames` of entries and blocks into [`Stacks`].
//!
//! Strings, frames and whole stacks may each be shared, or repeated, millions of times. Each is
//! looked up by identity first, so that a shared one is read once and time stays linear, and then
//! by content, so that a repeated one is stored once.
//!
//! Frames only label a picture, so an odd one is left out rather than refused.

use std::collections::HashMap;
use std::sync::Arc;

use indexmap::IndexSet;

use super::record::Record;
use crate::trace::pickle::{ContainerId, Heap, TextId, Value};
use crate::trace::stacks::{Frame, FrameIndex, StackIndex, Stacks};

/// How the files of C++ frames end. By default PyTorch records dozens around the Python ones.
const NATIVE_FILES: [&str; 10] = ["??", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".so", ".S"];

/// A position among the distinct names of functions and files.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct NameIndex(usize);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct FrameKey {
    function: NameIndex,
    file: NameIndex,
    line: u32,
}

/// What has been made of a container of the pickle.
#[derive(Clone, Copy)]
enum Seen {
    NotYet,
    Stack(StackIndex),
    Frame(FrameIndex),
    LeftOut,
}

pub struct StackReader<'heap> {
    heap: &'heap Heap,
    /// One for each container of the heap.
    seen: Vec<Seen>,
    seen_names: HashMap<TextId, NameIndex>,
    names: IndexSet<&'heap str>,
    frames: IndexSet<FrameKey>,
    stacks: IndexSet<Box<[FrameIndex]>>,
}

impl<'heap> StackReader<'heap> {
    pub fn new(heap: &'heap Heap) -> Self {
        Self {
            heap,
            seen: vec![Seen::NotYet; heap.container_count()],
            seen_names: HashMap::new(),
            names: IndexSet::new(),
            frames: IndexSet::new(),
            stacks: IndexSet::from_iter(Stacks::none().stacks),
        }
    }

    /// The Python frames of an entry or a block.
    pub fn read(&mut self, owner: Record) -> StackIndex {
        let Some(Value::List(list)) = owner.get("frames") else {
            return StackIndex::EMPTY;
        };
        if let Seen::Stack(stack) = self.seen[list.get()] {
            return stack;
        }
        let frames = self.heap.items(list).iter().filter_map(|item| match *item {
            Value::Dict(dict) => self.frame(dict),
            _ => None,
        });
        let frames = frames.collect();
        let stack = StackIndex(self.stacks.insert_full(frames).0 as u32);
        self.seen[list.get()] = Seen::Stack(stack);
        stack
    }

    pub fn finish(self) -> Stacks {
        let names: Vec<Arc<str>> = self.names.into_iter().map(Arc::from).collect();
        let frame = |key: FrameKey| Frame {
            function: Arc::clone(&names[key.function.0]),
            file: Arc::clone(&names[key.file.0]),
            line: key.line,
        };
        Stacks { frames: self.frames.into_iter().map(frame).collect(), stacks: Vec::from_iter(self.stacks) }
    }

    fn frame(&mut self, dict: ContainerId) -> Option<FrameIndex> {
        if let Seen::NotYet = self.seen[dict.get()] {
            self.seen[dict.get()] = self.new_frame(dict).map_or(Seen::LeftOut, Seen::Frame);
        }
        match self.seen[dict.get()] {
            Seen::Frame(frame) => Some(frame),
            _ => None,
        }
    }

    fn new_frame(&mut self, dict: ContainerId) -> Option<FrameIndex> {
        let frame = Record::new(self.heap, Value::Dict(dict), "a frame").ok()?;
        if frame.text("filename").ok()?.is_some_and(is_native) {
            return None;
        }
        let line = frame.get("line").and_then(|line| self.heap.int(line));
        let key = FrameKey {
            function: self.name(frame.get("name")),
            file: self.name(frame.get("filename")),
            line: line.and_then(|line| line.try_into().ok()).unwrap_or(0),
        };
        Some(FrameIndex(self.frames.insert_full(key).0 as u32))
    }

    fn name(&mut self, value: Option<Value>) -> NameIndex {
        let Some(Value::Text(text)) = value else {
            return NameIndex(self.names.insert_full("").0);
        };
        let intern = || NameIndex(self.names.insert_full(self.heap.text(text)).0);
        *self.seen_names.entry(text).or_insert_with(intern)
    }
}

fn is_native(file: &str) -> bool {
    file.is_empty() || NATIVE_FILES.iter().any(|end| file.ends_with(end))
}
