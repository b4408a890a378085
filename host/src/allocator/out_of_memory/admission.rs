//! Which requests may make an attempt now.
//!
//! Usually all of them may, side by side. But one waiting request at a time can take [`Precedence`], which holds newer
//! requests back. It does so to learn whether it fails with the memory to itself, or because newer requests keep taking what
//! it lacks. The free that it waits for may be behind a stalled stream, so it always gives precedence up after a while.

use crate::primitives::Ordering::SeqCst;
use crate::primitives::{AtomicU64, AtomicUsize, Mutex};

/// Numbers the waiting requests in the order that they came, from 1.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct RequestId(pub u64);

const NO_PRECEDENCE: u64 = 0;
/// Set if the requests that cannot wait are held back too, although they then fail.
const STRICT: u64 = 1 << 63;

#[derive(Default)]
pub struct Admission {
    /// While a request has precedence, the newest `RequestId` that is still admitted, and perhaps `STRICT`.
    precedence: AtomicU64,
    /// How many attempts are under way that began while no request had precedence.
    running: AtomicUsize,
    /// Held for each of the other attempts.
    one_at_a_time: Mutex<()>,
}

/// While it lives, newer requests are held back.
pub struct Precedence<'a>(&'a Admission);

/// Whose attempt it is.
#[derive(Clone, Copy)]
pub enum Applicant {
    /// A request that can join the waitlist if it is held back.
    New,
    Waiting(RequestId),
    /// A request that fails if it is held back.
    OutOfTime,
}

impl Admission {
    /// Runs `attempt`, unless another request's precedence holds `applicant` back.
    pub fn admit<R>(&self, applicant: Applicant, attempt: impl FnOnce() -> R) -> Option<R> {
        struct Running<'a>(&'a AtomicUsize);
        impl Drop for Running<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(1, SeqCst);
            }
        }

        // It is read before the count too, so that those who are held back do not keep the count from reaching zero.
        let mut precedence = self.precedence.load(SeqCst);
        if precedence == NO_PRECEDENCE {
            self.running.fetch_add(1, SeqCst);
            let _running = Running(&self.running);
            precedence = self.precedence.load(SeqCst);
            if precedence == NO_PRECEDENCE {
                return Some(attempt());
            }
        }
        let is_admitted = match applicant {
            Applicant::New => false,
            Applicant::Waiting(RequestId(id)) => id <= precedence & !STRICT,
            Applicant::OutOfTime => precedence & STRICT == 0,
        };
        let _one_at_a_time = is_admitted.then(|| self.one_at_a_time.lock())?;
        Some(attempt())
    }

    /// Holds back the requests after `last_admitted`, unless some request has precedence already. Callers exclude one another.
    pub fn take_precedence(
        &self,
        is_strict: bool,
        last_admitted: impl FnOnce() -> RequestId,
    ) -> Option<Precedence<'_>> {
        (self.precedence.load(SeqCst) == NO_PRECEDENCE).then(|| {
            self.precedence.fetch_or(last_admitted().0 | if is_strict { STRICT } else { 0 }, SeqCst);
            Precedence(self)
        })
    }
}

impl Precedence<'_> {
    /// Runs `attempt` with no other under way, unless one that began earlier still is.
    pub fn alone<R>(&self, attempt: impl FnOnce() -> R) -> Option<R> {
        let _one_at_a_time = self.0.one_at_a_time.lock();
        (self.0.running.load(SeqCst) == 0).then(attempt)
    }
}

impl Drop for Precedence<'_> {
    fn drop(&mut self) {
        self.0.precedence.swap(NO_PRECEDENCE, SeqCst);
    }
}
