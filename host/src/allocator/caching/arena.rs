//! One cache under one lock, which lives for as long as any of its pieces.
//!
//! Nothing calls the driver under that lock, so a cached allocation or a drop never waits for such a call.

use std::collections::VecDeque;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;

use super::page_table::PageTable;
use super::reuse::{Cache, is_only_on};
use super::stitches::{Stitch, Stitches};
use crate::allocator::ledger::{EXACT_ARENAS, Ledger};
use crate::allocator::placement::{Among, FreeList, Heap, PieceId, Placed, Window};
use crate::driver::Extent;
use crate::error::Result;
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
    /// The stitches that have been freed, until the observer has been told that their pages are back at their first addresses.
    /// No piece is handed out meanwhile.
    pub unreported: VecDeque<Stitch>,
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

impl Taken {
    /// Gives the piece, which was for a request of `bytes`, straight back if `outcome` is an error.
    pub fn unless_failing(self, bytes: usize, outcome: Result<()>) -> Result<Self> {
        let Err(error) = outcome else { return Ok(self) };
        self.piece.release(Extent { start: self.start, bytes }, self.inherited);
        Err(error)
    }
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
        if state.cache.must_collect || !state.unreported.is_empty() || !self.ledger.is_fast_path_open() {
            return None;
        }
        let free_list = FreeList::of_stream(queue.timeline());
        let placed = state.cache.take(self.size_for(bytes), free_list)?;
        Some(self.account(&mut state, placed, free_list, bytes))
    }

    /// The slow path: any run of pieces whose work is `usable`.
    pub fn search(&self, queue: &Queue, bytes: usize, is_thorough: bool, usable: impl Fn(&Points) -> bool) -> Search {
        let near = near(queue);
        let among = if is_thorough { Among::All } else { Among::Nearest(&near) };
        let mut state = self.state.lock();
        match state.cache.heap().find_window(self.size_for(bytes), among, usable) {
            Some(window) if window.gaps.is_empty() => {
                let taken = self.take_by_choice(&mut state, queue, bytes, |heap, _| Some(heap.take_window(&window)));
                Search::Found(taken.expect("the window has just been found"))
            }
            Some(window) => Search::Grow(window),
            None => Search::NoAddresses,
        }
    }

    /// Where a piece of `bytes` would go, over work that is `usable`, if no large page were in the way.
    pub fn find_hole(&self, queue: &Queue, bytes: usize, usable: impl Fn(&Points) -> bool) -> Option<Extent> {
        let near = near(queue);
        self.state.lock().cache.heap().find_hole(self.size_for(bytes), Among::Nearest(&near), usable)
    }

    /// Hands out what `take` finds for a request of `bytes`.
    pub fn take_by_choice(
        &self,
        state: &mut State,
        queue: &Queue,
        bytes: usize,
        take: impl FnOnce(&mut Heap, &mut Stitches) -> Option<Placed>,
    ) -> Option<Taken> {
        let free_list = FreeList::of_stream(queue.timeline());
        let placed = state.cache.take_by_choice(self.size_for(bytes), free_list, take)?;
        Some(self.account(state, placed, free_list, bytes))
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
    pub fn size_for(&self, bytes: usize) -> usize {
        (bytes + self.alignment - 1) & !(self.alignment - 1)
    }

    /// Lists as idle the free pieces whose work is over, asking the driver about the work that `matters`.
    pub fn collect(&self, breadth: Breadth, matters: impl Fn(Point) -> bool) {
        Sweep::run(breadth, matters, |sweep| self.state.lock().cache.harvest(sweep));
    }

    /// Maps a page at vacant addresses, and makes it idle. Returns false if the limit or the device has no room.
    pub fn map(&self, pages: &mut PageTable, page: Extent) -> Result<bool> {
        pages.map(page).inspect(|&has_room| _ = has_room.then(|| self.state.lock().cache.heap().fill(page)))
    }

    /// Tells the observer of the stitches that have been freed. It must follow each way of taking or vacating a piece but `take`.
    pub fn report_freed_stitches(&self, pages: &PageTable) -> Result<()> {
        let oldest = || self.state.lock().unreported.front().cloned();
        while let Some(stitch) = oldest() {
            pages.report_moves(stitch.pairs().map(|(part, alias)| (alias, part)))?;
            self.state.lock().unreported.pop_front();
        }
        Ok(())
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

/// The streams whose free pieces a quick search for `queue` looks among.
pub fn near(queue: &Queue) -> Points {
    let mut near = queue.some_followed();
    near.insert(queue.start());
    near
}

impl CachedPiece {
    /// Frees the piece, whose `memory` is in use until `after`.
    #[inline(always)]
    pub fn release(self, memory: Extent, mut after: Points) {
        let Self { arena, id, free_list: owner } = self;
        // SAFETY: this piece's bytes count as live until it holds the lock below, and the last piece
        // drops the arena only after it has had that lock too.
        let arena = unsafe { arena.as_ref() };
        let free_list = if is_only_on(&mut after, owner) { owner } else { FreeList::UNASSIGNED };
        let mut state = arena.state.lock();
        let freed = Placed { piece: id, start: memory.start, pending: after };
        let stitch = state.cache.give_back(freed, arena.size_for(memory.bytes), owner, free_list);
        if let Some(stitch) = stitch.filter(|_| arena.ledger.observer.get().is_some()).cloned() {
            state.unreported.push_back(stitch);
        }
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
