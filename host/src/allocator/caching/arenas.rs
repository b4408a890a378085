//! The caching allocator's arenas, and which of them a request goes to.
//!
//! Large pieces share one arena, so that they pack tightly. Small pieces are kept apart, where they cannot split large holes.
//! They have one arena until threads contend for it, and then spread over more: a cache for each thread would strand memory in
//! programs that never contend.

use std::cell::Cell;
use std::sync::Arc;

use once_cell::sync::OnceCell;
use smallvec::SmallVec;

use super::arena::{OwnedArena, State, Taken};
use super::page_table::PageTable;
use crate::allocator::ledger::Ledger;
use crate::allocator::observer::{Observer, SMALL, SizeClass};
use crate::allocator::placement::ALIGNMENT;
use crate::error::Result;
use crate::primitives::{Mutex, QuickGuard, thread_number};
use crate::timeline::{Breadth, Context, Point, Points, Queue};

const ARENAS: usize = 17;
const LARGE_ARENA: usize = 0;
const FIRST_SMALL_ARENA: usize = 1;

thread_local! {
    /// The arena that this thread takes small pieces from, on any device.
    static SMALL_ARENA: Cell<usize> = const { Cell::new(FIRST_SMALL_ARENA) };
}

pub struct Caching {
    pub(super) context: Arc<Context>,
    pub(super) ledger: Arc<Ledger>,
    arenas: [OnceCell<OwnedArena>; ARENAS],
    /// Fixed by the time that the first arena is made.
    alignment: OnceCell<usize>,
    /// Held by the one thread that may change which addresses are vacant.
    pub(super) remapping: Mutex<()>,
}

impl Caching {
    pub fn new(context: &Arc<Context>, ledger: &Arc<Ledger>) -> Self {
        let (arenas, alignment, remapping) = Default::default();
        Self { context: context.clone(), ledger: ledger.clone(), arenas, alignment, remapping }
    }

    /// Aligns every piece to `bytes`, a power of two that is more than the usual. Returns false if it is too late.
    pub fn align_to(&self, bytes: usize) -> bool {
        *self.alignment.get_or_init(|| bytes) == bytes
    }

    /// A cached piece that is known to serve `queue` at once. This calls no driver.
    #[inline(always)]
    pub fn take_cached(&self, queue: &Queue, bytes: usize) -> Option<Taken> {
        let (arena, state) = if bytes > SMALL {
            let arena = self.arena(LARGE_ARENA);
            (arena, arena.state.lock())
        } else {
            self.lock_small_arena()
        };
        arena.take(state, queue, bytes)
    }

    /// This thread's arena, or the next if another thread is using that one.
    #[inline(always)]
    fn lock_small_arena(&self) -> (&OwnedArena, QuickGuard<'_, State>) {
        let arena = self.arena(SMALL_ARENA.get());
        if let Some(state) = arena.lock_unless_contended(thread_number()) {
            return (arena, state);
        }
        SMALL_ARENA.set(FIRST_SMALL_ARENA + SMALL_ARENA.get() % (ARENAS - FIRST_SMALL_ARENA));
        let arena = self.arena(SMALL_ARENA.get());
        (arena, arena.state.lock())
    }

    /// The arena that this thread takes a piece of `bytes` from.
    pub(super) fn arena_for(&self, bytes: usize) -> &OwnedArena {
        self.arena(if bytes > SMALL { LARGE_ARENA } else { SMALL_ARENA.get() })
    }

    /// Lists as idle the free pieces whose work is over, asking the driver about the work that `matters`.
    pub fn collect(&self, breadth: Breadth, matters: impl Fn(Point) -> bool) {
        self.arenas().for_each(|arena| arena.collect(breadth, &matters));
    }

    /// The work on free pieces that is not known to have finished.
    pub fn unfinished(&self) -> Points {
        let mut all = Points::default();
        self.arenas().for_each(|arena| all.merge(&arena.unfinished()));
        all
    }

    /// Tells `observer` of the memory so far, and of every change. Only the first is kept.
    pub fn observe(&self, observer: &'static dyn Observer) -> Result<()> {
        let report_all = || self.arenas().try_for_each(|arena| arena.pages.lock().report_all());
        self.ledger.observer.set(observer).map_or(Ok(()), |()| report_all())
    }

    /// As [`Arena::report_freed_stitches`](super::arena::Arena::report_freed_stitches). It takes no lock if nobody observes.
    pub(super) fn report_freed_stitches(&self) -> Result<()> {
        let large = self.ledger.observer.get().and(self.arenas[LARGE_ARENA].get());
        let behind = large.filter(|arena| !arena.state.lock().unreported.is_empty());
        behind.map_or(Ok(()), |arena| arena.report_freed_stitches(&arena.pages.lock()))
    }

    /// The live bytes and the pending bytes.
    pub fn usage(&self) -> (usize, usize) {
        let states = self.arenas().map(|arena| arena.state.lock());
        states.fold((0, 0), |(live, pending), state| (live + state.live, pending + state.cache.pending_bytes()))
    }

    /// The bytes that buffers from every source asked for, at one moment.
    pub fn live_in_all_sources(&self) -> usize {
        self.at_one_moment(|state| state.live)
    }

    /// Likewise, but with a piece counted by the granules that it touches.
    pub fn touched_in_all_sources(&self) -> usize {
        self.at_one_moment(|state| state.cache.heap().touched())
    }

    fn at_one_moment(&self, count: impl Fn(&mut State) -> usize) -> usize {
        let mut states: SmallVec<[_; ARENAS]> = self.arenas().map(|arena| arena.state.lock()).collect();
        states.iter_mut().map(|state| count(state)).sum::<usize>() + self.ledger.live_elsewhere()
    }

    #[inline]
    fn arena(&self, number: usize) -> &OwnedArena {
        self.arenas[number].get_or_init(|| {
            let class = if number == LARGE_ARENA { SizeClass::Large } else { SizeClass::Small };
            let pages = PageTable::new(&self.context, &self.ledger, class);
            OwnedArena::new(&self.ledger, pages, number, *self.alignment.get_or_init(|| ALIGNMENT))
        })
    }

    pub(super) fn arenas(&self) -> impl Iterator<Item = &OwnedArena> {
        self.arenas.iter().filter_map(OnceCell::get)
    }
}
