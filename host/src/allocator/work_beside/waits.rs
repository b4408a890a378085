//! The waits of declared work: for memory, and for other declared work. Work that waits frees nothing, so the table is told.

use std::future::poll_fn;
use std::pin::pin;

use super::deadlock::{Request, Role, SpaceId, WaitId};
use super::declare::{WorkBeside, WorkGuard, declared_on_this_thread};
use crate::primitives::thread_number;

/// Something that declared work can wait for. It is unfinished until this is dropped.
pub struct Awaitable(Awaited);

/// The means to say that a thread or a future is waiting for an [`Awaitable`].
#[derive(Clone)]
pub struct Awaited {
    beside: WorkBeside,
    id: WaitId,
}

impl Awaitable {
    pub fn new(beside: &WorkBeside) -> Self {
        Self(Awaited { beside: beside.clone(), id: beside.table().open() })
    }

    pub fn awaited(&self) -> Awaited {
        self.0.clone()
    }
}

impl Drop for Awaitable {
    fn drop(&mut self) {
        self.0.beside.table().close(self.0.id);
    }
}

impl Awaited {
    /// Runs `wait`, which ends only when the awaitable has. The thread that polled it last counts as waiting, until it leaves
    /// its `run`. The wait itself counts as part of `work`, or else of the first work that it is polled in.
    pub async fn during_async<R>(this: Option<&Self>, work: Option<&WorkGuard>, wait: impl Future<Output = R>) -> R {
        struct Waiting<'a>(&'a Awaited);
        impl Drop for Waiting<'_> {
            fn drop(&mut self) {
                self.0.beside.table().stop_waiting(self.0.id);
            }
        }
        let Some(this) = this else { return wait.await };
        let (_waiting, mut wait) = (Waiting(this), pin!(wait));
        if let Some(work) = work.filter(|work| work.beside.id() == this.beside.id()) {
            this.beside.table().wait_as(this.id, work.id);
        }
        poll_fn(|context| {
            this.note_this_thread();
            wait.as_mut().poll(context)
        })
        .await
    }

    fn note_this_thread(&self) {
        self.beside.table().wait_on(self.id, thread_number());
    }
}

/// A role in one `WorkBeside`. Requests with the same one wait for the same work.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct RoleId {
    beside: usize,
    pub role: Role,
}

impl RoleId {
    pub fn of_this_thread() -> Option<Self> {
        declared_on_this_thread().map(|(beside, role)| Self { beside: beside.id(), role })
    }
}

/// A thread or a future that has a role, and is out of memory.
pub struct Waiter {
    memory: Awaitable,
    request: Request,
    /// None for a future.
    thread: Option<usize>,
    /// The table's version before its latest attempt.
    seen: u64,
}

impl Waiter {
    pub fn for_this_thread() -> Option<Self> {
        let (beside, role) = declared_on_this_thread()?;
        let waiter = Self::new(&beside, role, Some(thread_number()));
        waiter.memory.0.note_this_thread();
        Some(waiter)
    }

    /// For a future, which is to be awaited by [`Awaited::during_async`].
    pub fn for_task(work: &WorkGuard) -> Self {
        Self::new(&work.beside, work.role(), None)
    }

    fn new(beside: &WorkBeside, role: Role, thread: Option<usize>) -> Self {
        // Until it says what it asks for, nothing can show that that does not fit.
        let request = Request { role, space: SpaceId::default(), bytes: 0 };
        let memory = Awaitable::new(beside);
        beside.table().set_request(memory.0.id, Some(request));
        Self { memory, request, thread, seen: 0 }
    }

    pub fn awaited(&self) -> Awaited {
        self.memory.awaited()
    }

    pub fn role_id(&self) -> RoleId {
        RoleId { beside: self.beside().id(), role: self.request.role }
    }

    pub fn ask_for(&mut self, space: SpaceId, bytes: usize) {
        self.request = Request { space, bytes, ..self.request };
        self.beside().table().set_request(self.memory.0.id, Some(self.request));
    }

    /// Whether there is work to wait for if the next attempt fails. It is asked before the attempt, so that work which ends
    /// in between has had its memory tried.
    pub fn has_work_beside(&mut self) -> bool {
        let table = self.memory.0.beside.table();
        self.seen = table.version();
        table.has_work(self.request.role.other(), self.thread)
    }

    /// Notes that the attempt failed with this much `available`, and that only work beside can help. Returns
    /// whether all that work is waiting too, and this request is the one to fail.
    pub fn breaks_deadlock(&self, available: usize) -> bool {
        let (Request { role, space, bytes }, mut table) = (self.request, self.beside().table());
        if table.version() != self.seen {
            return false;
        }
        table.note_too_large(space, bytes.min(available + 1));
        let must_fail = (role == Role::Side || !table.has_side_requests()) && table.is_deadlocked();
        if must_fail {
            // One failure may be enough, so the others try again before any more gives up.
            table.forget_failures();
        }
        must_fail
    }

    fn beside(&self) -> &WorkBeside {
        &self.memory.0.beside
    }
}
