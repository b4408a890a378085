//! One heap under one lock. Nothing here calls the driver under that lock,
//! so a cached allocation or a drop never waits for one.

use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;

use super::page_table::PageTable;
use super::{Request, SMALL};
use crate::allocator::ledger::Ledger;
use crate::allocator::placement::{Among, FreeList, Heap, PieceId, Placed, Shelf, Window};
use crate::driver::{Extent, Process};
use crate::id::DeviceAddress;
use crate::primitives::Ordering::Relaxed;
use crate::primitives::{AtomicUsize, Mutex, QuickGuard, QuickMutex};
use crate::timeline::{Backlog, Breadth, Context, Point, Points, Queue, Sweep};

/// How often the work on parked pieces is asked about, in the time that they take to use up the free memory.
const LOOKS_PER_CACHE: usize = 4;

/// Aligned so that arenas on different threads share no cache line, their reference counts included.
#[repr(align(128))]
pub struct Arena {
    pub(super) state: QuickMutex<State>,
    pub(super) pages: Mutex<PageTable>,
    /// The thread that last allocated here. It is a hint, so `Relaxed`.
    last_thread: AtomicUsize,
    number: usize,
    /// How far the live bytes may drift from the ledger's figure, which all arenas share a line for.
    tolerance: usize,
    /// A power of two, which every piece's address and size are multiples of.
    alignment: usize,
    ledger: Arc<Ledger>,
    process: Process,
}

#[derive(Default)]
pub struct State {
    heap: Heap<Points>,
    backlog: Backlog<PieceId>,
    /// Large pieces skip this, because straying from best fit costs them several percent of memory.
    shelf: Shelf<Placed<Points>>,
    /// The bytes that have been parked since the work on free pieces was last asked about.
    unasked: usize,
    is_look_due: bool,
    pub live: usize,
    reported: usize,
    /// Set when the allocator goes before its pieces do. The last of them drops it.
    itself: Option<Arc<Arena>>,
}

impl State {
    /// The heap, with every free piece in it.
    pub fn heap(&mut self) -> &mut Heap<Points> {
        self.clear_shelf();
        &mut self.heap
    }

    #[inline(always)]
    fn take(&mut self, bytes: usize, free_list: FreeList) -> Option<Placed<Points>> {
        if let Some(placed) = self.shelf.reuse(bytes, free_list) {
            return Some(placed);
        }
        if self.shelf.is_full() {
            self.clear_shelf();
        }
        self.heap.review_parked(|pending| serves_only(pending, free_list).then_some(free_list));
        loop {
            match self.heap.take(bytes, free_list) {
                None if !self.shelf.is_empty() => self.clear_shelf(),
                outcome => return outcome,
            }
        }
    }

    #[inline(always)]
    fn give_back(&mut self, freed: Placed<Points>, bytes: usize, free_list: FreeList) {
        if bytes <= SMALL && free_list != FreeList::PARKED && !self.shelf.is_full() {
            self.shelf.keep(freed, bytes, free_list);
        } else {
            self.heap.give_back(freed.piece, freed.pending, free_list);
        }
    }

    #[inline(never)]
    fn clear_shelf(&mut self) {
        while let Some((placed, free_list)) = self.shelf.evict() {
            self.heap.give_back(placed.piece, placed.pending, free_list);
        }
    }

    /// An event covers all that its stream has by then. If the first were recorded only when the cache ran dry, it would be
    /// behind the newest work, nothing would open, and the cache would grow instead. So we ask while there is some left.
    fn note_parked(&mut self, bytes: usize) {
        self.unasked += bytes;
        self.is_look_due = self.unasked > self.heap.filled().saturating_sub(self.live) / LOOKS_PER_CACHE;
    }
}

/// A taken piece. Dropping it without `release` leaks the piece.
pub struct CachedPiece {
    /// Alive while its live bytes are not zero, which spares each piece two updates of a reference count.
    arena: NonNull<Arena>,
    id: PieceId,
    /// The free list of the stream that it was taken for.
    free_list: FreeList,
}

// SAFETY: the pointer serves as a `&Arena`, and arenas are shared between threads.
unsafe impl Send for CachedPiece where Arena: Send + Sync {}
// SAFETY: `&CachedPiece` gives access to nothing.
unsafe impl Sync for CachedPiece {}

/// The allocator's hold on an arena, and the only way to take a piece from one. It passes to the pieces
/// that outlive it.
pub struct OwnedArena(Arc<Arena>);

impl Deref for OwnedArena {
    type Target = Arena;

    #[inline(always)]
    fn deref(&self) -> &Arena {
        &self.0
    }
}

impl Drop for OwnedArena {
    fn drop(&mut self) {
        // In a forked child the lock may be held for good, and pieces are never released.
        if !self.process.is_current() {
            return std::mem::forget(self.0.clone());
        }
        let mut state = self.state.lock();
        state.itself = (state.live > 0).then(|| self.0.clone());
    }
}

/// A new piece, and the unfinished work that its memory comes with.
pub struct Taken {
    pub piece: CachedPiece,
    pub start: DeviceAddress,
    pub inherited: Points,
}

pub enum Search {
    Found(Taken),
    /// This window would do, once its gaps have memory.
    Grow(Window),
    NoRoom,
}

impl OwnedArena {
    pub fn new(
        context: &Arc<Context>,
        ledger: &Arc<Ledger>,
        pages: PageTable,
        number: usize,
        tolerance: usize,
        alignment: usize,
    ) -> Self {
        Self(Arc::new(Arena {
            state: QuickMutex::default(),
            pages: Mutex::new(pages),
            last_thread: AtomicUsize::new(usize::MAX),
            number,
            tolerance,
            alignment,
            ledger: ledger.clone(),
            process: context.process(),
        }))
    }

    /// Locks the arena, unless that means waiting for another thread that allocates here too.
    #[inline(always)]
    pub fn lock_unless_crowded(&self, thread: usize) -> Option<QuickGuard<'_, State>> {
        let state =
            self.state.try_lock().or_else(|| (self.last_thread.load(Relaxed) == thread).then(|| self.state.lock()))?;
        self.last_thread.store(thread, Relaxed);
        Some(state)
    }

    /// The fast path: the best single piece that is known to serve `queue` at once.
    #[inline(always)]
    pub fn take(&self, mut state: QuickGuard<'_, State>, queue: &Queue, bytes: usize) -> Option<Taken> {
        if state.is_look_due || self.ledger.turnstile.is_shut() {
            return None;
        }
        let free_list = FreeList::from(queue.timeline());
        let placed = state.take(self.size_for(bytes), free_list)?;
        Some(self.account(&mut state, placed, free_list, bytes))
    }

    /// The slow path: any run of pieces whose work is `usable`.
    pub fn search(&self, request: Request<'_>, is_thorough: bool, usable: impl Fn(&Points) -> bool) -> Search {
        let Request { queue, bytes, .. } = request;
        let (followed, mut state) = (queue.some_followed(), self.state.lock());
        let streams =
            followed.iter().map(Point::timeline).chain(state.backlog.some_timelines()).chain([queue.timeline()]);
        let mut lists: Vec<_> = streams.map(FreeList::from).chain([FreeList::OPEN, FreeList::PARKED]).collect();
        lists.sort_unstable();
        lists.dedup();
        let among = if is_thorough { Among::All } else { Among::Nearest(&lists) };
        match state.heap().find_window(self.size_for(bytes), among, usable) {
            Some(window) if window.gaps.is_empty() => {
                let placed = state.heap().take_window(&window);
                Search::Found(self.account(&mut state, placed, FreeList::from(queue.timeline()), bytes))
            }
            Some(window) => Search::Grow(window),
            None => Search::NoRoom,
        }
    }

    #[inline(always)]
    fn account(&self, state: &mut State, placed: Placed<Points>, free_list: FreeList, requested: usize) -> Taken {
        self.set_live(state, state.live + requested);
        let piece = CachedPiece { arena: NonNull::from(&*self.0), id: placed.piece, free_list };
        Taken { piece, start: placed.start, inherited: placed.pending }
    }
}

impl Arena {
    /// The size of the piece that serves a request for `bytes`.
    #[inline(always)]
    fn size_for(&self, bytes: usize) -> usize {
        (bytes + self.alignment - 1) & !(self.alignment - 1)
    }

    /// Opens the free pieces whose work is over, asking the driver about the work that `matters`.
    pub fn collect(&self, breadth: Breadth, matters: impl Fn(Point) -> bool) {
        Sweep::run(breadth, matters, |sweep| {
            let state = &mut *self.state.lock();
            (state.unasked, state.is_look_due) = (0, false);
            state.clear_shelf();
            state.heap.harvest(&mut state.backlog, sweep);
        });
    }

    /// The work on free pieces that is not known to have finished.
    pub fn unfinished(&self) -> Points {
        self.state.lock().heap().unfinished()
    }

    /// The live bytes and the pending bytes. The shelf is left as it is, so that reading them changes no placement.
    pub fn usage(&self) -> (usize, usize) {
        let state = self.state.lock();
        let in_heap = state.heap.withheld().map(|(extent, pending)| (pending, extent.bytes));
        let free = in_heap.chain(state.shelf.iter().map(|(placed, bytes)| (&placed.pending, bytes)));
        (state.live, free.filter(|(pending, _)| !pending.are_finished()).map(|(_, bytes)| bytes).sum())
    }

    #[inline(always)]
    fn set_live(&self, state: &mut State, live: usize) {
        state.live = live;
        if live.abs_diff(state.reported) > self.tolerance || live == 0 && state.reported != 0 {
            self.ledger.report_arena(self.number, state.reported, live);
            state.reported = live;
        }
    }
}

/// Forgets the work that has finished, and says whether the rest is all on the stream of `free_list`.
#[inline(always)]
fn serves_only(pending: &mut Points, free_list: FreeList) -> bool {
    pending.forget_finished();
    pending.iter().all(|point| FreeList::from(point.timeline()) == free_list)
}

impl CachedPiece {
    /// Frees the piece, whose `memory` is in use until `after`.
    #[inline(always)]
    pub fn release(self, memory: Extent, mut after: Points) {
        let Self { arena, id, free_list } = self;
        // SAFETY: this piece's bytes count as live until it holds the lock below, and the last piece
        // drops the arena only after it has had that lock in turn.
        let arena = unsafe { arena.as_ref() };
        // In a forked child, the lock may be held by a thread that no longer exists.
        if !arena.process.is_current() {
            return;
        }
        let free_list = if serves_only(&mut after, free_list) { free_list } else { FreeList::PARKED };
        let mut state = arena.state.lock();
        state.give_back(
            Placed { piece: id, start: memory.start, pending: after },
            arena.size_for(memory.bytes),
            free_list,
        );
        let live = state.live - memory.bytes;
        arena.set_live(&mut state, live);
        if free_list == FreeList::PARKED {
            state.note_parked(memory.bytes);
        }
        let last_hold = if live == 0 { state.itself.take() } else { None };
        drop(state);
        drop(last_hold);
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        if self.process.is_current() {
            let after = self.unfinished();
            self.pages.get_mut().release_all(after);
        }
    }
}
