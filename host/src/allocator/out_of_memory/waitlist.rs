//! The requests that are waiting for memory, and which of them goes first.
//!
//! - Requests that are alike would all fail as the first of them does, so only that one makes attempts.
//! - Memory that is freed goes to the oldest request that it is enough for: whoever sees it wakes that request, and the newer
//!   ones stand back until it has tried. If the free is pending, the same happens again when it has gone through.
//!
//! So a request that does not fit, or that waits for a stalled stream, holds up none that can be served. There may be
//! thousands of futures on the list, so nothing here goes through all of it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::task::Waker;

use super::admission::{Admission, Precedence, RequestId};
use crate::allocator::ledger::Ledger;
use crate::allocator::source::Source;
use crate::allocator::work_beside::RoleId;
use crate::primitives::{Mutex, MutexGuard};
use crate::timeline::TimelineIndex;

/// How many of the requests that wait only for pending frees poll as often as they can.
const MOST_URGENT: usize = 8;

/// What a request asks for. Requests are alike if they have equal demands, of some kind, and the same role.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Demand {
    pub bytes: usize,
    pub kind: Option<Kind>,
}

/// All that decides whether an attempt succeeds, besides its size.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    Device { source: Source, stream: TimelineIndex },
    Pinned { is_write_combined: bool },
}

/// The same for requests that are alike.
type Key = (Demand, Option<RoleId>);

impl Demand {
    /// One that is like no other.
    pub fn unique(bytes: usize) -> Self {
        Self { bytes, kind: None }
    }

    /// Whether it is certain that memory with unfinished work on it cannot serve.
    pub fn needs_idle(self) -> bool {
        matches!(self.kind, Some(Kind::Pinned { .. } | Kind::Device { source: Source::Plain | Source::Shareable, .. }))
    }
}

/// The bytes of the budget that no live buffer has.
#[derive(Clone, Copy)]
pub struct Available {
    pub total: usize,
    /// The part that is behind no pending free.
    pub idle: usize,
}

pub struct Waitlist {
    ledger: Arc<Ledger>,
    pub(super) admission: Admission,
    /// Nothing is locked or woken under it.
    list: Mutex<List>,
}

#[derive(Default)]
struct List {
    newest: RequestId,
    requests: BTreeMap<RequestId, Listed>,
    /// Has no set that is empty, and no demand that is unique.
    alike: HashMap<Key, BTreeSet<RequestId>>,
    /// The first of each set of alike requests, by each of the figures that it needs.
    by_total: FirstFit,
    by_idle: FirstFit,
    /// Those of them that failed although enough was available, and so wait for pending frees.
    awaiting_frees: BTreeSet<RequestId>,
    /// The newest request that shared precedence admits. It stays while those up to it are being served, or a steady flow of
    /// new requests would always be admitted.
    last_sharer: RequestId,
    has_sharer_left: bool,
    /// All the bytes that have been granted while any request waited. It wraps.
    granted: usize,
}

struct Listed {
    key: Key,
    waker: Waker,
    /// Another attempt is worth making when either figure is reached: its bytes, or more if it has failed with that much.
    needs: Available,
}

/// Keeps a request on the waitlist until it is dropped.
pub struct Entry<'a> {
    waitlist: &'a Waitlist,
    pub id: RequestId,
}

impl Waitlist {
    pub fn new(ledger: &Arc<Ledger>) -> Self {
        Self { ledger: ledger.clone(), admission: Admission::default(), list: Mutex::default() }
    }

    /// `waker` is woken when the request becomes the first of those alike, or the oldest, and when memory is there for it.
    pub fn join(&self, demand: Demand, role: Option<RoleId>, waker: Waker) -> Entry<'_> {
        let mut list = self.list.lock();
        self.ledger.set_has_waiters(true);
        list.newest.0 += 1;
        let (id, key, needs) = (list.newest, (demand, role), Available { total: demand.bytes, idle: demand.bytes });
        list.requests.insert(id, Listed { key, waker, needs });
        if demand.kind.is_some() {
            list.alike.entry(key).or_default().insert(id);
        }
        if list.is_first(id) {
            list.index(id);
        }
        Entry { waitlist: self, id }
    }

    /// Whether a request that is not on the list may make an attempt. It may go ahead of the request that is next to be
    /// served, or of those that are like it, only if there is enough for all of them.
    pub fn may_overtake(&self, demand: Demand, role: Option<RoleId>, available: Available) -> bool {
        let list = self.list.lock();
        let leaves_enough = |first: RequestId| {
            let key @ (each, _) = list.requests[&first].key;
            let count = list.alike.get(&key).map_or(1, BTreeSet::len);
            each.bytes.saturating_mul(count).saturating_add(demand.bytes) <= available.total
        };
        list.next_to_serve(available).is_none_or(leaves_enough)
            && list.first_with((demand, role)).is_none_or(|id| leaves_enough(id) && !list.awaiting_frees.contains(&id))
    }

    pub fn note_granted(&self, bytes: usize) {
        if self.ledger.has_waiters() {
            let granted = &mut self.list.lock().granted;
            *granted = granted.wrapping_add(bytes);
        }
    }

    /// A count that rises with each `note_granted`, and wraps.
    pub fn granted(&self) -> usize {
        self.list.lock().granted
    }
}

impl<'a> Entry<'a> {
    /// Whether no older request is like it.
    pub fn is_first(&self) -> bool {
        self.list().is_first(self.id)
    }

    pub fn is_oldest(&self) -> bool {
        self.list().oldest() == Some(self.id)
    }

    /// Whether it must poll as often as it can. Any other is woken when memory is there for it, so it may poll seldom.
    pub fn is_urgent(&self) -> bool {
        let list = self.list();
        list.oldest() == Some(self.id) || list.awaiting_frees.iter().take(MOST_URGENT).any(|&id| id == self.id)
    }

    pub fn does_older_await_frees(&self) -> bool {
        self.list().awaiting_frees.first().is_some_and(|&oldest| oldest < self.id)
    }

    /// Whether an older request is to try first for what is `available`.
    pub fn must_defer(&self, available: Available) -> bool {
        self.wake_next(self.list(), available).is_some_and(|next| next < self.id)
    }

    /// Notes that it could not be served with what was `available`, which may then go to the next.
    pub fn note_failure(&self, available: Available) {
        let (mut list, id) = (self.list(), self.id);
        list.unindex(id);
        let Listed { key: (Demand { bytes, .. }, _), ref mut needs, .. } =
            *list.requests.get_mut(&id).expect("an entry's request is listed");
        let raised = |needed: usize, had: usize| if had < bytes { bytes } else { needed.max(had + 1) };
        *needs = Available { total: raised(needs.total, available.total), idle: raised(needs.idle, available.idle) };
        if available.total >= bytes {
            list.awaiting_frees.insert(id);
        }
        list.index(id);
        self.wake_next(list, available);
    }

    /// None if another request has it. If it `is_shared`, the others that are waiting already are admitted too.
    pub fn take_precedence(&self, is_shared: bool, is_strict: bool) -> Option<Precedence<'a>> {
        let mut list = self.list();
        self.waitlist.admission.take_precedence(is_strict, || {
            if is_shared && !std::mem::take(&mut list.has_sharer_left) {
                list.last_sharer = list.newest;
            }
            if is_shared { list.last_sharer.max(self.id) } else { self.id }
        })
    }

    /// Wakes the request that is next to be served, if that is another, and returns it.
    fn wake_next(&self, list: MutexGuard<'_, List>, available: Available) -> Option<RequestId> {
        let next = list.next_to_serve(available).filter(|&next| next != self.id)?;
        let waker = list.requests[&next].waker.clone();
        drop(list);
        waker.wake();
        Some(next)
    }

    fn list(&self) -> MutexGuard<'a, List> {
        self.waitlist.list.lock()
    }
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        let (mut list, id) = (self.list(), self.id);
        let was_first = list.is_first(id);
        list.unindex(id);
        let Listed { key, .. } = list.requests.remove(&id).expect("an entry's request is listed");
        if list.alike.get_mut(&key).is_some_and(|ids| ids.remove(&id) && ids.is_empty()) {
            list.alike.remove(&key);
        }
        list.has_sharer_left |= id <= list.last_sharer;
        self.waitlist.ledger.set_has_waiters(!list.requests.is_empty());
        if was_first {
            // The next that is like it takes over, and the oldest polls for all the rest.
            let next = list.first_with(key).inspect(|&next| list.index(next));
            let wakers = [next, list.oldest()].map(|id| id.map(|id| list.requests[&id].waker.clone()));
            drop(list);
            wakers.into_iter().flatten().for_each(Waker::wake);
        }
    }
}

impl List {
    fn oldest(&self) -> Option<RequestId> {
        self.requests.keys().next().copied()
    }

    fn first_with(&self, key: Key) -> Option<RequestId> {
        self.alike.get(&key)?.first().copied()
    }

    fn is_first(&self, id: RequestId) -> bool {
        self.first_with(self.requests[&id].key).is_none_or(|first| first == id)
    }

    /// The oldest request for which an attempt with this much is worth making.
    fn next_to_serve(&self, Available { total, idle }: Available) -> Option<RequestId> {
        self.by_total.oldest_within(total).into_iter().chain(self.by_idle.oldest_within(idle)).min()
    }

    fn index(&mut self, first: RequestId) {
        let Available { total, idle } = self.requests[&first].needs;
        self.by_total.insert(first, total);
        self.by_idle.insert(first, idle);
    }

    fn unindex(&mut self, id: RequestId) {
        let Available { total, idle } = self.requests[&id].needs;
        self.by_total.remove(id, total);
        self.by_idle.remove(id, idle);
        self.awaiting_frees.remove(&id);
    }
}

/// Requests with a size each. They are grouped by age and sorted by size within a group, so a search skips a group at a time.
#[derive(Default)]
struct FirstFit(BTreeMap<u64, BTreeSet<(usize, RequestId)>>);

impl FirstFit {
    const GROUP: u64 = 128;

    fn insert(&mut self, id: RequestId, size: usize) {
        self.0.entry(id.0 / Self::GROUP).or_default().insert((size, id));
    }

    fn remove(&mut self, id: RequestId, size: usize) {
        let number = id.0 / Self::GROUP;
        if self.0.get_mut(&number).is_some_and(|group| group.remove(&(size, id)) && group.is_empty()) {
            self.0.remove(&number);
        }
    }

    fn oldest_within(&self, bytes: usize) -> Option<RequestId> {
        self.0.values().find_map(|group| group.iter().take_while(|&&(size, _)| size <= bytes).map(|&(_, id)| id).min())
    }
}
