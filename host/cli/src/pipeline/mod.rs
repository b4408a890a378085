//! `tidegate pipeline`: layer-wise export of a KV cache, overlapped with compute and then serial.

mod cache;
#[cfg(target_os = "linux")]
pub mod consumer;
mod export;
mod page;
#[cfg(target_os = "linux")]
mod producer;
mod report;
mod timing;
mod workload;

use std::path::PathBuf;

use anyhow::{Result, bail};
use sysinfo::System;
use tidegate::{Device, DeviceSpec};

use self::export::Pipeline;
use self::report::Report;
use self::workload::Workload;
use crate::units::Bytes;
use crate::{html, output};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    workload: Workload,

    /// Print the report as JSON
    #[arg(long)]
    json: bool,

    /// Also draw the tracks in a self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

pub fn run(spec: DeviceSpec, options: &Options) -> Result<()> {
    options.workload.check()?;
    let device = Device::open(spec)?;
    check_host_memory(&device, options.workload)?;
    let report = measure(device, options.workload)?;
    if let Some(path) = &options.html {
        html::write(path, page::render(&report))?;
    }
    if options.json { output::print_json(&report.json()) } else { output::print(report) }
}

/// The kernel grants more memory than it has, and kills the process that then touches it all.
fn check_host_memory(device: &Device, workload: Workload) -> Result<()> {
    // A simulated device keeps its cache on the host too.
    let copies = (workload.processes + usize::from(device.id().is_simulated())) as u64;
    let needed = Bytes(workload.cache_size().0.saturating_mul(copies));
    if let Some(available) = available_host_memory().filter(|&available| available < needed) {
        bail!("{workload} need {needed} of host memory, and {available} is available; lower --layers or --layer-size");
    }
    Ok(())
}

fn available_host_memory() -> Option<Bytes> {
    let mut system = System::new().ok()?;
    system.refresh_memory();
    let in_container = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    (system.total_memory() > 0).then(|| Bytes(system.available_memory().min(in_container)))
}

fn measure(device: Device, workload: Workload) -> Result<Report> {
    let progress = output::spinner("warming up");
    let mut pipeline = Pipeline::new(&device, workload)?;
    progress.set_message("exporting while computing");
    let overlapped = match workload.processes {
        #[cfg(target_os = "linux")]
        2 => producer::run(&mut pipeline)?,
        _ => pipeline.run_overlapped()?,
    };
    progress.set_message("exporting and computing in turn");
    let serial = pipeline.run_serial()?;
    Ok(Report { device, workload, overlapped, serial })
}
