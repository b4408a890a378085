//! The one out-of-memory sequence, for every source of device memory and for pinned memory.
//!
//! An attempt does all that needs no waiting. A request repeats it while the frees that were pending go through, and
//! while work beside may end. It polls, so a free has nobody to wake, and memory freed by other programs is seen too.
//!
//! Other threads may take what those frees gave, so a failure after them proves nothing. A request is refused only if
//! a count shows that it cannot fit, or if it fails with the memory to itself and nothing pending.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use super::beside::Waiter;
use super::ledger::{Departures, Ledger};
use super::turnstile::Turn;
use crate::context::Context;
use crate::error::{Error, Result};
use crate::primitives::Instant;
use crate::timeline::Points;
use crate::wait::{Deadline, poll_until};

/// How long a request may at first keep all others out. It doubles each time that it proves too short.
const FIRST_PATIENCE: Duration = Duration::from_millis(2);

/// From this patience on, it also keeps out the requests that cannot wait, although they then fail.
const STRICT_PATIENCE: Duration = Duration::from_millis(256);

/// One kind of memory, with all its sources.
pub trait Supply {
    fn context(&self) -> &Context;

    fn ledger(&self) -> &Ledger;

    /// The most that could ever be held.
    fn budget(&self) -> usize;

    /// The bytes that live buffers asked for, at one moment.
    fn live(&self) -> usize;

    /// Whether a count at one moment shows that no free which is pending can make room for `bytes`.
    fn cannot_fit(&self, bytes: usize) -> bool;

    /// The work that keeps cached memory from being given back.
    fn unfinished(&self) -> Points;

    /// Gives back the caches that an attempt does not reach.
    fn trim_caches(&self) -> Result<usize>;

    fn refusal(&self, bytes: usize) -> Error;
}

/// Repeats `attempt` until it gives memory or nothing more can be done.
pub fn obtain<T>(
    supply: &impl Supply,
    bytes: usize,
    deadline: Deadline,
    mut attempt: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    let mut found = first_attempt(supply, bytes, deadline, &mut attempt)?;
    if found.is_none() {
        let mut request = Request::new(supply, bytes, Waiter::for_this_thread());
        let outcome = poll_until(deadline, "memory", || {
            request.step(&mut attempt).map(|it| found = it).map(|()| found.is_some())
        });
        // A request that ran out of time is better told what there was than that it waited.
        outcome.or_else(|error| if matches!(error, Error::Timeout { .. }) { Ok(()) } else { Err(error) })?;
    }
    found.ok_or_else(|| supply.refusal(bytes))
}

/// As `obtain`, as a task for the reactor.
pub async fn obtain_in_steps<T>(
    supply: &impl Supply,
    bytes: usize,
    deadline: Deadline,
    waiter: Option<Waiter>,
    mut attempt: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    if let Some(found) = first_attempt(supply, bytes, deadline, &mut attempt)? {
        return Ok(found);
    }
    let mut request = Request::new(supply, bytes, waiter);
    poll_fn(move |context| match request.step(&mut attempt)? {
        Some(found) => Poll::Ready(Ok(found)),
        None if deadline.remaining("memory").is_err() => Poll::Ready(Err(supply.refusal(bytes))),
        None => {
            // It is keeping all other requests out.
            if matches!(request.stage, Stage::Alone(..)) {
                context.waker().wake_by_ref();
            }
            Poll::Pending
        }
    })
    .await
}

fn first_attempt<T>(
    supply: &impl Supply,
    bytes: usize,
    deadline: Deadline,
    mut attempt: impl FnMut() -> Result<Option<T>>,
) -> Result<Option<T>> {
    if bytes > supply.budget() {
        return Err(supply.refusal(bytes));
    }
    let turnstile = &supply.ledger().turnstile;
    match turnstile.pass() {
        Some(_pass) => attempt(),
        None if matches!(deadline, Deadline::Never) => Ok(None),
        None => turnstile.slip_in(attempt).transpose().map(Option::flatten),
    }
}

struct Request<'a, S> {
    supply: &'a S,
    bytes: usize,
    stage: Stage<'a>,
    waiter: Option<Waiter>,
    patience: Duration,
}

enum Stage<'a> {
    /// Beside other requests, it waits for these frees.
    Sharing(Points, Departures),
    /// It has kept other requests out since then.
    Alone(Turn<'a>, Instant),
}

impl Stage<'_> {
    fn sharing(supply: &impl Supply) -> Self {
        // The janitor first: a pool's memory goes from there to the pool's own frees.
        let departures = supply.ledger().departures();
        Self::Sharing(supply.unfinished(), departures)
    }
}

impl<'a, S: Supply> Request<'a, S> {
    fn new(supply: &'a S, bytes: usize, waiter: Option<Waiter>) -> Self {
        Self { supply, bytes, stage: Stage::sharing(supply), waiter, patience: FIRST_PATIENCE }
    }

    /// Does all that it can without waiting. None means that it is to be called again.
    fn step<T>(&mut self, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<Option<T>> {
        let (supply, mut found) = (self.supply, None);
        let is_last = self.look(|| {
            supply.trim_caches()?;
            found = attempt()?;
            Ok(found.is_some())
        })?;
        if is_last && found.is_none() { Err(supply.refusal(self.bytes)) } else { Ok(found) }
    }

    /// Makes an attempt if it may, and returns whether there is to be no other.
    fn look(&mut self, succeeds: impl FnOnce() -> Result<bool>) -> Result<bool> {
        let (supply, ledger) = (self.supply, self.supply.ledger());
        supply.context().driver().check_health()?;
        if ledger.leaving() > 0 {
            supply.context().janitor().hurry();
        }
        match &mut self.stage {
            Stage::Sharing(work, departures) => {
                let has_waited = supply.live().saturating_add(self.bytes) > supply.budget()
                    || is_over(work) && ledger.have_arrived(*departures);
                let Some(pass) = ledger.turnstile.pass() else { return Ok(false) };
                let work_may_help = has_waited && self.waiter.as_mut().is_some_and(Waiter::may_wait);
                if succeeds()? || !has_waited {
                    return Ok(false);
                }
                drop(pass);
                Ok(self.escalate(work_may_help))
            }
            Stage::Alone(turn, since) => {
                let is_last = turn.alone(|| {
                    let before = (supply.live(), ledger.departures());
                    let was_quiet = ledger.have_arrived(before.1) && is_over(&mut supply.unfinished());
                    succeeds().map(|has| has || was_quiet && before == (supply.live(), ledger.departures()))
                });
                if is_last.transpose()? == Some(true) {
                    return Ok(true);
                }
                // What it is waiting for may be stalled, and that is to hold up no other request.
                if since.elapsed() > self.patience {
                    (self.stage, self.patience) = (Stage::sharing(supply), self.patience * 2);
                }
                Ok(false)
            }
        }
    }

    /// For a request that has waited for the frees, and failed. Returns whether that is final.
    fn escalate(&mut self, work_may_help: bool) -> bool {
        if let Some(waiter) = self.waiter.as_ref().filter(|_| work_may_help) {
            waiter.note_stuck();
            self.stage = Stage::sharing(self.supply);
            return false;
        }
        self.waiter = None;
        if self.supply.cannot_fit(self.bytes) {
            return true;
        }
        if let Some(turn) = self.supply.ledger().turnstile.turn(self.patience >= STRICT_PATIENCE) {
            self.stage = Stage::Alone(turn, Instant::now());
        }
        false
    }
}

/// Asks about `work`, and keeps what is worth waiting for.
fn is_over(work: &mut Points) -> bool {
    work.refresh();
    work.retain(|point| !point.is_over() && !point.is_out_of_reach());
    work.is_empty()
}
