//! How a thread or a future waits for another thread.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, Wake, Waker};
use std::time::Duration;

use super::poll::{Deadline, Rest, spin_then_sleep};
use crate::error::{Error, Result};
use crate::primitives::{Condvar, Mutex, pause};

/// How often a waiting thread checks that the device still works.
pub const HEALTH_PERIOD: Duration = Duration::from_millis(20);

/// State behind a lock, which threads change and wait on. With no state, it wakes the threads that
/// [`watch`](Self::watch) something that needs no lock.
#[derive(Debug, Default)]
pub struct Signal<T = ()> {
    guarded: Mutex<Guarded<T>>,
    changed: Condvar,
}

#[derive(Debug, Default)]
struct Guarded<T> {
    state: T,
    /// Counted so that a change with nobody asleep costs no system call.
    sleepers: usize,
    /// The futures that wait for a change, each by its number.
    wakers: BTreeMap<u64, Waker>,
    futures: u64,
}

impl<T> Signal<T> {
    pub fn read<R>(&self, read: impl FnOnce(&T) -> R) -> R {
        read(&self.guarded.lock().state)
    }

    pub fn change<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let mut guarded = self.guarded.lock();
        let (result, sleepers) = (change(&mut guarded.state), guarded.sleepers);
        let wakers = (!guarded.wakers.is_empty()).then(|| std::mem::take(&mut guarded.wakers));
        drop(guarded);
        if sleepers > 0 {
            self.changed.notify_all();
        }
        wakers.into_iter().flat_map(BTreeMap::into_values).for_each(Waker::wake);
        result
    }

    /// As [`wait`](Self::wait). `fault` is first polled when there is something to wait for, and its end is an error.
    pub async fn taken<R>(&self, fault: impl Future<Output = Error>, take: impl Fn(&mut T) -> Option<R>) -> Result<R> {
        let (mut seat, mut fault) = (Seat { signal: self, number: None }, pin!(fault));
        poll_fn(move |context| {
            let mut guarded = seat.signal.guarded.lock();
            if let Some(taken) = take(&mut guarded.state) {
                return Poll::Ready(Ok(taken));
            }
            guarded.futures += 1;
            let number = *seat.number.get_or_insert(guarded.futures);
            let replaced = guarded.wakers.insert(number, context.waker().clone());
            drop((guarded, replaced));
            fault.as_mut().poll(context).map(Err)
        })
        .await
    }

    /// Blocks until `take` gives something. What it changes wakes nobody. `health` is called now and then
    /// with no lock held, and its error ends the wait.
    pub fn wait<R>(
        &self,
        deadline: Deadline,
        awaited: &'static str,
        health: impl Fn() -> Result<()>,
        take: impl Fn(&mut T) -> Option<R>,
    ) -> Result<R> {
        self.wait_with(deadline, awaited, health, || take(&mut self.guarded.lock().state), &take)
    }

    /// A thread looks by `glance` until it is to sleep, and then by `take`, under the lock.
    fn wait_with<R>(
        &self,
        deadline: Deadline,
        awaited: &'static str,
        health: impl Fn() -> Result<()>,
        glance: impl Fn() -> Option<R>,
        take: impl Fn(&mut T) -> Option<R>,
    ) -> Result<R> {
        if let Some(taken) = glance() {
            return Ok(taken);
        }
        let mut next_check = HEALTH_PERIOD;
        spin_then_sleep(deadline, awaited, |waited, rest| {
            if waited >= next_check {
                health()?;
                next_check = waited + HEALTH_PERIOD;
            }
            Ok(match rest {
                Rest::Spin => {
                    pause();
                    glance()
                }
                Rest::Sleep { left } => self.sleep_unless(&take, left.min(HEALTH_PERIOD)),
            })
        })
    }

    /// It looks with the lock held, so a change that it misses is signalled only once it is asleep.
    fn sleep_unless<R>(&self, take: impl Fn(&mut T) -> Option<R>, timeout: Duration) -> Option<R> {
        let mut guarded = self.guarded.lock();
        take(&mut guarded.state).or_else(|| {
            guarded.sleepers += 1;
            let mut guarded = self.changed.wait_timeout(guarded, timeout);
            guarded.sleepers -= 1;
            take(&mut guarded.state)
        })
    }
}

/// A future's place among a signal's wakers.
struct Seat<'a, T> {
    signal: &'a Signal<T>,
    number: Option<u64>,
}

impl<T> Drop for Seat<'_, T> {
    fn drop(&mut self) {
        let _waker = self.number.map(|number| self.signal.guarded.lock().wakers.remove(&number));
    }
}

impl Signal {
    /// Must follow every change that a watcher may be waiting for.
    pub fn notify(&self) {
        self.change(|()| ());
    }

    /// As [`wait`](Self::wait), for something outside the signal. A thread that spins never touches the
    /// signal, so it cannot slow the one that notifies.
    pub fn watch<R>(
        &self,
        deadline: Deadline,
        awaited: &'static str,
        health: impl Fn() -> Result<()>,
        look: impl Fn() -> Option<R>,
    ) -> Result<R> {
        self.wait_with(deadline, awaited, health, &look, |()| look())
    }
}

/// So that a thread can stand among waiting tasks.
impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.notify();
    }
}
