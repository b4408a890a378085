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

    /// Gives the buffer that begins there another length, which is no more than it was added with.
    fn resize_buffer(&self, extent: Extent);

    fn remove_buffer(&self, start: DeviceAddress);

    fn check_host_access(&self, extent: Extent, access: Access, caller: &'static Location<'static>) -> Result<()>;
}

// Buffers find their watcher here, so that they need not all share a reference count on it.
global!(static WATCHERS: RwLock<HashMap<SimulationId, Weak<dyn Watcher>>>);

pub fn register(simulation: SimulationId, watcher: Weak<dyn Watcher>) {
    let mut watchers = WATCHERS.write();
    watchers.retain(|_, watcher| watcher.strong_count() > 0);
    watchers.insert(simulation, watcher);
}

/// Stands for one allocation's buffer. Drop it before the memory can go to another.
#[derive(Default)]
pub struct Watch(OnceBox<Registration>);

/// Tells the watcher, if there is one, when the buffer has gone.
#[derive(Default)]
struct Registration {
    watcher: Option<(Arc<dyn Watcher>, DeviceAddress)>,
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
            self.add_buffer(simulation, extent);
        }
    }

    #[cold]
    fn add_buffer(&self, simulation: SimulationId, extent: Extent) {
        let watcher = WATCHERS.read().get(&simulation).and_then(Weak::upgrade);
        watcher.iter().for_each(|watcher| watcher.add_buffer(extent));
        if let Err(mut second) = self.0.set(Box::new(Registration { watcher: watcher.map(|it| (it, extent.start)) })) {
            // The thread that was first has the buffer's end to report.
            second.watcher = None;
        }
    }

    /// The buffer must have been revealed, with its greatest length.
    pub fn resize(&self, extent: Extent) {
        if let Some(Registration { watcher: Some((watcher, _)) }) = self.0.get() {
            watcher.resize_buffer(extent);
        }
    }

    /// Fails if work may conflict with an access that the host is about to make. It is no driver call,
    /// and never waits for a kernel.
    #[inline]
    #[track_caller]
    pub fn check_host_access(&self, extent: Extent, access: Access) -> Result<()> {
        match self.0.get() {
            Some(Registration { watcher: Some((it, _)) }) => it.check_host_access(extent, access, Location::caller()),
            _ => Ok(()),
        }
    }
}

impl Drop for Registration {
    #[cold]
    fn drop(&mut self) {
        if let Some((watcher, start)) = &self.watcher {
            watcher.remove_buffer(*start);
        }
    }
}
