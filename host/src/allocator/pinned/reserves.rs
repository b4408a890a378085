//! The little pinned memory that lies outside the limit, so that a copy never fails for want of room.
//!
//! A reserve that is queued behind a stalled stream stays taken. So the last ones serve only copies that can start at once,
//! and those go on a stream of the pool's own, where no other work can come before them.

use std::sync::Arc;

use super::spares::{Class, Moment, PAGE, Pinning};
use super::staging::SMALL_CHUNK;
use super::{PinnedPiece, PinnedPool};
use crate::allocator::ledger::Ledger;
use crate::allocator::waitlist::{Kind, Line};
use crate::driver::{HostCaching, Priority};
use crate::error::Result;
use crate::timeline::{Breadth, Queue};
use crate::wait::{Deadline, Signal, poll_until};

/// The kinds of reserve. Each is pinned when it is first needed, and together they come to 4 MiB.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reserve {
    /// For the first chunk on any stream, if it is this small.
    Page,
    /// For the first chunk on any stream.
    Chunk,
    /// For a thread's copy on the pool's stream.
    Blocking,
    /// For a future's.
    Awaited,
}

impl Reserve {
    const ALL: [Self; 4] = [Self::Page, Self::Chunk, Self::Blocking, Self::Awaited];

    fn bytes(self) -> usize {
        if self == Self::Page { PAGE } else { SMALL_CHUNK }
    }

    /// There are at least two, because one that has been released may be stuck in the driver's call to unpin it.
    fn count(self) -> usize {
        match self {
            Self::Page => 256,
            Self::Chunk => 8,
            Self::Blocking | Self::Awaited => 2,
        }
    }
}

/// The accounts of each kind.
pub struct Reserves([Arc<Ledger>; Reserve::ALL.len()]);

impl Reserves {
    pub fn new() -> Self {
        Self(Reserve::ALL.map(|reserve| {
            let ledger = Ledger::new();
            ledger.set_limit(Some(reserve.count() * reserve.bytes()));
            ledger
        }))
    }

    pub fn held(&self) -> usize {
        self.0.iter().map(|ledger| ledger.held()).sum()
    }

    fn ledger(&self, reserve: Reserve) -> &Arc<Ledger> {
        &self.0[reserve as usize]
    }
}

impl PinnedPool {
    /// The pool's own stream. A copy may be queued there only once all the work that it must follow has finished.
    pub(crate) fn own_queue(&self) -> Result<Arc<Queue>> {
        self.0.own_queue.get_or_try_init(|| Queue::create(&self.0.context, Priority::Normal).map(Arc::new)).cloned()
    }

    /// A reserve for a thread's copy on the pool's stream. Threads get them in the order that they came.
    pub(crate) fn reserve_for_thread(&self, deadline: Deadline) -> Result<PinnedPiece> {
        let line = Line(Kind::Pinned { bytes: SMALL_CHUNK, is_write_combined: false }, None);
        let (turnstile, signal) = (&self.0.reserves.ledger(Reserve::Blocking).turnstile, Arc::<Signal>::default());
        let place = turnstile.join(SMALL_CHUNK, Some(line), signal.clone().into());
        signal.watch(deadline, "room for staging", || Ok(()), || place.is_first_in_line().then_some(()))?;
        let mut found = None;
        poll_until(deadline, "room for staging", || {
            found = self.take_reserve(Reserve::Blocking)?;
            Ok(found.is_some())
        })?;
        Ok(found.expect("the wait ends with a piece"))
    }

    /// A reserve for a future's copy on the pool's stream, if one is idle.
    pub(crate) fn reserve_for_future(&self) -> Result<Option<PinnedPiece>> {
        self.take_reserve(Reserve::Awaited)
    }

    /// A reserve for the first chunk of `bytes` on any stream, unless they are all taken.
    pub(super) fn reserve_for_stream(&self, bytes: usize) -> Result<Option<PinnedPiece>> {
        let page = if bytes <= PAGE { self.take_reserve(Reserve::Page)? } else { None };
        page.map_or_else(|| self.take_reserve(Reserve::Chunk), |page| Ok(Some(page)))
    }

    /// None if all of this kind are taken.
    fn take_reserve(&self, reserve: Reserve) -> Result<Option<PinnedPiece>> {
        let class = Class { bytes: reserve.bytes(), caching: HostCaching::Ordinary, reserve: Some(reserve) };
        let take_idle = |breadth| {
            self.0.collect(breadth, true);
            self.0.spares.lock().take(class, true)
        };
        let pin = || match self.0.context.driver().allocate_host(class.bytes, class.caching)? {
            None => Err(self.out_of_memory(class.bytes)),
            mapping => Ok(mapping),
        };
        let pinning = match take_idle(Breadth::NARROW) {
            None => match self.0.reserves.ledger(reserve).hold(class.bytes, pin)? {
                Some((mapping, held)) => Some(Pinning { class, mapping, held }),
                None => take_idle(Breadth::ALL),
            },
            idle => idle,
        };
        let (pool, last_asked) = (self.clone(), Moment::default());
        Ok(pinning.map(|pinning| PinnedPiece { pool, pinning, live: None, in_hand: None, staged: None, last_asked }))
    }
}
