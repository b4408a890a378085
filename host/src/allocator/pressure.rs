//! The one out-of-memory sequence, for every source of device memory and for pinned memory.
//!
//! An attempt does all that needs no waiting. A request repeats it while the frees that were pending go through, and
//! while work beside may end. It polls, so a free has nobody to wake, and memory freed by other programs is seen too.
//!
//! Other threads may take what those frees gave, so a failure after them proves nothing. A request is refused only if
//! a count shows that it cannot fit, or if it fails with the memory to itself and nothing pending.

use std::future::poll_fn;
use std::ops::Range;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use super::Source;
use super::beside::{Party, Role, SupplyId, Waiter};
use super::ledger::{Departures, Ledger};
use super::turnstile::{Place, Terms, Turn};
use super::waitlist::{Kind, Line, Room};
use crate::error::{Error, Result};
use crate::primitives::Instant;
use crate::timeline::{Context, Points, Queue};
use crate::wait::{Deadline, Signal, poll_until};

/// How long a request may at first hold back the new ones. It doubles each time that it proves too short, up to a bound.
const FIRST_PATIENCE: Duration = Duration::from_millis(2);
const MOST_PATIENCE: Duration = Duration::from_secs(32);

/// A turn this long also keeps out the requests that cannot wait, although they then fail.
const STRICT_TURN: Duration = Duration::from_millis(256);

/// A request that waits for work beside may need that very work to go on. So its turns are no longer than these, and the
/// time between two is this many times its patience.
const LONGEST_MAIN_TURN: Duration = Duration::from_secs(1);
const LONGEST_SIDE_TURN: Duration = Duration::from_millis(64);
const REST_PER_PATIENCE: u32 = 2;

/// One kind of memory, with all its sources.
pub trait Supply {
    fn context(&self) -> &Context;

    fn ledger(&self) -> &Ledger;

    /// The most that could ever be held.
    fn budget(&self) -> usize;

    /// The bytes that live buffers asked for, at one moment.
    fn live(&self) -> usize;

    /// The bytes that no buffer has, and that work or a copy may still use, or that are on their way back to the driver.
    fn pending(&self) -> usize;

    /// Whether a count at one moment shows that no free which is pending can make room for `bytes`.
    fn cannot_fit(&self, bytes: usize) -> bool;

    /// The work that keeps cached memory from being given back.
    fn unfinished(&self) -> Points;

    /// The numbers of the chunks that blocking copies have in hand, from the oldest up to the next to be taken.
    fn chunks_in_hand(&self) -> Range<u64> {
        0..0
    }

    /// Gives back the caches that an attempt does not reach.
    fn trim_caches(&self) -> Result<usize>;

    fn refusal(&self, bytes: usize) -> Error;
}

/// What a request asks for.
#[derive(Clone, Copy)]
pub struct Demand {
    pub bytes: usize,
    /// None if it is like no other.
    pub kind: Option<Kind>,
}

impl From<usize> for Demand {
    fn from(bytes: usize) -> Self {
        Self { bytes, kind: None }
    }
}

impl Demand {
    pub fn on_device(queue: &Queue, bytes: usize, source: Source) -> Self {
        Self { bytes, kind: Some(Kind::Device { bytes, source, stream: queue.timeline() }) }
    }

    /// Whether it is sure that no memory serves it which is behind unfinished work.
    fn needs_idle(self) -> bool {
        matches!(self.kind, Some(Kind::Pinned { .. } | Kind::Device { source: Source::Plain | Source::Shareable, .. }))
    }

    fn line(self, party: Option<Party>) -> Option<Line> {
        self.kind.map(|kind| Line(kind, party))
    }
}

/// Repeats `attempt` until it gives memory or nothing more can be done.
pub fn obtain<T>(
    supply: &impl Supply,
    demand: impl Into<Demand>,
    deadline: Deadline,
    mut attempt: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    let demand = demand.into();
    let mut found = first_attempt(supply, demand, Party::of_this_thread, &mut attempt)?;
    if found.is_none() && !deadline.has_passed() {
        let (signal, health) = (Arc::<Signal>::default(), || supply.context().driver().check_health());
        let mut request = Request::new(supply, demand, Waiter::for_this_thread(), signal.clone().into());
        let at_front = signal.watch(deadline, "memory", health, || request.place.is_first_in_line().then_some(()));
        let step = || request.step(&mut attempt).map(|it| found = it).map(|()| found.is_some());
        match at_front.and_then(|()| poll_until(deadline, "memory", step)) {
            // A request that ran out of time is better told what there was than that it waited.
            Ok(()) | Err(Error::Timeout { .. }) => {}
            Err(error) => return Err(error),
        }
    }
    found.map_or_else(|| last_attempt(supply, demand, attempt), Ok)
}

/// As `obtain`, as a task for the reactor that stands in none of its lines.
pub async fn obtain_in_steps<T>(
    supply: &impl Supply,
    demand: impl Into<Demand>,
    deadline: Deadline,
    waiter: Option<Waiter>,
    mut attempt: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    let demand = demand.into();
    // Futures come in crowds, and a count costs far less than an attempt that fails.
    let if_there_is_room = || if demand.bytes <= room(supply) { attempt() } else { Ok(None) };
    let mut found = first_attempt(supply, demand, || waiter.as_ref().map(Waiter::party), if_there_is_room)?;
    if found.is_none() && !deadline.has_passed() {
        let waker = poll_fn(|context| Poll::Ready(context.waker().clone())).await;
        let mut request = Request::new(supply, demand, waiter, waker);
        found = poll_fn(|context| {
            let is_first = request.place.is_first_in_line();
            let found = if is_first { request.step(&mut attempt)? } else { None };
            if found.is_some() || deadline.has_passed() {
                return Poll::Ready(Ok::<_, Error>(found));
            }
            if !is_first {
                return supply.context().events().reactor.park(deadline);
            }
            if request.turn.is_some() || request.place.is_urgent() {
                context.waker().wake_by_ref();
            }
            Poll::Pending
        })
        .await?;
    }
    found.map_or_else(|| last_attempt(supply, demand, attempt), Ok)
}

/// What the budget leaves beside the live buffers, up to the most that can be asked for.
fn room(supply: &impl Supply) -> usize {
    supply.budget().saturating_sub(supply.live()).min(isize::MAX as usize)
}

/// As `room`, with the part that is idle. That costs more to count.
fn room_in_full(supply: &impl Supply) -> Room {
    let total = room(supply);
    Room { total, idle: total.saturating_sub(supply.pending()) }
}

/// Whether a request that is not on the waitlist has room, and may try for it.
fn may_overtake(supply: &impl Supply, demand: Demand, line: Option<Line>) -> bool {
    let (total, lets_pass) = (room(supply), |room| supply.ledger().turnstile.lets_pass(demand.bytes, line, room));
    let may_contend = |room: Room| lets_pass(room) && (demand.bytes <= room.idle || !demand.needs_idle());
    demand.bytes <= total && (lets_pass(Room { total, idle: total }) || may_contend(room_in_full(supply)))
}

/// None if it fails, or if others go first.
fn first_attempt<T>(
    supply: &impl Supply,
    demand: Demand,
    party: impl FnOnce() -> Option<Party>,
    attempt: impl FnMut() -> Result<Option<T>>,
) -> Result<Option<T>> {
    let (bytes, turnstile) = (demand.bytes, &supply.ledger().turnstile);
    if bytes > supply.budget() {
        return Err(supply.refusal(bytes));
    }
    if turnstile.has_waiters() && !may_overtake(supply, demand, demand.line(party())) {
        return Ok(None);
    }
    Ok(turnstile.pass(attempt).transpose()?.flatten().inspect(|_| turnstile.note_granted(bytes)))
}

/// For a request whose time has run out. It waits for no line and no turn, but it takes nothing that is owed.
fn last_attempt<T>(supply: &impl Supply, demand: Demand, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    check_supply(supply)?;
    let (bytes, turnstile, may_try) = (demand.bytes, &supply.ledger().turnstile, may_overtake(supply, demand, None));
    let outcome = may_try.then(|| turnstile.pass_unless_strict(|| supply.trim_caches().and_then(|_| attempt())));
    let found = outcome.flatten().transpose()?.flatten();
    found.inspect(|_| turnstile.note_granted(bytes)).ok_or_else(|| supply.refusal(bytes))
}

/// Fails if the device has faulted, and hurries the frees that are on their way.
fn check_supply(supply: &impl Supply) -> Result<()> {
    supply.context().driver().check_health()?;
    if supply.ledger().leaving() > 0 {
        supply.context().janitor().hurry();
    }
    Ok(())
}

/// A request that is waiting.
struct Request<'a, S> {
    supply: &'a S,
    demand: Demand,
    /// While it may wait for work beside.
    waiter: Option<Waiter>,
    /// Those that were pending when it failed.
    frees: Option<Frees>,
    /// The room that it last failed with.
    failed_with: usize,
    turn: Option<Turn<'a>>,
    place: Place<'a>,
    patience: Duration,
    /// How many turns it has had.
    turns: usize,
    /// When its turn began, or else when the last one ended or the request came.
    since: Instant,
    /// What had been granted to others when the last one ended or the request came.
    granted_before: usize,
}

enum Attempt<T> {
    Served(T),
    /// Another's turn kept it out.
    HeldBack,
    Failed,
    /// It failed with the memory to itself, and nothing pending.
    FailedAlone,
}

impl<'a, S: Supply> Request<'a, S> {
    fn new(supply: &'a S, demand: Demand, mut waiter: Option<Waiter>, waker: Waker) -> Self {
        let (bytes, ledger) = (demand.bytes, supply.ledger());
        waiter.iter_mut().for_each(|waiter| waiter.ask_for(SupplyId(std::ptr::from_ref(ledger).addr()), bytes));
        let place = ledger.turnstile.join(bytes, demand.line(waiter.as_ref().map(Waiter::party)), waker);
        let (patience, since, granted_before) = (FIRST_PATIENCE, Instant::now(), ledger.turnstile.granted());
        Self {
            supply,
            demand,
            waiter,
            frees: None,
            failed_with: 0,
            turn: None,
            place,
            patience,
            turns: 0,
            since,
            granted_before,
        }
    }

    /// For the first of a line: does all that it can without waiting. None means that it is to be called again.
    fn step<T>(&mut self, attempt: impl FnMut() -> Result<Option<T>>) -> Result<Option<T>> {
        let (supply, bytes) = (self.supply, self.demand.bytes);
        check_supply(supply)?;
        // What it is waiting for may be stalled, and that is to hold up no other request.
        if self.turn.is_some() && self.since.elapsed() > self.turn_length() {
            self.end_turn();
        }
        let has_work_beside = self.waiter.as_mut().is_some_and(Waiter::has_work_beside);
        let (mut room, mut has_waited) = (Room { total: room(supply), idle: 0 }, false);
        if room.total >= bytes {
            has_waited = self.frees.as_mut().is_some_and(|frees| frees.are_over(supply));
            room = room_in_full(supply);
        }
        if self.place.must_defer(room) {
            return Ok(None);
        }
        if room.total >= bytes {
            let departures = supply.ledger().departures();
            let outcome = if self.would_only_race(room) { Attempt::Failed } else { self.attempt(attempt)? };
            match outcome {
                Attempt::Served(found) => {
                    supply.ledger().turnstile.note_granted(bytes);
                    return Ok(Some(found));
                }
                Attempt::HeldBack => return Ok(None),
                Attempt::FailedAlone if self.waiter.is_none() => return Err(supply.refusal(bytes)),
                Attempt::Failed | Attempt::FailedAlone => {}
            }
            // Another request may have been served since the count, and idle memory may have to go by way of the driver.
            room.total = room.total.min(self::room(supply));
            room.idle = if supply.ledger().departures() == departures { room.idle.min(room.total) } else { 0 };
        }
        self.place.note_failure(room);
        self.failed_with = room.total;
        if room.total >= bytes && !has_waited {
            self.frees.get_or_insert_with(|| Frees::pending(supply));
            return Ok(None);
        }
        self.frees = (room.total >= bytes).then(|| Frees::pending(supply));
        self.escalate(room.total, has_work_beside).map(|()| None)
    }

    /// Whether an attempt could succeed only by a free that goes through during it, and that an older request is waiting for.
    fn would_only_race(&self, room: Room) -> bool {
        let is_in_vain = room.idle < self.demand.bytes && (self.demand.needs_idle() || room.total == self.failed_with);
        is_in_vain && self.place.is_behind_unlucky()
    }

    fn attempt<T>(&self, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<Attempt<T>> {
        let (supply, ledger) = (self.supply, self.supply.ledger());
        let mut attempt_or = |failure| {
            supply.trim_caches()?;
            Ok(attempt()?.map_or(failure, Attempt::Served))
        };
        let outcome = match &self.turn {
            None => self.place.pass(|| attempt_or(Attempt::Failed)),
            Some(turn) => turn.alone(|| {
                let counts = || (supply.live(), ledger.departures(), supply.chunks_in_hand());
                let before = counts();
                let was_quiet = Frees::pending(supply).are_over(supply);
                attempt_or(Attempt::FailedAlone).map(|outcome| match outcome {
                    Attempt::FailedAlone if !was_quiet || before != counts() => Attempt::Failed,
                    outcome => outcome,
                })
            }),
        };
        outcome.unwrap_or(Ok(Attempt::HeldBack))
    }

    /// For a request that the pending frees have not served, or cannot. The error is its refusal.
    fn escalate(&mut self, room: usize, has_work_beside: bool) -> Result<()> {
        if self.waiter.take_if(|waiter| !has_work_beside || waiter.gives_way(room)).is_some() {
            self.patience = FIRST_PATIENCE;
        }
        if self.waiter.is_none() && self.supply.cannot_fit(self.demand.bytes) {
            return Err(self.supply.refusal(self.demand.bytes));
        }
        if self.turn.is_none() && (self.waiter.is_none() || self.is_starving(room)) {
            let is_shared = self.waiter.is_some() && self.turns % 2 == 1;
            self.turn = self.place.turn(Terms { is_shared, is_strict: self.turn_length() >= STRICT_TURN });
            self.turn.iter().for_each(|_| self.since = Instant::now());
        }
        Ok(())
    }

    /// Whether newer requests have had what it lacks. Only the oldest takes turns for that. It may never fit, so it shares
    /// every second one with the others who are waiting.
    fn is_starving(&self, room: usize) -> bool {
        let overtaken_by = || self.supply.ledger().turnstile.granted().wrapping_sub(self.granted_before);
        self.since.elapsed() >= self.patience * REST_PER_PATIENCE
            && self.place.is_oldest()
            && overtaken_by() >= self.demand.bytes.saturating_sub(room).max(1)
    }

    fn turn_length(&self) -> Duration {
        match self.waiter.as_ref().map(Waiter::role) {
            None => self.patience,
            Some(Role::Main) => self.patience.min(LONGEST_MAIN_TURN),
            Some(Role::Side) => self.patience.min(LONGEST_SIDE_TURN),
        }
    }

    fn end_turn(&mut self) {
        (self.turn, self.frees, self.patience) = (None, None, MOST_PATIENCE.min(self.patience * 2));
        (self.since, self.granted_before) = (Instant::now(), self.supply.ledger().turnstile.granted());
        self.turns += 1;
    }
}

/// The frees that were pending at some moment.
struct Frees {
    work: Points,
    departures: Departures,
    /// The chunks with lower numbers are to come back.
    next_chunk: u64,
}

impl Frees {
    fn pending(supply: &impl Supply) -> Self {
        // In the order that memory moves: a chunk may go to the janitor, and a pool's goes from there to the pool's own frees.
        let (next_chunk, departures) = (supply.chunks_in_hand().end, supply.ledger().departures());
        Self { work: supply.unfinished(), departures, next_chunk }
    }

    /// Asks about them, and keeps what is worth waiting for.
    fn are_over(&mut self, supply: &impl Supply) -> bool {
        self.work.refresh();
        self.work.retain(|point| !point.is_over() && !point.is_out_of_reach());
        self.work.is_empty()
            && supply.ledger().have_arrived(self.departures)
            && supply.chunks_in_hand().start >= self.next_chunk
    }
}
