//! The memory of the buffers that a capture allocates.
//!
//! Whether a dropped buffer's memory can serve a new one depends on the node that will write it, which an allocation
//! does not know. So a new buffer is given fresh memory, which is what can fail, and it moves at its first use if that
//! node already follows the last use of a free stretch. The fresh memory then goes back untouched.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Weak};
use std::time::Duration;

use rangemap::RangeSet;

use crate::allocator::{ALIGNMENT, FreeRuns, Source, Storage};
use crate::driver::{Access, Extent};
use crate::error::{Error, Result};
use crate::id::DeviceAddress;
use crate::memory::replays::{Replays, Tie};
use crate::memory::span::Span;
use crate::memory::temporary::{Stage, Temporary, TemporaryId};
use crate::primitives::Mutex;
use crate::stream::Stream;
use crate::timeline::Points;
use crate::wait::Deadline;

/// Lets graphs share the memory of their temporaries, through [`Stream::capture_in`]. Graphs that do never run at once.
/// A pool holds no memory itself: each allocation goes with the last graph that uses it.
///
/// ```
/// let stream = tidegate::Device::simulated()?.stream()?;
/// let pool = tidegate::GraphPool::new();
/// let capture = |len| stream.capture_in(&pool, |stream| stream.alloc_zeroed::<u8>(len).map(drop));
/// let _graphs = [capture(4096)?, capture(2048)?, capture(1024)?];
/// assert_eq!(stream.device().memory_stats().live_bytes, 4096);
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct GraphPool(Arc<Mutex<Vec<Weak<Span>>>>);

impl GraphPool {
    /// A pool that no graph has used yet.
    pub fn new() -> Self {
        Self::default()
    }
}

impl fmt::Debug for GraphPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GraphPool").finish_non_exhaustive()
    }
}

pub struct Temporaries {
    graph: Arc<Replays>,
    pool: GraphPool,
    /// By first address.
    pieces: BTreeMap<DeviceAddress, Piece>,
    /// Each run is of one piece, which its kind names.
    free: FreeRuns<DeviceAddress>,
    live: BTreeMap<TemporaryId, (Weak<Temporary>, Site)>,
    farewells: (Sender<TemporaryId>, Receiver<TemporaryId>),
}

/// An allocation that temporaries lie in.
struct Piece {
    span: Arc<Span>,
    /// Whether an earlier graph made it.
    is_shared: bool,
    is_used: bool,
}

enum Site {
    /// No node has used it.
    Fresh(Span),
    Placed(Extent),
}

/// A buffer that outlives the capture.
pub struct Survivor {
    temporary: Arc<Temporary>,
    home: Arc<Span>,
    /// Where the nodes left it, if that is not its home.
    left_at: Option<Extent>,
}

impl Temporaries {
    pub fn new(stream: &Stream, graph: &Arc<Replays>, pool: &GraphPool) -> Self {
        let shared: Vec<_> = pool.0.lock().iter().filter_map(Weak::upgrade).collect();
        let mut free = FreeRuns::default();
        let pieces = shared.into_iter().filter(|span| span.place.device == stream.device().id()).map(|span| {
            free.insert(span.extent, span.extent.start);
            (span.extent.start, Piece { span, is_shared: true, is_used: false })
        });
        let (graph, pool, pieces) = (graph.clone(), pool.clone(), pieces.collect());
        Self { graph, pool, pieces, free, live: BTreeMap::new(), farewells: mpsc::channel() }
    }

    pub fn allocate(&mut self, stream: &Stream, bytes: usize, deadline: Deadline) -> Result<Arc<Temporary>> {
        self.collect();
        let bytes = bytes.next_multiple_of(ALIGNMENT).min(isize::MAX as usize);
        let fresh = |deadline| Span::allocate(stream, bytes, Source::Caching, deadline).map(Site::Fresh);
        // With no room for more, an edge that is not a true dependency is better than a refusal.
        let site = match self.best_fit(bytes, |_| Vec::new()) {
            None => fresh(deadline)?,
            Some(stretch) => match fresh(Deadline::after(Duration::ZERO)) {
                Err(Error::OutOfMemory { .. }) => self.occupy(stretch),
                outcome => outcome?,
            },
        };
        let temporary = Arc::new(Temporary::new(site.extent().start, self.farewells.0.clone()));
        self.live.insert(temporary.id, (Arc::downgrade(&temporary), site));
        Ok(temporary)
    }

    /// Its size, if no node has used it yet. It fails for another capture's.
    pub fn fresh_bytes(&self, temporary: &Temporary) -> Result<Option<usize>> {
        let (_, site) = self.live.get(&temporary.id).ok_or_else(Temporary::refusal)?;
        Ok(matches!(site, Site::Fresh(_)).then(|| site.extent().bytes))
    }

    /// The smallest free stretch of at least `bytes`, leaving out what `busy` gives for each.
    pub fn best_fit(&mut self, bytes: usize, busy: impl Fn(Extent) -> Vec<Extent>) -> Option<Extent> {
        self.collect();
        let usable = self.free.rising_from(bytes).flat_map(|(run, _)| {
            let busy: RangeSet<_> = busy(run).into_iter().map(|busy| busy.aligned_out(ALIGNMENT).addresses()).collect();
            busy.gaps(&run.addresses()).map(|gap| Extent::between(gap.start, gap.end)).collect::<Vec<_>>()
        });
        usable.filter(|run| run.bytes >= bytes).min_by_key(|run| run.bytes).map(|run| Extent { bytes, ..run })
    }

    /// Fixes a fresh temporary's place: in `stretch`, or else where it is.
    pub fn place(&mut self, temporary: &Temporary, stretch: Option<Extent>, stage: Stage) {
        let Some((weak, Site::Fresh(span))) = self.live.remove(&temporary.id) else { unreachable!("it is fresh") };
        let stretch = stretch.unwrap_or_else(|| self.add_piece(span).extent);
        let site = self.occupy(stretch);
        temporary.move_to(stretch.start, stage);
        self.live.insert(temporary.id, (weak, site));
    }

    /// Gives each buffer that is still alive an allocation of its own, so that it neither keeps a larger one nor is
    /// written by another graph.
    pub fn rehouse_survivors(&mut self, stream: &Stream) -> Result<Vec<Survivor>> {
        let live = std::mem::take(&mut self.live).into_values();
        let alive = live.filter_map(|(temporary, site)| Some((temporary.upgrade()?, site)));
        let survivors = alive.map(|(temporary, site)| {
            let (home, left_at) = match site {
                Site::Fresh(span) => (self.add_piece(span), None),
                Site::Placed(extent) => match self.piece_of(extent) {
                    piece if !piece.is_shared && piece.span.extent == extent => (piece.span.clone(), None),
                    _ => (
                        self.add_piece(Span::allocate(stream, extent.bytes, Source::Caching, Deadline::Never)?),
                        Some(extent),
                    ),
                },
            };
            self.occupy(home.extent);
            self.pieces.remove(&home.extent.start);
            Ok(Survivor { temporary, home, left_at })
        });
        survivors.collect()
    }

    /// Lets later graphs use the memory that this one made for its temporaries.
    pub fn share(&self) {
        let mut shared = self.pool.0.lock();
        shared.retain(|span| span.strong_count() > 0);
        shared.extend(self.pieces.values().filter(|piece| !piece.is_shared).map(|piece| Arc::downgrade(&piece.span)));
    }

    fn collect(&mut self) {
        while let Ok(id) = self.farewells.1.try_recv() {
            if let Some((_, Site::Placed(extent))) = self.live.remove(&id) {
                let piece = self.piece_of(extent).span.extent.start;
                self.free.insert(extent, piece);
            }
        }
    }

    fn add_piece(&mut self, span: Span) -> Arc<Span> {
        self.graph.inherit(&span.tracker.before(Access::Write));
        let span = Arc::new(span);
        self.pieces.insert(span.extent.start, Piece { span: span.clone(), is_shared: false, is_used: false });
        span
    }

    fn piece_of(&mut self, extent: Extent) -> &mut Piece {
        self.pieces.range_mut(..=extent.start).next_back().expect("a temporary lies in a piece").1
    }

    fn occupy(&mut self, stretch: Extent) -> Site {
        self.free.remove(stretch);
        let (graph, piece) = (self.graph.clone(), self.piece_of(stretch));
        if !std::mem::replace(&mut piece.is_used, true) {
            // So it follows, and takes turns with, the other graphs that use the piece.
            piece.span.region().tracker.tie(Tie::new(&graph, Some(Access::Write), Stage::default()));
            graph.keep(piece.span.clone());
        }
        Site::Placed(stretch)
    }
}

impl Site {
    fn extent(&self) -> Extent {
        match self {
            Self::Fresh(span) => span.extent,
            Self::Placed(extent) => *extent,
        }
    }
}

impl Survivor {
    /// The copy that takes it home, if it needs one.
    pub fn journey(&self) -> Option<[Extent; 2]> {
        self.left_at.map(|from| [from, self.home.extent])
    }

    pub fn settle(self) {
        if self.left_at.is_some() {
            self.temporary.move_to(self.home.extent.start, Stage::LAST);
        }
        self.temporary.settle(Box::new(Home(self.home)));
    }
}

struct Home(Arc<Span>);

impl Storage for Home {
    fn release(self: Box<Self>, after: Points) {
        self.0.tracker.withhold(&after);
    }
}
