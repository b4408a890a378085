//! Running the command, and judging how it ended.

use std::ffi::OsString;
use std::time::Duration;
use std::{env, fs};

use assert_cmd::Command;
use serde_json::Value;

/// Long enough for the slowest machine, so that only a hang meets it.
const DEADLINE: Duration = Duration::from_secs(300);

const LARGEST_PAGE: usize = 300 << 10;

pub fn binary() -> OsString {
    env::var_os("TIDEGATE_BIN").unwrap_or_else(|| env!("CARGO_BIN_EXE_tidegate").into())
}

/// The command, on the device that `TIDEGATE_DEVICE` names. On CUDA it takes a second to start.
pub fn on_device(arguments: &[&str]) -> Command {
    let mut command = Command::new(binary());
    command.args(arguments).timeout(DEADLINE);
    command
}

pub fn on_sim(arguments: &[&str]) -> Command {
    on_device(&[&["--device", "sim"], arguments].concat())
}

/// Replays `trace` from a pipe, on the simulated device.
pub fn replay(trace: impl Into<Vec<u8>>, flags: &[&str]) -> Command {
    let mut command = on_sim(&["replay", "/dev/stdin"]);
    command.args(flags).write_stdin(trace);
    command
}

/// A CSV trace whose first row is on line 2.
pub fn csv(rows: &str) -> String {
    format!("op,id,size,stream\n{rows}\n")
}

pub fn recorded(name: &str) -> String {
    format!("../../benches/traces/{name}")
}

pub trait Run {
    /// The standard output of a run that must succeed, and say nothing on standard error.
    fn text(&mut self) -> String;
    fn json(&mut self) -> Value;
    /// The page that `--html` writes, which must be whole, small and self-contained.
    fn page(&mut self) -> String;
    /// Asserts that the run exits with `code`, prints no report, and says all of `phrases`.
    fn fails(&mut self, code: i32, phrases: &[&str]);
}

impl Run for Command {
    #[track_caller]
    fn text(&mut self) -> String {
        String::from_utf8(self.assert().success().stderr("").get_output().stdout.clone()).unwrap()
    }

    #[track_caller]
    fn json(&mut self) -> Value {
        serde_json::from_str(&self.arg("--json").text()).unwrap()
    }

    #[track_caller]
    fn page(&mut self) -> String {
        let file = tempfile::NamedTempFile::new().unwrap();
        self.arg("--html").arg(file.path()).text();
        let page = fs::read_to_string(file.path()).unwrap();
        assert!(page.starts_with("<!DOCTYPE html>") && page.ends_with("</html>"));
        assert!(page.len() < LARGEST_PAGE, "{} bytes", page.len());
        for unwanted in ["<script", "<img", "<link", "href=", "url(", "NaN", "\"inf"] {
            assert!(!page.contains(unwanted), "the page has {unwanted}");
        }
        page
    }

    #[track_caller]
    fn fails(&mut self, code: i32, phrases: &[&str]) {
        let ended = self.assert().code(code).stdout("");
        assert_says(&String::from_utf8_lossy(&ended.get_output().stderr), phrases);
    }
}

#[track_caller]
pub fn assert_says(text: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(text.contains(phrase), "{phrase:?} is missing from:\n{text}");
    }
}

/// An object's keys, in alphabetical order.
pub fn keys(object: &Value) -> Vec<&str> {
    let mut keys: Vec<_> = object.as_object().unwrap().keys().map(String::as_str).collect();
    keys.sort_unstable();
    keys
}

#[track_caller]
pub fn number(report: &Value, key: &str) -> f64 {
    report[key].as_f64().unwrap_or_else(|| panic!("no number {key} in {report}"))
}

pub fn between<'a>(text: &'a str, before: &str, after: &str) -> &'a str {
    text.split_once(before).and_then(|(_, rest)| rest.split_once(after)).expect(before).0
}
