//! `tidegate info`: the devices, what each has, and the reason for whatever it lacks.

use std::fmt;

use anyhow::Result;
use serde::Serialize;
use tidegate::{Device, DeviceSpec, Error, HostAccessibleBackend};

use crate::output::{self, row};
use crate::units::Bytes;

#[derive(clap::Args)]
pub struct Options {
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

// Scripts rely on the fields of these four types, so none may change its name or its meaning.

#[derive(Serialize)]
struct Report {
    /// The one that the other commands would use.
    device: String,
    devices: Vec<Description>,
    unavailable: Vec<Unavailable>,
}

#[derive(Serialize)]
struct Description {
    device: String,
    simulated: bool,
    name: String,
    compute_capability: Option<String>,
    total_bytes: Bytes,
    free_bytes: Bytes,
    /// Whether the driver kills long kernels.
    watchdog: bool,
    features: Vec<Feature>,
    host_accessible_backends: Vec<Feature>,
}

#[derive(Serialize)]
struct Feature {
    name: String,
    available: bool,
    reason: Option<String>,
}

/// A GPU that would not open, or CUDA as a whole.
#[derive(Serialize)]
struct Unavailable {
    device: String,
    reason: String,
}

/// Describes every device, or `chosen` alone, which must then open.
pub fn run(chosen: DeviceSpec, alone: bool, options: &Options) -> Result<()> {
    let mut report = Report { device: chosen.to_string(), devices: Vec::new(), unavailable: Vec::new() };
    if alone {
        report.devices.push(Description::of(chosen)?);
    } else {
        report.add_every_device();
    }
    if options.json { output::print_json(&report) } else { output::print(report) }
}

impl Report {
    fn add_every_device(&mut self) {
        let gpus = Device::cuda_count().unwrap_or_else(|error| {
            self.unavailable.push(Unavailable { device: "cuda".into(), reason: reason(error) });
            0
        });
        for spec in (0..gpus).map(DeviceSpec::Cuda).chain([DeviceSpec::Simulated]) {
            match Description::of(spec) {
                Ok(description) => self.devices.push(description),
                Err(error) => self.unavailable.push(Unavailable { device: spec.to_string(), reason: reason(error) }),
            }
        }
    }
}

impl Description {
    fn of(spec: DeviceSpec) -> tidegate::Result<Self> {
        let device = Device::open(spec)?;
        let info = device.info();
        let feature = |name, present: bool, instead| {
            Feature::new(name, (!present).then(|| format!("the device or its driver lacks it, so {instead}")))
        };
        let backend = |backend: &HostAccessibleBackend| Feature::new(backend, backend.check(&device).err().map(reason));
        Ok(Self {
            device: info.id.to_string(),
            simulated: info.id.is_simulated(),
            name: info.name.clone(),
            compute_capability: info.compute_capability.map(|(major, minor)| format!("{major}.{minor}")),
            total_bytes: Bytes::of(info.total_bytes),
            free_bytes: Bytes::of(device.free_memory()?),
            watchdog: info.watchdog,
            features: vec![
                feature("virtual memory", info.virtual_memory, "pages cannot be moved out of holes"),
                feature("driver pools", info.driver_pools, "pool requests get plain allocations"),
                feature("shareable memory", info.shareable_memory, "no buffer can go to another process"),
                feature("GPUDirect RDMA", info.rdma, "a network card cannot reach its memory"),
            ],
            host_accessible_backends: HostAccessibleBackend::ALL.iter().map(backend).collect(),
        })
    }
}

impl Feature {
    /// It is available unless there is a `reason` for lacking it.
    fn new(name: impl ToString, reason: Option<String>) -> Self {
        Self { name: name.to_string(), available: reason.is_none(), reason }
    }
}

/// The error, less the name of what is missing, which the report already gives.
fn reason(error: Error) -> String {
    match error {
        Error::Unavailable { reason, .. } => reason,
        other => other.to_string(),
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for description in &self.devices {
            writeln!(f, "{description}")?;
        }
        for Unavailable { device, reason } in &self.unavailable {
            row(f, device, format_args!("not available: {reason}\n"))?;
        }
        writeln!(f, "Commands run on {}; choose with --device or TIDEGATE_DEVICE.", self.device)
    }
}

impl fmt::Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.compute_capability {
            Some(capability) => row(f, &self.device, format_args!("{}, compute capability {capability}", self.name)),
            None => row(f, &self.device, &self.name),
        }?;
        row(f, "  memory", format_args!("{}, of which {} is free", self.total_bytes, self.free_bytes))?;
        if self.watchdog {
            row(f, "  watchdog", "the driver kills a kernel that runs for more than a few seconds")?;
        }
        self.features.iter().try_for_each(|feature| row(f, "  feature", feature))?;
        self.host_accessible_backends.iter().try_for_each(|backend| row(f, "  host access", backend))
    }
}

impl fmt::Display for Feature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.reason {
            None => write!(f, "{}: yes", self.name),
            Some(reason) => write!(f, "{}: no ({reason})", self.name),
        }
    }
}
