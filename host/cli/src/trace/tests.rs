//! Whole files: the recorded traces, gzip, and files that are no trace. Also what the tests of
//! each format share.

use std::fs;
use std::io::{self, Read, Write};

use flate2::Compression;
use flate2::write::GzEncoder;

use super::{Frame, Op, Origin, Step, Trace, limits, read};

const SMALL: &str = "op,id,size,stream\nalloc,0,100,0\nalloc,1,50,0\nfree,0,100,0\n";

pub fn parse(file: impl AsRef<[u8]>) -> Trace {
    read(file.as_ref(), 0, None).unwrap()
}

#[track_caller]
pub fn assert_refused(file: impl AsRef<[u8]>, expected: &str) {
    let message = format!("{:#}", read(file.as_ref(), 0, None).expect_err(expected));
    assert!(message.contains(expected), "{message:?} lacks {expected:?}");
}

/// Each step as its op, block, size and stream.
pub fn outline(trace: &Trace) -> Vec<(Op, u32, u64, u16)> {
    trace.steps.iter().map(|&Step { op, block, stream, .. }| (op, block, trace.block(block).size.0, stream)).collect()
}

pub fn origins(trace: &Trace) -> Vec<Origin> {
    trace.steps.iter().map(|step| step.origin).collect()
}

fn recorded(name: &str) -> Vec<u8> {
    fs::read(format!("../../benches/traces/{name}")).unwrap()
}

fn gzip(content: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(content.as_ref()).unwrap();
    encoder.finish().unwrap()
}

/// The tests of the command check the other five, as they replay them.
#[test]
fn the_recorded_csv_traces_give_their_published_figures() {
    for (name, allocations, peak) in [("moe-decode", 63_001, 3_849_146_920), ("vit-resolutions", 27_300, 5_877_900_196)]
    {
        let trace = parse(recorded(&format!("{name}.csv.gz")));
        assert_eq!((trace.allocations, trace.peak_live.0, trace.stream_count), (allocations, peak, 1), "{name}");
    }
}

#[test]
fn a_gzipped_snapshot_reads_as_the_plain_one_and_knows_the_line_that_allocated_a_block() {
    let plain = recorded("convnet.pickle");
    let trace = parse(gzip(&plain));
    assert_eq!(trace.steps, parse(plain).steps);
    assert_eq!(trace.frames(0)[1], Frame { file: "torch/nn/modules/conv.py", line: 170, function: "__init__" });
}

#[test]
fn gzip_members_are_joined_even_within_a_row() {
    let (start, end) = SMALL.split_at(25);
    let file = [gzip(start), gzip(""), gzip(end)].concat();
    assert_eq!(outline(&parse(file)), outline(&parse(SMALL)));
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
    for mut file in [gzip(SMALL), gzip(recorded("convnet.pickle"))] {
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
    assert_refused("<!doctype html><title>run.pickle at main</title>", "this is a web page");
    assert_refused("[[0, 1], [512, 1024]]", "this is JSON");
    assert_refused("version https://git-lfs.github.com/spec/v1\nsize 4096\n", "`git lfs pull`");
    assert_refused("[rank 0] wrote \"traceEvents\" for memory_viz", "no header");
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
    for (length, device) in [(limits::CSV_BYTES + 1, None), (0, Some(1))] {
        let error = read(&br#"{"traceEvents": []}"#[..], length, device).unwrap_err();
        assert!(error.to_string().starts_with("this is a profiler's Chrome trace"), "{error}");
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
fn a_csv_trace_is_one_whatever_its_title_looks_like() {
    for title in [r#"{"traceEvents": "converted"}"#, "<from memory_viz>"] {
        assert_eq!(outline(&parse(format!("{title}\n{SMALL}"))), outline(&parse(SMALL)));
        assert_refused(format!("{title}\n{SMALL}free,0,100,0\n"), "line 6: double free");
    }
}

#[test]
fn a_file_past_the_size_limit_is_refused_by_its_length_alone_or_else_stopped_there() {
    let start = &b"\x80\x04}."[..];
    for outcome in [read(start, limits::PICKLE_BYTES + 1, None), read(start.chain(io::repeat(0)), 0, None)] {
        assert!(outcome.unwrap_err().to_string().contains("the limit of 1 GiB"));
    }
}

#[test]
fn a_csv_trace_has_no_device_to_choose() {
    assert!(read(SMALL.as_bytes(), 0, Some(1)).unwrap_err().to_string().ends_with("drop --trace-device"));
}
