//! A buffer that another process may read.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Pod;

use super::inbox::Inbox;
use super::message::Serial;
use super::wire::Wire;
use crate::error::{Error, Refused, Result};
use crate::memory::Buffer;
use crate::signal::Signal;
use crate::wait::Deadline;

/// A buffer that has been [lent](super::Link::lend). It can be read meanwhile, and written again once it has been
/// reclaimed. Dropping it does not wait, and the other process can go on reading.
#[must_use = "the buffer can be written again only by reclaiming it"]
pub struct Loan<T> {
    pub(super) buffer: Buffer<T>,
    pub(super) serial: Serial,
    pub(super) inbox: Arc<Signal<Inbox>>,
    pub(super) wire: Arc<Wire>,
}

impl<T: Pod> Loan<T> {
    /// Blocks until the other process has dropped what it received, and its work on that has finished. If that process
    /// goes first, the error is [`PeerGone`](Error::PeerGone).
    pub fn wait(&self) -> Result<()> {
        self.wait_until(Deadline::Never)
    }

    /// As [`wait`](Self::wait), for `timeout` at most.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<()> {
        self.wait_until(Deadline::after(timeout))
    }

    /// As [`wait`](Self::wait), as a future.
    pub async fn wait_async(&self) -> Result<()> {
        self.inbox()?.taken(std::future::pending(), |inbox| self.outcome(inbox)).await?
    }

    /// The buffer, if the loan has been returned or the other process has died. Otherwise the error is
    /// [`OnLoan`](Error::OnLoan). It never waits.
    pub fn reclaim(self) -> Result<Buffer<T>, Refused<Self>> {
        match self
            .inbox()
            .map(|inbox| inbox.read(|inbox| inbox.is_peer_dead || !inbox.loans.contains_key(&self.serial)))
        {
            Ok(true) => Ok(self.buffer),
            outcome => Err(Refused::new(outcome.err().unwrap_or(Error::OnLoan), self)),
        }
    }

    fn wait_until(&self, deadline: Deadline) -> Result<()> {
        self.inbox()?.wait(deadline, "the loan to be returned", || Ok(()), |inbox| self.outcome(inbox))?
    }

    fn outcome(&self, inbox: &Inbox) -> Option<Result<()>> {
        if inbox.loans.contains_key(&self.serial) { inbox.failure.clone().map(Err) } else { Some(Ok(())) }
    }

    fn inbox(&self) -> Result<&Signal<Inbox>> {
        self.wire.device.context().process().check().map(|()| &*self.inbox)
    }
}

impl<T> Deref for Loan<T> {
    type Target = Buffer<T>;

    fn deref(&self) -> &Buffer<T> {
        &self.buffer
    }
}

impl<T: Pod> fmt::Debug for Loan<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Loan").field(&self.buffer).finish()
    }
}
