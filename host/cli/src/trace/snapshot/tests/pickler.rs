//! Snapshots for tests, written as JSON and then pickled. The tests of the command use them too.

use serde_json::{Value, json};

pub const LIVE: &str = "active_allocated";
pub const FREE: &str = "inactive";

pub fn entry(action: &str, address: u64, size: u64) -> Value {
    json!({ "action": action, "addr": address, "size": size })
}

pub fn block(state: &str, size: u64) -> Value {
    json!({ "state": state, "size": size })
}

pub fn segment(address: u64, size: u64, blocks: &[Value]) -> Value {
    json!({ "address": address, "total_size": size, "blocks": blocks })
}

pub fn snapshot(segments: &[Value], traces: &[&[Value]]) -> Value {
    json!({ "segments": segments, "device_traces": traces })
}

/// `dict`, with one more key.
pub fn with(mut dict: Value, key: &str, value: impl Into<Value>) -> Value {
    dict[key] = value.into();
    dict
}

/// An object with the keys `shared` and `times` becomes a list of so many references to one value.
pub fn pickled(root: &Value) -> Vec<u8> {
    [b"\x80\x02", &instructions(root)[..], b"."].concat()
}

fn instructions(value: &Value) -> Vec<u8> {
    let marked = |items: Vec<Vec<u8>>, opcode: &[u8]| [b"(", &items.concat()[..], opcode].concat();
    if let Some(times) = value["times"].as_u64() {
        return marked(vec![instructions(&value["shared"]), b"2".repeat(times as usize - 1)], b"l");
    }
    match value {
        Value::Null => b"N".into(),
        Value::String(text) => [b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat(),
        Value::Array(items) => marked(items.iter().map(instructions).collect(), b"l"),
        Value::Object(pairs) => {
            marked(pairs.iter().flat_map(|(key, value)| [&json!(key), value].map(instructions)).collect(), b"d")
        }
        integer => format!("I{integer}\n").into(),
    }
}
