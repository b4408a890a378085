//! One cache under one lock, which lives for as long as any of its pieces.
//!
//! Nothing calls the driver under that lock, so a cached allocation or a drop never waits for such a call.

use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;

use super::page_table::PageTable;
use super::reuse::{Cache, is_only_on};
use crate::allocator::ledger::{EXACT_ARENAS, Ledger};
use crate::allocator::placement::{Among, FreeList, PieceId, Placed, Window};
use crate::driver::Extent;
use crate::id::DeviceAddress;
use crate::primitives::Ordering::Relaxed;
use crate::primitives::{AtomicUsize, Mutex, QuickGuard, QuickMutex};
use crate::size::MIB;
use crate::timeline::{Breadth, Point, Points, Queue, Sweep};

/// The drift in live bytes that the arenas made for contending threads may keep to themselves.
const TOLERANCE: usize = 8 * MIB;

/// Aligned so that arenas on different threads share no cache line, their reference counts included.
#[repr(align(128))]
pub struct Arena {
    pub(super) state: QuickMutex<State>,
    pub(super) pages: Mutex<PageTable>,
    /// The thread that last allocated here. It is a hint, so `Relaxed`.
    last_thread: AtomicUsize,
    number: usize,
    /// How far the live bytes may drift from the ledger's figure, which is on a cache line that all arenas share.
    tolerance: usize,
    /// A power of two, which every piece's address and size are multiples of.
    alignment: usize,
    ledger: Arc<Ledger>,
}

#[derive(Default)]
pub struct State {
    pub cache: Cache,
    pub live: usize,
    /// The live bytes as the ledger has them.
    reported: usize,
    /// Set when the allocator goes before its pieces do. The last of them drops it.
    itself: Option<Arc<Arena>>,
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

/// The allocator's reference to an arena, and the only way to take a piece from one. If any pieces outlive it, the arena
/// keeps itself alive for them.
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
    NoAddresses,
}

impl OwnedArena {
    pub fn new(ledger: &Arc<Ledger>, pages: PageTable, number: usize, alignment: usize) -> Self {
        Self(Arc::new(Arena {
            state: QuickMutex::default(),
            pages: Mutex::new(pages),
            last_thread: AtomicUsize::new(usize::MAX),
            number,
            tolerance: if number < EXACT_ARENAS { 0 } else { TOLERANCE },
            alignment,
            ledger: ledger.clone(),
        }))
    }

    /// Locks the arena, unless that means waiting for another thread that allocates here too.
    #[inline(always)]
    pub fn lock_unless_contended(&self, thread: usize) -> Option<QuickGuard<'_, State>> {
        let state =
            self.state.try_lock().or_else(|| (self.last_thread.load(Relaxed) == thread).then(|| self.state.lock()))?;
        self.last_thread.store(thread, Relaxed);
        Some(state)
    }

    /// The fast path: the best single piece that is known to serve `queue` at once.
    #[inline(always)]
    pub fn take(&self, mut state: QuickGuard<'_, State>, queue: &Queue, bytes: usize) -> Option<Taken> {
        if state.cache.must_collect || !self.ledger.is_fast_path_open() {
            return None;
        }
        let free_list = FreeList::of_stream(queue.timeline());
        let placed = state.cache.take(self.size_for(bytes), free_list)?;
        Some(self.account(&mut state, placed, free_list, bytes))
    }

    /// The slow path: any run of pieces whose work is `usable`.
    pub fn search(&self, queue: &Queue, bytes: usize, is_thorough: bool, usable: impl Fn(&Points) -> bool) -> Search {
        let mut near = queue.some_followed();
        near.insert(queue.start());
        let among = if is_thorough { Among::All } else { Among::Nearest(&near) };
        let mut state = self.state.lock();
        match state.cache.heap().find_window(self.size_for(bytes), among, usable) {
            Some(window) if window.gaps.is_empty() => {
                let placed = state.cache.heap().take_window(&window);
                Search::Found(self.account(&mut state, placed, FreeList::of_stream(queue.timeline()), bytes))
            }
            Some(window) => Search::Grow(window),
            None => Search::NoAddresses,
        }
    }

    #[inline(always)]
    fn account(&self, state: &mut State, placed: Placed, free_list: FreeList, requested: usize) -> Taken {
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

    /// Lists as idle the free pieces whose work is over, asking the driver about the work that `matters`.
    pub fn collect(&self, breadth: Breadth, matters: impl Fn(Point) -> bool) {
        Sweep::run(breadth, matters, |sweep| self.state.lock().cache.harvest(sweep));
    }

    /// The work on free pieces that is not known to have finished.
    pub fn unfinished(&self) -> Points {
        self.state.lock().cache.heap().unfinished()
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

impl CachedPiece {
    /// Frees the piece, whose `memory` is in use until `after`.
    #[inline(always)]
    pub fn release(self, memory: Extent, mut after: Points) {
        let Self { arena, id, free_list } = self;
        // SAFETY: this piece's bytes count as live until it holds the lock below, and the last piece
        // drops the arena only after it has had that lock too.
        let arena = unsafe { arena.as_ref() };
        let free_list = if is_only_on(&mut after, free_list) { free_list } else { FreeList::UNASSIGNED };
        let mut state = arena.state.lock();
        let freed = Placed { piece: id, start: memory.start, pending: after };
        state.cache.give_back(freed, arena.size_for(memory.bytes), free_list);
        let live = state.live - memory.bytes;
        arena.set_live(&mut state, live);
        if free_list == FreeList::UNASSIGNED {
            state.cache.note_unassigned(memory.bytes, live);
        }
        let last_reference = if live == 0 { state.itself.take() } else { None };
        drop(state);
        drop(last_reference);
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        let after = self.unfinished();
        self.pages.get_mut().release_all(after);
    }
}
