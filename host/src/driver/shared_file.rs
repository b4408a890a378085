//! Host memory that another process can map. Only Linux has it.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use super::Access;
use crate::error::{Error, Result};
use crate::id::HostAddress;

fn failure(error: io::Error) -> Error {
    Error::unavailable("memory for another process", error.to_string())
}

/// A file of zeros that has no name, and is in memory.
pub fn create(bytes: usize) -> Result<File> {
    let file = os::create().map_err(failure)?;
    file.set_len(bytes as u64).map(|()| file).map_err(failure)
}

pub fn duplicate(descriptor: impl AsFd) -> Result<File> {
    descriptor.as_fd().try_clone_to_owned().map(File::from).map_err(failure)
}

/// Fails unless the file has `bytes`, since touching a mapping beyond its end kills the process.
pub fn check_size(file: &File, bytes: usize) -> Result<()> {
    match file.metadata().map_err(failure)?.len() {
        len if len == bytes as u64 => Ok(()),
        len => Err(Error::BadMessage { reason: format!("its memory has {len} bytes, not {bytes}") }),
    }
}

/// Puts the file in place of the memory at `address`.
///
/// # Safety
/// That memory must be a mapping of the caller's that nothing refers to.
pub unsafe fn map_over(file: &File, address: HostAddress, bytes: usize, access: Access) -> Result<()> {
    check_size(file, bytes)?;
    // SAFETY: the contract is the same.
    unsafe { os::map_over(file, address, bytes, access) }.map_err(failure)
}

#[cfg(target_os = "linux")]
mod os {
    use rustix::fs::{MemfdFlags, memfd_create};
    use rustix::mm::{MapFlags, ProtFlags, mmap};

    use super::{Access, File, HostAddress, io};

    pub fn create() -> io::Result<File> {
        Ok(memfd_create("tidegate", MemfdFlags::CLOEXEC)?.into())
    }

    pub unsafe fn map_over(file: &File, address: HostAddress, bytes: usize, access: Access) -> io::Result<()> {
        let allowed = if access == Access::Write { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        // SAFETY: the caller gives addresses that are its own to replace.
        unsafe { mmap(address.as_ptr(), bytes, allowed, MapFlags::SHARED | MapFlags::FIXED, file, 0) }?;
        Ok(())
    }
}

#[cfg(not(target_os = "linux"))]
mod os {
    use super::{Access, File, HostAddress, io};

    pub fn create() -> io::Result<File> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub unsafe fn map_over(_: &File, _: HostAddress, _: usize, _: Access) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
