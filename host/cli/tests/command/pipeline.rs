//! `tidegate pipeline`. The only times that are judged are simulated, which no load can change.

use crate::support::{Run, assert_says, keys, number, on_device, on_sim};

/// With or without a graph, and a second process.
const WAYS: [&[&str]; 4] = [&[], &["--graph"], &["--processes", "2"], &["--processes", "2", "--graph"]];

#[test]
fn layers_of_an_odd_size_are_all_exported_and_verified_in_every_way() {
    for way in WAYS {
        let report =
            on_device(&["pipeline", "--layers", "8", "--layer-size", "1000003", "--compute", "200us"]).args(way).json();
        assert_eq!(keys(&report), ["device", "ideal_ms", "layers_verified", "overlapped_ms", "serial_ms", "simulated"]);
        assert_eq!(report["layers_verified"], 8);
        assert_eq!(report["simulated"], report["device"] == "sim");
    }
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
    let cases = WAYS.map(|way| (way, "0.2ms", 1.7, 2.4)).into_iter().chain([(WAYS[0], "50us", 0.85, 1.2)]);
    for (way, compute, overlapped, serial) in cases {
        let report =
            on_sim(&["pipeline", "--layers", "8", "--layer-size", "5MB", "--compute", compute]).args(way).json();
        for (key, expected) in [("overlapped_ms", overlapped), ("ideal_ms", overlapped), ("serial_ms", serial)] {
            assert!((1.0..1.05).contains(&(number(&report, key) / expected)), "{key} of {report}");
        }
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
