//! Typed access to the dicts of a snapshot. A key that is `None` counts as missing.

use anyhow::{Error, Result, anyhow, bail, ensure};

use super::heap::{Heap, Value};
use crate::trace::limits::{self, Limit};
use crate::units::Bytes;

/// A dict with strings for keys: an entry, a segment, a block, a frame or the snapshot itself.
#[derive(Clone, Copy)]
pub struct Record<'a> {
    heap: &'a Heap,
    fields: &'a [[Value; 2]],
}

impl<'a> Record<'a> {
    /// `what` names the value if it turns out not to be a dict.
    pub fn new(heap: &'a Heap, value: Value, what: &str) -> Result<Self> {
        let Value::Dict(dict) = value else { bail!(unexpected(what, "a dict", value.kind())) };
        let (fields, _) = heap.items(dict).as_chunks();
        ensure!(fields.len() <= limits::KEYS, Limit::Keys);
        Ok(Self { heap, fields })
    }

    pub fn get(self, key: &str) -> Option<Value> {
        let is_key = |name| matches!(name, Value::Text(name) if self.heap.text(name) == key);
        let &[_, value] = self.fields.iter().find(|&&[name, _]| is_key(name))?;
        (value != Value::None).then_some(value)
    }

    /// The items of a list, of which a missing one has none.
    pub fn list(self, key: &str) -> Result<&'a [Value]> {
        let items = self.optional(key, "a list", |value| items(self.heap, value))?;
        Ok(items.unwrap_or_default())
    }

    pub fn text(self, key: &str) -> Result<Option<&'a str>> {
        self.optional(key, "a string", |value| match value {
            Value::Text(text) => Some(self.heap.text(text)),
            _ => None,
        })
    }

    pub fn size(self, key: &str) -> Result<Option<Bytes>> {
        self.optional(key, "a number of bytes", |value| self.heap.int(value)?.try_into().ok().map(Bytes))
    }

    /// A pointer or an index. Some versions write pointers as signed and others as unsigned.
    pub fn word(self, key: &str) -> Result<Option<u64>> {
        self.optional(key, "a 64-bit integer", |value| {
            let int = self.heap.int(value)?;
            let signed = || i64::try_from(int).map(i64::cast_unsigned);
            u64::try_from(int).or_else(|_| signed()).ok()
        })
    }

    /// Reads `key` with one of the methods above, and insists that it is there.
    pub fn require<T>(self, key: &str, read: fn(Self, &str) -> Result<Option<T>>) -> Result<T> {
        read(self, key)?.ok_or_else(|| unexpected(&format!("`{key}`"), "a value", "nothing"))
    }

    fn optional<T>(self, key: &str, expected: &str, convert: impl FnOnce(Value) -> Option<T>) -> Result<Option<T>> {
        let Some(value) = self.get(key) else { return Ok(None) };
        convert(value).map(Some).ok_or_else(|| unexpected(&format!("`{key}`"), expected, value.kind()))
    }
}

/// The items of `value`, which `what` names if it turns out not to be a list.
pub fn list<'a>(heap: &'a Heap, value: Value, what: &str) -> Result<&'a [Value]> {
    items(heap, value).ok_or_else(|| unexpected(what, "a list", value.kind()))
}

fn items(heap: &Heap, value: Value) -> Option<&[Value]> {
    match value {
        Value::List(list) => Some(heap.items(list)),
        Value::None => Some(&[]),
        _ => None,
    }
}

fn unexpected(what: &str, expected: &str, found: &str) -> Error {
    anyhow!("expected {expected} for {what}, as PyTorch writes it, but found {found}")
}
