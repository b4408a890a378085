//! One request's steps, from its first attempt to its memory or its refusal.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use super::admission::{Applicant, Precedence};
use super::space::MemorySpace;
use super::waitlist::{Available, Demand, Entry};
use crate::allocator::ledger::FreesBegun;
use crate::allocator::work_beside::{Role, RoleId, SpaceId, Waiter};
use crate::error::{Error, Result};
use crate::primitives::Instant;
use crate::timeline::Points;
use crate::wait::{Deadline, Signal, poll_for};

/// How long a request keeps precedence the first time. That doubles each time that it proves too short, up to a bound.
const FIRST_PERIOD: Duration = Duration::from_millis(2);
const LONGEST_PERIOD: Duration = Duration::from_secs(32);

/// Precedence for this long also holds back the requests that cannot wait.
const STRICT_PERIOD: Duration = Duration::from_millis(256);

/// A request that waits for work beside may be holding back that very work. So it keeps precedence for no longer than these,
/// and lets this many periods pass before it takes it again.
const LONGEST_MAIN_PERIOD: Duration = Duration::from_secs(1);
const LONGEST_SIDE_PERIOD: Duration = Duration::from_millis(64);
const PERIODS_BETWEEN: u32 = 2;

/// Repeats `attempt` until it gives memory or nothing more can be done.
pub fn obtain<T>(
    space: &impl MemorySpace,
    demand: Demand,
    deadline: Deadline,
    mut attempt: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    if let Some(found) = first_attempt(space, demand, RoleId::of_this_thread, &mut attempt)? {
        return Ok(found);
    }
    if !deadline.has_passed() {
        let (signal, health) = (Arc::<Signal>::default(), || space.context().driver().check_health());
        let mut request = Request::new(space, demand, Waiter::for_this_thread(), signal.clone().into());
        let is_first = signal.watch(deadline, "memory", health, || request.entry.is_first().then_some(()));
        match is_first.and_then(|()| poll_for(deadline, "memory", || request.step(&mut attempt))) {
            // The figures of a refusal say more than a timeout would.
            Err(Error::Timeout { .. }) => {}
            outcome => return outcome,
        }
    }
    last_attempt(space, demand, attempt)
}

/// As `obtain`, as a task for the reactor.
pub async fn obtain_async<T>(
    space: &impl MemorySpace,
    demand: Demand,
    deadline: Deadline,
    waiter: Option<Waiter>,
    mut attempt: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    // Futures come by the thousand, and a count costs far less than an attempt that fails.
    let if_it_may_fit = || if demand.bytes <= total_available(space) { attempt() } else { Ok(None) };
    let mut found = first_attempt(space, demand, || waiter.as_ref().map(Waiter::role_id), if_it_may_fit)?;
    if found.is_none() && !deadline.has_passed() {
        let waker = poll_fn(|context| Poll::Ready(context.waker().clone())).await;
        let mut request = Request::new(space, demand, waiter, waker);
        found = poll_fn(|context| {
            let is_first = request.entry.is_first();
            let found = if is_first { request.step(&mut attempt)? } else { None };
            if found.is_some() || deadline.has_passed() {
                return Poll::Ready(Ok::<_, Error>(found));
            }
            if !is_first {
                return space.context().events().reactor.park(deadline);
            }
            if request.precedence.is_some() || request.entry.is_urgent() {
                context.waker().wake_by_ref();
            }
            Poll::Pending
        })
        .await?;
    }
    found.map_or_else(|| last_attempt(space, demand, attempt), Ok)
}

/// None if it fails, or if others go first.
fn first_attempt<T>(
    space: &impl MemorySpace,
    demand: Demand,
    role: impl FnOnce() -> Option<RoleId>,
    attempt: impl FnOnce() -> Result<Option<T>>,
) -> Result<Option<T>> {
    if demand.bytes > space.budget() {
        return Err(space.refusal(demand.bytes));
    }
    if space.ledger().has_waiters() && !may_overtake(space, demand, demand.needs_idle(), role()) {
        return Ok(None);
    }
    attempt_as(Applicant::New, space, demand, attempt)
}

/// For a request whose time has run out. It may go ahead of those that are like it, but not of the next to be served.
fn last_attempt<T>(space: &impl MemorySpace, demand: Demand, attempt: impl FnOnce() -> Result<Option<T>>) -> Result<T> {
    check_and_hurry(space)?;
    if may_overtake(space, Demand::unique(demand.bytes), demand.needs_idle(), None)
        && let Some(found) =
            attempt_as(Applicant::OutOfTime, space, demand, || space.trim_caches().and_then(|_| attempt()))?
    {
        return Ok(found);
    }
    Err(space.refusal(demand.bytes))
}

fn attempt_as<T>(
    applicant: Applicant,
    space: &impl MemorySpace,
    demand: Demand,
    attempt: impl FnOnce() -> Result<Option<T>>,
) -> Result<Option<T>> {
    let found = space.waitlist().admission.admit(applicant, attempt).transpose()?.flatten();
    Ok(found.inspect(|_| space.waitlist().note_granted(demand.bytes)))
}

/// Whether enough is available for a request that is not on the waitlist, and it may try for that.
fn may_overtake(space: &impl MemorySpace, demand: Demand, needs_idle: bool, role: Option<RoleId>) -> bool {
    let (total, may) = (total_available(space), |available| space.waitlist().may_overtake(demand, role, available));
    // The idle part costs more to count, and matters only if the answer would be no with all of it idle.
    let may_given = |available: Available| may(available) && (demand.bytes <= available.idle || !needs_idle);
    demand.bytes <= total && (may(Available { total, idle: total }) || may_given(available(space)))
}

fn total_available(space: &impl MemorySpace) -> usize {
    space.budget().saturating_sub(space.live()).min(isize::MAX as usize)
}

fn available(space: &impl MemorySpace) -> Available {
    let total = total_available(space);
    Available { total, idle: total.saturating_sub(space.pending()) }
}

/// Fails if the device has faulted, and hurries the reclaimer's frees.
fn check_and_hurry(space: &impl MemorySpace) -> Result<()> {
    space.context().driver().check_health()?;
    if space.ledger().leaving() > 0 {
        space.context().reclaimer().hurry();
    }
    Ok(())
}

/// A request that is on the waitlist.
struct Request<'a, S> {
    space: &'a S,
    demand: Demand,
    /// Set for as long as it may wait for work beside.
    waiter: Option<Waiter>,
    /// The frees that were pending when it failed.
    frees: Option<PendingFrees>,
    /// The total that was available when it last failed.
    failed_with: usize,
    /// It is dropped before the entry, which keeps the fast paths closed.
    precedence: Option<Precedence<'a>>,
    entry: Entry<'a>,
    /// How often it has had precedence.
    periods: usize,
    period: Duration,
    /// When it came, or last took precedence or gave it up.
    since: Instant,
    /// The waitlist's count of granted bytes when it came, or last gave precedence up.
    granted_before: usize,
}

enum Outcome<T> {
    Served(T),
    /// Another request has precedence.
    HeldBack,
    Failed,
    /// It failed with the memory to itself, and nothing pending.
    FailedAlone,
}

impl<'a, S: MemorySpace> Request<'a, S> {
    fn new(space: &'a S, demand: Demand, mut waiter: Option<Waiter>, waker: Waker) -> Self {
        waiter.iter_mut().for_each(|waiter| waiter.ask_for(SpaceId(Arc::as_ptr(space.ledger()).addr()), demand.bytes));
        Self {
            space,
            demand,
            entry: space.waitlist().join(demand, waiter.as_ref().map(Waiter::role_id), waker),
            waiter,
            frees: None,
            failed_with: 0,
            precedence: None,
            periods: 0,
            period: FIRST_PERIOD,
            since: Instant::now(),
            granted_before: space.waitlist().granted(),
        }
    }

    /// For the first of the requests that are alike: does all that it can without waiting. None means call again.
    fn step<T>(&mut self, attempt: impl FnOnce() -> Result<Option<T>>) -> Result<Option<T>> {
        let (space, bytes) = (self.space, self.demand.bytes);
        check_and_hurry(space)?;
        if self.precedence.is_some() && self.since.elapsed() > self.bounded_period() {
            self.give_up_precedence();
        }
        let has_work_beside = self.waiter.as_mut().is_some_and(Waiter::has_work_beside);
        let (mut seen, mut frees_are_over) = (Available { total: total_available(space), idle: 0 }, false);
        if seen.total >= bytes {
            frees_are_over = self.frees.as_mut().is_some_and(|frees| frees.are_over(space));
            seen = available(space);
        }
        if self.entry.must_defer(seen) {
            return Ok(None);
        }
        if seen.total >= bytes {
            let frees_begun = space.ledger().frees_begun();
            match if self.would_only_race(seen) { Outcome::Failed } else { self.attempt(attempt)? } {
                Outcome::Served(found) => {
                    space.waitlist().note_granted(bytes);
                    return Ok(Some(found));
                }
                Outcome::HeldBack => return Ok(None),
                Outcome::FailedAlone if self.waiter.is_none() => return Err(space.refusal(bytes)),
                Outcome::Failed | Outcome::FailedAlone => {}
            }
            // Another request may have been served since the count, and the attempt may have sent idle memory to the reclaimer.
            seen.total = seen.total.min(total_available(space));
            seen.idle = if space.ledger().frees_begun() == frees_begun { seen.idle.min(seen.total) } else { 0 };
        }
        self.entry.note_failure(seen);
        self.failed_with = seen.total;
        if seen.total >= bytes && !frees_are_over {
            self.frees.get_or_insert_with(|| PendingFrees::now(space));
            return Ok(None);
        }
        self.frees = (seen.total >= bytes).then(|| PendingFrees::now(space));
        self.escalate(seen.total, has_work_beside).map(|()| None)
    }

    /// Whether an attempt could succeed only by a free that goes through during it, and that an older request is waiting for.
    fn would_only_race(&self, Available { total, idle }: Available) -> bool {
        let is_in_vain = idle < self.demand.bytes && (self.demand.needs_idle() || total == self.failed_with);
        is_in_vain && self.entry.does_older_await_frees()
    }

    fn attempt<T>(&self, attempt: impl FnOnce() -> Result<Option<T>>) -> Result<Outcome<T>> {
        let (space, applicant) = (self.space, Applicant::Waiting(self.entry.id));
        let attempt = || space.trim_caches().and_then(|_| attempt());
        let outcome = match &self.precedence {
            None => {
                space.waitlist().admission.admit(applicant, || Ok(attempt()?.map_or(Outcome::Failed, Outcome::Served)))
            }
            Some(precedence) => precedence.alone(|| {
                let counts = || (space.live(), space.ledger().frees_begun(), space.chunks_in_copies());
                let (before, none_pending) = (counts(), PendingFrees::now(space).are_over(space));
                Ok(match attempt()? {
                    Some(found) => Outcome::Served(found),
                    None if none_pending && before == counts() => Outcome::FailedAlone,
                    None => Outcome::Failed,
                })
            }),
        };
        outcome.unwrap_or(Ok(Outcome::HeldBack))
    }

    /// For a request that the pending frees have not served, or cannot. The error is its refusal.
    fn escalate(&mut self, available: usize, has_work_beside: bool) -> Result<()> {
        if self.waiter.take_if(|waiter| !has_work_beside || waiter.breaks_deadlock(available)).is_some() {
            self.period = FIRST_PERIOD;
        }
        if self.waiter.is_none() && self.space.cannot_fit(self.demand.bytes) {
            return Err(self.space.refusal(self.demand.bytes));
        }
        if self.precedence.is_none() && (self.waiter.is_none() || self.is_starving(available)) {
            // A starving request may never fit, so every second time it lets in the others that are waiting.
            let is_shared = self.waiter.is_some() && self.periods % 2 == 1;
            let precedence = self.entry.take_precedence(is_shared, self.bounded_period() >= STRICT_PERIOD);
            self.precedence = precedence.inspect(|_| self.since = Instant::now());
        }
        Ok(())
    }

    /// Whether it is the oldest request, and newer ones have been granted as much as it lacks.
    fn is_starving(&self, available: usize) -> bool {
        let overtaken_by = || self.space.waitlist().granted().wrapping_sub(self.granted_before);
        self.since.elapsed() >= self.period * PERIODS_BETWEEN
            && self.entry.is_oldest()
            && overtaken_by() >= self.demand.bytes.saturating_sub(available).max(1)
    }

    fn bounded_period(&self) -> Duration {
        match self.waiter.as_ref().map(|waiter| waiter.role_id().role) {
            None => self.period,
            Some(Role::Main) => self.period.min(LONGEST_MAIN_PERIOD),
            Some(Role::Side) => self.period.min(LONGEST_SIDE_PERIOD),
        }
    }

    fn give_up_precedence(&mut self) {
        (self.precedence, self.frees) = (None, None);
        (self.periods, self.period) = (self.periods + 1, LONGEST_PERIOD.min(self.period * 2));
        (self.since, self.granted_before) = (Instant::now(), self.space.waitlist().granted());
    }
}

/// The frees that were pending at some moment.
struct PendingFrees {
    work: Points,
    with_reclaimer: FreesBegun,
    /// Copies had the chunks with lower numbers.
    next_chunk: u64,
}

impl PendingFrees {
    fn now(space: &impl MemorySpace) -> Self {
        // They are read in the order that memory moves, so that none is missed on its way: a chunk may go to the reclaimer,
        // and a driver pool's memory goes from there to a free in stream order.
        let (next_chunk, with_reclaimer) = (space.chunks_in_copies().end, space.ledger().frees_begun());
        Self { work: space.unfinished(), with_reclaimer, next_chunk }
    }

    /// Asks the driver about them, and keeps what is still worth waiting for.
    fn are_over(&mut self, space: &impl MemorySpace) -> bool {
        self.work.refresh();
        self.work.retain(|point| !point.is_over() && !point.is_out_of_reach());
        self.work.is_empty()
            && space.ledger().have_ended(self.with_reclaimer)
            && space.chunks_in_copies().start >= self.next_chunk
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Device;

    #[test]
    fn a_request_that_loses_every_race_is_served_once_it_is_alone() {
        let device = Device::simulated().unwrap();
        let space = device.allocators().unwrap();
        let can_a_rival_come = || space.waitlist().admission.admit(Applicant::New, || ()).is_some();
        obtain(space, Demand::unique(1), Deadline::Never, || Ok((!can_a_rival_come()).then_some(()))).unwrap();
    }
}
