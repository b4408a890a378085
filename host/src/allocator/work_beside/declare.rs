//! Declaring work, and running a thread as part of it.

use std::cell::RefCell;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::deadlock::{Role, WorkId, WorkTable};
use crate::error::Result;
use crate::primitives::{Mutex, MutexGuard, per_thread, thread_number};
use crate::wait::{Deadline, Signal};

/// Lets work that runs out of memory wait for other work that will give some back.
///
/// Clones share one set of declarations. An allocation inside [`WorkGuard::run`] that does not fit
/// waits while work of the other role is declared, and resumes as soon as enough is free. With
/// nothing to wait for, it fails at once. When all the declared work is waiting, side work fails.
///
/// Freed memory goes to the oldest waiting request that it is enough for. When newer requests keep taking what the oldest
/// lacks, it holds them back for 2 ms, and then for twice as long each time. While it is waiting for work beside, that is for
/// at most a fifth of the time, and never for longer than a second at once, or 64 ms for side work. A request that cannot wait,
/// such as [`try_alloc`](crate::Stream::try_alloc), is held back and fails only once that period has grown to 256 ms.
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
pub struct WorkBeside(Arc<Shared>);

#[derive(Default)]
struct Shared {
    table: Mutex<WorkTable>,
    side_work_ended: Signal,
}

/// Declares some work until it is dropped, which it may be on any thread.
///
/// ```
/// let main_pass = tidegate::WorkBeside::new().declare(tidegate::Role::Main);
/// assert_eq!(main_pass.run(|| 1 + 1), 2);
/// ```
#[derive(Debug)]
#[must_use = "the work is declared only while the guard lives"]
pub struct WorkGuard {
    pub(super) beside: WorkBeside,
    role: Role,
    pub(super) id: WorkId,
}

per_thread! {
    /// What the innermost `run` on this thread declared.
    static DECLARED: RefCell<Option<(WorkBeside, Role)>> = const { RefCell::new(None) };
}

/// The set and the role of the work that this thread is running.
pub fn declared_on_this_thread() -> Option<(WorkBeside, Role)> {
    DECLARED.try_with(|declared| declared.borrow().clone()).ok()?
}

impl WorkBeside {
    /// A set with nothing declared.
    pub fn new() -> Self {
        Self::default()
    }

    /// Declares work that has begun or is about to.
    pub fn declare(&self, role: Role) -> WorkGuard {
        WorkGuard { beside: self.clone(), role, id: self.table().declare(role) }
    }

    /// Blocks until no side work is declared, for `timeout` at most.
    pub fn wait_for_side_work(&self, timeout: Duration) -> Result<()> {
        let is_over = || (!self.has_side_work()).then_some(());
        self.0.side_work_ended.watch(Deadline::after(timeout), "side work to end", || Ok(()), is_over)
    }

    fn has_side_work(&self) -> bool {
        self.table().has_work(Role::Side, None)
    }

    pub(super) fn table(&self) -> MutexGuard<'_, WorkTable> {
        self.0.table.lock()
    }

    /// The same for clones, and for no other set that is alive.
    pub(super) fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }
}

impl fmt::Debug for WorkBeside {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let roles = self.table().roles();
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
        struct Leave<'a>(&'a WorkBeside, Option<(WorkBeside, Role)>);
        impl Drop for Leave<'_> {
            fn drop(&mut self) {
                _ = DECLARED.try_with(|declared| declared.replace(self.1.take()));
                self.0.table().leave(thread_number());
            }
        }
        self.beside.table().enter(self.id, thread_number());
        let outer = DECLARED.try_with(|declared| declared.replace(Some((self.beside.clone(), self.role))));
        let _leave = Leave(&self.beside, outer.ok().flatten());
        work()
    }
}

impl Drop for WorkGuard {
    fn drop(&mut self) {
        self.beside.table().withdraw(self.id);
        if self.role == Role::Side && !self.beside.has_side_work() {
            self.beside.0.side_work_ended.notify();
        }
    }
}
