//! What reaches the terminal: reports on standard output, and warnings and progress on standard error.

use std::fmt::{self, Display};
use std::io::{self, Write};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

use crate::failure::{Failure, Result};

/// Prints a report. A reader that leaves early, as `head` does, has had all that it wanted.
pub fn print(report: impl Display) -> Result<()> {
    match io::stdout().write_all(report.to_string().as_bytes()) {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
            Err(Failure::Write { target: "the report".into(), cause })
        }
        _ => Ok(()),
    }
}

pub fn print_json(report: &impl Serialize) -> Result<()> {
    print(serde_json::to_string_pretty(report).expect("a report is plain data") + "\n")
}

/// Unlike `eprintln!`, this does not panic when nobody is reading.
pub fn warn(warning: impl Display) {
    _ = writeln!(io::stderr(), "warning: {warning}");
}

/// One line of a report, with its value in the same column as every other's.
pub fn row(f: &mut fmt::Formatter<'_>, label: &str, value: impl Display) -> fmt::Result {
    writeln!(f, "{label:<14}{value}")
}

/// A bar that fills at `length`. It shows only on a terminal, and goes when it is dropped.
pub fn progress_bar(activity: &'static str, length: u64) -> ProgressBar {
    styled(ProgressBar::new(length), activity, "{msg} {wide_bar} {percent:>3}%")
}

/// As [`progress_bar`], for work whose length is not known.
pub fn spinner(activity: &'static str) -> ProgressBar {
    let spinner = styled(ProgressBar::new_spinner(), activity, "{spinner} {msg} ({elapsed})");
    if !spinner.is_hidden() {
        spinner.enable_steady_tick(Duration::from_millis(100));
    }
    spinner
}

fn styled(bar: ProgressBar, activity: &'static str, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the template is well formed");
    bar.with_style(style).with_message(activity).with_finish(ProgressFinish::AndClear)
}
