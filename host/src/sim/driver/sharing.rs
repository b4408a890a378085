//! The simulated device's memory for other processes, which is a file that each maps, and its access between devices.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use super::device::{Call, Simulated};
use crate::driver::{Access, DriverCall, Extent, RawShareable, SharingCalls, shared_file};
use crate::error::{Error, Result};
use crate::id::{DeviceAddress, DeviceId};
use crate::sim::address_space::{Mapping, host_address};

impl Call<'_> {
    /// Memory that is only borrowed uses up none of this simulation's.
    fn map_file(&mut self, file: BorrowedFd<'_>, bytes: usize, access: Access) -> Result<RawShareable> {
        let extent = Extent { start: self.space().reserve(bytes).ok_or_else(|| Error::no_addresses(bytes))?, bytes };
        // SAFETY: the addresses have just been reserved.
        unsafe { shared_file::map_over(file, host_address(extent.start), bytes, access) }
            .inspect_err(|_| _ = self.space().release(extent.start))?;
        let is_charged = access == Access::Write && bytes <= self.room();
        let mapping = Mapping { device: Some(self.device.index), is_charged, shared: Some(access) };
        self.space().map(extent, mapping);
        Ok(RawShareable { handle: extent.start.get(), extent })
    }
}

impl SharingCalls for Simulated {
    fn create_shareable(&self, bytes: usize) -> Result<Option<RawShareable>> {
        let mut call = self.enter(DriverCall::Allocate)?;
        let Some(file) = (bytes <= call.room()).then(|| shared_file::create(bytes)).transpose()? else {
            return Ok(None);
        };
        let memory = call.map_file(file.as_fd(), bytes, Access::Write)?;
        call.files.insert(memory.extent.start, file);
        Ok(Some(memory))
    }

    unsafe fn export(&self, memory: RawShareable) -> Result<OwnedFd> {
        let call = self.enter(DriverCall::Other)?;
        shared_file::duplicate(call.files.get(&DeviceAddress::new(memory.handle)).ok_or_else(|| call.invalid())?)
    }

    fn import(&self, exported: BorrowedFd<'_>, bytes: usize, access: Access) -> Result<RawShareable> {
        self.enter(DriverCall::Other)?.map_file(exported, bytes, access)
    }

    unsafe fn release_shareable(&self, RawShareable { extent, .. }: RawShareable) -> Result<()> {
        self.call(DriverCall::Free, |call| {
            self.checker().free(None, extent);
            call.files.remove(&extent.start);
            call.space().mapping(extent).filter(|mapping| mapping.shared.is_some())?;
            call.space().unmap(extent)?;
            call.space().release(extent.start)
        })
    }

    unsafe fn open_peer_memory(&self, _: DeviceId, memory: Extent) -> Result<bool> {
        let (mut call, can) = (self.enter(DriverCall::Other)?, self.machine.options.peer_access);
        if can {
            call.space().open(self.index, memory);
        }
        Ok(can)
    }
}

#[cfg(test)]
#[cfg(not(loom))]
mod tests {
    use crate::driver::{Location, Place};
    use crate::{Error, Simulation, SimulationOptions};

    #[test]
    fn work_on_a_peers_memory_faults_unless_that_has_been_opened() {
        for is_opened in [true, false] {
            let simulation = Simulation::new(SimulationOptions::new().devices(2)).unwrap();
            let [ours, theirs] = [0, 1].map(|ordinal| simulation.devices()[ordinal].stream().unwrap());
            let (remote, pinned) = (theirs.alloc::<u8>(8).unwrap(), ours.device().alloc_pinned::<u8>(8).unwrap());
            if is_opened {
                ours.download(&remote).unwrap();
            }
            let from = Location { place: Place::on(remote.device_id()), address: remote.address() };
            let to = Location { place: Place { on_host: true, ..from.place }, address: pinned.address() };
            // SAFETY: both buffers are idle, and outlive the copy.
            unsafe { ours.device().context().driver().copy(ours.queue().origin(), from, to, 8) }.unwrap();
            ours.queue().tick();
            let is_refused =
                matches!(ours.synchronize(), Err(Error::Fault { cause, .. }) if cause.contains("not been opened"));
            assert_eq!(is_refused, !is_opened);
        }
    }
}
