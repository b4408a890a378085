//! What `compute-sanitizer` makes of kernels with planted bugs, for the tables in `docs/testing.md`.

use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use tidegate::{Device, Result};

use crate::support::{extend_deadline, on_gpu};

const TWIN: &str = "TIDEGATE_TWIN";
const TOOLS: [&str; 4] = ["memcheck", "racecheck", "initcheck", "synccheck"];
const SECONDS: &str = "60";
const FOUND: i32 = 9;

/// Runs the calling test again for each of the `twins` under each tool. `caught` has those that some tool catches, each with those that do.
pub fn assert_catches(twins: Vec<&'static str>, run: fn(&str, &Device) -> Result<()>, caught: &'static [(&str, &str)]) {
    if let Ok(name) = env::var(TWIN) {
        assert!(twins.contains(&&*name));
        return println!("{:?}", run(&name, &Device::from_env().unwrap()));
    }
    let test = thread::current().name().unwrap().to_owned();
    // Each twin starts four processes, which have a time limit of their own.
    extend_deadline(Duration::from_secs(10) * twins.len() as u32);
    on_gpu(move |_| {
        let catches = |twin: &str, tool: &str| {
            let mut child = Command::new("timeout");
            child.args(["--kill-after=5", SECONDS, "compute-sanitizer", "--tool", tool, "--report-api-errors", "no"]);
            child.args(["--num-cuda-barriers", "128"]);
            child.args(["--error-exitcode", &FOUND.to_string()]).arg(env::current_exe().unwrap());
            let output = child.args([&test, "--exact", "--ignored"]).env(TWIN, twin).output().unwrap();
            assert!(matches!(output.status.code(), Some(0 | FOUND)), "{twin} under {tool}: {output:?}");
            !output.status.success()
        };
        let twins = twins.into_iter().map(|twin| {
            let found = thread::scope(|scope| {
                TOOLS.map(|tool| scope.spawn(|| catches(twin, tool))).map(|it| it.join().unwrap())
            });
            (twin, Vec::from_iter(TOOLS.into_iter().zip(found).filter_map(|(tool, found)| found.then_some(tool))))
        });
        let found = Vec::from_iter(twins.filter(|(_, tools)| !tools.is_empty()));
        assert_eq!(found, Vec::from_iter(caught.iter().map(|&(name, tools)| (name, tools.split(' ').collect()))));
        Ok(())
    });
}
