//! The values of a pickle, stored flat.

use anyhow::{Result, ensure};

use crate::trace::limits::{self, Limit};

/// The identity of a list or a dict: two references to one Python object have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ContainerId(u32);

/// The identity of a string. Equal strings may have different ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TextId(u32);

/// The identity of an integer that is too wide to sit in a [`Value`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WideId(u32);

/// A reference to a Python object. It is one word, since a snapshot is mostly references.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value {
    None,
    Int(i32),
    Wide(WideId),
    Text(TextId),
    /// A list, a tuple or a set.
    List(ContainerId),
    Dict(ContainerId),
    // No part of a trace is one of these, so their content is not kept.
    Bool,
    Float,
    Bytes,
    Huge,
}

impl Value {
    /// What to call the value in a message.
    pub fn kind(self) -> &'static str {
        match self {
            Self::None => "None",
            Self::Int(..0) => "a negative integer",
            Self::Int(_) | Self::Wide(_) => "an integer",
            Self::Text(_) => "a string",
            Self::List(_) => "a list",
            Self::Dict(_) => "a dict",
            Self::Bool => "a bool",
            Self::Float => "a float",
            Self::Bytes => "bytes",
            Self::Huge => "a huge integer",
        }
    }
}

/// Owns what values refer to. The limit on its footprint keeps every index within 32 bits.
#[derive(Debug, Default)]
pub struct Heap {
    /// The items of each list; for a dict, its keys and values alternately.
    containers: Vec<Vec<Value>>,
    /// The sum of the containers' lengths.
    item_count: usize,
    /// Every string, end to end, and where each of them ends.
    text: String,
    text_ends: Vec<usize>,
    wide: Vec<i128>,
}

impl Heap {
    pub fn new_int(&mut self, int: i128) -> Value {
        i32::try_from(int).map(Value::Int).unwrap_or_else(|_| {
            self.wide.push(int);
            Value::Wide(WideId(self.wide.len() as u32 - 1))
        })
    }

    pub fn new_text(&mut self, text: &str) -> Value {
        self.text.push_str(text);
        self.text_ends.push(self.text.len());
        Value::Text(TextId(self.text_ends.len() as u32 - 1))
    }

    pub fn new_container(&mut self, items: &[Value]) -> ContainerId {
        self.item_count += items.len();
        self.containers.push(items.to_vec());
        ContainerId(self.containers.len() as u32 - 1)
    }

    pub fn extend(&mut self, container: ContainerId, items: &[Value]) {
        self.item_count += items.len();
        let container = &mut self.containers[container.0 as usize];
        // Most containers are filled in one go, and should get no room to grow.
        if container.is_empty() {
            container.reserve_exact(items.len());
        }
        container.extend_from_slice(items);
    }

    pub fn int(&self, value: Value) -> Option<i128> {
        match value {
            Value::Int(int) => Some(int.into()),
            Value::Wide(WideId(index)) => Some(self.wide[index as usize]),
            _ => None,
        }
    }

    pub fn text(&self, TextId(index): TextId) -> &str {
        let index = index as usize;
        let start = index.checked_sub(1).map_or(0, |last| self.text_ends[last]);
        &self.text[start..self.text_ends[index]]
    }

    /// The items of a list, or the keys and values of a dict alternately.
    pub fn items(&self, container: ContainerId) -> &[Value] {
        &self.containers[container.0 as usize]
    }

    /// How many items all the containers hold, counting a shared container once.
    pub fn item_count(&self) -> usize {
        self.item_count
    }

    /// About how many bytes of memory are in use.
    pub fn footprint(&self) -> usize {
        /// What the system allocator adds to a small allocation.
        const OVERHEAD: usize = 8;
        self.containers.len() * (size_of::<Vec<Value>>() + OVERHEAD)
            + self.item_count * size_of::<Value>()
            + self.text.len()
            + size_of_val(&*self.text_ends)
            + size_of_val(&*self.wide)
    }

    /// Refuses a heap in which some container lies too far below `root`.
    ///
    /// It goes level by level and enters each container once, so a cycle adds no depth.
    pub fn check_nesting(&self, root: Value) -> Result<()> {
        let mut seen = vec![false; self.containers.len()];
        let mut unseen = |value: &Value| match *value {
            Value::List(id) | Value::Dict(id) => (!std::mem::replace(&mut seen[id.0 as usize], true)).then_some(id),
            _ => None,
        };
        let mut level = Vec::from_iter(unseen(&root));
        for _ in 0..limits::NESTING {
            let items = level.iter().flat_map(|&id| self.items(id));
            level = items.filter_map(&mut unseen).collect();
        }
        ensure!(level.is_empty(), Limit::Nesting);
        Ok(())
    }
}
