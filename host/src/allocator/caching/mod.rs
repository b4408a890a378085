//! The caching allocator: best fit in reserved address space, with pages mapped as it grows.
//!
//! Large pieces have one arena, so that they pack tightly. Small pieces are kept apart from them,
//! where they cannot split large holes, in one arena until threads contend for it and spread to more.
//!
//! Lock order: `remapping`, an arena's pages, its state, a timeline's state. The first two are held
//! across calls that map memory, which never wait for the GPU, and never while work is asked about. A cached
//! allocation and a drop take only an arena's state. Several arenas' states are locked in rising order.

mod arena;
mod grow;
mod page_table;
mod shrink;
mod thrift;

use std::cell::Cell;
use std::sync::Arc;

use once_cell::sync::OnceCell;
use smallvec::SmallVec;

pub use self::arena::{CachedPiece, Taken};
use self::arena::{OwnedArena, Search, State};
use self::page_table::PageTable;
use self::thrift::Thrift;
use super::ledger::{EXACT_ARENAS, Ledger};
use super::observer::{SMALL, SizeClass};
use super::placement::ALIGNMENT;
use crate::error::Result;
use crate::primitives::{Mutex, QuickGuard, thread_number};
use crate::size::MIB;
use crate::timeline::{Breadth, Context, Point, Points, Queue};
use crate::wait::Deadline;

const ARENAS: usize = 17;
const LARGE_ARENA: usize = 0;
const FIRST_SMALL_ARENA: usize = 1;

/// The drift in live bytes that the arenas made for contending threads may keep to themselves.
const TOLERANCE: usize = 8 * MIB;

thread_local! {
    /// The arena that this thread takes small pieces from, on any device.
    static SMALL_ARENA: Cell<usize> = const { Cell::new(FIRST_SMALL_ARENA) };
}

pub struct Caching {
    context: Arc<Context>,
    ledger: Arc<Ledger>,
    arenas: [OnceCell<OwnedArena>; ARENAS],
    /// Fixed by the time that the first arena is made.
    alignment: OnceCell<usize>,
    /// Held by the one thread that may change which addresses are vacant.
    remapping: Mutex<()>,
    /// Nothing else is locked under it.
    thrift: Mutex<Thrift>,
}

/// An allocation that the fast path could not serve.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub queue: &'a Queue,
    pub bytes: usize,
    pub deadline: Deadline,
}

impl Caching {
    pub fn new(context: &Arc<Context>, ledger: &Arc<Ledger>) -> Self {
        Self {
            context: context.clone(),
            ledger: ledger.clone(),
            arenas: Default::default(),
            alignment: OnceCell::new(),
            remapping: Mutex::default(),
            thrift: Mutex::default(),
        }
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
        if let Some(state) = arena.lock_unless_crowded(thread_number()) {
            return (arena, state);
        }
        SMALL_ARENA.set(FIRST_SMALL_ARENA + SMALL_ARENA.get() % (ARENAS - FIRST_SMALL_ARENA));
        let arena = self.arena(SMALL_ARENA.get());
        (arena, arena.state.lock())
    }

    /// Everything that can be done without waiting for the GPU. The piece's inherited work may be such that the queue
    /// does not follow it yet, if it [can wait](Queue::can_wait).
    pub fn take_anyhow(&self, request: Request<'_>) -> Result<Option<Taken>> {
        let Request { queue, bytes, .. } = request;
        let home = self.arena(if bytes > SMALL { LARGE_ARENA } else { SMALL_ARENA.get() });
        // An event behind the whole device can spoil a capture that we know nothing of, so it is kept for when the cache
        // would otherwise waste memory.
        home.collect(Breadth::to_save(bytes), |point| !queue.follows(point) && !point.is_whole_device());
        if let Some(taken) = home.take(home.state.lock(), queue, bytes) {
            return Ok(Some(taken));
        }
        let at_once = |pending: &Points| queue.follows_all(pending);
        if let Some(taken) = self.take_growing(home, request, at_once)? {
            return Ok(Some(taken));
        }
        // There is no room to grow, so a hole anywhere will do, and then one that must be waited for.
        self.collect(Breadth::ALL, |_| true);
        let in_any_hole = |is_thorough, usable: &dyn Fn(&Points) -> bool| {
            self.arenas().find_map(|arena| match arena.search(request, is_thorough, usable) {
                Search::Found(taken) => Some(taken),
                Search::Grow(_) | Search::NoRoom => None,
            })
        };
        if let Some(taken) = self.take_growing(home, request, at_once)? {
            return Ok(Some(taken));
        }
        let after_a_wait = |is_thorough| queue.can_wait().then(|| in_any_hole(is_thorough, &|_| true))?;
        let in_a_hole = |is_thorough| in_any_hole(is_thorough, &at_once).or_else(|| after_a_wait(is_thorough));
        match in_a_hole(false).or_else(|| in_a_hole(true)) {
            None if queue.can_wait() => self.take_growing(home, request, |_| true),
            found => Ok(found),
        }
    }

    /// Opens the free pieces whose work is over, asking the driver about the work that `matters`.
    pub fn collect(&self, breadth: Breadth, matters: impl Fn(Point) -> bool) {
        self.arenas().for_each(|arena| arena.collect(breadth, &matters));
    }

    /// The work on free pieces that is not known to have finished.
    pub fn unfinished(&self) -> Points {
        self.arenas().fold(Points::default(), |mut all, arena| {
            all.merge(&arena.unfinished());
            all
        })
    }

    /// Tells a new observer of the memory so far.
    pub fn introduce(&self) -> Result<()> {
        self.arenas().try_for_each(|arena| arena.pages.lock().introduce())
    }

    /// The live bytes and the pending bytes.
    pub fn usage(&self) -> (usize, usize) {
        self.arenas().map(|arena| arena.usage()).fold((0, 0), |sum, usage| (sum.0 + usage.0, sum.1 + usage.1))
    }

    /// The bytes that buffers from every source asked for, at one moment.
    pub fn live_everywhere(&self) -> usize {
        self.at_one_moment(|state| state.live)
    }

    /// Likewise, but with a piece counted by the granules that it touches.
    pub fn touched_everywhere(&self) -> usize {
        self.at_one_moment(|state| state.heap().touched())
    }

    fn at_one_moment(&self, count: impl Fn(&mut State) -> usize) -> usize {
        let mut states: SmallVec<[_; ARENAS]> = self.arenas().map(|arena| arena.state.lock()).collect();
        states.iter_mut().map(|state| count(state)).sum::<usize>() + self.ledger.live_elsewhere()
    }

    fn live(&self) -> usize {
        self.arenas().map(|arena| arena.state.lock().live).sum()
    }

    #[inline]
    fn arena(&self, number: usize) -> &OwnedArena {
        self.arenas[number].get_or_init(|| {
            let class = if number == LARGE_ARENA { SizeClass::Large } else { SizeClass::Small };
            let pages = PageTable::new(&self.context, &self.ledger, class);
            let (alignment, tolerance) =
                (*self.alignment.get_or_init(|| ALIGNMENT), if number < EXACT_ARENAS { 0 } else { TOLERANCE });
            OwnedArena::new(&self.context, &self.ledger, pages, number, tolerance, alignment)
        })
    }

    fn arenas(&self) -> impl Iterator<Item = &OwnedArena> {
        self.arenas.iter().filter_map(OnceCell::get)
    }
}
