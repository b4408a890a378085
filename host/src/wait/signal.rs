//! How a thread or a future waits for another thread.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, Wake, Waker};
use std::time::Duration;

use super::deadline::Deadline;
use super::form::Wait;
use super::poll::{Rest, spin_then_sleep};
use super::reactor::{HEALTH_PERIOD, Reactor};
use crate::error::{Error, Result};
use crate::primitives::{Condvar, Mutex, pause};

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

    /// Waits until `take` gives something. What it changes wakes nobody. Given a device's reactor, a fault of that device
    /// ends the wait.
    pub async fn until<R>(
        &self,
        wait: Wait,
        awaited: &'static str,
        device: Option<&Reactor>,
        take: impl Fn(&mut T) -> Option<R>,
    ) -> Result<R> {
        match (wait, device) {
            (Wait::Blocking(deadline), _) => {
                self.wait(deadline, awaited, || device.map_or(Ok(()), Reactor::check_health), take)
            }
            (Wait::Awaited, Some(device)) => self.taken(device.fault(), take).await,
            (Wait::Awaited, None) => self.taken(std::future::pending(), take).await,
        }
    }

    /// The awaited form. `fault` is first polled when there is something to wait for, and its end is an error.
    async fn taken<R>(&self, fault: impl Future<Output = Error>, take: impl Fn(&mut T) -> Option<R>) -> Result<R> {
        let (mut registration, mut fault) = (Registration { signal: self, number: None }, pin!(fault));
        poll_fn(move |context| {
            let mut guarded = registration.signal.guarded.lock();
            if let Some(taken) = take(&mut guarded.state) {
                return Poll::Ready(Ok(taken));
            }
            guarded.futures += 1;
            let number = *registration.number.get_or_insert(guarded.futures);
            let replaced = guarded.wakers.insert(number, context.waker().clone());
            drop((guarded, replaced));
            fault.as_mut().poll(context).map(Err)
        })
        .await
    }

    /// The blocking form. `health` is called now and then with no lock held, and its error ends the wait.
    pub fn wait<R>(
        &self,
        deadline: Deadline,
        awaited: &'static str,
        health: impl Fn() -> Result<()>,
        take: impl Fn(&mut T) -> Option<R>,
    ) -> Result<R> {
        self.wait_with(deadline, awaited, health, || take(&mut self.guarded.lock().state), &take)
    }

    /// A thread looks by `look` until it is to sleep, and then by `take`, under the lock.
    fn wait_with<R>(
        &self,
        deadline: Deadline,
        awaited: &'static str,
        health: impl Fn() -> Result<()>,
        look: impl Fn() -> Option<R>,
        take: impl Fn(&mut T) -> Option<R>,
    ) -> Result<R> {
        if let Some(taken) = look() {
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
                    look()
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

/// Removes a future's waker from its signal when the future is dropped.
struct Registration<'a, T> {
    signal: &'a Signal<T>,
    number: Option<u64>,
}

impl<T> Drop for Registration<'_, T> {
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

/// So that a blocked thread can be woken as a task is.
impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.notify();
    }
}
