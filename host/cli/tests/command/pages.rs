//! The pages that `--html` writes. `Run::page` checks that each is small and self-contained.

use std::fs;

use serde_json::json;

use crate::pickler::{FREE, LIVE, block, entry, pickled, segment, with};
use crate::snapshot::of_traces;
use crate::support::{Run, assert_says, between, csv, on_sim, recorded, replay};

#[test]
fn a_snapshot_is_drawn_beside_pytorch_with_its_frames() {
    let page = on_sim(&["replay", &recorded("convnet.pickle")]).page();
    assert_says(&page, &["sim (simulated device)", "196.14 MiB", "392.00 MiB", "Held by PyTorch", "Held by tidegate"]);
    assert_says(&page, &["in 8 blocks within", "37.64 MiB", "torch/nn/modules/linear.py"]);
}

#[test]
fn thousands_of_holes_make_a_small_page_that_shows_the_worst_segment_first() {
    let riddled = |index: u64| {
        let pair = [block(LIVE, 512), block(FREE, 512 * (index + 1))];
        segment(index << 30, 100 * 512 * (index + 2), &Vec::from_iter(pair.iter().cycle().take(200).cloned()))
    };
    let segments = (0..40).map(riddled).chain([segment(1 << 40, 1 << 30, &[block(FREE, 1 << 30)])]);
    let page = replay(pickled(&segments.collect()), &[]).page();
    assert_says(&page, &["has no history", "4,001 holes", "25 more segments", "only its 48 largest holes"]);
    assert!(between(&page, "segments at the end</h2>", " free of ").ends_with(">1.95 MiB"));
}

#[test]
fn a_trace_with_nothing_live_still_has_a_page() {
    assert_says(&replay(csv("alloc,0,0,0"), &[]).page(), &["--limit 0MiB"]);
    let page = replay(of_traces(&[&[]]), &[]).page();
    assert_says(&page, &["1.00 GiB free of 1.00 GiB", "--limit 0MiB"]);
}

#[test]
fn the_smallest_limit_fits_and_the_next_below_it_does_not() {
    let trace = recorded("sage-sampled.csv.gz");
    let smallest: u64 = between(&on_sim(&["replay", &trace]).page(), "--limit ", "MiB").parse().unwrap();
    let within = |mib: u64| on_sim(&["replay", &trace, "--limit", &format!("{mib}MiB")]);
    within(smallest).assert().success();
    within(smallest - 2).fails(1, &["does not fit"]);
}

#[test]
fn text_from_a_snapshot_stays_text_and_is_clipped() {
    let markup = json!({ "name": "<script>f()</script>", "filename": "\"><img>&\u{1b}.py", "line": 7 });
    let long = json!({ "name": "f", "filename": "é".repeat(5000) + "/net.py", "line": 8 });
    let alloc = with(entry("alloc", 0, 100), "frames", [vec![markup], vec![long; 100]].concat());
    let page = replay(of_traces(&[&[alloc]]), &[]).page();
    assert_says(&page, &["&lt;script&gt;f()&lt;/script&gt;", "&quot;&gt;&lt;img&gt;&amp;\u{fffd}.py"]);
    assert_says(&page, &["…éé", "é/net.py", "61 outer frames"]);
}

#[test]
fn a_long_trace_makes_a_small_page_that_still_shows_a_peak_of_one_step() {
    let allocs = |ids: std::ops::Range<u32>| ids.map(|id| format!("alloc,{id},256,0\n")).collect::<String>();
    let rows = allocs(1..30_001) + "alloc,0,1073741824,0\nfree,0,,\n" + &allocs(30_001..50_000);
    // No lower limit could fit, so none is searched for.
    let page = replay(csv(&rows), &["--limit", "1032MiB"]).page();

    let top_of = |class: &str| {
        let heights = between(&page, &format!("<path class=\"{class}\" d=\""), "\"").split('V').skip(1);
        heights.map(|rest| rest.split('H').next().unwrap().parse().unwrap()).fold(f64::MAX, f64::min)
    };
    assert!(top_of("solid live") - top_of("line held") < 3.0);
}

#[test]
fn the_pipeline_page_draws_each_layer_in_both_tracks_of_both_runs() {
    let page = on_sim(&["pipeline", "--layers", "3", "--layer-size", "1MiB"]).page();
    assert_says(&page, &["times are simulated"]);
    assert_eq!([0, 2, 3].map(|layer| page.matches(&format!("Layer {layer}: ")).count()), [4, 4, 0]);
}

#[test]
fn a_thousand_layers_make_a_small_page() {
    on_sim(&["pipeline", "--layers", "1000", "--layer-size", "1", "--compute", "0"]).page();
}

#[test]
fn a_page_that_cannot_be_written_exits_1_with_its_path() {
    replay(csv("alloc,0,8,0"), &["--html", "absent/page.html"]).fails(1, &["cannot write absent/page.html"]);
}

#[test]
fn a_page_never_overwrites_its_trace() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let (path, trace) = (file.path().to_str().unwrap(), csv("alloc,0,8,0"));
    fs::write(path, &trace).unwrap();
    on_sim(&["replay", path, "--html", path]).fails(2, &["would overwrite"]);
    assert_eq!(fs::read_to_string(path).unwrap(), trace);
}
