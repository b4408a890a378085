//! How a thread waits for another.

use std::time::Duration;

use crate::error::Result;
use crate::primitives::{Condvar, Mutex, pause};
use crate::wait::{Deadline, Rest, spin_then_sleep};

/// How often a waiting thread checks that the device still works.
const HEALTH_PERIOD: Duration = Duration::from_millis(20);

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
}

impl<T> Signal<T> {
    pub fn read<R>(&self, read: impl FnOnce(&T) -> R) -> R {
        read(&self.guarded.lock().state)
    }

    pub fn change<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let mut guarded = self.guarded.lock();
        let (result, sleepers) = (change(&mut guarded.state), guarded.sleepers);
        drop(guarded);
        if sleepers > 0 {
            self.changed.notify_all();
        }
        result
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
