//! Snapshots as other versions and settings of PyTorch leave them.

mod pickler;

use serde_json::{Value, json};

use self::pickler::{FREE, LIVE, block, entry, pickled, segment, snapshot, with};
use crate::trace::Op::{Alloc, Free};
use crate::trace::Origin::{BeforeTrace, Entry};
use crate::trace::tests::{assert_refused, origins, outline, parse};
use crate::trace::warning::Warning;
use crate::trace::{Trace, limits};
use crate::units::Bytes;

/// A snapshot of one GPU.
fn read(segments: &[Value], trace: &[Value]) -> Trace {
    parse(pickled(&snapshot(segments, &[trace])))
}

fn read_device(root: &Value, device: Option<usize>) -> Result<Trace, String> {
    crate::trace::read(&pickled(root)[..], 0, device).map_err(|error| error.to_string())
}

fn frame(file: &str, function: &str) -> Value {
    json!({ "filename": file, "name": function })
}

/// A list of so many references to one value.
fn shared(value: Value, times: usize) -> Value {
    json!({ "shared": value, "times": times })
}

/// Each change of the held bytes, with the step that it comes before.
fn held(trace: &Trace) -> Vec<(usize, u64)> {
    trace.recording.as_ref().unwrap().held.iter().map(|held| (held.before, held.bytes.0)).collect()
}

fn functions(trace: &Trace, block: u32) -> Vec<&str> {
    trace.frames(block).iter().map(|frame| frame.function).collect()
}

#[test]
fn a_block_is_live_until_its_free_completes() {
    let entries = [
        entry("alloc", 0, 100),
        entry("free_requested", 0, 100),
        entry("alloc", 512, 50),
        entry("free_completed", 0, 100),
    ];
    let trace = read(&[], &entries);
    assert_eq!(origins(&trace), [0, 2, 3].map(Entry));
    assert_eq!(trace.peak_live, Bytes(150));
}

#[test]
fn a_sleeping_groups_blocks_are_not_live_and_its_sleeps_are_counted() {
    let labelled = |action, label: &str| {
        [(0, 100), (512, 50)].map(|(at, size)| with(entry(action, at, size), "user_metadata", json!(label)))
    };
    let (sleep, wake) = (labelled("free_completed", "tidegate.sleep: a"), labelled("alloc", "tidegate.wake: a"));
    let other = [entry("alloc", 1024, 120), entry("free_completed", 1024, 120)];
    let trace = read(&[], &[labelled("alloc", ""), sleep.clone(), other, wake, sleep].concat());
    assert_eq!(trace.peak_live, Bytes(150));
    let group = json!({ "name": "a", "sleeps": 2, "peak_sleeping_bytes": 150, "sleeping_bytes": 150 });
    assert_eq!(json!(trace.recording.unwrap().groups), json!([group]));
}

#[test]
fn requests_stand_for_frees_when_completions_were_skipped() {
    let pair = [entry("alloc", 0, 8), entry("free_requested", 0, 8)];
    assert_eq!(read(&[], &[pair.clone(), pair].concat()).steps.len(), 4);
}

#[test]
fn a_request_that_is_still_pending_at_the_end_is_no_free() {
    let end = segment(0, 512, &[block("active_pending_free", 512)]);
    let entries = [entry("alloc", 0, 8), entry("free_requested", 0, 8)];
    assert_eq!(outline(&read(&[end], &entries)), [(Alloc, 0, 8, 0)]);
}

#[test]
fn blocks_from_before_the_trace_count_towards_the_peak_but_not_the_allocations() {
    let reused = block(LIVE, 512);
    let gap = block(FREE, 512);
    let old = with(block(LIVE, 512), "requested_size", 300);
    let end = segment(0, 1536, &[reused, gap, old]);
    let entries = [entry("free_completed", 0, 40), entry("alloc", 0, 7)];
    let trace = read(&[end], &entries);

    let start = [(Alloc, 0, 300, 0), (Alloc, 1, 40, 0)];
    let rest = [(Free, 1, 40, 0), (Alloc, 2, 7, 0)];
    assert_eq!(outline(&trace), [start, rest].concat());
    assert_eq!(origins(&trace), [BeforeTrace, BeforeTrace, Entry(0), Entry(1)]);
    assert_eq!(trace.peak_live, Bytes(340));
    assert_eq!(trace.allocations, 1);
}

#[test]
fn an_old_version_keeps_the_size_and_frames_in_a_history() {
    let history = json!([{ "real_size": 300, "frames": [frame("model.py", "load")] }]);
    let block = with(block(LIVE, 512), "history", history);
    let trace = read(&[segment(0, 512, &[block])], &[entry("alloc", 512, 1)]);
    assert_eq!(trace.blocks[0].size, Bytes(300));
    assert_eq!(functions(&trace, 0), ["load"]);
}

#[test]
fn held_bytes_are_worked_out_backwards_for_both_kinds_of_segment() {
    for (grow, shrink) in [("segment_alloc", "segment_free"), ("segment_map", "segment_unmap")] {
        let entries = [entry(grow, 0, 400), entry("alloc", 0, 8), entry(shrink, 4096, 700)];
        let trace = read(&[segment(0, 600, &[])], &entries);
        assert_eq!(held(&trace), [(0, 900), (0, 1300), (1, 600)]);
        assert_eq!(trace.recording.as_ref().unwrap().peak_held, Bytes(1300));
    }
}

#[test]
fn without_segments_held_bytes_never_fall_below_zero() {
    let entries = [entry("segment_free", 0, 700), entry("alloc", 0, 8)];
    assert_eq!(held(&read(&[], &entries)), [(0, 700), (0, 0)]);
}

#[test]
fn entries_that_change_nothing_need_no_keys() {
    let entries = [json!({ "action": "oom" }), json!({ "action": "annotate" }), entry("alloc", 0, 8)];
    assert_eq!(origins(&read(&[], &entries)), [Entry(2)]);
}

#[test]
fn only_python_frames_are_kept() {
    let (python, native) = ([frame("net.py", "forward"), frame("<stdin>", "main")], frame("Module.cpp", "empty"));
    let frames = json!([frame("??", "unwind"), native, null, python[0], python[1]]);
    assert_eq!(functions(&read(&[], &[with(entry("alloc", 0, 8), "frames", frames)]), 0), ["forward", "main"]);
}

/// Reading what is shared once for each that shares it would take ten billion steps.
#[test]
fn a_stack_or_a_trace_that_is_shared_many_times_is_read_quickly() {
    const MANY: usize = 100_000;
    let allocated = with(entry("alloc", 0, 8), "frames", shared(frame("net.py", "forward"), MANY));
    let pair =
        [allocated, entry("free_completed", 0, 8)].map(|entry| pickled(&entry).strip_suffix(b".").unwrap().to_vec());
    // `{"device_traces": [[alloc, free] * MANY]}`, with the two in the memo.
    let again = b"h\0h\x01".repeat(MANY - 1);
    let trace =
        parse([b"\x80\x02(Vdevice_traces\n((", &pair[0][..], b"q\0", &pair[1], b"q\x01", &again, b"lld."].concat());
    assert_eq!((trace.allocations, trace.frames(MANY as u32 / 2).len()), (MANY, MANY));

    let traces = shared(shared(entry("snapshot", 0, 0), MANY), MANY);
    assert_refused(pickled(&json!({ "device_traces": traces })), "no segments and no trace");
}

#[test]
fn a_pickle_that_is_no_sound_snapshot_is_refused_with_the_cause() {
    let advice = "no trace of allocations; to record one, call `torch.cuda.memory._record";
    let second_entry = |second| snapshot(&[], &[&[entry("alloc", 16, 8), second]]);
    let segments = shared(with(segment(0, 0, &[]), "blocks", shared(block(FREE, 0), 1000)), 1000);
    for (root, expected) in [
        (snapshot(&[], &[&[], &[]]), advice),
        (snapshot(&[], &[&[entry("snapshot", 0, 0)]]), advice),
        (json!({ "segments": [] }), advice),
        (json!([]), advice),
        (json!(7), "holds an integer, not a PyTorch memory snapshot"),
        (json!([7]), "holds a list of something else"),
        (json!({}), "holds a dict of something else"),
        (second_entry(json!(7)), "entry 1: expected a dict for the entry"),
        (second_entry(json!({})), "entry 1: expected a value for `action`"),
        (second_entry(with(entry("alloc", 0, 0), "size", -1)), "entry 1: expected a number of bytes"),
        (second_entry(entry("alloc", 16, 8)), "entry 1: alloc of address 0x10"),
        // These two would multiply the work.
        (json!({ "segments": segments }), "segments share their lists of blocks"),
        (second_entry((0..=limits::KEYS).map(|key| (key.to_string(), 0)).collect()), "the limit of 64 keys"),
    ] {
        assert_refused(pickled(&root), expected);
    }
}

// Which GPU is read.

#[test]
fn the_busiest_device_is_read_unless_another_is_asked_for() {
    let entries = [entry("alloc", 0, 1), entry("alloc", 512, 2)];
    let segments = [0, 2].map(|gpu| with(segment(4096, 512, &[block(LIVE, 100 + gpu)]), "device", gpu));
    let root = snapshot(&segments, &[&entries[..1], &[], &entries]);
    let read = |device| read_device(&root, device).map(|trace| (trace.recording.unwrap().device, trace.peak_live));
    assert_eq!(read(None), Ok((2, Bytes(102 + 3))));
    assert_eq!(read(Some(0)), Ok((0, Bytes(100 + 1))));
    assert!(read(Some(1)).unwrap_err().ends_with("device 1; --trace-device can be 0 or 2"));
}

/// Each GPU is the actions of its trace, and the size of its one segment unless that is zero.
fn chosen(gpus: &[(&[&str], u64)], asked: Option<usize>) -> Result<usize, String> {
    let (mut segments, mut traces) = (Vec::new(), Vec::new());
    for (gpu, &(actions, held)) in (0..).zip(gpus) {
        traces.push(Vec::from_iter((0..).zip(actions).map(|(index, action)| entry(action, index * 512, 8))));
        segments.extend((held > 0).then(|| with(segment(0, held, &[]), "device", gpu)));
    }
    let snapshot = snapshot(&segments, &Vec::from_iter(traces.iter().map(Vec::as_slice)));
    Ok(read_device(&snapshot, asked)?.recording.as_ref().unwrap().device)
}

#[test]
fn among_equally_long_traces_the_first_with_the_most_memory_is_read() {
    for trace in [&[][..], &["snapshot"], &["free_completed"], &["alloc", "alloc"]] {
        assert_eq!(chosen(&[(trace, 0), (trace, 512)], None), Ok(1), "{trace:?}");
        assert_eq!(chosen(&[(trace, 512), (trace, 1024), (trace, 1024), (trace, 0)], None), Ok(1), "{trace:?}");
    }
    assert_eq!(chosen(&[(&["snapshot"], 0), (&["free_completed"], 512)], None), Ok(1));
    assert_eq!(chosen(&[(&["alloc"], 0), (&["snapshot"], 512)], None), Ok(1));
}

#[test]
fn a_history_outranks_memory_but_other_entries_do_not() {
    assert_eq!(chosen(&[(&[], 1024), (&["alloc"], 512)], None), Ok(1));
    assert_eq!(chosen(&[(&["snapshot"; 3], 0), (&["alloc"], 512)], None), Ok(1));
    assert_eq!(chosen(&[(&["snapshot", "oom"], 512), (&[], 1024)], None), Ok(1));
}

#[test]
fn a_gpu_with_only_segments_can_be_asked_for() {
    let gpus = [(&["alloc"][..], 512), (&["snapshot"], 0), (&[], 512)];
    assert_eq!(chosen(&gpus, Some(2)), Ok(2));
    assert!(chosen(&gpus, Some(1)).unwrap_err().ends_with("can be 0 or 2"));
}

// Snapshots that have only their segments.

/// Two live blocks with a hole between them and another after. No block has an address.
fn with_holes() -> Value {
    let first = with(block(LIVE, 512), "requested_size", 300);
    segment(8192, 4096, &[first, block(FREE, 1024), block("active_pending_free", 512), block(FREE, 2048)])
}

/// The offset and the size of each hole.
fn holes(trace: &Trace) -> Vec<(u64, u64)> {
    trace.recording.as_ref().unwrap().end.holes().map(|hole| (hole.offset.0, hole.size.0)).collect()
}

#[test]
fn the_live_blocks_and_the_holes_are_read_from_every_form_of_it() {
    let segments = [with_holes()];
    for form in [
        json!(segments),
        json!({ "segments": segments }),
        snapshot(&segments, &[]),
        snapshot(&segments, &[&[], &[]]),
        snapshot(&segments, &[&[entry("oom", 0, 1 << 30), entry("snapshot", 0, 0)]]),
        snapshot(&segments, &[&[entry("segment_alloc", 8192, 4096)]]),
    ] {
        let trace = parse(pickled(&form));
        assert_eq!(outline(&trace), [(Alloc, 0, 300, 0), (Alloc, 1, 512, 0)]);
        assert_eq!(holes(&trace), [(512, 1024), (2048, 2048)]);
        assert_eq!((trace.allocations, trace.recording.as_ref().unwrap().peak_held), (0, Bytes(4096)));
        assert_eq!(trace.warnings(), []);
    }
}

#[test]
fn a_bare_list_of_segments_has_gpus_to_choose_from() {
    let root = json!([segment(0, 512, &[]), with(with_holes(), "device", 3)]);
    let recordings = [None, Some(0)].map(|asked| read_device(&root, asked).unwrap().recording.unwrap());
    assert_eq!(recordings.map(|it| (it.device, it.peak_held)), [(3, Bytes(4096)), (0, Bytes(512))]);
}

#[test]
fn segments_with_nothing_live_are_all_hole() {
    let trace = read(&[segment(0, 512, &[block(FREE, 512)])], &[]);
    assert_eq!((trace.steps.len(), holes(&trace)), (0, vec![(0, 512)]));
}

#[test]
fn frees_are_passed_over_when_allocs_were_skipped() {
    for addresses in [&[0, 0][..], &[8192]] {
        let frees = Vec::from_iter(addresses.iter().map(|&address| entry("free_completed", address, 8)));
        assert_eq!(outline(&read(&[with_holes()], &frees)), [(Alloc, 0, 300, 0), (Alloc, 1, 512, 0)]);
    }
}

// Snapshots whose figures cannot all be true.

#[test]
fn more_live_than_held_is_reported_once_where_it_first_happens() {
    let entries = [0, 512, 1024].map(|address| entry("alloc", address, 512));
    let trace = read(&[segment(0, 512, &[])], &entries);
    assert_eq!(trace.warnings(), [Warning::MoreLiveThanHeld { at: Entry(1), live: Bytes(1024), held: Bytes(512) }]);

    let trace = read(&[], &[entry("free_completed", 0, 8)]);
    assert_eq!(trace.warnings(), [Warning::MoreLiveThanHeld { at: BeforeTrace, live: Bytes(8), held: Bytes(0) }]);
}

#[test]
fn more_live_than_held_is_noticed_even_below_the_peak_of_what_was_held() {
    let entries = [entry("alloc", 0, 600), entry("segment_free", 0, 4096)];
    let trace = read(&[segment(8192, 512, &[])], &entries);
    assert_eq!(trace.warnings(), [Warning::MoreLiveThanHeld { at: Entry(1), live: Bytes(600), held: Bytes(512) }]);
}

#[test]
fn a_trace_that_takes_more_than_the_segments_hold_is_reported() {
    let trace = read(&[segment(0, 512, &[])], &[entry("segment_alloc", 0, 4096), entry("alloc", 0, 8)]);
    assert_eq!(trace.warnings(), [Warning::SegmentsMissing { traced: Bytes(4096), held: Bytes(512) }]);
}

#[test]
fn a_segment_with_more_in_use_than_its_size_is_reported() {
    let overfull = Warning::Overfull { segment: 0, size: Bytes(512), used: Bytes(1024) };
    let trace = read(&[with(segment(0, 512, &[]), "allocated_size", 1024)], &[]);
    assert_eq!(trace.warnings(), [overfull]);

    let trace = read(&[segment(0, 512, &[block(LIVE, 1024)])], &[]);
    assert!(trace.warnings().contains(&overfull), "{:?}", trace.warnings());
}

#[test]
fn blocks_that_do_not_tile_their_segment_are_reported_and_leave_holes_only_within_it() {
    // Too few, overlapping, beyond the end, and before the start.
    for (addresses, free) in [(&[4096][..], 512), (&[4096, 4352], 256), (&[4096, 9000], 512), (&[0, 4608], 512)] {
        let live = |address: &u64| with(block(LIVE, 512), "address", *address);
        let trace = read(&[segment(4096, 1024, &Vec::from_iter(addresses.iter().map(live)))], &[]);
        assert_eq!(trace.warnings(), [Warning::BlocksDoNotFill { segment: 0 }], "{addresses:?}");
        assert_eq!(trace.recording.as_ref().unwrap().end.segments[0].free(), Bytes(free), "{addresses:?}");
    }
}

#[test]
fn a_block_smaller_than_its_request_is_reported_only_while_it_is_live() {
    let too_small = Warning::BlockTooSmall { segment: 0, size: Bytes(512), requested: Bytes(600) };
    for (state, expected) in [(LIVE, &[too_small][..]), (FREE, &[])] {
        let blocks = [with(block(state, 512), "requested_size", 600), block(FREE, 512)];
        assert_eq!(read(&[segment(0, 1024, &blocks)], &[]).warnings(), expected);
    }
}

#[test]
fn segments_may_touch_but_not_overlap() {
    for (start, expected) in [(511, &[Warning::SegmentsOverlap(1, 0)][..]), (512, &[])] {
        assert_eq!(read(&[segment(start, 512, &[]), segment(0, 512, &[])], &[]).warnings(), expected);
    }
}
