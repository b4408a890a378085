//! Living within the limit on descriptors, which bounds both those that a process has open and those that its user has in
//! flight in all sockets together.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use rustix::process::{Resource, getrlimit};

use super::PATIENCE;
use crate::error::Result;
use crate::wait::{Deadline, poll_until};

/// A program may change it at any time.
pub fn limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// Whether half of the process's descriptors are open, so that the rest must be left to the program. `any` is an open one.
pub fn are_scarce(any: impl AsFd) -> bool {
    // A new descriptor gets the lowest number that is free.
    any.as_fd().try_clone_to_owned().ok().is_none_or(|new| u64::from(new.as_raw_fd().cast_unsigned()) >= limit() / 2)
}

/// Makes a call that opens a descriptor. If it fails while they are scarce, others may be about to close, so it is tried
/// again for a while. The driver's errors do not tell that cause from another.
pub fn open_patiently<T>(any: impl AsFd, mut open: impl FnMut() -> Result<T>) -> Result<T> {
    let mut outcome = open();
    if outcome.as_ref().is_err_and(|error| !error.is_fatal()) && are_scarce(any) {
        _ = poll_until(Deadline::after(PATIENCE), "a descriptor", || {
            outcome = open();
            Ok(outcome.is_ok())
        });
    }
    outcome
}

/// What all the links of this process have in flight.
static ALL_IN_FLIGHT: AtomicU64 = AtomicU64::new(0);

/// The descriptors that one link has sent, and that its peer has yet to take from the socket.
#[derive(Default)]
pub struct InFlight {
    sent: u64,
    taken: u64,
}

impl InFlight {
    /// A link may have half as many as remain for all, so those whose peers have stopped leave room for the others.
    pub fn has_room(&self) -> bool {
        2 * (self.sent - self.taken) <= limit().saturating_sub(ALL_IN_FLIGHT.load(SeqCst))
    }

    pub fn note_sent(&mut self) {
        self.sent += 1;
        ALL_IN_FLIGHT.fetch_add(1, SeqCst);
    }

    /// `total` counts from the link's start.
    pub fn note_taken(&mut self, total: u64) {
        let total = total.clamp(self.taken, self.sent);
        ALL_IN_FLIGHT.fetch_sub(total - std::mem::replace(&mut self.taken, total), SeqCst);
    }

    /// For a link that will never hear how they end.
    pub fn forget(&mut self) {
        self.note_taken(self.sent);
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.forget();
    }
}
