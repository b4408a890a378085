//! A buffer that another process may read.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Pod;

use super::send::loans::Status;
use super::send::outbox::Outbox;
use crate::buffer::Buffer;
use crate::driver::ProcessLocal;
use crate::error::{Error, Refused, Result};
use crate::wait::{Signal, Wait, block};

/// A buffer that has been [lent](super::Link::lend). It can be read meanwhile, and written again once it has been
/// reclaimed. Dropping it does not wait, and the other process can go on reading. The memory then stays, in neither
/// process's statistics, until that process is done.
#[must_use = "the buffer can be written again only by reclaiming it"]
pub struct Loan<T> {
    pub(super) buffer: Buffer<T>,
    pub(super) status: Arc<Signal<Status>>,
    /// It keeps the link open, so that the return is heard.
    pub(super) outbox: ProcessLocal<Arc<Outbox>>,
}

impl<T: Pod> Loan<T> {
    /// Blocks until the other process has dropped what it received, and its work on that has finished. If that process
    /// goes first, the error is [`PeerGone`](Error::PeerGone).
    pub fn wait(&self) -> Result<()> {
        block(self.returned(Wait::FOREVER))
    }

    /// As [`wait`](Self::wait), for `timeout` at most.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<()> {
        block(self.returned(Wait::at_most(timeout)))
    }

    /// As [`wait`](Self::wait), as a future.
    pub async fn wait_async(&self) -> Result<()> {
        self.returned(Wait::Awaited).await
    }

    /// The buffer, if the loan has been returned or the other process has died. Otherwise the error is
    /// [`OnLoan`](Error::OnLoan), also after a fault of that process's device. It never waits.
    pub fn reclaim(self) -> Result<Buffer<T>, Refused<Self>> {
        match self.status().map(|status| status.read(|status| status.is_over)) {
            Ok(true) => Ok(self.buffer),
            outcome => Err(Refused::new(outcome.err().unwrap_or(Error::OnLoan), self)),
        }
    }

    async fn returned(&self, wait: Wait) -> Result<()> {
        self.status()?.until(wait, "the loan to be returned", None, |status| status.outcome.clone()).await?
    }

    fn status(&self) -> Result<&Signal<Status>> {
        self.outbox.get().map(|_| &*self.status)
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
