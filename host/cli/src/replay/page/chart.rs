//! The chart of live and held bytes against the trace's steps.

use indicatif::HumanCount;
use maud::{Markup, html};

use crate::html::{Axis, Pixels, WIDTH, drawing};
use crate::replay::history::{History, peak};
use crate::trace::Trace;
use crate::units::Bytes;

const LEFT: Pixels = Pixels(72.0);
const RIGHT: Pixels = Pixels(WIDTH.0 - 8.0);
const TOP: Pixels = Pixels(20.0);
const BOTTOM: Pixels = Pixels(240.0);
const HEIGHT: Pixels = Pixels(262.0);
/// The room that a label needs on each side of its middle.
const LABEL: Pixels = Pixels(32.0);

struct Chart<'a> {
    history: &'a History,
    steps: Axis,
    bytes: Axis,
}

pub fn render(trace: &Trace, history: &History, limit: Option<Bytes>) -> Markup {
    let recorded = trace.recording.as_ref().map(|recording| history.recorded(recording));
    let highest = peak(&history.held).max(recorded.as_deref().map_or(Bytes(0), peak));
    // A limit far above everything else would flatten the chart.
    let limit = limit.filter(|limit| limit.0 / 2 <= highest.0);
    let chart = Chart {
        history,
        steps: Axis::new(trace.steps.len() as u64, LEFT..RIGHT),
        bytes: Axis::new(highest.max(limit.unwrap_or_default()).0, BOTTOM..TOP),
    };
    let at_peak = chart.steps.place(trace.peak_step as u64 + 1);

    let shapes = html! {
        (chart.grid())
        path.solid.live d={ (chart.outline(&history.live)) "V" (BOTTOM) "H" (LEFT) "Z" } { title { "Live" } }
        @if let Some(recorded) = &recorded {
            path.line.recorded d=(chart.outline(recorded)) { title { "Held by PyTorch" } }
        }
        path.line.held d=(chart.outline(&history.held)) { title { "Held by tidegate" } }
        @if let Some(limit) = limit {
            @let y = chart.bytes.place(limit.0);
            line.dashed.limit x1=(LEFT) x2=(RIGHT) y1=(y) y2=(y) {}
            text x=(LEFT + Pixels(4.0)) y=(y + Pixels(14.0)) { "limit" }
        }
        line.dashed x1=(at_peak) x2=(at_peak) y1=(TOP - Pixels(4.0)) y2=(chart.bytes.place(peak(&history.live).0)) {}
        text x=(at_peak) y=(TOP - Pixels(8.0)) text-anchor=(anchor(at_peak)) { "peak live" }
    };
    html! {
        p.note { "Against the number of allocs and frees so far. Where several share a point, it shows their peak." }
        (drawing(HEIGHT, "Live and held bytes over time", shapes))
    }
}

impl Chart<'_> {
    fn grid(&self) -> Markup {
        html! {
            @for bytes in self.bytes.binary_ticks() {
                @let y = self.bytes.place(bytes);
                line.grid x1=(LEFT) x2=(RIGHT) y1=(y) y2=(y) {}
                text x=(LEFT - Pixels(8.0)) y=(y + Pixels(4.0)) text-anchor="end" {
                    (Bytes(bytes).to_string().replace(".00", ""))
                }
            }
            @for step in self.steps.decimal_ticks() {
                @let x = self.steps.place(step);
                text x=(x) y=(HEIGHT - Pixels(4.0)) text-anchor=(anchor(x)) { (HumanCount(step)) }
            }
        }
    }

    /// An SVG path that is level across each slice.
    fn outline(&self, slices: &[Bytes]) -> String {
        let (mut path, mut drawn) = (format!("M{LEFT} {}", self.bytes.place(slices[0].0)), 0);
        for level in slices.chunk_by(PartialEq::eq) {
            drawn += level.len();
            let end = self.steps.place(self.history.end_of(drawn - 1) as u64);
            path += &format!("V{}H{end}", self.bytes.place(level[0].0));
        }
        path
    }
}

/// Centres a label, unless it would then stick out of the chart.
fn anchor(x: Pixels) -> &'static str {
    match x {
        _ if x - LABEL < LEFT => "start",
        _ if x + LABEL > WIDTH => "end",
        _ => "middle",
    }
}
