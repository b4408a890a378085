//! Living within the limit on descriptors, which bounds both those that a process has open and those that its user has in
//! flight in all sockets together.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use rustix::process::{Resource, getrlimit};

use super::socket::SHORT_WAIT;
use crate::error::{Error, Result};
use crate::wait::{Deadline, poll_until};

/// A program may change it at any time.
pub fn limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// Whether descriptors are too scarce to keep this one. The upper half of the numbers, and the last that is free, are left to
/// the program.
pub fn are_scarce(descriptor: impl AsFd) -> bool {
    // A copy gets the lowest number that is free.
    let Ok(copy) = descriptor.as_fd().try_clone_to_owned() else { return true };
    u64::from(descriptor.as_fd().as_raw_fd().max(copy.as_raw_fd()).cast_unsigned()) >= limit() / 2
}

/// Makes a call that opens a descriptor. If there is none, others may be about to close, so it is tried again for a while.
/// `any` is one that is open.
pub fn open_with_retries<T>(any: impl AsFd, mut open: impl FnMut() -> Result<T>) -> Result<T> {
    let mut outcome = open();
    let may_lack_one = match outcome {
        Err(Error::Unavailable { .. }) => true,
        // The driver has no code for this cause.
        Err(Error::Driver { .. }) => are_scarce(any),
        _ => false,
    };
    if may_lack_one {
        _ = poll_until(Deadline::after(SHORT_WAIT), "a descriptor", || {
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
