//! Snapshots as other versions and settings of PyTorch leave them.
//!
//! The tests build a decoded pickle directly, so a value that is used twice is a shared reference.

mod devices;
mod no_history;
mod warnings;

use std::cell::RefCell;

use crate::trace::Op::{Alloc, Free};
use crate::trace::Origin::{BeforeTrace, Entry};
use crate::trace::pickle::{Heap, Pickle, Value};
use crate::trace::tests::{origins, outline};
use crate::trace::{Bytes, Trace, TraceDevice, limits};

#[derive(Default)]
struct Python(RefCell<Heap>);

impl Python {
    fn int(&self, int: i128) -> Value {
        self.0.borrow_mut().new_int(int)
    }

    fn text(&self, text: &str) -> Value {
        self.0.borrow_mut().new_text(text)
    }

    fn list(&self, items: &[Value]) -> Value {
        Value::List(self.0.borrow_mut().new_container(items))
    }

    fn dict(&self, fields: &[(&str, Value)]) -> Value {
        let fields = fields.iter().flat_map(|&(k, v)| [self.text(k), v]);
        let fields = Vec::from_iter(fields);
        Value::Dict(self.0.borrow_mut().new_container(&fields))
    }

    /// Adds a key to `dict`, and returns it.
    fn with(&self, dict: Value, key: &str, value: Value) -> Value {
        let Value::Dict(id) = dict else {
            panic!("{dict:?} is no dict");
        };
        let field = [self.text(key), value];
        self.0.borrow_mut().extend(id, &field);
        dict
    }

    fn entry(&self, action: &str, address: i128, size: i128) -> Value {
        let (address, size) = (self.int(address), self.int(size));
        let action = self.text(action);
        self.dict(&[("action", action), ("addr", address), ("size", size)])
    }

    fn frame(&self, file: &str, function: &str) -> Value {
        self.dict(&[("filename", self.text(file)), ("name", self.text(function))])
    }

    fn block(&self, state: &str, size: i128) -> Value {
        self.dict(&[("state", self.text(state)), ("size", self.int(size))])
    }

    fn segment(&self, address: i128, size: i128, blocks: &[Value]) -> Value {
        self.dict(&[("address", self.int(address)), ("total_size", self.int(size)), ("blocks", self.list(blocks))])
    }

    fn snapshot(&self, segments: &[Value], traces: &[&[Value]]) -> Value {
        let traces = Vec::from_iter(traces.iter().map(|trace| self.list(trace)));
        let (segments, traces) = (self.list(segments), self.list(&traces));
        self.dict(&[("segments", segments), ("device_traces", traces)])
    }

    /// Uses up every value made so far.
    fn try_read(&self, root: Value, device: Option<usize>) -> Result<Trace, String> {
        let heap = self.0.take();
        super::read(Pickle { heap, root }, device.map(TraceDevice)).map_err(|p| p.to_string())
    }

    fn read(&self, segments: &[Value], trace: &[Value]) -> Trace {
        let snapshot = self.snapshot(segments, &[trace]);
        self.try_read(snapshot, None).unwrap()
    }

    #[track_caller]
    fn assert_refused(&self, root: Value, expected: &str) {
        let message = self.try_read(root, None).unwrap_err();
        assert!(message.contains(expected), "{message:?} lacks {expected:?}");
    }
}

/// Each change of the held bytes, with the step that it comes before.
fn held(trace: &Trace) -> Vec<(usize, u64)> {
    let held = trace.recording().unwrap().held.iter();
    held.map(|held| (held.before.get(), held.bytes.0)).collect()
}

fn functions(trace: &Trace, step: usize) -> Vec<&str> {
    let frames = trace.frames(trace.steps()[step].block);
    frames.map(|frame| &*frame.function).collect()
}

#[test]
fn a_block_is_live_until_its_free_completes() {
    let py = Python::default();
    let entries = [
        py.entry("alloc", 0, 100),
        py.entry("free_requested", 0, 100),
        py.entry("alloc", 512, 50),
        py.entry("free_completed", 0, 100),
    ];
    let trace = py.read(&[], &entries);
    assert_eq!(origins(&trace), [0, 2, 3].map(Entry));
    assert_eq!(trace.peak_live().bytes, Bytes(150));
}

#[test]
fn requests_stand_for_frees_when_completions_were_skipped() {
    let py = Python::default();
    let pair = [py.entry("alloc", 0, 8), py.entry("free_requested", 0, 8)];
    assert_eq!(py.read(&[], &pair.repeat(2)).steps().len(), 4);
}

#[test]
fn a_request_that_is_still_pending_at_the_end_is_no_free() {
    let py = Python::default();
    let end = py.segment(0, 512, &[py.block("active_pending_free", 512)]);
    let entries = [py.entry("alloc", 0, 8), py.entry("free_requested", 0, 8)];
    assert_eq!(outline(&py.read(&[end], &entries)), [(Alloc, 0, 8, 0)]);
}

#[test]
fn blocks_from_before_the_trace_count_towards_the_peak_but_not_the_allocations() {
    let py = Python::default();
    let reused = py.block("active_allocated", 512);
    let gap = py.block("inactive", 512);
    let old = py.with(py.block("active_allocated", 512), "requested_size", py.int(300));
    let end = py.segment(0, 1536, &[reused, gap, old]);
    let entries = [py.entry("free_completed", 0, 40), py.entry("alloc", 0, 7)];
    let trace = py.read(&[end], &entries);

    let start = [(Alloc, 0, 300, 0), (Alloc, 1, 40, 0)];
    let rest = [(Free, 1, 40, 0), (Alloc, 2, 7, 0)];
    assert_eq!(outline(&trace), [start, rest].concat());
    assert_eq!(origins(&trace), [BeforeTrace, BeforeTrace, Entry(0), Entry(1)]);
    assert_eq!(trace.peak_live().bytes, Bytes(340));
    assert_eq!(trace.allocations(), 1);
}

#[test]
fn an_old_version_keeps_the_size_and_frames_in_a_history() {
    let py = Python::default();
    let frames = py.list(&[py.frame("model.py", "load")]);
    let history = py.list(&[py.dict(&[("real_size", py.int(300)), ("frames", frames)])]);
    let block = py.with(py.block("active_allocated", 512), "history", history);
    let trace = py.read(&[py.segment(0, 512, &[block])], &[py.entry("alloc", 512, 1)]);
    assert_eq!(trace.blocks()[0].size, Bytes(300));
    assert_eq!(functions(&trace, 0), ["load"]);
}

#[test]
fn held_bytes_are_worked_out_backwards_for_both_kinds_of_segment() {
    for (grow, shrink) in [("segment_alloc", "segment_free"), ("segment_map", "segment_unmap")] {
        let py = Python::default();
        let entries = [py.entry(grow, 0, 400), py.entry("alloc", 0, 8), py.entry(shrink, 4096, 700)];
        let trace = py.read(&[py.segment(0, 600, &[])], &entries);
        assert_eq!(held(&trace), [(0, 900), (0, 1300), (1, 600)]);
        assert_eq!(trace.recording().unwrap().peak_held, Bytes(1300));
    }
}

#[test]
fn without_segments_held_bytes_never_fall_below_zero() {
    let py = Python::default();
    let entries = [py.entry("segment_free", 0, 700), py.entry("alloc", 0, 8)];
    assert_eq!(held(&py.read(&[], &entries)), [(0, 700), (0, 0)]);
}

#[test]
fn entries_that_change_nothing_need_no_keys() {
    let py = Python::default();
    let bare = |action| py.dict(&[("action", py.text(action))]);
    let entries = [bare("oom"), bare("annotate"), py.entry("alloc", 0, 8)];
    assert_eq!(origins(&py.read(&[], &entries)), [Entry(2)]);
}

#[test]
fn only_python_frames_are_kept_and_equal_ones_are_stored_once() {
    let py = Python::default();
    let entries = [0, 512].map(|address| {
        let native = [py.frame("??", "unwind"), py.frame("Module.cpp", "empty")];
        let python = [py.frame("net.py", "forward"), py.frame("<stdin>", "main")];
        let frames = py.list(&[native, [Value::None; 2], python].concat());
        py.with(py.entry("alloc", address, 8), "frames", frames)
    });
    let trace = py.read(&[], &entries);
    assert_eq!(functions(&trace, 1), ["forward", "main"]);
    assert_eq!(trace.blocks()[0].stack, trace.blocks()[1].stack);
    assert_eq!(trace.stacks.frames.len(), 2);
}

#[test]
fn a_shared_stack_is_read_once_however_many_entries_share_it() {
    // Reading it for each entry would take ten billion steps.
    const MANY: usize = 100_000;
    let py = Python::default();
    let frames = py.list(&vec![py.frame("net.py", "forward"); MANY]);
    let alloc = py.with(py.entry("alloc", 0, 8), "frames", frames);
    let trace = py.read(&[], &[alloc, py.entry("free_completed", 0, 8)].repeat(MANY));
    assert_eq!(trace.allocations(), MANY);
    assert_eq!(trace.frames(trace.steps()[MANY].block).len(), MANY);
}

#[test]
fn sharing_that_would_multiply_the_work_is_refused() {
    let py = Python::default();
    let segment = py.segment(0, 0, &[py.block("inactive", 0); 1000]);
    let snapshot = py.snapshot(&[segment; 1000], &[&[py.entry("alloc", 0, 8)]]);
    py.assert_refused(snapshot, "segments share their lists of blocks");

    let wide = py.dict(&[("key", Value::None); limits::KEYS + 1]);
    py.assert_refused(py.snapshot(&[], &[&[wide]]), "the limit of 64 keys");
}

#[test]
fn an_empty_snapshot_says_how_to_record_one() {
    let py = Python::default();
    let advice = "no trace of allocations; to record one, call `torch.cuda.memory._record";
    py.assert_refused(py.snapshot(&[], &[&[], &[]]), advice);
    py.assert_refused(py.snapshot(&[], &[&[py.entry("snapshot", 0, 0)]]), advice);
    py.assert_refused(py.dict(&[("segments", py.list(&[]))]), advice);
    py.assert_refused(py.list(&[]), advice);
}

#[test]
fn another_kind_of_pickle_is_called_what_it_is() {
    let py = Python::default();
    py.assert_refused(py.int(7), "holds an integer, not a PyTorch memory snapshot");
    py.assert_refused(py.list(&[py.int(7)]), "holds a list of something else");
    py.assert_refused(py.dict(&[]), "holds a dict of something else");
}

#[test]
fn a_bad_entry_is_refused_with_its_index_and_cause() {
    let py = Python::default();
    let assert_refused = |entry, expected| {
        let snapshot = py.snapshot(&[], &[&[py.entry("alloc", 16, 8), entry]]);
        py.assert_refused(snapshot, &format!("entry 1: {expected}"));
    };
    assert_refused(py.int(7), "expected a dict for the entry");
    assert_refused(py.dict(&[]), "expected a value for `action`");
    assert_refused(py.entry("alloc", 0, -1), "expected a number of bytes");
    assert_refused(py.entry("alloc", 16, 8), "alloc of address 0x10");
}
