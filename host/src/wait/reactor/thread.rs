//! The reactor's thread, which steps its tasks in rounds.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use super::schedule::{Position, Schedule, Task, TaskId};
use crate::driver::{ProcessLocal, SharedDriver};
use crate::error::{Error, Result};
use crate::primitives::{Condvar, Instant, Mutex, sleep, spawn, tighten_sleeps};
use crate::wait::Deadline;

/// The rest between rounds is this fraction of the time since there was news, within these bounds. A future wakes by way
/// of two threads, so they are tighter than a blocking wait's.
const REST_FRACTION: u32 = 64;
const SHORTEST_REST: Duration = Duration::from_micros(20);
const LONGEST_REST: Duration = Duration::from_millis(1);

/// After a round with no news, it rests this many times as long as the round took, up to a bound.
const REST_PER_ROUND: u32 = 10;
const LONGEST_REST_FOR_WORK: Duration = Duration::from_millis(10);

/// How long it stays with nothing to do, so that a loop of awaits does not start a thread each time.
const LINGER: Duration = Duration::from_millis(10);

/// How many tasks of the rotation are stepped in a round.
const ROTATED_PER_ROUND: usize = 8;

/// The thread alternates between tasks that are due and tasks in sequences, so that many of one kind cannot delay the other.
const TIME_SLICE: Duration = Duration::from_millis(1);

/// Each device has one.
#[derive(Clone)]
pub struct Reactor(pub(super) Arc<ProcessLocal<Shared>>);

pub(super) struct Shared {
    pub driver: SharedDriver,
    /// What the schedule's times count from.
    epoch: Instant,
    state: Mutex<State>,
    wakes_thread: Condvar,
    /// How many results in a row have expired.
    pub expired: AtomicU32,
}

#[derive(Default)]
struct State {
    schedule: Schedule,
    /// The task that is being stepped.
    stepping: Option<TaskId>,
    is_running: bool,
    is_asleep: bool,
    /// Whether a task has come, gone or produced its result since the last round. More are then likely to end soon.
    has_news: bool,
}

impl Reactor {
    pub fn new(driver: SharedDriver) -> Self {
        let (state, wakes_thread, expired) = Default::default();
        Self(Arc::new(ProcessLocal::new(Shared { driver, epoch: Instant::now(), state, wakes_thread, expired })))
    }

    /// Called by a task that is in no sequence, so that it is not stepped again until it is woken, or until `deadline`.
    pub fn park<T>(&self, deadline: Deadline) -> Poll<T> {
        let (alarm, mut state) = (self.alarm_for(deadline), self.0.state.lock());
        let id = state.stepping.expect("only a task parks");
        state.schedule.park(id);
        state.schedule.set_alarm(id, alarm);
        Poll::Pending
    }

    /// Whether a task that has been cancelled, or has ended, has yet to be dropped.
    pub fn is_tidying(&self) -> bool {
        let state = self.0.state.lock();
        state.stepping.is_some_and(|id| !state.schedule.contains(id))
    }

    pub(super) fn start(
        &self,
        position: Position,
        deadline: Deadline,
        future: impl Future<Output = ()> + Send + 'static,
    ) -> Result<TaskId> {
        let (future, alarm) = (Box::pin(future), self.alarm_for(deadline));
        let mut state = self.0.get()?.state.lock();
        if !state.is_running {
            let reactor = self.clone();
            state.is_running = spawn("tidegate-async", move || reactor.serve());
            if !state.is_running {
                drop(state);
                return Err(Error::unavailable("a thread for awaiting", "the process can have no more"));
            }
        }
        let waker = |id| match position {
            Some(_) => Waker::noop().clone(),
            None => Arc::new(TaskWaker { reactor: Arc::downgrade(&self.0), id }).into(),
        };
        let id = state.schedule.add(position, |id| Task { future, waker: waker(id) });
        state.schedule.set_alarm(id, alarm);
        state.has_news = true;
        self.0.wake_thread(&mut state);
        Ok(id)
    }

    /// Makes the next rounds come soon.
    pub(super) fn note_news(&self) {
        self.0.state.lock().has_news = true;
    }

    pub(super) fn cancel(&self, id: TaskId) {
        if let Ok(shared) = self.0.get() {
            let mut state = shared.state.lock();
            let task = state.schedule.remove(id);
            state.has_news |= task.is_some();
            // Dropping a task can wake another.
            drop((state, task));
        }
    }

    fn alarm_for(&self, deadline: Deadline) -> Option<Duration> {
        let left = deadline.left();
        (left < Duration::MAX).then(|| self.now().saturating_add(left))
    }

    fn serve(&self) {
        tighten_sleeps();
        let mut news_at = Instant::now();
        loop {
            let start = Instant::now();
            self.round();
            let mut state = self.0.state.lock();
            let mut for_work = (start.elapsed() * REST_PER_ROUND).min(LONGEST_REST_FOR_WORK);
            if std::mem::take(&mut state.has_news) {
                (news_at, for_work) = (Instant::now(), Duration::ZERO);
            }
            if state.schedule.is_empty() && (cfg!(loom) || news_at.elapsed() >= LINGER) {
                return state.is_running = false;
            }
            let rest = match state.schedule.needs_rounds() {
                true => (news_at.elapsed() / REST_FRACTION).clamp(SHORTEST_REST, LONGEST_REST).max(for_work),
                false => LINGER,
            };
            let rest = state.schedule.next_due_at().map_or(rest, |due| rest.min(due.saturating_sub(self.now())));
            if rest > 2 * SHORTEST_REST {
                state.is_asleep = true;
                self.0.wakes_thread.wait_timeout(state, rest).is_asleep = false;
            } else if !rest.is_zero() {
                drop(state);
                sleep(rest);
            }
        }
    }

    fn now(&self) -> Duration {
        self.0.epoch.elapsed()
    }

    fn round(&self) {
        let sequences = self.0.state.lock().schedule.begin_round();
        let mut slice_start = self.step_due();
        for (sequence, length) in sequences {
            // Those who join meanwhile wait for the next round, or a busy sequence would never let it end.
            for _ in 0..length {
                if slice_start.elapsed() >= TIME_SLICE {
                    slice_start = self.step_due();
                }
                if !self.step(|schedule| schedule.first_in(sequence)).is_some_and(|polled| polled.is_ready()) {
                    break;
                }
            }
        }
        let rotated = self.0.state.lock().schedule.rotate(ROTATED_PER_ROUND);
        rotated.into_iter().for_each(|id| _ = self.step(|_| Some(id)));
    }

    /// Steps the tasks that are due, for one slice of time at most. Returns when it stopped.
    fn step_due(&self) -> Instant {
        let start = Instant::now();
        while self.step(|schedule| schedule.next_due(self.now())).is_some() && start.elapsed() < TIME_SLICE {}
        Instant::now()
    }

    /// Steps the task that `choose` gives, if there is one. A task that is cancelled meanwhile counts as ready.
    fn step(&self, choose: impl FnOnce(&mut Schedule) -> Option<TaskId>) -> Option<Poll<()>> {
        let mut state = self.0.state.lock();
        let id = choose(&mut state.schedule)?;
        let mut task = state.schedule.take(id)?;
        state.stepping = Some(id);
        drop(state);
        // A task ends by calling the user's waker, which may panic.
        let poll = || task.future.as_mut().poll(&mut Context::from_waker(&task.waker));
        let polled = catch_unwind(AssertUnwindSafe(poll));
        let mut state = self.0.state.lock();
        if matches!(polled, Ok(Poll::Pending)) && state.schedule.contains(id) {
            state.schedule.put_back(id, task);
            state.stepping = None;
            return Some(Poll::Pending);
        }
        state.schedule.remove(id);
        state.has_news = true;
        drop((state, task));
        self.0.state.lock().stepping = None;
        Some(Poll::Ready(()))
    }
}

impl Shared {
    fn wake_thread(&self, state: &mut State) {
        if std::mem::take(&mut state.is_asleep) {
            self.wakes_thread.notify_all();
        }
    }
}

struct TaskWaker {
    reactor: Weak<ProcessLocal<Shared>>,
    id: TaskId,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        if let Some(reactor) = self.reactor.upgrade() {
            let mut state = reactor.state.lock();
            state.schedule.wake(self.id);
            reactor.wake_thread(&mut state);
        }
    }
}
