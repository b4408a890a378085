//! Opening devices: the one place that picks a driver.

use std::collections::HashMap;
use std::str::FromStr;
use std::sync::Arc;
use std::{env, fmt};

use once_cell::sync::Lazy;

use crate::builtin::Builtins;
use crate::driver::{self, SharedDriver};
use crate::error::{Error, Result};
use crate::primitives::Mutex;
use crate::sim::{Machine, Simulated, SimulationOptions};
use crate::stream::Device;
use crate::timeline::Context;

const VARIABLE: &str = "TIDEGATE_DEVICE";

/// A device's name, as people write it: `sim`, `cuda` or `cuda:N`.
///
/// The default is `cuda:0` in a build with the `cuda` feature, and `sim` otherwise.
///
/// ```
/// use tidegate::{Device, DeviceSpec};
///
/// assert_eq!("cuda:1".parse::<DeviceSpec>()?, DeviceSpec::Cuda(1));
/// assert!(Device::open("sim".parse()?)?.id().is_simulated());
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceSpec {
    /// The process's one shared simulated device.
    Simulated,
    /// The CUDA device with this ordinal.
    Cuda(u32),
}

impl DeviceSpec {
    /// What `TIDEGATE_DEVICE` names, or the default if it is unset or empty.
    pub fn from_env() -> Result<Self> {
        match env::var_os(VARIABLE).filter(|name| !name.is_empty()) {
            Some(name) => {
                name.to_string_lossy().parse().map_err(|error| Error::invalid(format!("{VARIABLE}: {error}")))
            }
            None => Ok(Self::default()),
        }
    }
}

impl Default for DeviceSpec {
    fn default() -> Self {
        if cfg!(feature = "cuda") { Self::Cuda(0) } else { Self::Simulated }
    }
}

impl FromStr for DeviceSpec {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name.trim().to_ascii_lowercase().as_str() {
            "sim" => Some(Self::Simulated),
            "cuda" => Some(Self::Cuda(0)),
            other => other.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok()).map(Self::Cuda),
        }
        .ok_or_else(|| Error::invalid(format!("{name:?} is not a device; use sim, cuda or cuda:N")))
    }
}

impl fmt::Display for DeviceSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Simulated => f.write_str("sim"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

/// # Opening
impl Device {
    /// The device that `TIDEGATE_DEVICE` names; see [`DeviceSpec`].
    pub fn from_env() -> Result<Self> {
        Self::open(DeviceSpec::from_env()?)
    }

    /// The device of this name. Every call gives a handle to the same state.
    pub fn open(spec: DeviceSpec) -> Result<Self> {
        static OPEN: Lazy<Mutex<HashMap<DeviceSpec, Device>>> = Lazy::new(Mutex::default);
        let mut open = OPEN.lock();
        let device = match (open.get(&spec), spec) {
            (Some(device), _) => return device.enter().map(|_| device.clone()),
            (None, DeviceSpec::Simulated) => Self::simulated()?,
            (None, DeviceSpec::Cuda(ordinal)) => Self::over(driver::open_cuda(ordinal)?)?,
        };
        tracing::debug!(%device, "opened");
        open.insert(spec, device.clone());
        Ok(device)
    }

    /// The CUDA device with this ordinal, on its primary context. It never falls back to the simulator.
    pub fn cuda(ordinal: u32) -> Result<Self> {
        Self::open(DeviceSpec::Cuda(ordinal))
    }

    /// How many CUDA devices there are. The error says why CUDA cannot be used at all.
    pub fn cuda_count() -> Result<u32> {
        driver::count_cuda()
    }

    /// A new simulated device that shares nothing with any other. For several devices, a memory size
    /// or a seed, use a [`Simulation`](crate::Simulation).
    pub fn simulated() -> Result<Self> {
        Self::over(Arc::new(Simulated::new(&Machine::new(SimulationOptions::new()), 0)))
    }

    pub(crate) fn over(driver: SharedDriver) -> Result<Self> {
        let context = Context::new(driver);
        Builtins::load(&context).map(|kernels| Self::new(context, kernels))
    }
}
