//! The string that names some pages and their server, and the checks that both ends make.

use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;

use rustix::net::SocketAddrUnix;

use crate::driver::{Extent, GRANULE};
use crate::error::{Error, Result};
use crate::id::DeviceAddress;
use crate::link::transport::connection::credentials;
use crate::link::transport::message::bad;
use crate::link::transport::socket;

/// PyTorch's own allocator takes the first byte for a version, and refuses this one as too new.
const MAGIC: [u8; 8] = *b"tidegat1";

/// Some pages of a process, and how to ask it for them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PagesHandle {
    pub(super) server: ServerName,
    /// Where they are in that process.
    pub pages: Extent,
}

/// The server's network namespace in the upper half, and a random number in the lower.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ServerName(u64);

impl ServerName {
    pub fn new() -> Self {
        // A forked child draws the same numbers as its parent.
        Self(u64::from(network_namespace().unwrap_or(0)) << 32 | u64::from(fastrand::u32(..) ^ std::process::id()))
    }

    /// It is abstract, so it leaves no file behind, but only its own network namespace has it.
    pub fn address(self) -> SocketAddrUnix {
        SocketAddrUnix::new_abstract_name(format!("tidegate-pages-{:016x}", self.0).as_bytes())
            .expect("the name is short")
    }

    pub fn is_in_another_namespace(self) -> bool {
        let theirs = (self.0 >> 32) as u32;
        theirs != 0 && network_namespace().is_some_and(|ours| ours != theirs)
    }
}

/// The calling thread's, unless `/proc` is missing.
fn network_namespace() -> Option<u32> {
    std::fs::metadata("/proc/thread-self/ns/net").ok()?.ino().try_into().ok()
}

impl PagesHandle {
    /// What `decode` reads.
    pub fn encode(self) -> Vec<u8> {
        let words = [self.server.0, self.pages.start.get(), self.pages.bytes as u64].map(u64::to_le_bytes);
        [&MAGIC, words.as_flattened()].concat()
    }

    /// Fails for another allocator's handle.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let ([MAGIC, server, start, bytes], []) = bytes.as_chunks() else {
            return Err(Error::invalid(
                "the tensor was sent by a process that does not use tidegate; install it in both",
            ));
        };
        let [server, start, bytes] = [server, start, bytes].map(|word| u64::from_le_bytes(*word));
        Ok(Self { server: ServerName(server), pages: whole_pages(start, bytes as usize)? })
    }
}

pub fn whole_pages(start: u64, bytes: usize) -> Result<Extent> {
    let is_whole = |number: u64| number > 0 && number.is_multiple_of(GRANULE as u64);
    let is_valid = is_whole(start) && is_whole(bytes as u64) && start.checked_add(bytes as u64).is_some();
    is_valid
        .then_some(Extent { start: DeviceAddress::new(start), bytes })
        .ok_or_else(|| bad("it does not name whole pages"))
}

/// An abstract socket has no permissions of its own.
pub fn check_same_user(socket: &UnixStream) -> Result<()> {
    if credentials(socket).map_err(socket::failure)?.uid != rustix::process::geteuid().as_raw() {
        return Err(Error::invalid("tensors are shared only between the processes of one user"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn handle(start: u64, bytes: usize) -> PagesHandle {
        PagesHandle { server: ServerName(7), pages: Extent { start: DeviceAddress::new(start), bytes } }
    }

    #[test]
    fn a_handle_is_read_back_only_if_it_is_whole_and_names_whole_pages() {
        let good = handle(1 << 40, 3 * GRANULE);
        assert_eq!(PagesHandle::decode(&good.encode()).unwrap(), good);
        for length in 0..good.encode().len() {
            let error = PagesHandle::decode(&good.encode()[..length]).unwrap_err();
            assert!(error.to_string().contains("does not use tidegate"));
        }
        for (start, bytes) in [(1 << 40, 0), (1 << 40, 512), (512, GRANULE), (1 << 63, 1 << 63)] {
            assert!(matches!(PagesHandle::decode(&handle(start, bytes).encode()), Err(Error::BadMessage { .. })));
        }
    }
}
