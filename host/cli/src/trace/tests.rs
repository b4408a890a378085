//! Whole files: the recorded traces, gzip, and files that are no trace. Also what the tests of
//! each format share.

use std::io::Write;
use std::path::PathBuf;

use flate2::Compression;
use flate2::write::GzEncoder;

use super::*;

const SMALL: &str = "op,id,size,stream\nalloc,0,100,0\nalloc,1,50,0\nfree,0,100,0\n";

pub fn parse(file: impl AsRef<[u8]>) -> Trace {
    read_from(file.as_ref(), Bytes(0), None).unwrap_or_else(|problem| panic!("{problem}"))
}

#[track_caller]
pub fn assert_refused(file: impl AsRef<[u8]>, expected: &str) {
    let problem = read_from(file.as_ref(), Bytes(0), None).expect_err(expected);
    let message = problem.to_string();
    assert!(message.contains(expected), "{message:?} lacks {expected:?}");
}

/// Each step as its op, block, size and stream.
pub fn outline(trace: &Trace) -> Vec<(Op, usize, u64, usize)> {
    let size = |step: &Step| trace.block(step.block).size.0;
    let line = |step: &Step| (step.op, step.block.get(), size(step), step.stream.get());
    trace.steps().iter().map(line).collect()
}

pub fn origins(trace: &Trace) -> Vec<Origin> {
    trace.steps().iter().map(|step| step.origin).collect()
}

fn recorded(name: &str) -> PathBuf {
    Path::new("../../benches/traces").join(name)
}

fn gzip(content: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(content.as_ref()).unwrap();
    encoder.finish().unwrap()
}

/// The tests of the command check the other five, as they replay them.
#[test]
fn the_recorded_csv_traces_give_their_published_figures() {
    for (name, allocations, peak, streams) in
        [("moe-decode.csv.gz", 63_001, 3_849_146_920, 1), ("vit-resolutions.csv.gz", 27_300, 5_877_900_196, 1)]
    {
        let trace = read(&recorded(name), None, drop).unwrap();
        assert_eq!(trace.allocations(), allocations, "{name}");
        assert_eq!(trace.peak_live().bytes, Bytes(peak), "{name}");
        assert_eq!(trace.stream_count(), streams, "{name}");
        assert_eq!(trace.recording(), None, "{name}");
    }
}

#[test]
fn the_recorded_snapshots_give_their_published_figures() {
    for (name, peak, held) in
        [("convnet.pickle", 205_667_847, 411_041_792), ("convnet-late.pickle", 605_085_175, 1_035_993_088)]
    {
        let trace = read(&recorded(name), None, drop).unwrap();
        assert_eq!(trace.allocations(), 437, "{name}");
        assert_eq!(trace.peak_live().bytes, Bytes(peak), "{name}");
        assert_eq!(trace.recording().unwrap().peak_held, Bytes(held), "{name}");
        assert_eq!(trace.warnings(), [], "{name}");
    }
}

#[test]
fn a_recorded_block_knows_the_line_that_allocated_it() {
    let trace = read(&recorded("convnet.pickle"), None, drop).unwrap();
    let caller = trace.frames(trace.steps()[0].block).nth(1).unwrap();
    assert_eq!((&*caller.file, caller.line, &*caller.function), ("torch/nn/modules/conv.py", 170, "__init__"));
}

#[test]
fn progress_rises_to_the_length_of_the_file() {
    for path in ["sage-sampled.csv.gz", "convnet.pickle"].map(recorded) {
        let mut reports = Vec::new();
        read(&path, None, |bytes| reports.push(bytes)).unwrap();
        assert!(reports.len() > 2 && reports.is_sorted());
        assert_eq!(reports.last(), Some(&Bytes(path.metadata().unwrap().len())));
    }
}

#[test]
fn a_file_that_cannot_be_opened_is_named() {
    let error = read(Path::new("absent.csv"), None, drop).unwrap_err();
    assert!(error.to_string().starts_with("absent.csv: cannot be read"));
}

#[test]
fn gzip_members_are_joined_even_within_a_row() {
    let (start, end) = SMALL.split_at(25);
    let file = [gzip(start), gzip(""), gzip(end)].concat();
    assert_eq!(outline(&parse(file)), outline(&parse(SMALL)));
}

#[test]
fn a_gzipped_snapshot_reads_as_the_plain_one() {
    let plain = std::fs::read(recorded("convnet.pickle")).unwrap();
    assert_eq!(parse(gzip(&plain)).steps(), parse(plain).steps());
}

#[test]
fn gzip_that_is_cut_anywhere_is_called_truncated() {
    let file = gzip(SMALL);
    for length in 2..file.len() {
        assert_refused(&file[..length], "truncated");
    }
}

#[test]
fn a_wrong_gzip_checksum_is_noticed_in_both_formats() {
    let snapshot = std::fs::read(recorded("convnet.pickle")).unwrap();
    for mut file in [gzip(SMALL), gzip(snapshot)] {
        let checksum = file.len() - 8;
        file[checksum] ^= 1;
        assert_refused(file, "the gzip data is damaged");
    }
}

#[test]
fn files_of_other_kinds_are_called_what_they_are() {
    assert_refused("", "the file is empty");
    assert_refused(gzip(""), "the file is empty");
    assert_refused(gzip(gzip(SMALL)), "gzipped twice");
    assert_refused(b"PK\x03\x04archive/data.pkl", "a zip archive");
    assert_refused(r#"{"segments": []}"#, "neither a PyTorch memory snapshot");
}

#[test]
fn a_profilers_trace_is_named_however_it_is_laid_out_and_stored() {
    // Enough to pass the limits on lines above the header and on a row, and the part of a file that tells its kind.
    let events = vec![r#"{"ph": "X", "cat": "cpu_op", "name": "aten::empty", "ts": 17, "dur": 3}"#; 1100];
    let metadata = "0, ".repeat(25_000);
    for trace in [
        format!("\n{{\n  \"traceEvents\": [\n{}\n]}}", events.join(",\n")),
        format!(r#"{{"deviceProperties": [], "ranks": [{metadata}0], "traceEvents": [{}]}}"#, events.join(",")),
        format!("\u{feff}[\n\n  {}]", events.join(",")),
    ] {
        let utf16 = Vec::from_iter(trace.encode_utf16().flat_map(u16::to_le_bytes));
        for file in [gzip(&trace), utf16, trace.into_bytes()] {
            assert_refused(file, "a profiler's Chrome trace, not a memory snapshot; to record a snapshot, call `torch");
        }
    }
}

#[test]
fn a_profilers_trace_is_named_even_if_it_is_too_large_or_a_gpu_was_chosen() {
    for (length, device) in [(limits::CSV_BYTES + 1, None), (0, Some(TraceDevice(1)))] {
        let problem = read_from(&br#"{"traceEvents": []}"#[..], Bytes(length), device).unwrap_err();
        assert!(matches!(problem, Problem::Lookalike(Lookalike::ChromeTrace)), "{problem}");
    }
}

#[test]
fn a_page_of_the_memory_viewer_is_named_whoever_saved_it() {
    let data = "gASV".repeat(500_000);
    for start in [
        "\n<!DOCTYPE html>\n<script type=\"module\">\nimport * from \"viz/MemoryViz.js\"\nconst files = ",
        "<html><script>let alloc_data = ",
        "<!DOCTYPE html>\n<!-- saved from url=(0030)https://pytorch.org/memory_viz -->\n",
        "From: <Saved by Blink>\r\nSnapshot-Content-Location: https://pytorch.org/memory_viz\r\n",
    ] {
        assert_refused(format!("{start}{data}"), "a page of PyTorch's memory viewer, not the snapshot");
    }
}

#[test]
fn other_text_is_not_taken_for_a_profilers_or_a_viewers() {
    assert_refused("<!doctype html><title>run.pickle at main</title>", "this is a web page");
    assert_refused("[[0, 1], [512, 1024]]", "this is JSON");
    assert_refused("version https://git-lfs.github.com/spec/v1\nsize 4096\n", "`git lfs pull`");
    assert_refused("[rank 0] wrote \"traceEvents\" for memory_viz", "no header");
}

#[test]
fn a_csv_trace_is_one_whatever_its_title_looks_like() {
    for title in [r#"{"traceEvents": "converted"}"#, "<from memory_viz>"] {
        assert_eq!(outline(&parse(format!("{title}\n{SMALL}"))), outline(&parse(SMALL)));
        assert_refused(format!("{title}\n{SMALL}free,0,100,0\n"), "line 6: double free");
    }
}

#[test]
fn a_file_past_the_size_limit_is_refused_by_its_length_alone() {
    let length = Bytes(limits::PICKLE_BYTES + 1);
    let problem = read_from(&b"\x80\x04}."[..], length, None).unwrap_err();
    assert!(problem.to_string().contains("the limit of 1 GiB"));
}

#[test]
fn content_of_unknown_length_is_stopped_at_the_size_limit() {
    let endless = b"\x80\x04}.".chain(std::io::repeat(0));
    let problem = read_from(endless, Bytes(0), None).unwrap_err();
    assert!(problem.to_string().contains("the limit of 1 GiB"));
}

#[test]
fn a_csv_trace_has_no_device_to_choose() {
    let problem = read_from(SMALL.as_bytes(), Bytes(0), Some(TraceDevice(1))).unwrap_err();
    assert!(matches!(problem, Problem::DeviceOfCsv));
}
