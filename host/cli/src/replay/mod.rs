//! `tidegate replay`: runs a trace through the real allocator, and reports what it needed.

mod error;
mod history;
mod marks;
mod page;
mod player;
mod report;
mod search;
mod segments;
mod simulated;

use std::path::{Path, PathBuf};

use tidegate::{Device, DeviceSpec};

use self::error::Error;
use self::marks::Coverage;
use self::player::{Outcome, Player};
use self::report::Report;
use crate::failure::{Failure, Result};
use crate::trace::{self, Trace, TraceDevice};
use crate::units::Bytes;
use crate::{html, output};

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
        return Err(Failure::Usage("--html names the trace itself, which the page would overwrite".into()));
    }
    let in_file = |error: Error| Failure::run(format_args!("{}: {error}", file.display()));

    let trace = read(options)?;
    for warning in trace.warnings() {
        output::warn(format_args!("{}: {warning}", file.display()));
    }
    let device = if spec == DeviceSpec::Simulated { simulated::device_for(&trace) } else { Device::open(spec) }?;
    device.set_memory_limit(limit.map(Bytes::get))?;
    let coverage = options.verify.then(|| Coverage::for_device(&device));
    let outcome = play(&device, &trace, coverage).map_err(in_file)?;
    let report = Report { file, trace: &trace, device: &device, limit: *limit, coverage, outcome };

    if let Some(path) = html {
        let _progress = output::spinner("finding the smallest limit");
        let smallest = search::smallest_limit(&trace, *limit, search::TIME_LIMIT).map_err(in_file)?;
        html::write(path, page::render(&report, smallest))?;
    }
    if options.json { output::print_json(&report.json()) } else { output::print(report) }
}

fn read(options: &Options) -> Result<Trace> {
    let progress = match options.file.metadata() {
        Ok(file) if file.is_file() => output::progress_bar("reading", file.len()),
        _ => output::spinner("reading"),
    };
    trace::read(&options.file, options.trace_device.map(TraceDevice), |read| progress.set_position(read.0))
        .map_err(Failure::run)
}

fn is_same_file(a: &Path, b: &Path) -> bool {
    matches!((a.canonicalize(), b.canonicalize()), (Ok(a), Ok(b)) if a == b)
}

fn play(device: &Device, trace: &Trace, coverage: Option<Coverage>) -> Result<Outcome, Error> {
    let progress = output::progress_bar("replaying", trace.steps().len() as u64);
    let mut player = Player::new(device, trace, coverage)?;
    while player.advance()? {
        progress.inc(1);
    }
    player.finish()
}
