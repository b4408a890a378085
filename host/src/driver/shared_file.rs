//! Host memory that another process can map. Only Linux has it.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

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

pub fn duplicate(descriptor: impl AsFd) -> Result<OwnedFd> {
    descriptor.as_fd().try_clone_to_owned().map_err(failure)
}

/// Puts the file in place of the memory at `address`.
///
/// # Safety
/// That memory must be a mapping of the caller's that nothing refers to.
pub unsafe fn map_over(file: BorrowedFd<'_>, address: HostAddress, bytes: usize, access: Access) -> Result<()> {
    // Touching a mapping beyond the file's end would kill the process.
    match os::len(file).map_err(failure)? {
        // SAFETY: the contract is the same.
        len if len == bytes as u64 => unsafe { os::map_over(file, address, bytes, access) }.map_err(failure),
        len => Err(Error::BadMessage { reason: format!("its memory has {len} bytes, not {bytes}") }),
    }
}

#[cfg(target_os = "linux")]
mod os {
    use rustix::fs::{MemfdFlags, fstat, memfd_create};
    use rustix::mm::{MapFlags, ProtFlags, mmap};

    use super::{Access, BorrowedFd, File, HostAddress, io};

    pub fn create() -> io::Result<File> {
        Ok(memfd_create("tidegate", MemfdFlags::CLOEXEC)?.into())
    }

    pub fn len(file: BorrowedFd<'_>) -> io::Result<u64> {
        Ok(fstat(file)?.st_size.cast_unsigned())
    }

    pub unsafe fn map_over(file: BorrowedFd<'_>, address: HostAddress, bytes: usize, access: Access) -> io::Result<()> {
        let allowed = if access == Access::Write { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        // SAFETY: the caller gives addresses that are its own to replace.
        unsafe { mmap(address.as_ptr(), bytes, allowed, MapFlags::SHARED | MapFlags::FIXED, file, 0) }?;
        Ok(())
    }
}

#[cfg(not(target_os = "linux"))]
mod os {
    use super::{Access, BorrowedFd, File, HostAddress, io};

    pub fn create() -> io::Result<File> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn len(_: BorrowedFd<'_>) -> io::Result<u64> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub unsafe fn map_over(_: BorrowedFd<'_>, _: HostAddress, _: usize, _: Access) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
