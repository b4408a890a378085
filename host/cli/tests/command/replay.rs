//! `tidegate replay`, on small CSV traces.

use std::fs;
use std::process::{Command, Stdio};

use serde_json::json;

use crate::support::{Run, assert_says, binary, csv, on_device, on_sim, replay};

#[test]
fn the_json_report_has_exactly_its_documented_keys() {
    let report = replay(csv("alloc,0,100,0\nalloc,1,50,1\nfree,0,100,0\nalloc,0,70,0"), &[]).json();
    let expected = json!({
        "device": "sim", "simulated": true, "allocations": 3, "peak_live_bytes": 150, "peak_held_bytes": 2 << 20
    });
    assert_eq!(report, expected);
}

#[test]
fn the_text_report_names_the_device_and_says_how_much_was_verified() {
    let text = replay(csv("alloc,0,1048576,0"), &["--verify", "--limit", "1GB"]).text();
    let limit = "953.67 MiB (1,000,000,000 bytes)";
    assert_says(&text, &["sim (simulated device)", limit, "2.000 times peak live", "256 bytes at each end of 1 block"]);
}

#[test]
fn blocks_of_awkward_sizes_verify_when_freed_on_another_stream_or_never() {
    let sizes = [0, 1, 7, 8, 9, 511, 512, 513, 520, 4099, (1 << 20) + 1, (5 << 20) + 3];
    let rows = sizes.iter().enumerate().map(|(id, size)| {
        format!("alloc,99,{size},0\nfree,99,{size},1\nalloc,99,{size},2\nfree,99,,\nalloc,{id},{size},1\n")
    });
    let mut command = on_device(&["replay", "/dev/stdin", "--verify"]);
    let report = command.write_stdin(csv(&rows.collect::<String>())).json();
    assert_eq!(report["allocations"], 3 * sizes.len());
    assert_eq!(report["peak_live_bytes"], sizes.iter().sum::<u64>());
}

#[test]
fn a_trace_of_empty_blocks_needs_nothing_and_has_no_ratio() {
    let text = replay(csv("alloc,0,0,0"), &["--verify", "--limit", "0"]).text();
    assert_says(&text, &["peak held     0 B\n"]);
}

#[test]
fn a_trace_saved_by_a_spreadsheet_gives_the_same_report() {
    let plain = replay(csv("alloc,0,100,0\nfree,0,100,0"), &[]).json();
    let saved = "\u{feff}Run 7\r\n\r\nSize;OP;Stream;Id\r\n100;Alloc;0;0\r\n;;;\r\n100;FREE;0;0\r\n";
    assert_eq!(replay(saved, &[]).json(), plain);
}

#[test]
fn a_bad_row_or_a_double_free_exits_1_with_its_line_and_cause() {
    replay(csv("alloc,0,8,0\nalloc,1,lots,0"), &["--json"]).fails(1, &["line 3", "`lots` is not a whole number"]);
    replay(csv("alloc,0,8,0\nfree,0,8,0\nfree,0,8,0"), &[])
        .fails(1, &["line 4", "double free of id 0, which was already freed at line 3"]);
}

#[test]
fn a_missing_file_exits_1_with_its_name() {
    on_sim(&["replay", "absent.csv"]).fails(1, &["absent.csv: cannot be read"]);
}

#[test]
fn a_trace_fits_its_limit_to_the_byte_or_exits_1_with_the_line_that_does_not() {
    let trace = csv("alloc,0,2097152,0\nalloc,1,2097152,0");
    assert_eq!(replay(&*trace, &["--limit", "4194304"]).json()["peak_held_bytes"], 4_194_304);
    replay(trace, &["--limit", "4194303"]).fails(1, &["line 3: the trace does not fit", "out of memory on sim"]);
}

#[test]
fn a_block_larger_than_any_device_does_not_fit() {
    for size in [1 << 60, u64::MAX] {
        replay(csv(&format!("alloc,0,{size},0")), &["--verify"]).fails(1, &["line 2: the trace does not fit"]);
    }
}

#[test]
fn a_trace_larger_than_the_usual_simulated_device_verifies_in_megabytes_of_host_memory() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let rows: String = (0..300).map(|id| format!("alloc,{id},{},0\n", 1 << 30)).collect();
    fs::write(&file, csv(&rows)).unwrap();

    let mut command = Command::new(binary());
    command.args(["--device", "sim", "replay", "--verify"]).arg(file.path()).stdout(Stdio::null());
    let kib = peak_resident_kib(&mut command);
    assert!(kib < 100 << 10, "{kib} KiB");
}

/// Runs a command that must succeed.
fn peak_resident_kib(command: &mut Command) -> libc::c_long {
    #[expect(clippy::zombie_processes, reason = "`wait4` reaps it")]
    let child = command.spawn().unwrap();
    // SAFETY: `rusage` is all integers, so zeros are valid.
    let (mut status, mut usage) = (0, unsafe { std::mem::zeroed::<libc::rusage>() });
    // SAFETY: both pointers are to live values of the types that it writes.
    let reaped = unsafe { libc::wait4(child.id() as libc::pid_t, &mut status, 0, &mut usage) };
    assert_eq!((reaped as u32, status), (child.id(), 0));
    usage.ru_maxrss
}
