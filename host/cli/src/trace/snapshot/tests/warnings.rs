//! Snapshots whose figures cannot all be true.

use super::Python;
use crate::trace::Bytes;
use crate::trace::Origin::{BeforeTrace, Entry};
use crate::trace::Warning::*;

#[test]
fn more_live_than_held_is_reported_once_where_it_first_happens() {
    let py = Python::default();
    let entries = [0, 512, 1024].map(|address| py.entry("alloc", address, 512));
    let trace = py.read(&[py.segment(0, 512, &[])], &entries);
    assert_eq!(trace.warnings(), [MoreLiveThanHeld { at: Entry(1), live: Bytes(1024), held: Bytes(512) }]);

    let trace = py.read(&[], &[py.entry("free_completed", 0, 8)]);
    assert_eq!(trace.warnings(), [MoreLiveThanHeld { at: BeforeTrace, live: Bytes(8), held: Bytes(0) }]);
}

#[test]
fn more_live_than_held_is_noticed_even_below_the_peak_of_what_was_held() {
    let py = Python::default();
    let entries = [py.entry("alloc", 0, 600), py.entry("segment_free", 0, 4096)];
    let trace = py.read(&[py.segment(8192, 512, &[])], &entries);
    assert_eq!(trace.warnings(), [MoreLiveThanHeld { at: Entry(1), live: Bytes(600), held: Bytes(512) }]);
}

#[test]
fn a_trace_that_takes_more_than_the_segments_hold_is_reported() {
    let py = Python::default();
    let trace = py.read(&[py.segment(0, 512, &[])], &[py.entry("segment_alloc", 0, 4096), py.entry("alloc", 0, 8)]);
    assert_eq!(trace.warnings(), [SegmentsMissing { traced: Bytes(4096), held: Bytes(512) }]);
}

#[test]
fn a_segment_with_more_in_use_than_its_size_is_reported() {
    let py = Python::default();
    let overfull = Overfull { segment: 0, size: Bytes(512), used: Bytes(1024) };
    let trace = py.read(&[py.with(py.segment(0, 512, &[]), "allocated_size", py.int(1024))], &[]);
    assert_eq!(trace.warnings(), [overfull]);

    let trace = py.read(&[py.segment(0, 512, &[py.block("active_allocated", 1024)])], &[]);
    assert!(trace.warnings().contains(&overfull), "{:?}", trace.warnings());
}

#[test]
fn blocks_that_do_not_tile_their_segment_are_reported_and_leave_holes_only_within_it() {
    // Too few, overlapping, beyond the end, and before the start.
    for (addresses, free) in [(&[4096][..], 512), (&[4096, 4352], 256), (&[4096, 9000], 512), (&[0, 4608], 512)] {
        let py = Python::default();
        let block = |&address| py.with(py.block("active_allocated", 512), "address", py.int(address));
        let trace = py.read(&[py.segment(4096, 1024, &Vec::from_iter(addresses.iter().map(block)))], &[]);
        assert_eq!(trace.warnings(), [BlocksDoNotFill { segment: 0 }], "{addresses:?}");
        assert_eq!(trace.recording().unwrap().end.segments[0].free(), Bytes(free), "{addresses:?}");
    }
}

#[test]
fn a_block_smaller_than_its_request_is_reported_only_while_it_is_live() {
    let too_small = BlockTooSmall { segment: 0, size: Bytes(512), requested: Bytes(600) };
    for (state, expected) in [("active_allocated", &[too_small][..]), ("inactive", &[])] {
        let py = Python::default();
        let blocks = [py.with(py.block(state, 512), "requested_size", py.int(600)), py.block("inactive", 512)];
        assert_eq!(py.read(&[py.segment(0, 1024, &blocks)], &[]).warnings(), expected);
    }
}

#[test]
fn segments_may_touch_but_not_overlap() {
    for (start, expected) in [(511, &[SegmentsOverlap(1, 0)][..]), (512, &[])] {
        let py = Python::default();
        assert_eq!(py.read(&[py.segment(start, 512, &[]), py.segment(0, 512, &[])], &[]).warnings(), expected);
    }
}
