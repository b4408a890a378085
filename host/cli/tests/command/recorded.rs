//! What the allocator needs for the recorded PyTorch traces.

use serde_json::json;

use crate::support::{Run, assert_says, between, number, on_device, on_sim, recorded};

/// Each trace, its requests, its peak live bytes, and the least that any other allocator held over those.
const TRACES: [(&str, &str, u64, f64); 5] = [
    ("gpt2-train.csv.gz", "34,053 allocations on 1 stream\n", 12_063_446_084, 1.068),
    ("llama-decode.csv.gz", "58,721 allocations on 1 stream\n", 2_397_237_661, 1.063),
    ("resnet50-prefetch.csv.gz", "15,551 allocations on 2 streams\n", 5_120_108_959, 1.026),
    ("bert-checkpoint.csv.gz", "40,164 allocations on 1 stream\n", 5_346_819_224, 1.155),
    ("sage-sampled.csv.gz", "7,790 allocations on 1 stream\n", 3_549_771_084, 1.115),
];

#[test]
fn with_no_limit_each_footprint_is_no_more_than_the_best_peers() {
    let footprints = TRACES.map(|(name, _, peak_live, peer)| {
        let report = on_sim(&["replay", &recorded(name)]).json();
        assert_eq!(report["peak_live_bytes"], peak_live, "{name}");
        (name, number(&report, "peak_held_bytes") / peak_live as f64, peer)
    });
    // The peers' figures are known to three places.
    let worse: Vec<_> = footprints.iter().filter(|(_, ours, peer)| ours - peer >= 0.0005).collect();
    assert!(worse.is_empty(), "(trace, ours, the peer's): {worse:?}");
}

#[test]
fn each_trace_completes_within_five_percent_of_its_peak_live_bytes() {
    for (name, requests, peak_live, _) in TRACES {
        let limit = peak_live + peak_live / 20;
        let text = on_sim(&["replay", &recorded(name), "--limit", &limit.to_string()]).text();
        let bytes = |row| between(between(&text, row, "\n"), "(", " bytes").replace(',', "").parse::<u64>().unwrap();
        assert_says(&text, &[requests]);
        assert!(bytes("peak live") == peak_live && (peak_live..=limit).contains(&bytes("peak held")), "{text}");
    }
}

#[test]
fn marks_survive_while_pages_are_moved_out_of_the_holes_between_them() {
    let text = on_device(&["replay", &recorded("sage-sampled.csv.gz"), "--verify", "--limit", "3550MiB"]).text();
    assert!(text.contains("of 7,790 blocks") && !text.contains(" 0 unmapped"), "{text}");
}

#[test]
fn each_snapshot_gives_its_published_figures() {
    for (name, peak_live, pytorch) in
        [("convnet.pickle", 205_667_847, 411_041_792), ("convnet-late.pickle", 605_085_175, 1_035_993_088)]
    {
        let report = on_sim(&["replay", &recorded(name), "--verify"]).json();
        let figures =
            ["allocations", "peak_live_bytes", "recorded_peak_held_bytes", "warnings"].map(|key| &report[key]);
        assert_eq!(json!(figures), json!([437, peak_live, pytorch, []]), "{name}");
        let held = report["peak_held_bytes"].as_u64().unwrap();
        assert!(held <= pytorch.min(peak_live + peak_live / 10 + (16 << 20)), "{name}: {held}");
    }
}
