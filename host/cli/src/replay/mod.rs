//! `tidegate replay`: runs a trace through the real allocator, and reports what it needed.

mod history;
mod marks;
mod page;
mod player;
mod report;
mod search;

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use tidegate::{Device, DeviceSpec};

use self::marks::Coverage;
use self::player::{Outcome, Player, simulated_device_for};
use self::report::Report;
use crate::html;
use crate::output::{self, BadUsage};
use crate::trace::{self, Trace};
use crate::units::Bytes;

#[derive(clap::Args)]
pub struct Options {
    /// A CSV trace or a PyTorch memory snapshot, plain or gzipped
    file: PathBuf,

    /// The most memory that the allocator may hold: bytes, or a size such as 12GiB (1024s) or 12GB (1000s)
    #[arg(long, value_name = "SIZE")]
    limit: Option<Bytes>,

    /// Have kernels mark each block, and check the marks at its free
    #[arg(long)]
    verify: bool,

    /// Which GPU of a snapshot to replay [default: the busiest, and among equals the one that holds the most]
    #[arg(long, value_name = "N")]
    trace_device: Option<usize>,

    /// Print the report as JSON
    #[arg(long)]
    json: bool,

    /// Also draw the replay in a self-contained page, with the smallest limit that the trace fits in
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

pub fn run(spec: DeviceSpec, options: &Options) -> Result<()> {
    let Options { file, limit, html, .. } = options;
    if html.as_ref().is_some_and(|page| is_same_file(page, file)) {
        bail!(BadUsage("--html names the trace itself, which the page would overwrite".into()));
    }
    let in_file = || file.display().to_string();

    let trace = read(options).with_context(in_file)?;
    for warning in trace.warnings() {
        output::warn(format_args!("{}: {warning}", file.display()));
    }
    let device = if spec == DeviceSpec::Simulated { simulated_device_for(&trace) } else { Device::open(spec) }?;
    device.set_memory_limit(limit.map(Bytes::get))?;
    let coverage = options.verify.then(|| Coverage::for_device(&device));
    let outcome = play(&device, &trace, coverage).with_context(in_file)?;
    let report = Report { file, trace: &trace, device: &device, limit: *limit, coverage, outcome };

    if let Some(path) = html {
        let _progress = output::spinner("finding the smallest limit");
        let smallest = search::smallest_limit(&trace, *limit, search::TIME_LIMIT).with_context(in_file)?;
        html::write(path, page::render(&report, smallest))?;
    }
    if options.json { output::print_json(&report.json()) } else { output::print(report) }
}

fn read(options: &Options) -> Result<Trace> {
    let file = File::open(&options.file).context("cannot be read")?;
    let length = file.metadata().context("cannot be read")?.len();
    // A pipe has no length.
    let progress = if length > 0 { output::progress_bar("reading", length) } else { output::spinner("reading") };
    trace::read(progress.wrap_read(file), length, options.trace_device)
}

fn is_same_file(a: &Path, b: &Path) -> bool {
    matches!((a.canonicalize(), b.canonicalize()), (Ok(a), Ok(b)) if a == b)
}

fn play(device: &Device, trace: &Trace, coverage: Option<Coverage>) -> Result<Outcome> {
    let progress = output::progress_bar("replaying", trace.steps.len() as u64);
    let mut player = Player::new(device, trace, coverage)?;
    while player.advance()? {
        progress.inc(1);
    }
    player.finish()
}
