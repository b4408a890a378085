//! Sharing cached memory after the fact, by a string of bytes, as PyTorch does.
//!
//! A descriptor does not fit in a string, so the string names a socket that gives them out. The sender keeps the memory
//! allocated for as long as any receiver has it, by means of its own.
//!
//! The server hangs up on a receiver that has stopped, so that it holds up no other. When that goes on, it connects again and
//! asks for the rest.

mod receiver;
mod server;

use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;

use rustix::net::SocketAddrUnix;

pub use self::receiver::ImportedPages;
pub use self::server::PageServer;
use super::connection::credentials;
use super::message::bad;
use super::socket;
use crate::driver::{Extent, GRANULE};
use crate::error::{Error, Result};
use crate::id::DeviceAddress;

/// PyTorch's own allocator takes the first byte for a version, and refuses this one as too new.
const MAGIC: [u8; 8] = *b"tidegat1";

/// Some pages of a process, and how to ask it for them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PagesHandle {
    server: ServerName,
    /// Where they are in that process.
    pub pages: Extent,
}

/// The server's network namespace in the upper half, and a random number in the lower.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct ServerName(u64);

impl ServerName {
    fn new() -> Self {
        // A forked child draws the same numbers as its parent.
        Self(u64::from(network_namespace().unwrap_or(0)) << 32 | u64::from(fastrand::u32(..) ^ std::process::id()))
    }

    /// It is abstract, so it leaves no file behind, but only its own network namespace has it.
    fn address(self) -> SocketAddrUnix {
        SocketAddrUnix::new_abstract_name(format!("tidegate-pages-{:016x}", self.0).as_bytes())
            .expect("the name is short")
    }

    fn is_in_another_namespace(self) -> bool {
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
        let pages = checked(Extent { start: DeviceAddress::new(start), bytes: bytes as usize })?;
        Ok(Self { server: ServerName(server), pages })
    }
}

fn checked(pages: Extent) -> Result<Extent> {
    let is_whole = |number: u64| number > 0 && number.is_multiple_of(GRANULE as u64);
    let (start, bytes) = (pages.start.get(), pages.bytes as u64);
    let is_valid = is_whole(start) && is_whole(bytes) && start.checked_add(bytes).is_some();
    is_valid.then_some(pages).ok_or_else(|| bad("it does not name whole pages"))
}

fn each_page(pages: Extent) -> impl Iterator<Item = DeviceAddress> {
    (0..pages.bytes).step_by(GRANULE).map(move |offset| pages.start.byte_add(offset))
}

/// An abstract socket has no permissions of its own.
fn check_same_user(socket: &UnixStream) -> Result<()> {
    if credentials(socket).map_err(socket::failure)?.uid != rustix::process::geteuid().as_raw() {
        return Err(Error::invalid("tensors are shared only between the processes of one user"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ticket(start: u64, bytes: usize) -> PagesHandle {
        PagesHandle { server: ServerName(7), pages: Extent { start: DeviceAddress::new(start), bytes } }
    }

    #[test]
    fn a_ticket_is_read_back_only_if_it_is_whole_and_names_whole_pages() {
        let good = ticket(1 << 40, 3 * GRANULE);
        assert_eq!(PagesHandle::decode(&good.encode()).unwrap(), good);
        for length in 0..good.encode().len() {
            assert!(
                PagesHandle::decode(&good.encode()[..length])
                    .unwrap_err()
                    .to_string()
                    .contains("does not use tidegate")
            );
        }
        for (start, bytes) in [(1 << 40, 0), (1 << 40, 512), (512, GRANULE), (1 << 63, 1 << 63)] {
            assert!(matches!(PagesHandle::decode(&ticket(start, bytes).encode()), Err(Error::BadMessage { .. })));
        }
    }
}
