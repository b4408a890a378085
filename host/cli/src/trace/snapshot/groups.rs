//! Finds the sleeps of tidegate's memory groups in a trace.
//!
//! The plug-in records a sleep as frees of the group's blocks, and a wake as their allocs, so a replay needs nothing special.
//! It labels those entries with the group's name.

use std::collections::BTreeMap;

use super::entries::Entry;
use crate::trace::pickle::{Heap, Record, Value};
use crate::trace::types::Group;
use crate::units::Bytes;

/// The groups that `trace` puts to sleep, by name. `entries` is what has been read from it.
pub fn read(heap: &Heap, trace: &[Value], entries: &[Entry]) -> Vec<Group> {
    let mut groups = BTreeMap::<_, Group>::new();
    for (&value, entry) in trace.iter().zip(entries) {
        let name_after = |prefix| {
            let label = Record::new(heap, value, "the entry").and_then(|it| it.text("user_metadata"));
            label.ok()??.strip_prefix(prefix)
        };
        match entry {
            Entry::FreeCompleted(request) if let Some(name) = name_after("tidegate.sleep: ") => {
                let group = groups.entry(name).or_insert_with(|| Group { name: name.into(), ..Group::default() });
                group.sleeps += usize::from(group.sleeping_bytes == Bytes(0));
                group.sleeping_bytes = group.sleeping_bytes.saturating_add(request.block.size);
                group.peak_sleeping_bytes = group.peak_sleeping_bytes.max(group.sleeping_bytes);
            }
            Entry::Alloc(_) if let Some(name) = name_after("tidegate.wake: ") => {
                groups.entry(name).and_modify(|group| group.sleeping_bytes = Bytes(0));
            }
            _ => {}
        }
    }
    groups.into_values().collect()
}
