//! `tidegate pipeline`. The only times that are judged are simulated, which no load can change.

use crate::support::{Run, assert_says, keys, number, on_device, on_sim};

#[test]
fn layers_of_an_odd_size_are_all_exported_and_verified() {
    let report = on_device(&["pipeline", "--layers", "5", "--layer-size", "1000003", "--compute", "200us"]).json();
    assert_eq!(keys(&report), ["device", "ideal_ms", "layers_verified", "overlapped_ms", "serial_ms", "simulated"]);
    assert_eq!(report["layers_verified"], 5);
    assert_eq!(report["simulated"], report["device"] == "sim");
}

#[test]
fn the_defaults_draw_both_tracks_of_both_runs_and_say_that_times_are_simulated() {
    let text = on_sim(&["pipeline"]).text();
    assert_says(&text, &["times are simulated", "8 layers of 32.00 MiB", "times the ideal"]);
    let tracks: Vec<_> = text.lines().filter(|line| line.contains('█')).collect();
    let names: Vec<_> = tracks.iter().filter_map(|track| track.split_whitespace().next()).collect();
    assert_eq!(names, ["compute", "copy", "compute", "copy"]);
    assert!(tracks.iter().all(|track| track.chars().count() <= 80), "{text}");
}

#[test]
fn in_simulated_time_overlap_hides_all_of_the_faster_track_but_one_layer() {
    // The simulated link copies 5 MB in 0.1 ms.
    for (compute, overlapped, serial) in [("0.2ms", 1.7, 2.4), ("50us", 0.85, 1.2)] {
        let report = on_sim(&["pipeline", "--layers", "8", "--layer-size", "5MB", "--compute", compute]).json();
        for (key, expected) in [("overlapped_ms", overlapped), ("ideal_ms", overlapped), ("serial_ms", serial)] {
            assert!((1.0..1.05).contains(&(number(&report, key) / expected)), "{key} of {report}");
        }
    }
}

#[test]
fn a_graph_exports_every_layer_and_overlaps_as_well() {
    let report =
        on_device(&["pipeline", "--graph", "--layers", "5", "--layer-size", "1000003", "--compute", "200us"]).json();
    assert_eq!(report["layers_verified"], 5);
    let report = on_sim(&["pipeline", "--graph", "--layers", "8", "--layer-size", "5MB", "--compute", "0.2ms"]).json();
    assert!((1.0..1.05).contains(&(number(&report, "overlapped_ms") / 1.7)), "{report}");
}

#[test]
fn a_second_process_exports_every_layer_with_or_without_a_graph() {
    let workload = ["pipeline", "--processes", "2", "--layers", "8", "--layer-size", "5000001", "--compute", "0.2ms"];
    for graph in [&[][..], &["--graph"]] {
        let arguments = [&workload, graph].concat();
        assert_eq!(on_device(&arguments).json()["layers_verified"], 8);
        let report = on_sim(&arguments).json();
        assert!((1.0..1.05).contains(&(number(&report, "overlapped_ms") / 1.7)), "{report}");
    }
}

#[test]
fn one_layer_of_one_byte_with_no_compute_has_nothing_to_overlap() {
    let report = on_sim(&["pipeline", "--layers", "1", "--layer-size", "1", "--compute", "0"]).json();
    assert_eq!(report["layers_verified"], 1);
    assert_eq!(report["overlapped_ms"], report["serial_ms"]);
}

#[test]
fn an_empty_or_absurd_workload_is_bad_usage() {
    for (flag, value, cause) in [
        ("--layers", "0", "1..=65536"),
        ("--layers", "1000000000", "1..=65536"),
        ("--layer-size", "0", "at least 1 byte"),
        ("--layer-size", "8EiB", "64 bits"),
        ("--compute", "1", "unit"),
        ("--processes", "3", "1..=2"),
        ("--compute", "1year", "at most 600 seconds"),
    ] {
        on_sim(&["pipeline", flag, value]).fails(2, &[flag, cause]);
    }
}

#[test]
fn a_cache_that_the_host_cannot_hold_is_refused_before_it_is_touched() {
    on_sim(&["pipeline", "--layer-size", "1PiB"]).fails(1, &["16.00 PiB of host memory", "lower --layers"]);
}
