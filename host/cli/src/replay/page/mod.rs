//! The page that `replay --html` writes. Its size is bounded however long the trace is.

mod addresses;
mod blocks;
mod chart;
mod segments;

use maud::{Markup, html};

use super::report::{NO_HISTORY, Report};
use super::search::{GRANULE, SmallestLimit, TIME_LIMIT};
use crate::html::{figure, page};
use crate::units::Bytes;

pub fn render(report: &Report, smallest: SmallestLimit) -> Markup {
    let Report { file, trace, device, outcome, .. } = report;
    let name = file.file_name().unwrap_or(file.as_os_str()).display();
    let limit = report.limit.map_or("no limit".into(), |limit| format!("a limit of {limit}"));
    let subtitle = format!("{}. Replayed on {device} with {limit}.", report.requests());
    let ratio = |held: Bytes| held.over(outcome.peak_live).map_or(String::new(), |r| format!("{r:.3} times peak live"));
    let largest = blocks::largest(&outcome.at_peak);
    let segments = html! {
        @if let Some(recording) = trace.recording.as_ref().filter(|recording| !recording.end.segments.is_empty()) {
            h2 { "PyTorch's segments at the end" }
            (segments::render(&recording.end))
        }
    };

    let body = html! {
        @for warning in trace.warnings() { p.warning { "Warning: " (warning) "." } }
        dl.figures {
            (figure("live", "Peak live", outcome.peak_live, "what the program asked for"))
            (figure("held", "tidegate held", outcome.peak_held, &ratio(outcome.peak_held)))
            @if let Some(recording) = &trace.recording {
                (figure("recorded", "PyTorch held", recording.peak_held, &ratio(recording.peak_held)))
            }
            (smallest_limit(smallest))
        }
        @if trace.has_history() {
            h2 { "Live and held bytes over time" }
            (chart::render(trace, &outcome.history, report.limit))
        } @else {
            p.note { "The snapshot has no history: " (NO_HISTORY) "." }
            (segments)
        }
        @if !largest.is_empty() {
            h2 { "The address space at the peak" }
            (addresses::render(outcome, &largest))
            h2 { "The largest blocks at the peak" }
            (blocks::render(trace, &largest))
        }
        @if trace.has_history() { (segments) }
    };
    page(&format!("tidegate replay: {name}"), &subtitle, body)
}

fn smallest_limit(smallest: SmallestLimit) -> Markup {
    const { assert!(GRANULE.0.is_multiple_of(1 << 20), "the flag must name the limit exactly") };
    let flag = |limit: Bytes| format!("--limit {}MiB", limit.0 >> 20);
    let stopped = format!("the search stopped after {} s", TIME_LIMIT.as_secs());
    let (value, note) = match smallest {
        SmallestLimit::Found(limit) => (limit.to_string(), flag(limit)),
        SmallestLimit::AtMost(limit) => (format!("≤ {limit}"), format!("{}; {stopped}", flag(limit))),
        SmallestLimit::Unknown => ("not found".into(), stopped),
    };
    figure("limit", "Smallest limit that fits", value, &note)
}
