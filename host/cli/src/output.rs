//! What reaches the terminal: reports on standard output, and errors, warnings and progress on standard error.

use std::fmt::{self, Display};
use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

/// The arguments are wrong in a way that their parser cannot see. The command exits as it does on the parser's own errors.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadUsage(pub String);

/// Prints a report. A reader that leaves early, as `head` does, has had all that it wanted.
pub fn print(report: impl Display) -> Result<()> {
    match io::stdout().write_all(report.to_string().as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("cannot write the report"),
    }
}

pub fn print_json(report: &impl Serialize) -> Result<()> {
    print(serde_json::to_string_pretty(report)? + "\n")
}

/// Unlike `eprintln!`, this does not panic when nobody is reading.
pub fn warn(warning: impl Display) {
    _ = writeln!(io::stderr(), "warning: {warning}");
}

/// Text from a file in backticks, cut short and with its control characters escaped, so fit for a terminal.
pub fn excerpt(text: &str) -> String {
    const MOST_CHARS: usize = 48;
    let shown: String = text.chars().take(MOST_CHARS).flat_map(char::escape_debug).collect();
    format!("`{shown}{}`", if text.chars().nth(MOST_CHARS).is_some() { "..." } else { "" })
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
