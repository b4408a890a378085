//! An allocation of another process, which comes as a descriptor and is then mapped.
//!
//! A mapping needs no descriptor, so however much a process receives, it need keep none open. While it has plenty, it keeps
//! those of what it takes over, which can then be sent on with no copy.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use crate::allocator::Allocation;
use crate::driver::{Access, RawShareable};
use crate::error::Result;
use crate::link::transport::descriptors;
use crate::link::transport::message::bad;
use crate::primitives::Mutex;
use crate::stream::Device;
use crate::timeline::Points;

/// How often the link's thread tries to map one. If it cannot, the receive tries again and reports the error.
const ATTEMPTS: usize = 3;

pub struct Import {
    pub device: Device,
    pub bytes: usize,
    pub access: Access,
    /// The device that it is on.
    uuid: u128,
    /// Held while it is mapped, so that only one thread does that.
    state: Mutex<State>,
}

/// It has at least one of the two, until it is taken over.
struct State {
    descriptor: Option<OwnedFd>,
    mapping: Option<RawShareable>,
}

impl Import {
    /// Mapping is left to whoever receives it, unless its descriptor cannot be spared until then.
    pub fn new(device: &Device, uuid: u128, descriptor: OwnedFd, bytes: usize, access: Access) -> Arc<Self> {
        let is_urgent = descriptors::are_scarce(&descriptor);
        let state = Mutex::new(State { descriptor: Some(descriptor), mapping: None });
        let import = Arc::new(Self { device: device.clone(), bytes, access, uuid, state });
        if is_urgent && import.check_device().is_ok() {
            (0..ATTEMPTS).find_map(|_| import.map().ok());
        }
        import
    }

    pub fn check_device(&self) -> Result<()> {
        match &self.device {
            device if device.info().uuid == self.uuid => Ok(()),
            device => Err(bad(format!(
                "its memory is on another device than {device}; open the link on that one, and copy from there"
            ))),
        }
    }

    pub fn is_mapped(&self) -> bool {
        self.state.lock().mapping.is_some()
    }

    /// Maps it, unless that has been done. It must not have been taken over.
    pub fn map(&self) -> Result<RawShareable> {
        let (State { descriptor, mapping }, context) = (&mut *self.state.lock(), self.device.context());
        if let (Some(exported), None) = (&descriptor, &mapping) {
            *mapping = Some(context.with_room(|| context.driver().import(exported.as_fd(), self.bytes, self.access))?);
            descriptor.take_if(|descriptor| self.access == Access::Read || descriptors::are_scarce(descriptor));
        }
        Ok(mapping.expect("it has not been taken over"))
    }

    /// Makes it this process's own, for a buffer of `bytes`, if the limit has room now. It must be mapped.
    pub fn try_take_over(&self, bytes: usize) -> Result<Option<Allocation>> {
        let State { descriptor, mapping } = &mut *self.state.lock();
        let allocation = self.device.allocators()?.try_take_over(mapping.expect("it is mapped"), descriptor, bytes)?;
        Ok(allocation.inspect(|_| *mapping = None))
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        if let Some(raw) = self.state.get_mut().mapping {
            let driver = self.device.context().driver().clone();
            // SAFETY: each loan kept this until its work had finished, and nothing else has used it.
            self.device
                .context()
                .reclaimer()
                .after(Points::default(), move || unsafe { driver.release_shareable(raw) });
        }
    }
}
