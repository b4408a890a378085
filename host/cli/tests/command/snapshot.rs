//! `tidegate replay`, on snapshots that are pickled here.

use std::fs;

use serde_json::{Value, json};

use crate::pickler::{FREE, LIVE, block, entry, pickled, segment, snapshot, with};
use crate::support::{Run, assert_says, replay};

const MIB: u64 = 1 << 20;

/// A snapshot with one trace for each GPU, each of which ends with one empty segment of 1 GiB.
pub fn of_traces(traces: &[&[Value]]) -> Vec<u8> {
    let segments = (0..traces.len()).map(|gpu| with(segment(0, 1 << 30, &[block(FREE, 1 << 30)]), "device", gpu));
    pickled(&snapshot(&Vec::from_iter(segments), traces))
}

#[test]
fn the_busiest_gpu_is_replayed_unless_another_is_chosen() {
    let file = of_traces(&[&[entry("alloc", 0, 100)], &[entry("alloc", 0, 200), entry("free_completed", 0, 200)]]);
    assert_eq!(replay(&*file, &[]).json()["peak_live_bytes"], 200);
    assert_eq!(replay(&*file, &["--trace-device", "0"]).json()["peak_live_bytes"], 100);
    replay(file, &["--trace-device", "2"]).fails(1, &["no trace for device 2", "0 or 1"]);
}

#[test]
fn a_block_from_before_the_trace_counts_towards_the_peak_but_not_the_allocations() {
    let file = of_traces(&[&[entry("free_completed", 0, 900), entry("alloc", 0, 100)]]);
    assert_says(&replay(file, &[]).text(), &["1 allocation on 1 stream of GPU 0, after 1 earlier block", "900 B"]);
}

#[test]
fn a_snapshot_that_does_not_fit_names_the_entry() {
    let file = of_traces(&[&[entry("segment_alloc", 0, 1 << 30), entry("alloc", 0, 1 << 30)]]);
    replay(file, &["--limit", "1GB"]).fails(1, &["entry 1: the trace does not fit"]);
}

#[test]
fn a_snapshot_with_no_history_reports_its_segments_and_holes_and_what_we_would_hold() {
    let blocks = [block(LIVE, 16 * MIB), block(FREE, 32 * MIB), block(LIVE, 16 * MIB)];
    let segments = [segment(0, 64 * MIB, &blocks), segment(1 << 30, 2 * MIB, &[block(FREE, 2 * MIB)])];
    let file = pickled(&snapshot(&segments.map(|segment| with(segment, "device", 1)), &[&[], &[]]));
    let expected = json!({
        "device": "sim", "simulated": true, "allocations": 0, "peak_live_bytes": 32 * MIB, "peak_held_bytes": 32 * MIB,
        "trace_device": 1, "recorded_peak_held_bytes": 66 * MIB, "groups": [], "warnings": [],
        "recorded_end": {
            "segments": 2, "held_bytes": 66 * MIB, "live_bytes": 32 * MIB,
            "holes": 2, "hole_bytes": 34 * MIB, "largest_hole_bytes": 32 * MIB,
            "empty_segments": 1, "empty_segment_bytes": 2 * MIB,
        },
    });
    assert_eq!(replay(&*file, &["--verify", "--limit", "32MiB"]).json(), expected);

    let holes = "34.00 MiB in 2 holes, the largest 32.00 MiB; 2.00 MiB of that is in 1 empty segment";
    let phrases = ["2 live blocks of GPU 1", "placed afresh", "66.00 MiB in 2 segments", holes];
    assert_says(&replay(file, &[]).text(), &phrases);
}

#[test]
fn a_snapshot_with_nothing_live_needs_nothing() {
    let report = replay(of_traces(&[&[]]), &["--verify"]).json();
    let figures = ["peak_live_bytes", "peak_held_bytes", "recorded_peak_held_bytes"].map(|key| &report[key]);
    assert_eq!(figures, [0, 0, 1 << 30]);
}

#[test]
fn impossible_figures_are_replayed_with_a_warning_on_standard_error_in_the_json_and_on_the_page() {
    let page = tempfile::NamedTempFile::new().unwrap();
    let mut command = replay(of_traces(&[&[entry("alloc", 0, 2 << 30)]]), &["--json", "--html"]);
    let output = command.arg(page.path()).assert().success().get_output().clone();

    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let warning = report["warnings"][0].as_str().unwrap();
    assert_says(warning, &["entry 0: 2.00 GiB", "PyTorch holds only 1.00 GiB"]);
    assert_eq!(String::from_utf8(output.stderr).unwrap(), format!("warning: /dev/stdin: {warning}\n"));
    assert_says(&fs::read_to_string(page).unwrap(), &[warning]);
}
