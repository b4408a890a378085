//! From a C caller's device number to a [`Device`], which is opened when it is first named.

use std::ffi::c_int;
use std::sync::{Mutex, OnceLock};

use tidegate::__private::{Process, set_alignment};
use tidegate::{Device, DeviceSpec, Error};

use crate::failure::{Failure, Result, lock};

pub const MAX_DEVICES: usize = 128;

/// PyTorch aligns every block to this, and kernels count on it.
pub const ALIGNMENT: usize = 512;

static DEVICES: [OnceLock<Device>; MAX_DEVICES] = [const { OnceLock::new() }; MAX_DEVICES];

/// The limit that a device starts with. Its lock is held while one opens.
static INITIAL_LIMIT: Mutex<Option<usize>> = Mutex::new(None);

static FIRST_OPENED_IN: OnceLock<Process> = OnceLock::new();

/// Whether this process was forked from one that had opened a device.
#[inline]
pub fn are_inherited() -> bool {
    FIRST_OPENED_IN.get().is_some_and(|process| !process.is_current())
}

/// A forked child must take no lock that it inherited, since a thread that it lacks may hold it.
#[inline]
pub fn refuse_child() -> Result<()> {
    if are_inherited() { Err(Error::Forked.into()) } else { Ok(()) }
}

#[inline]
pub fn get(number: c_int) -> Result<&'static Device> {
    let Some(slot) = usize::try_from(number).ok().and_then(|index| DEVICES.get(index)) else {
        return Err(Failure::invalid(format!("{number} is not a device number; use 0 to {}", MAX_DEVICES - 1)));
    };
    slot.get().map_or_else(|| open(number.cast_unsigned(), slot), Ok)
}

/// The devices that have been named so far. Opening any other would cost it a CUDA context.
pub fn opened() -> impl Iterator<Item = &'static Device> {
    DEVICES.iter().filter_map(OnceLock::get)
}

/// Limits each device, whether it is open already or opens later.
pub fn limit_all(bytes: Option<usize>) -> Result<()> {
    refuse_child()?;
    let mut initial = lock(&INITIAL_LIMIT);
    *initial = bytes;
    Ok(opened().try_for_each(|device| device.set_memory_limit(bytes))?)
}

/// Limits a device to a part of its memory. The whole is no limit.
pub fn limit_to_fraction(number: c_int, fraction: f64) -> Result<()> {
    if !(0.0..=1.0).contains(&fraction) {
        return Err(Failure::invalid(format!("a memory fraction is from 0 to 1, not {fraction}")));
    }
    let device = get(number)?;
    Ok(device.set_memory_limit((fraction < 1.0).then(|| (fraction * device.info().total_bytes as f64) as usize))?)
}

#[cold]
fn open(ordinal: u32, slot: &'static OnceLock<Device>) -> Result<&'static Device> {
    refuse_child()?;
    let limit = lock(&INITIAL_LIMIT);
    if let Some(device) = slot.get() {
        return Ok(device);
    }
    let device = match (DeviceSpec::from_env()?, ordinal) {
        (DeviceSpec::Simulated, 0) => Device::open(DeviceSpec::Simulated)?,
        (DeviceSpec::Simulated, _) => {
            return Err(Failure::invalid(format!("the simulated device is 0, not {ordinal}")));
        }
        _ => Device::cuda(ordinal)?,
    };
    assert!(set_alignment(&device, ALIGNMENT), "nothing has been allocated on a device that is being opened");
    if limit.is_some() {
        device.set_memory_limit(*limit)?;
    }
    FIRST_OPENED_IN.get_or_init(Process::current);
    Ok(slot.get_or_init(|| device))
}
