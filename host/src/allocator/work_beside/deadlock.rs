//! The declared work of one `WorkBeside`, who is part of it, and whether all of them are waiting for one another.
//!
//! A work's members are the threads inside its `run`, and the waits that count as part of it. There may be any number of
//! futures, so nothing here goes through all the works or all the waits.

use std::collections::{BTreeMap, BTreeSet};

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

impl Role {
    pub(super) fn other(self) -> Self {
        match self {
            Self::Main => Self::Side,
            Self::Side => Self::Main,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WorkId(u64);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct WaitId(u64);

/// Tells one `MemorySpace` from the others.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct SpaceId(pub usize);

/// What a wait for memory is for.
#[derive(Clone, Copy)]
pub struct Request {
    pub role: Role,
    pub space: SpaceId,
    pub bytes: usize,
}

#[derive(Default)]
pub struct WorkTable {
    issued: u64,
    /// Rises with every change that memory may have been freed before.
    version: u64,
    works: BTreeMap<WorkId, Work>,
    /// How many works there are of each role.
    declared: [usize; 2],
    /// How many works have no member.
    without_members: usize,
    /// The threads that are inside some `run`, by their numbers.
    threads: BTreeMap<usize, Thread>,
    waits: BTreeMap<WaitId, OpenWait>,
    /// The waits for memory, by size.
    requests: BTreeMap<SpaceId, BTreeSet<(usize, WaitId)>>,
    side_requests: usize,
    /// The least size that is known not to fit, at this version.
    too_large: BTreeMap<SpaceId, usize>,
}

struct Work {
    role: Role,
    members: usize,
}

#[derive(Default)]
struct Thread {
    /// The innermost comes last.
    inside: Vec<WorkId>,
    /// What it is blocked in, or was the last to poll.
    waits: BTreeSet<WaitId>,
}

#[derive(Default)]
struct OpenWait {
    work: Option<WorkId>,
    thread: Option<usize>,
    request: Option<Request>,
}

impl WorkTable {
    pub fn version(&self) -> u64 {
        self.version
    }

    /// Any request may now fit, until it has failed again.
    pub fn forget_failures(&mut self) {
        self.version += 1;
        self.too_large.clear();
    }

    pub fn declare(&mut self, role: Role) -> WorkId {
        self.issued += 1;
        self.works.insert(WorkId(self.issued), Work { role, members: 0 });
        self.declared[role as usize] += 1;
        self.without_members += 1;
        WorkId(self.issued)
    }

    pub fn withdraw(&mut self, work: WorkId) {
        let Work { role, members } = self.works.remove(&work).expect("a guard's work is declared");
        self.declared[role as usize] -= 1;
        self.without_members -= usize::from(members == 0);
        self.forget_failures();
    }

    pub fn roles(&self) -> Vec<Role> {
        self.works.values().map(|work| work.role).collect()
    }

    /// Whether any work of `role` is declared that the thread, if one is given, is not inside.
    pub fn has_work(&self, role: Role, thread: Option<usize>) -> bool {
        let inside = thread.and_then(|thread| self.threads.get(&thread)).map_or(&[][..], |thread| &thread.inside);
        let own: BTreeSet<_> = inside.iter().filter(|work| self.works[work].role == role).collect();
        self.declared[role as usize] > own.len()
    }

    pub fn enter(&mut self, work: WorkId, thread: usize) {
        self.threads.entry(thread).or_default().inside.push(work);
        self.add_member(work);
    }

    /// Undoes the thread's latest `enter`.
    pub fn leave(&mut self, thread: usize) {
        let inside = &mut self.threads.get_mut(&thread).expect("the thread has entered").inside;
        let work = inside.pop().expect("a listed thread is inside some work");
        if inside.is_empty() {
            self.threads.remove(&thread);
        }
        self.remove_member(work);
    }

    fn add_member(&mut self, work: WorkId) {
        if let Some(work) = self.works.get_mut(&work) {
            self.without_members -= usize::from(work.members == 0);
            work.members += 1;
        }
        self.forget_failures();
    }

    /// A future's wait can outlive the work that it was part of.
    fn remove_member(&mut self, work: WorkId) {
        if let Some(work) = self.works.get_mut(&work) {
            work.members -= 1;
            self.without_members += usize::from(work.members == 0);
        }
        self.forget_failures();
    }

    /// Something that can be waited for until it is closed. Nobody waits for it yet.
    pub fn open(&mut self) -> WaitId {
        self.issued += 1;
        self.waits.insert(WaitId(self.issued), OpenWait::default());
        WaitId(self.issued)
    }

    pub fn close(&mut self, id: WaitId) {
        self.stop_waiting(id);
        self.set_request(id, None);
        self.waits.remove(&id);
    }

    /// Makes a wait a member of `work`, unless it is closed or is some work's already.
    pub fn wait_as(&mut self, id: WaitId, work: WorkId) {
        if let Some(wait) = self.waits.get_mut(&id).filter(|wait| wait.work.is_none()) {
            wait.work = Some(work);
            self.add_member(work);
        }
    }

    /// Notes that this thread is the one that waits now. If it is inside some work, the wait is part of that from now on.
    pub fn wait_on(&mut self, id: WaitId, thread: usize) {
        let Some(wait) = self.waits.get_mut(&id) else { return };
        if let Some(earlier) = wait.thread.replace(thread).filter(|&earlier| earlier != thread) {
            self.release_thread(id, earlier);
        }
        if let Some(Thread { inside, waits }) = self.threads.get_mut(&thread)
            && waits.insert(id)
            && let Some(&innermost) = inside.last()
        {
            self.wait_as(id, innermost);
            self.forget_failures();
        }
    }

    /// Undoes `wait_as` and `wait_on`.
    pub fn stop_waiting(&mut self, id: WaitId) {
        let Some(wait) = self.waits.get_mut(&id) else { return };
        let (work, thread) = (wait.work.take(), wait.thread.take());
        work.into_iter().for_each(|work| self.remove_member(work));
        thread.into_iter().for_each(|thread| self.release_thread(id, thread));
    }

    fn release_thread(&mut self, id: WaitId, thread: usize) {
        self.threads.entry(thread).and_modify(|thread| _ = thread.waits.remove(&id));
    }

    pub fn set_request(&mut self, id: WaitId, request: Option<Request>) {
        let wait = self.waits.get_mut(&id).expect("the wait is open");
        if let Some(Request { role, space, bytes }) = std::mem::replace(&mut wait.request, request) {
            self.requests.entry(space).or_default().remove(&(bytes, id));
            self.requests.retain(|_, sizes| !sizes.is_empty());
            self.side_requests -= usize::from(role == Role::Side);
        }
        if let Some(Request { role, space, bytes }) = request {
            self.requests.entry(space).or_default().insert((bytes, id));
            self.side_requests += usize::from(role == Role::Side);
        }
    }

    pub fn has_side_requests(&self) -> bool {
        self.side_requests > 0
    }

    /// Notes that only work beside can make room for `bytes` of `space`, or for any more.
    pub fn note_too_large(&mut self, space: SpaceId, bytes: usize) {
        self.too_large.entry(space).and_modify(|least| *least = bytes.min(*least)).or_insert(bytes);
    }

    /// Work with no member is taken to be running: its guard may be on its way to a thread.
    pub fn is_deadlocked(&self) -> bool {
        let none_fits = |(space, sizes): (&SpaceId, &BTreeSet<(usize, WaitId)>)| {
            sizes.first().zip(self.too_large.get(space)).is_some_and(|((smallest, _), least)| smallest >= least)
        };
        self.without_members == 0
            && self.threads.values().all(|thread| !thread.waits.is_empty())
            && self.requests.iter().all(none_fits)
    }
}
