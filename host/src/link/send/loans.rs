//! The loans that the peer has not returned.

use std::collections::HashMap;
use std::sync::Arc;

use super::outbox::Outbox;
use crate::buffer::ReplayBan;
use crate::error::{Error, Result};
use crate::link::transport::message::Serial;
use crate::primitives::Mutex;
use crate::wait::Signal;

/// Each loan has its own, so that a return wakes only those who wait for it.
#[derive(Default)]
pub struct Status {
    /// What a wait gives.
    pub outcome: Option<Result<()>>,
    /// Whether the peer is sure to read the buffer no more.
    pub is_over: bool,
}

/// No waiter is woken under its lock.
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
    /// The graphs that write the buffer may not replay. Each ban keeps the link open, so that dropping the `Link` and the
    /// `Loan` does not lift it while the peer still reads.
    bans: Vec<(ReplayBan, Arc<Outbox>)>,
}

impl Loans {
    /// It comes before the loan is sent, since the return may come at once.
    pub fn open(&self, loan: Serial, bans: Vec<ReplayBan>, outbox: &Arc<Outbox>) -> Result<Arc<Signal<Status>>> {
        let bans = bans.into_iter().map(|ban| (ban, outbox.clone())).collect();
        let (status, mut table) = (Arc::<Signal<Status>>::default(), self.0.lock());
        table.failure.clone().map_or(Ok(()), Err)?;
        table.open.insert(loan, OpenLoan { status: status.clone(), bans });
        Ok(status)
    }

    /// For a loan that has been returned, or was never sent.
    pub fn close(&self, loan: Serial) {
        let open = self.0.lock().open.remove(&loan);
        if let Some(OpenLoan { status, bans }) = open {
            drop(bans);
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
