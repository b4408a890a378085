//! Simulated devices, and the means to make things go wrong on them.

use std::fmt;
use std::sync::Arc;

use super::driver::Simulated;
use super::executor::Fault;
use super::machine::Machine;
use super::options::SimulationOptions;
use crate::driver::DriverCall;
use crate::error::{Error, Result};
use crate::stream::Device;

const MAX_DEVICES: u32 = 64;

/// Simulated devices that can copy and wait between one another. They outlive this handle.
///
/// ```
/// use tidegate::{DriverCall, Simulation, SimulationOptions};
///
/// let simulation = Simulation::new(SimulationOptions::new())?;
/// let device = &simulation.devices()[0];
///
/// simulation.fail_call(device, DriverCall::CreateStream, 1)?;
/// assert!(device.stream().is_err());
/// assert!(device.stream().is_ok());
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone)]
pub struct Simulation {
    machine: Arc<Machine>,
    devices: Vec<Device>,
}

impl Simulation {
    /// A new simulation, which shares nothing with any other.
    pub fn new(options: SimulationOptions) -> Result<Self> {
        let count = options.devices;
        if !(1..=MAX_DEVICES).contains(&count) {
            return Err(Error::invalid(format!("a simulation has 1 to {MAX_DEVICES} devices, not {count}")));
        }
        let machine = Machine::new(options);
        let devices = (0..count).map(|ordinal| Device::over(Arc::new(Simulated::new(&machine, ordinal))));
        Ok(Self { devices: devices.collect::<Result<_>>()?, machine })
    }

    /// The devices, by ordinal.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    /// Makes the `k`-th driver call of `kind` on `device` from now fail, once, with
    /// [`Error::Driver`]. The next call is the first.
    pub fn fail_call(&self, device: &Device, kind: DriverCall, k: u64) -> Result<()> {
        let skip = k.checked_sub(1).ok_or_else(|| Error::invalid("calls are counted from 1"))?;
        self.ordinal_of(device).map(|ordinal| self.machine.state.lock().cards[ordinal].failures.push((kind, skip)))
    }

    /// Makes `device` fault, as a kernel that traps would: its queued work is lost, and every later
    /// driver call gives [`Error::Fault`].
    pub fn raise_fault(&self, device: &Device) -> Result<()> {
        let ordinal = self.ordinal_of(device)?;
        let mut state = self.machine.state.lock();
        state.executor.fault(ordinal, Fault { cause: "the simulation raised a fault".into(), report: None });
        self.machine.wake_background(&mut state);
        Ok(())
    }

    fn ordinal_of(&self, device: &Device) -> Result<usize> {
        self.devices[0].context().check_peer(device.id()).map(|()| device.id().ordinal() as usize)
    }
}

impl fmt::Debug for Simulation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Simulation").field("devices", &self.devices).finish_non_exhaustive()
    }
}
