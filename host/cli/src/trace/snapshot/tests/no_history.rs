//! Snapshots that have only their segments.

use super::Python;
use crate::trace::Op::Alloc;
use crate::trace::pickle::Value;
use crate::trace::tests::outline;
use crate::trace::{Bytes, Trace, TraceDevice};

/// Two live blocks with a hole between them and another after. No block has an address.
fn segment(py: &Python) -> Value {
    let first = py.with(py.block("active_allocated", 512), "requested_size", py.int(300));
    let rest = [("inactive", 1024), ("active_pending_free", 512), ("inactive", 2048)];
    let rest = rest.map(|(state, size)| py.block(state, size));
    py.segment(8192, 4096, &[&[first], &rest[..]].concat())
}

/// The offset and the size of each hole.
fn holes(trace: &Trace) -> Vec<(u64, u64)> {
    trace.recording().unwrap().end.holes().map(|hole| (hole.offset.0, hole.size.0)).collect()
}

#[test]
fn the_live_blocks_and_the_holes_are_read_from_every_form_of_it() {
    let forms: [fn(&Python) -> Value; 6] = [
        |py| py.list(&[segment(py)]),
        |py| py.dict(&[("segments", py.list(&[segment(py)]))]),
        |py| py.snapshot(&[segment(py)], &[]),
        |py| py.snapshot(&[segment(py)], &[&[], &[]]),
        |py| py.snapshot(&[segment(py)], &[&[py.entry("oom", 0, 1 << 30), py.entry("snapshot", 0, 0)]]),
        |py| py.snapshot(&[segment(py)], &[&[py.entry("segment_alloc", 8192, 4096)]]),
    ];
    for form in forms {
        let py = Python::default();
        let trace = py.try_read(form(&py), None).unwrap();
        assert_eq!(outline(&trace), [(Alloc, 0, 300, 0), (Alloc, 1, 512, 0)]);
        assert_eq!(holes(&trace), [(512, 1024), (2048, 2048)]);
        assert_eq!((trace.allocations(), trace.recording().unwrap().peak_held), (0, Bytes(4096)));
        assert_eq!(trace.warnings(), []);
    }
}

#[test]
fn a_bare_list_of_segments_has_gpus_to_choose_from() {
    let read = |asked| {
        let py = Python::default();
        let segments = [py.segment(0, 512, &[]), py.with(segment(&py), "device", py.int(3))];
        let trace = py.try_read(py.list(&segments), asked).unwrap();
        trace.recording().map(|recording| (recording.device, recording.peak_held)).unwrap()
    };
    assert_eq!([read(None), read(Some(0))], [(TraceDevice(3), Bytes(4096)), (TraceDevice(0), Bytes(512))]);
}

#[test]
fn segments_with_nothing_live_are_all_hole() {
    let py = Python::default();
    let trace = py.read(&[py.segment(0, 512, &[py.block("inactive", 512)])], &[]);
    assert_eq!((trace.steps(), holes(&trace)), (&[][..], vec![(0, 512)]));
}

#[test]
fn frees_are_passed_over_when_allocs_were_skipped() {
    for addresses in [&[0, 0][..], &[8192]] {
        let py = Python::default();
        let frees = Vec::from_iter(addresses.iter().map(|&address| py.entry("free_completed", address, 8)));
        assert_eq!(outline(&py.read(&[segment(&py)], &frees)), [(Alloc, 0, 300, 0), (Alloc, 1, 512, 0)]);
    }
}
