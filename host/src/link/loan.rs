//! A buffer that another process may read, and a link's table of them.

use std::collections::HashMap;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Pod;

use super::message::Serial;
use super::outbox::Outbox;
use crate::buffer::{Buffer, ReplayBan};
use crate::error::{Error, Refused, Result};
use crate::primitives::Mutex;
use crate::wait::{Deadline, Signal};

/// A buffer that has been [lent](super::Link::lend). It can be read meanwhile, and written again once it has been
/// reclaimed. Dropping it does not wait, and the other process can go on reading.
#[must_use = "the buffer can be written again only by reclaiming it"]
pub struct Loan<T> {
    pub(super) buffer: Buffer<T>,
    pub(super) status: Arc<Signal<Status>>,
    /// It keeps the link open, so that the return is heard.
    pub(super) outbox: Arc<Outbox>,
}

/// Each loan has its own, so that a return wakes only those who wait for it.
#[derive(Default)]
pub struct Status {
    /// What a wait gives.
    outcome: Option<Result<()>>,
    /// Whether the peer is sure to read the buffer no more.
    is_over: bool,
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
        self.status()?.taken(std::future::pending(), |status| status.outcome.clone()).await?
    }

    /// The buffer, if the loan has been returned or the other process has died. Otherwise the error is
    /// [`OnLoan`](Error::OnLoan). It never waits.
    pub fn reclaim(self) -> Result<Buffer<T>, Refused<Self>> {
        match self.status().map(|status| status.read(|status| status.is_over)) {
            Ok(true) => Ok(self.buffer),
            outcome => Err(Refused::new(outcome.err().unwrap_or(Error::OnLoan), self)),
        }
    }

    fn wait_until(&self, deadline: Deadline) -> Result<()> {
        self.status()?.wait(deadline, "the loan to be returned", || Ok(()), |status| status.outcome.clone())?
    }

    fn status(&self) -> Result<&Signal<Status>> {
        self.outbox.device.context().process().check().map(|()| &*self.status)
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

/// The loans that the peer has not returned. No waiter is woken under its lock.
#[derive(Default)]
pub struct Loans(Mutex<Table>);

#[derive(Default)]
struct Table {
    open: HashMap<Serial, OpenLoan>,
    /// Why there can be no more.
    failure: Option<Error>,
}

struct OpenLoan {
    status: Arc<Signal<Status>>,
    /// Each keeps the link open, so that only the peer lifts it.
    embargoes: Vec<(ReplayBan, Arc<Outbox>)>,
}

impl Loans {
    /// It comes before the loan is sent, since the return may come at once.
    pub fn open(&self, loan: Serial, embargoes: Vec<ReplayBan>, outbox: &Arc<Outbox>) -> Result<Arc<Signal<Status>>> {
        let embargoes = embargoes.into_iter().map(|embargo| (embargo, outbox.clone())).collect();
        let (status, mut table) = (Arc::<Signal<Status>>::default(), self.0.lock());
        table.failure.clone().map_or(Ok(()), Err)?;
        table.open.insert(loan, OpenLoan { status: status.clone(), embargoes });
        Ok(status)
    }

    /// For a loan that has been returned, or was never sent.
    pub fn close(&self, loan: Serial) {
        let open = self.0.lock().open.remove(&loan);
        if let Some(OpenLoan { status, embargoes }) = open {
            drop(embargoes);
            status.change(|status| *status = Status { outcome: Some(Ok(())), is_over: true });
        }
    }

    /// Ends the waits. The peer may still be reading.
    pub fn fail(&self, error: &Error) {
        let mut table = self.0.lock();
        if table.failure.is_none() {
            table.failure = Some(error.clone());
            let statuses = Vec::from_iter(table.open.values().map(|open| open.status.clone()));
            drop(table);
            statuses.iter().for_each(|status| status.change(|status| status.outcome = Some(Err(error.clone()))));
        }
    }

    /// For a peer that can read nothing any more. Whoever hears of that from one loan can reclaim them all.
    pub fn close_all(&self, error: &Error) {
        let mut table = self.0.lock();
        let (error, open) = (table.failure.get_or_insert(error.clone()).clone(), std::mem::take(&mut table.open));
        drop(table);
        let statuses = Vec::from_iter(open.into_values().map(|open| open.status));
        statuses.iter().for_each(|status| status.change(|status| status.is_over = true));
        statuses.iter().for_each(|status| status.change(|status| status.outcome = Some(Err(error.clone()))));
    }
}
