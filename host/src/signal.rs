//! How a thread waits for another.

use std::time::Duration;

use crate::error::Result;
use crate::primitives::{Condvar, Instant, Mutex, pause};
use crate::wait::{Deadline, WaitMode};

/// How often a waiting thread checks that the device still works.
const HEALTH_PERIOD: Duration = Duration::from_millis(20);

/// Wakes the threads that wait for some state to change. Those that spin never touch it, so they cannot
/// slow the thread that rings.
#[derive(Debug, Default)]
pub struct Bell {
    /// Counted so that a ring with nobody asleep costs no system call.
    sleepers: Mutex<usize>,
    rung: Condvar,
}

impl Bell {
    /// Must follow every change that a waiter may be waiting for.
    pub fn ring(&self) {
        if *self.sleepers.lock() > 0 {
            self.rung.notify_all();
        }
    }

    /// Blocks until `take` gives something. `health` is called now and then with no lock held, and its
    /// error ends the wait.
    pub fn wait<R>(
        &self,
        deadline: Deadline,
        awaited: &'static str,
        health: impl Fn() -> Result<()>,
        mut take: impl FnMut() -> Option<R>,
    ) -> Result<R> {
        if let Some(taken) = take() {
            return Ok(taken);
        }
        let (mode, start) = (WaitMode::of_this_thread(), Instant::now());
        let mut next_check = HEALTH_PERIOD;
        loop {
            let (left, waited) = (deadline.remaining(awaited)?, start.elapsed());
            if waited >= next_check {
                health()?;
                next_check = waited + HEALTH_PERIOD;
            }
            let taken = if mode.spins_after(waited) {
                pause();
                take()
            } else {
                self.sleep_unless(&mut take, left.min(HEALTH_PERIOD))
            };
            if let Some(taken) = taken {
                return Ok(taken);
            }
        }
    }

    /// It looks with the lock held, so a change that it misses is rung only once it is asleep.
    fn sleep_unless<R>(&self, take: &mut impl FnMut() -> Option<R>, timeout: Duration) -> Option<R> {
        let mut sleepers = self.sleepers.lock();
        take().or_else(|| {
            *sleepers += 1;
            *self.rung.wait_timeout(sleepers, timeout) -= 1;
            take()
        })
    }
}

/// State behind a lock, which threads change and wait on. Lock order: the bell, then the state.
#[derive(Debug, Default)]
pub struct Signal<T> {
    state: Mutex<T>,
    bell: Bell,
}

impl<T> Signal<T> {
    pub fn read<R>(&self, read: impl FnOnce(&T) -> R) -> R {
        read(&self.state.lock())
    }

    pub fn change<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let result = change(&mut self.state.lock());
        self.bell.ring();
        result
    }

    /// As [`Bell::wait`]. What `take` changes wakes nobody.
    pub fn wait<R>(
        &self,
        deadline: Deadline,
        awaited: &'static str,
        health: impl Fn() -> Result<()>,
        mut take: impl FnMut(&mut T) -> Option<R>,
    ) -> Result<R> {
        self.bell.wait(deadline, awaited, health, || take(&mut self.state.lock()))
    }
}
