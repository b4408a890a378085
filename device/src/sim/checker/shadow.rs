//! For each element of some memory, the accesses that a later one could race with. It takes room only where that is touched.

use smallvec::SmallVec;

use super::access::Stamp;
use super::order::Order;
use crate::operations::Scope;

const PAGE_BYTES: usize = 1024;

/// The histories of `PAGE_BYTES`, one for each `grain` of them: the least alignment of any access so far.
#[derive(Clone)]
struct Page {
    grain: usize,
    histories: Vec<History>,
}

pub struct Shadow {
    /// Where the first page begins. It is as aligned as any access.
    origin: usize,
    pages: Vec<Option<Box<Page>>>,
}

impl Shadow {
    pub fn new(start: usize, bytes: usize) -> Self {
        let origin = start - start % PAGE_BYTES;
        Self { origin, pages: vec![None; (start + bytes - origin).div_ceil(PAGE_BYTES)] }
    }

    /// For shared memory, which starts as aligned as any access to it. It keeps the room that `spare` has grown.
    pub fn reusing(spare: Option<Self>, start: usize, bytes: usize) -> Self {
        let mut pages = spare.map(|spare| spare.pages).unwrap_or_default();
        pages.resize(bytes.div_ceil(PAGE_BYTES), None);
        pages.iter_mut().flatten().flat_map(|page| &mut page.histories).for_each(History::clear);
        Self { origin: start, pages }
    }

    /// The history at `address`, and how many bytes it stands for, which is `alignment` at most.
    #[inline]
    pub fn at(&mut self, address: usize, alignment: usize) -> (&mut History, usize) {
        let (grain, offset) = (alignment.min(PAGE_BYTES), address - self.origin);
        let page = self.pages[offset / PAGE_BYTES].get_or_insert_with(|| Page::new(grain));
        if page.grain > grain {
            page.refine(grain);
        }
        (&mut page.histories[(offset % PAGE_BYTES) >> page.grain.trailing_zeros()], page.grain)
    }
}

impl Page {
    #[cold]
    fn new(grain: usize) -> Box<Self> {
        Box::new(Self { grain, histories: vec![History::default(); PAGE_BYTES / grain] })
    }

    #[cold]
    fn refine(&mut self, grain: usize) {
        let parts = std::mem::replace(&mut self.grain, grain) / grain;
        self.histories = self.histories.drain(..).flat_map(|history| std::iter::repeat_n(history, parts)).collect();
    }
}

/// How many accesses of blocks that have ended are kept, in a launch whose blocks can come after one another.
const MOST_FROM_ENDED_BLOCKS: usize = 1024;

/// What a history has had since its last plain write, so that most accesses need look at none of it.
#[derive(Clone, Copy, Default)]
struct Summary {
    is_written: bool,
    has_reads: bool,
    has_atomic_writes: bool,
    has_block_atomics: bool,
}

#[derive(Clone, Default)]
pub struct History {
    /// The last plain write, if there has been one, and then what came since.
    stamps: SmallVec<[Stamp; 1]>,
    summary: Summary,
}

impl History {
    pub fn is_written(&self) -> bool {
        self.summary.is_written
    }

    fn clear(&mut self) {
        self.stamps.clear();
        self.summary = Summary::default();
    }

    /// Notes `new`, or returns an access that it races with.
    #[inline]
    pub fn add(&mut self, new: Stamp, order: &Order) -> Result<(), Stamp> {
        let Summary { has_reads, has_atomic_writes, has_block_atomics, .. } = self.summary;
        let (scope, writes) = (new.kind.scope(), new.kind.writes());
        let needs_all = match scope {
            None => writes || has_atomic_writes,
            Some(scope) => has_block_atomics || scope == Scope::Block || has_reads && writes,
        };
        let candidates = self.stamps.iter().take(if needs_all { usize::MAX } else { 1 });
        if let Some(earlier) = candidates.rev().find(|old| old.conflicts_with(&new) && !order.orders(old, &new)) {
            return Err(*earlier);
        }

        match scope {
            None if writes => self.clear(),
            None => self.summary.has_reads = true,
            Some(scope) => {
                self.summary.has_atomic_writes |= writes;
                self.summary.has_block_atomics |= scope == Scope::Block;
            }
        }
        self.summary.is_written |= writes;
        match self.stamps.last_mut() {
            // Whatever comes after a thread's later access comes after its earlier one.
            Some(last) if (last.block, last.thread, last.kind) == (new.block, new.thread, new.kind) => *last = new,
            _ => self.push(new, order),
        }
        Ok(())
    }

    #[inline]
    fn push(&mut self, new: Stamp, order: &Order) {
        if self.stamps.len() == self.stamps.capacity() && self.stamps.len() >= 32 {
            self.compact(order);
        }
        self.stamps.push(new);
    }

    /// Keeps the latest of each kind from each source. A resident block before its barrier is one source, and so are all
    /// that have ended unless something may order them.
    #[cold]
    fn compact(&mut self, order: &Order) {
        let source = |stamp: &Stamp| match order.barrier_of(stamp.block) {
            Some(barrier) => (
                stamp.kind,
                false,
                Some(stamp.block),
                (stamp.time >= barrier || stamp.is_asynchronous()).then_some(stamp.thread),
            ),
            None if order.has_released => (stamp.kind, true, Some(stamp.block), Some(stamp.thread)),
            None => (stamp.kind, true, None, None),
        };
        let mut sources: Vec<_> = self.stamps.drain(..).map(|stamp| (source(&stamp), stamp)).collect();
        sources.sort_unstable_by_key(|(source, stamp)| (*source, std::cmp::Reverse(stamp.time)));
        sources.dedup_by_key(|(source, _)| *source);
        let mut ended = 0;
        self.stamps.extend(sources.into_iter().filter_map(|((_, has_ended, ..), stamp)| {
            ended += usize::from(has_ended);
            (!has_ended || ended <= MOST_FROM_ENDED_BLOCKS).then_some(stamp)
        }));
        self.stamps.reserve(self.stamps.len());
    }
}
