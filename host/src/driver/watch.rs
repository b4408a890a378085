//! How a buffer tells a simulation of what makes no driver call: its life, and the host's accesses.
//!
//! Nothing can misuse an address that nobody has read, so a buffer makes itself known only then.
//! Allocating and dropping one that was never looked at costs the simulation nothing, and on a real
//! device every call here is one branch.

use std::collections::HashMap;
use std::panic::Location;
use std::sync::{Arc, Weak};

use once_cell::race::OnceBox;

use super::handles::{Access, Extent};
use crate::error::Result;
use crate::id::{DeviceAddress, DeviceId, SimulationId};
use crate::primitives::{RwLock, global};

/// What a [`Watch`] reports to.
pub trait Watcher: Send + Sync {
    /// Learns of a buffer. Threads may tell it of one side by side, before any of them uses it.
    fn add_buffer(&self, extent: Extent);

    fn remove_buffer(&self, start: DeviceAddress);

    fn check_host_access(&self, extent: Extent, access: Access, caller: &'static Location<'static>) -> Result<()>;
}

// Buffers find their observer here, so that they need not all share a reference count on it.
global!(static OBSERVERS: RwLock<HashMap<SimulationId, Weak<dyn Watcher>>>);

pub fn observe(simulation: SimulationId, observer: Weak<dyn Watcher>) {
    let mut observers = OBSERVERS.write();
    observers.retain(|_, observer| observer.strong_count() > 0);
    observers.insert(simulation, observer);
}

/// Stands for one allocation's buffer. Drop it before the memory can go to another.
#[derive(Default)]
pub struct Watch(OnceBox<Known>);

#[derive(Default)]
struct Known {
    observer: Option<(Arc<dyn Watcher>, DeviceAddress)>,
}

impl Watch {
    /// For memory that is only borrowed, and so neither begins nor ends with its buffer.
    pub fn none() -> Self {
        Self(OnceBox::with_value(Box::default()))
    }

    /// Must be called before the address of the buffer, which is all of `extent`, is given to anyone.
    #[inline(always)]
    pub fn reveal(&self, device: DeviceId, extent: Extent) {
        if let Some(simulation) = device.simulation()
            && self.0.get().is_none()
        {
            self.introduce(simulation, extent);
        }
    }

    #[cold]
    fn introduce(&self, simulation: SimulationId, extent: Extent) {
        let observer = OBSERVERS.read().get(&simulation).and_then(Weak::upgrade);
        observer.iter().for_each(|observer| observer.add_buffer(extent));
        if let Err(mut second) = self.0.set(Box::new(Known { observer: observer.map(|it| (it, extent.start)) })) {
            // The thread that was first has the buffer's end to report.
            second.observer = None;
        }
    }

    /// Fails if work may conflict with an access that the host is about to make. It is no driver call,
    /// and never waits for a kernel.
    #[inline]
    #[track_caller]
    pub fn check_host_access(&self, extent: Extent, access: Access) -> Result<()> {
        match self.0.get() {
            Some(Known { observer: Some((it, _)) }) => it.check_host_access(extent, access, Location::caller()),
            _ => Ok(()),
        }
    }
}

impl Drop for Known {
    #[cold]
    fn drop(&mut self) {
        if let Some((observer, start)) = &self.observer {
            observer.remove_buffer(*start);
        }
    }
}
