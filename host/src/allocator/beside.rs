//! Work beside: who is worth waiting for when memory runs out.

use std::any::Any;
use std::cell::RefCell;
use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use crate::error::Result;
use crate::primitives::{per_thread, thread_number};
use crate::signal::Signal;
use crate::wait::Deadline;

/// What a piece of work is to the others that share its devices.
///
/// ```
/// use tidegate::{Role, WorkBeside};
///
/// assert_eq!(WorkBeside::new().declare(Role::Side).role(), Role::Side);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Role {
    /// A main pass. Out of memory, it waits for side work.
    Main,
    /// Side work. Out of memory, it waits for a main pass, and never for other side work.
    Side,
}

/// Lets work that runs out of memory wait for other work that will give some back.
///
/// Clones share one set of declarations. An allocation inside [`WorkGuard::run`] that does not fit
/// waits while work of the other role is declared, and resumes as soon as enough is free. With
/// nothing to wait for, it fails at once. When all the declared work is waiting, side work fails.
///
/// ```
/// use std::time::Duration;
/// use tidegate::{Role, WorkBeside};
///
/// let stream = tidegate::Device::simulated()?.stream()?;
/// let beside = WorkBeside::new();
/// let side_work = beside.declare(Role::Side);
/// let worker = std::thread::spawn(move || side_work.run(|| stream.alloc::<f32>(1 << 20).map(drop)));
///
/// beside.wait_for_side_work(Duration::from_secs(60))?;
/// # worker.join().unwrap()?;
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct WorkBeside(Arc<Signal<Board>>);

/// Declares some work until it is dropped, which it may be on any thread.
///
/// ```
/// let main_pass = tidegate::WorkBeside::new().declare(tidegate::Role::Main);
/// assert_eq!(main_pass.run(|| 1 + 1), 2);
/// ```
#[derive(Debug)]
#[must_use = "the work is declared only while the guard lives"]
pub struct WorkGuard {
    beside: WorkBeside,
    role: Role,
    number: u64,
}

#[derive(Default)]
struct Board {
    work: Vec<Work>,
    /// The threads that found no memory, and have seen every change to the board.
    stuck: Vec<(usize, Role)>,
    /// The threads that are waiting for other work of this board, each for as long as something lives.
    blocked: Vec<(usize, Weak<dyn Any + Send + Sync>)>,
    /// Rises with every change that could let a stuck thread go on.
    version: u64,
}

struct Work {
    number: u64,
    role: Role,
    /// The threads inside its `run`.
    threads: Vec<usize>,
}

per_thread! {
    /// What the innermost `run` on this thread declared.
    static DECLARED: RefCell<Option<(WorkBeside, Role)>> = const { RefCell::new(None) };
}

impl WorkBeside {
    /// A set with nothing declared.
    pub fn new() -> Self {
        Self::default()
    }

    /// Declares work that has begun or is about to.
    pub fn declare(&self, role: Role) -> WorkGuard {
        let number = self.0.change(|board| {
            board.reconsider();
            board.work.push(Work { number: board.version, role, threads: Vec::new() });
            board.version
        });
        WorkGuard { beside: self.clone(), role, number }
    }

    /// Blocks until no side work is declared, for `timeout` at most.
    pub fn wait_for_side_work(&self, timeout: Duration) -> Result<()> {
        let is_over = |board: &mut Board| board.work.iter().all(|work| work.role != Role::Side).then_some(());
        self.0.wait(Deadline::after(timeout), "side work to end", || Ok(()), is_over)
    }
}

impl fmt::Debug for WorkBeside {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let roles: Vec<_> = self.0.read(|board| board.work.iter().map(|work| work.role).collect());
        f.debug_tuple("WorkBeside").field(&roles).finish()
    }
}

impl WorkGuard {
    /// The role that it declares.
    pub fn role(&self) -> Role {
        self.role
    }

    /// Runs `work` on this thread in the guard's role. Only allocations made in here wait for work beside.
    pub fn run<R>(&self, work: impl FnOnce() -> R) -> R {
        struct Leave<'a>(&'a WorkGuard, Option<(WorkBeside, Role)>);
        impl Drop for Leave<'_> {
            fn drop(&mut self) {
                _ = DECLARED.try_with(|declared| declared.replace(self.1.take()));
                self.0.change_threads(|threads| {
                    threads.iter().position(|&thread| thread == thread_number()).map(|place| threads.remove(place));
                });
            }
        }
        self.change_threads(|threads| threads.push(thread_number()));
        let outer = DECLARED.try_with(|declared| declared.replace(Some((self.beside.clone(), self.role))));
        let _leave = Leave(self, outer.ok().flatten());
        work()
    }

    fn change_threads(&self, change: impl FnOnce(&mut Vec<usize>)) {
        self.beside.0.change(|board| {
            board.reconsider();
            if let Some(work) = board.work.iter_mut().find(|work| work.number == self.number) {
                change(&mut work.threads);
            }
        });
    }
}

impl Drop for WorkGuard {
    fn drop(&mut self) {
        self.beside.0.change(|board| {
            board.reconsider();
            board.work.retain(|work| work.number != self.number);
        });
    }
}

impl Board {
    fn reconsider(&mut self) {
        self.version += 1;
        self.stuck.clear();
    }

    /// Work that no thread has entered is only slow.
    fn is_deadlocked(&self) -> bool {
        let is_stuck = |thread: &usize| {
            self.stuck.iter().any(|(stuck, _)| stuck == thread)
                || self.blocked.iter().any(|(blocked, on)| blocked == thread && on.strong_count() > 0)
        };
        self.work.iter().all(|work| !work.threads.is_empty() && work.threads.iter().all(is_stuck))
    }
}

/// Some declared work that a thread can wait for. It is unfinished while a token lives.
#[derive(Clone)]
pub struct Awaited {
    beside: WorkBeside,
    token: Weak<dyn Any + Send + Sync>,
}

impl Awaited {
    pub fn new<T: Any + Send + Sync>(beside: &WorkBeside, token: Weak<T>) -> Self {
        Self { beside: beside.clone(), token }
    }

    /// Runs `wait`, which ends only when the work has. Meanwhile this thread's own work frees nothing, so the awaited
    /// work must not wait for it.
    pub fn during<R>(this: Option<&Self>, wait: impl FnOnce() -> R) -> R {
        let Some(Self { beside, token }) = this else { return wait() };
        let me = thread_number();
        beside.0.change(|board| board.blocked.push((me, token.clone())));
        let outcome = wait();
        beside.0.change(|board| board.blocked.retain(|&(thread, _)| thread != me));
        outcome
    }
}

/// A thread or a future that has a role, and is out of memory.
pub struct Waiter {
    beside: WorkBeside,
    role: Role,
    /// Its thread's number, or for a future, one that no thread has.
    me: usize,
    is_task: bool,
    /// The board's version before this thread's latest attempt.
    seen: u64,
}

impl Waiter {
    pub fn for_this_thread() -> Option<Self> {
        let (beside, role) = DECLARED.try_with(|declared| declared.borrow().clone()).ok()??;
        Some(Self { beside, role, me: thread_number(), is_task: false, seen: 0 })
    }

    /// For a future, which counts as a thread inside `work` while this lives.
    pub fn for_task(work: &WorkGuard) -> Self {
        static TASKS: AtomicUsize = AtomicUsize::new(usize::MAX);
        let me = TASKS.fetch_sub(1, Ordering::SeqCst);
        work.change_threads(|threads| threads.push(me));
        Self { beside: work.beside.clone(), role: work.role, me, is_task: true, seen: 0 }
    }

    /// Whether to go on waiting if the next attempt fails. It is decided before the attempt, so
    /// that work which ends in between has had its memory tried.
    pub fn may_wait(&mut self) -> bool {
        let me = self.me;
        self.beside.0.change(|board| {
            let gives_way = self.role == Role::Side || board.stuck.iter().all(|&(_, role)| role == Role::Main);
            if gives_way && board.is_deadlocked() {
                // One failure may be enough, so the others try again before any more gives up.
                board.reconsider();
                return false;
            }
            self.seen = board.version;
            board.work.iter().any(|work| work.role != self.role && !work.threads.contains(&me))
        })
    }

    /// Notes that an attempt failed, and that only work beside can help.
    pub fn note_stuck(&self) {
        let me = (self.me, self.role);
        self.beside.0.change(|board| {
            if board.version == self.seen && !board.stuck.contains(&me) {
                board.stuck.push(me);
            }
        });
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        self.beside.0.change(|board| {
            board.reconsider();
            if self.is_task {
                board.work.iter_mut().for_each(|work| work.threads.retain(|&thread| thread != self.me));
            }
        });
    }
}
