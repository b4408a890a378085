//! What `compute-sanitizer` makes of the twins, for the table in `docs/testing.md`.

use std::process::Command;
use std::{env, thread};

use tidegate::Device;

use super::cases::{Bench, CASES};
use crate::support::on_gpu;

const TWIN: &str = "TIDEGATE_TWIN";
const TOOLS: [&str; 4] = ["memcheck", "racecheck", "initcheck", "synccheck"];
const SECONDS: &str = "60";
const FOUND: i32 = 9;

/// The twins that some tool catches, each with those that do.
const CAUGHT: &[(&str, &str)] = &[
    ("tree_sum", "racecheck"),
    ("lockstep_sum", "racecheck"),
    ("recursive_sum", "memcheck racecheck"),
    ("doubling_scan", "racecheck"),
    ("bitonic_sort", "racecheck"),
    ("transpose", "memcheck"),
    ("tiled_transpose", "racecheck"),
    ("tiled_product", "racecheck"),
    ("softmax", "racecheck"),
    ("reverse", "memcheck"),
    ("sum_pages", "memcheck"),
    ("row_sums", "initcheck"),
    ("padded_sums", "initcheck"),
    ("raw_double", "memcheck"),
];

#[test]
#[ignore = "needs a GPU"]
fn compute_sanitizer_catches_these_deliberate_twins_and_no_others() {
    if let Ok(name) = env::var(TWIN) {
        let case = CASES.iter().find(|case| case.name == name && case.twin_is_sure_to_end()).unwrap();
        return println!("{:?}", (case.twin)(&Bench::on(&Device::from_env().unwrap()).unwrap()).map(drop));
    }
    let test = thread::current().name().unwrap().to_owned();
    on_gpu(move |_| {
        let catches = |twin: &str, tool: &str| {
            let mut child = Command::new("timeout");
            child.args(["--kill-after=5", SECONDS, "compute-sanitizer", "--tool", tool, "--report-api-errors", "no"]);
            child.args(["--error-exitcode", &FOUND.to_string()]).arg(env::current_exe().unwrap());
            let output = child.args([&test, "--exact", "--ignored"]).env(TWIN, twin).output().unwrap();
            assert!(matches!(output.status.code(), Some(0 | FOUND)), "{twin} under {tool}: {output:?}");
            !output.status.success()
        };
        let twins = CASES.iter().filter(|case| case.twin_is_sure_to_end()).map(|case| {
            let found = thread::scope(|scope| {
                TOOLS.map(|tool| scope.spawn(|| catches(case.name, tool))).map(|it| it.join().unwrap())
            });
            (
                case.name,
                TOOLS.into_iter().zip(found).filter_map(|(tool, found)| found.then_some(tool)).collect::<Vec<_>>(),
            )
        });
        let caught: Vec<_> = twins.filter(|(_, tools)| !tools.is_empty()).collect();
        assert_eq!(caught, Vec::from_iter(CAUGHT.iter().map(|&(name, tools)| (name, tools.split(' ').collect()))));
        Ok(())
    });
}
