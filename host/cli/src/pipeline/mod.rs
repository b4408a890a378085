//! `tidegate pipeline`: layer-wise export of a KV cache, overlapped with compute and then serial.

mod cache;
#[cfg(target_os = "linux")]
pub mod consumer;
mod error;
mod export;
mod page;
#[cfg(target_os = "linux")]
mod producer;
mod report;
mod timing;
mod workload;

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::RangedU64ValueParser;
use sysinfo::System;
use tidegate::{Device, DeviceSpec};

use self::error::Error;
use self::export::Pipeline;
use self::report::Report;
use self::workload::{Launching, Schedule, Workload};
use crate::failure::{Failure, Result};
use crate::units::Bytes;
use crate::{html, output};

const MOST_LAYERS: u64 = 65_536;
/// More compute than this in one run is taken for a slip in the unit.
const MOST_COMPUTE: Duration = Duration::from_secs(600);

#[derive(clap::Args)]
pub struct Options {
    /// How many layers the model has
    #[arg(long, value_name = "N", default_value_t = 8)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=MOST_LAYERS))]
    layers: usize,

    /// Each layer's part of the cache: bytes, or a size such as 32MiB (1024s) or 32MB (1000s)
    #[arg(long, value_name = "SIZE", default_value = "32MiB")]
    layer_size: Bytes,

    /// How long each layer computes, such as 1ms or 250us
    #[arg(long, value_name = "TIME", default_value = "1ms", value_parser = humantime::parse_duration)]
    compute: Duration,

    /// Capture the layers once as a CUDA graph, and replay that in the overlapped run
    #[arg(long)]
    graph: bool,

    /// With 2, a second process copies the layers in the overlapped run
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=if cfg!(target_os = "linux") { 2 } else { 1 }))]
    processes: usize,

    /// Print the report as JSON
    #[arg(long)]
    json: bool,

    /// Also draw the tracks in a self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

pub fn run(spec: DeviceSpec, options: &Options) -> Result<()> {
    let workload = options.workload()?;
    let device = Device::open(spec)?;
    check_host_memory(&device, workload).map_err(Failure::run)?;
    let report = measure(device, workload).map_err(Failure::run)?;
    if let Some(path) = &options.html {
        html::write(path, page::render(&report))?;
    }
    if options.json { output::print_json(&report.json()) } else { output::print(report) }
}

impl Options {
    fn workload(&self) -> Result<Workload> {
        let Self { layers, layer_size, compute, graph, processes, .. } = *self;
        let fault = if layer_size == Bytes(0) {
            "--layer-size must be at least 1 byte".into()
        } else if layer_size.0.checked_mul(layers as u64).is_none() {
            "--layers times --layer-size is more bytes than 64 bits can count".into()
        } else if compute > MOST_COMPUTE / layers as u32 {
            format!("--layers times --compute must be at most {} seconds", MOST_COMPUTE.as_secs())
        } else {
            return Ok(Workload {
                layers,
                layer_size,
                compute,
                launching: if graph { Launching::Graph } else { Launching::Eager },
                processes,
            });
        };
        Err(Failure::Usage(fault))
    }
}

/// The kernel grants more memory than it has, and kills the process that then touches it all.
fn check_host_memory(device: &Device, workload: Workload) -> Result<(), Error> {
    // A simulated device keeps its cache on the host too.
    let copies = (workload.processes + usize::from(device.id().is_simulated())) as u64;
    let needed = Bytes(workload.cache_size().0.saturating_mul(copies));
    match available_host_memory() {
        Some(available) if needed > available => Err(Error::HostMemory { workload, needed, available }),
        _ => Ok(()),
    }
}

fn available_host_memory() -> Option<Bytes> {
    let mut system = System::new().ok()?;
    system.refresh_memory();
    let in_container = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    (system.total_memory() > 0).then(|| Bytes(system.available_memory().min(in_container)))
}

fn measure(device: Device, workload: Workload) -> Result<Report, Error> {
    let progress = output::spinner("warming up");
    let mut pipeline = Pipeline::new(&device, workload)?;
    progress.set_message("exporting while computing");
    let overlapped = match workload.processes {
        #[cfg(target_os = "linux")]
        2 => producer::run(&mut pipeline)?,
        _ => pipeline.run(Schedule::Overlapped)?,
    };
    progress.set_message("exporting and computing in turn");
    let serial = pipeline.run(Schedule::Serial)?;
    Ok(Report { device, workload, overlapped, serial })
}
