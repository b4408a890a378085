//! The thread that drives awaited waits, so that a future's `poll` never calls the driver.
//!
//! A wait is a task: a future that does one step that does not block each time it is polled. Tasks that are sure to end in
//! order stand in one line, of which only the first is stepped. So a round costs one step for each stream, however many
//! futures are pending. The thread lives only while something is awaited.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use crate::driver::Process;
use crate::error::{Error, Result};
use crate::primitives::{Condvar, Instant, Mutex, sleep, spawn, tighten_sleeps};

/// The rest between rounds is this fraction of the time since there was news, within these bounds. A future wakes by way
/// of two threads, so they are tighter than a blocking wait's.
const REST_FRACTION: u32 = 64;
const SHORTEST_REST: Duration = Duration::from_micros(20);
const LONGEST_REST: Duration = Duration::from_millis(1);

/// After a round that ended nothing, it rests this many times as long as the round took, up to a bound.
const REST_PER_ROUND: u32 = 10;
const LONGEST_REST_FOR_WORK: Duration = Duration::from_millis(10);

/// How long it stays with nothing to do, so that a loop of awaits does not start a thread each time.
const LINGER: Duration = Duration::from_millis(10);

/// How many of the tasks that stand in no line are stepped in a round.
const LONERS_PER_ROUND: usize = 8;

/// Tasks that end in the order of their ranks.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Line {
    /// Waits for the timeline with this index.
    Timeline(usize),
    /// Waits for the word at this address, which another process raises.
    Word(usize),
    /// Waits for the device to fault.
    Health,
}

/// A tick, and how far into that tick's work.
pub type Rank = (u64, usize);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Ticket(u64);

/// It is dropped, and never polled again, when it has ended or been cancelled.
type Task = Pin<Box<dyn Future<Output = ()> + Send>>;

#[derive(Clone)]
pub struct Reactor(Arc<Shared>);

struct Shared {
    process: Process,
    state: Mutex<State>,
    stirred: Condvar,
}

#[derive(Default)]
struct State {
    issued: u64,
    /// A task is taken out of its place while it is stepped.
    tasks: BTreeMap<Ticket, Option<Task>>,
    lines: HashMap<Line, BTreeSet<(Rank, Ticket)>>,
    /// In the order that they are due. Those that have been cancelled are skipped.
    loners: VecDeque<Ticket>,
    /// The task that the thread has in its hands.
    stepping: Option<Ticket>,
    is_running: bool,
    is_dozing: bool,
    has_news: bool,
}

/// A task's result, when it has one. Dropping this cancels the task.
pub struct Pending<T> {
    reactor: Reactor,
    ticket: Ticket,
    place: Option<(Line, Rank)>,
    outcome: Arc<Mutex<Outcome<T>>>,
    is_detached: bool,
}

struct Outcome<T> {
    result: Option<Result<T>>,
    waker: Option<Waker>,
}

/// A task that calls `step` until it gives something.
pub fn stepping<T>(mut step: impl FnMut() -> Result<Option<T>>) -> impl Future<Output = Result<T>> {
    poll_fn(move |_| step().transpose().map_or(Poll::Pending, Poll::Ready))
}

impl Reactor {
    pub fn new(process: Process) -> Self {
        Self(Arc::new(Shared { process, state: Mutex::default(), stirred: Condvar::default() }))
    }

    /// Starts `task`. Without a place, it is stepped in its turn; if it wakes itself, that is the next round.
    pub fn run<T: Send + 'static>(
        &self,
        place: Option<(Line, Rank)>,
        task: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<Pending<T>> {
        self.0.process.check()?;
        let outcome = Arc::new(Mutex::new(Outcome { result: None, waker: None }));
        let report = outcome.clone();
        let task = Box::pin(async move {
            let result = task.await;
            let waker = std::mem::replace(&mut *report.lock(), Outcome { result: Some(result), waker: None }).waker;
            waker.into_iter().for_each(Waker::wake);
        });

        let mut state = self.0.state.lock();
        if !state.is_running {
            let reactor = self.clone();
            state.is_running = spawn("tidegate-async", move || reactor.serve());
            if !state.is_running {
                drop(state);
                return Err(Error::unavailable("a thread for awaiting", "the process can have no more"));
            }
        }
        state.issued += 1;
        let ticket = Ticket(state.issued);
        state.tasks.insert(ticket, Some(task));
        match place {
            Some((line, rank)) => _ = state.lines.entry(line).or_default().insert((rank, ticket)),
            None => state.loners.push_front(ticket),
        }
        state.has_news = true;
        if std::mem::take(&mut state.is_dozing) {
            self.0.stirred.notify_all();
        }
        Ok(Pending { reactor: self.clone(), ticket, place, outcome, is_detached: false })
    }

    /// Whether a task that has been cancelled, or has ended, may still hold something.
    pub fn is_tidying(&self) -> bool {
        let state = self.0.state.lock();
        state.stepping.is_some_and(|ticket| !state.tasks.contains_key(&ticket))
    }

    fn serve(&self) {
        tighten_sleeps();
        let (mut news_at, eager) = (Instant::now(), Arc::new(Eager::default()));
        loop {
            let start = Instant::now();
            let has_ended_any = self.round(&eager);
            let mut state = self.0.state.lock();
            let is_idle = state.tasks.is_empty();
            if std::mem::take(&mut state.has_news) || has_ended_any {
                news_at = Instant::now();
            }
            if is_idle && (cfg!(loom) || news_at.elapsed() >= LINGER) {
                state.loners.clear();
                return state.is_running = false;
            }
            let for_work = if has_ended_any { Duration::ZERO } else { start.elapsed() * REST_PER_ROUND };
            let rest = match is_idle {
                true => LINGER,
                false => (news_at.elapsed() / REST_FRACTION)
                    .clamp(SHORTEST_REST, LONGEST_REST)
                    .max(for_work.min(LONGEST_REST_FOR_WORK)),
            };
            if rest > 2 * SHORTEST_REST {
                state.is_dozing = true;
                self.0.stirred.wait_timeout(state, rest).is_dozing = false;
            } else {
                drop(state);
                sleep(rest);
            }
        }
    }

    /// Returns whether any task ended.
    fn round(&self, eager: &Arc<Eager>) -> bool {
        let (waker, mut has_ended_any) = (Waker::from(eager.clone()), false);
        let lines: Vec<_> = self.0.state.lock().lines.keys().copied().collect();
        for line in lines {
            let first = || self.0.state.lock().lines.get(&line)?.first().copied();
            while let Some((rank, ticket)) = first()
                && self.step(ticket, &waker) != Some(false)
            {
                self.0.state.lock().leave(line, rank, ticket);
                has_ended_any = true;
            }
        }
        let mut state = self.0.state.lock();
        let count = LONERS_PER_ROUND.min(state.loners.len());
        let due: Vec<_> = state.loners.drain(..count).collect();
        drop(state);
        for ticket in due {
            match (self.step(ticket, &waker), eager.0.swap(false, SeqCst)) {
                (Some(false), true) => self.0.state.lock().loners.push_front(ticket),
                (Some(false), false) => self.0.state.lock().loners.push_back(ticket),
                _ => has_ended_any = true,
            }
        }
        has_ended_any
    }

    /// Returns whether the task has ended, or None if it had been cancelled.
    fn step(&self, ticket: Ticket, waker: &Waker) -> Option<bool> {
        let mut state = self.0.state.lock();
        let mut task = state.tasks.get_mut(&ticket)?.take()?;
        state.stepping = Some(ticket);
        drop(state);
        // A task ends by calling the user's waker, which may panic.
        let polled = catch_unwind(AssertUnwindSafe(|| task.as_mut().poll(&mut Context::from_waker(waker))));
        let mut state = self.0.state.lock();
        if let (Some(place), Ok(Poll::Pending)) = (state.tasks.get_mut(&ticket), &polled) {
            (*place, state.stepping) = (Some(task), None);
            return Some(false);
        }
        let was_wanted = state.tasks.remove(&ticket).is_some();
        drop((state, task));
        self.0.state.lock().stepping = None;
        was_wanted.then_some(true)
    }
}

impl State {
    fn leave(&mut self, line: Line, rank: Rank, ticket: Ticket) {
        if let Some(tasks) = self.lines.get_mut(&line)
            && tasks.remove(&(rank, ticket))
            && tasks.is_empty()
        {
            self.lines.remove(&line);
        }
    }
}

/// The waker of every task.
#[derive(Default)]
struct Eager(AtomicBool);

impl Wake for Eager {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

impl<T> Pending<T> {
    /// Lets the task go on, with nobody to see its result.
    pub fn detach(mut self) {
        self.is_detached = true;
    }
}

impl<T> Future for Pending<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        self.reactor.0.process.check()?;
        let mut outcome = self.outcome.lock();
        let Some(result) = outcome.result.take() else {
            let replaced = outcome.waker.replace(context.waker().clone());
            drop((outcome, replaced));
            return Poll::Pending;
        };
        Poll::Ready(result)
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        if !self.is_detached && self.reactor.0.process.is_current() {
            let mut state = self.reactor.0.state.lock();
            let task = state.tasks.remove(&self.ticket);
            self.place.inspect(|&(line, rank)| state.leave(line, rank, self.ticket));
            drop((state, task));
        }
    }
}
