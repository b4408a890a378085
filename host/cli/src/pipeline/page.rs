//! The page that `pipeline --html` writes: the tracks of both runs, against one clock.

use std::time::Duration;

use maud::{Markup, html};

use super::report::Report;
use super::timing::{Track, Tracks};
use crate::html::{Axis, Pixels, WIDTH, drawing, figure, page};
use crate::units::Millis;

const LEFT: Pixels = Pixels(72.0);
const RIGHT: Pixels = Pixels(WIDTH.0 - 32.0);
const TOP: Pixels = Pixels(18.0);
const TRACK_HEIGHT: Pixels = Pixels(32.0);
const TRACK_PITCH: Pixels = Pixels(38.0);
const BOTTOM: Pixels = Pixels(TOP.0 + 2.0 * TRACK_PITCH.0);
const HEIGHT: Pixels = Pixels(BOTTOM.0 + 20.0);
/// What is left blank at a layer's end, to part it from the next.
const GAP: Pixels = Pixels(1.0);
const LABEL_WIDTH: Pixels = Pixels(16.0);
/// A track with more layers than this is drawn as so many columns, shaded by how busy it was.
const MOST_SHAPES: usize = 214;

pub fn render(report: &Report) -> Markup {
    let (ideal, Report { workload, overlapped, serial, .. }) = (report.ideal(), report);
    let subtitle = format!("{workload} on {}. Every byte of both runs was verified.", report.setting());
    let longest = report.longest();
    let chart = Chart { longest, ideal: ideal.time, nanos: Axis::new(longest.as_nanos() as u64, LEFT..RIGHT) };
    let body = html! {
        dl.figures {
            (figure("overlapped", "Overlapped", Millis::from(overlapped.total()),
                &format!("{:.3} times the ideal", report.over_ideal())))
            (figure("ideal", "Ideal", Millis::from(ideal.time), ideal.formula))
            (figure("serial", "Serial", Millis::from(serial.total()),
                &format!("{:.3} times overlapped", report.serial_over_overlapped())))
        }
        h2 { "Overlapped" }
        p.note { "One thread launches the layers. Another copies each to pinned memory while later ones compute." }
        (chart.run(overlapped))
        h2 { "Serial" }
        p.note { "One stream does both in turn. As measured here, a layer is " (report.each_layer()) "." }
        (chart.run(serial))
    };
    page("tidegate pipeline", &subtitle, body)
}

struct Chart {
    longest: Duration,
    ideal: Duration,
    nanos: Axis,
}

impl Chart {
    fn place(&self, time: Duration) -> Pixels {
        self.nanos.place(time.as_nanos() as u64)
    }

    fn run(&self, tracks: &Tracks) -> Markup {
        let ideal = self.place(self.ideal);
        let shapes = html! {
            @for nanos in self.nanos.decimal_ticks() {
                @let x = self.nanos.place(nanos);
                line.grid x1=(x) x2=(x) y1=(TOP) y2=(BOTTOM) {}
                text x=(x) y=(HEIGHT - Pixels(4.0)) text-anchor="middle" { (nanos as f64 / 1e6) " ms" }
            }
            @for (row, (name, track)) in tracks.named().into_iter().enumerate() {
                g class=(name) transform={ "translate(0 " (TOP + TRACK_PITCH * row) ")" } {
                    text.name y="20" { (name) }
                    @if track.0.len() <= MOST_SHAPES { (self.layers(track)) } @else { (self.columns(track)) }
                }
            }
            line.dashed.ideal x1=(ideal) x2=(ideal) y1=(TOP - Pixels(4.0)) y2=(BOTTOM) {}
            text x=(ideal) y=(TOP - Pixels(7.0)) text-anchor="middle" { "ideal" }
        };
        drawing(HEIGHT, "When each layer was computed, and when it was copied", shapes)
    }

    fn layers(&self, track: &Track) -> Markup {
        html! {
            @for (layer, span) in track.0.iter().enumerate() {
                @let x = self.place(span.start);
                @let width = Pixels((self.place(span.end) - x - GAP).0.max(GAP.0));
                rect.solid x=(x) width=(width) height=(TRACK_HEIGHT) rx="2" {
                    title { "Layer " (layer) ": " (Millis::from(span.start)) " to " (Millis::from(span.end)) }
                }
                @if width > LABEL_WIDTH {
                    text.inside x=(x + Pixels(width.0 / 2.0)) y="20" { (layer) }
                }
            }
        }
    }

    fn columns(&self, track: &Track) -> Markup {
        let width = Pixels((RIGHT - LEFT).0 / MOST_SHAPES as f64);
        html! {
            @for (column, load) in track.load(self.longest, MOST_SHAPES).into_iter().enumerate() {
                rect.solid x=(LEFT + width * column) width=(width) height=(TRACK_HEIGHT)
                    fill-opacity=(format!("{load:.2}")) shape-rendering="crispEdges" {}
            }
        }
    }
}
