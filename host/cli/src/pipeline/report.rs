//! What the pipeline reports, as text with its tracks and as JSON.

use std::fmt;
use std::time::Duration;

use serde_json::{Value, json};
use tidegate::Device;

use super::timing::{Track, Tracks};
use super::workload::Workload;
use crate::output::row;
use crate::units::Millis;

/// With their labels, the tracks fit a terminal of 80 columns.
const TRACK_COLUMNS: usize = 64;
/// From idle to busy.
const SHADES: [char; 5] = ['·', '░', '▒', '▓', '█'];

pub struct Report {
    pub device: Device,
    pub workload: Workload,
    pub overlapped: Tracks,
    pub serial: Tracks,
}

/// The least that overlap could take: all of the slower track, and one layer of the other.
pub struct Ideal {
    pub time: Duration,
    pub formula: &'static str,
}

impl Report {
    /// Scripts rely on these keys, so none may change its name or its meaning.
    pub fn json(&self) -> Value {
        json!({
            "device": self.device.id().to_string(),
            "simulated": self.device.id().is_simulated(),
            "layers_verified": self.workload.layers,
            "overlapped_ms": Millis::from(self.overlapped.total()),
            "serial_ms": Millis::from(self.serial.total()),
            "ideal_ms": Millis::from(self.ideal().time),
        })
    }

    /// It is measured in the serial run, so that whatever overlap slows down counts against overlap.
    pub fn ideal(&self) -> Ideal {
        let Tracks { compute, copy } = &self.serial;
        if compute.busy() >= copy.busy() {
            Ideal { time: compute.busy() + copy.mean(), formula: "all the compute and one layer's copy" }
        } else {
            Ideal { time: compute.mean() + copy.busy(), formula: "one layer's compute and all the copies" }
        }
    }

    /// The time that both runs are drawn against.
    pub fn longest(&self) -> Duration {
        self.overlapped.total().max(self.serial.total())
    }

    pub fn over_ideal(&self) -> f64 {
        self.overlapped.total().div_duration_f64(self.ideal().time)
    }

    pub fn serial_over_overlapped(&self) -> f64 {
        self.serial.total().div_duration_f64(self.overlapped.total())
    }

    /// The device, and whose times these are.
    pub fn setting(&self) -> String {
        let note = if self.device.id().is_simulated() { "; times are simulated" } else { "" };
        format!("{}{note}", self.device)
    }

    /// Prints as `1.010 ms of compute and 0.610 ms of copy`.
    pub fn each_layer(&self) -> String {
        let [compute, copy] = self.serial.named().map(|(_, track)| Millis::from(track.mean()));
        format!("{compute} of compute and {copy} of copy")
    }

    fn draw(&self, track: &Track) -> String {
        let shade = |load: f64| SHADES[(load.clamp(0.0, 1.0) * (SHADES.len() - 1) as f64).round() as usize];
        track.load(self.longest(), TRACK_COLUMNS).into_iter().map(shade).collect()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ideal = self.ideal();
        row(f, "device", self.setting())?;
        row(f, "cache", format_args!("{}; every byte of both runs verified", self.workload))?;
        row(f, "each layer", format_args!("{}, as measured", self.each_layer()))?;
        row(f, "ideal", format_args!("{}: {}", Millis::from(ideal.time), ideal.formula))?;
        for (run, tracks, ratio, baseline) in [
            ("overlapped", &self.overlapped, self.over_ideal(), "the ideal"),
            ("serial", &self.serial, self.serial_over_overlapped(), "overlapped"),
        ] {
            writeln!(f)?;
            row(f, run, format_args!("{}, {ratio:.3} times {baseline}", Millis::from(tracks.total())))?;
            for (name, track) in tracks.named() {
                row(f, &format!("  {name}"), self.draw(track))?;
            }
        }
        Ok(())
    }
}
