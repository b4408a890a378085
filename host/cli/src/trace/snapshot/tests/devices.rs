//! Which GPU is read.

use super::Python;
use crate::trace::{Bytes, TraceDevice};

#[test]
fn the_busiest_device_is_read_unless_another_is_asked_for() {
    let read = |device| {
        let py = Python::default();
        let entries = [py.entry("alloc", 0, 1), py.entry("alloc", 512, 2)];
        let segments = [0, 2].map(|gpu| {
            let segment = py.segment(4096, 512, &[py.block("active_allocated", 100 + gpu)]);
            py.with(segment, "device", py.int(gpu))
        });
        let snapshot = py.snapshot(&segments, &[&entries[..1], &[], &entries]);
        let trace = py.try_read(snapshot, device)?;
        Ok::<_, String>((trace.recording().unwrap().device, trace.peak_live().bytes))
    };
    assert_eq!(read(None), Ok((TraceDevice(2), Bytes(102 + 3))));
    assert_eq!(read(Some(0)), Ok((TraceDevice(0), Bytes(100 + 1))));
    let refusal = read(Some(1)).unwrap_err();
    assert!(refusal.ends_with("device 1; --trace-device can be 0 or 2"));
}

/// Each GPU is the actions of its trace, and the size of its one segment unless that is zero.
fn chosen(gpus: &[(&[&str], i128)], asked: Option<usize>) -> Result<usize, String> {
    let py = Python::default();
    let (mut segments, mut traces) = (Vec::new(), Vec::new());
    for (gpu, &(actions, held)) in (0..).zip(gpus) {
        traces.push(Vec::from_iter((0..).zip(actions).map(|(index, action)| py.entry(action, index * 512, 8))));
        segments.extend((held > 0).then(|| py.with(py.segment(0, held, &[]), "device", py.int(gpu))));
    }
    let snapshot = py.snapshot(&segments, &Vec::from_iter(traces.iter().map(Vec::as_slice)));
    Ok(py.try_read(snapshot, asked)?.recording().unwrap().device.0)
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

#[test]
fn a_trace_that_many_gpus_share_is_searched_once() {
    // Searching it for each would take ten billion steps.
    const MANY: usize = 100_000;
    let py = Python::default();
    let trace = py.list(&vec![py.entry("snapshot", 0, 0); MANY]);
    py.assert_refused(py.dict(&[("device_traces", py.list(&vec![trace; MANY]))]), "no segments and no trace");
}
