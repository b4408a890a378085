//! Where a buffer that a capture allocated is. The capture may move it until the capture has ended.

use std::fmt;
use std::sync::mpsc::Sender;

use crate::allocator::Storage;
use crate::error::Error;
use crate::id::DeviceAddress;
use crate::primitives::Ordering::SeqCst;
use crate::primitives::{AtomicBool, AtomicU64, AtomicUsize, Mutex};
use crate::timeline::Points;

/// The part of a graph that lies before the record of one of its layers, and after the record before that.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stage(pub usize);

impl Stage {
    pub const LAST: Self = Self(usize::MAX);
}

/// Tells a temporary from all the others that a capture knows of.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct TemporaryId(u64);

pub struct Temporary {
    pub id: TemporaryId,
    start: AtomicU64,
    is_disclosed: AtomicBool,
    arrives_in: AtomicUsize,
    /// Set last, after which nothing above changes.
    is_settled: AtomicBool,
    home: Mutex<Option<Box<dyn Storage>>>,
    /// Tells the capture when it has been dropped.
    farewell: Sender<TemporaryId>,
}

impl Temporary {
    pub fn new(start: DeviceAddress, farewell: Sender<TemporaryId>) -> Self {
        static MADE: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
        let (id, (is_disclosed, arrives_in, is_settled, home)) =
            (TemporaryId(MADE.fetch_add(1, SeqCst)), Default::default());
        Self { id, start: AtomicU64::new(start.get()), is_disclosed, arrives_in, is_settled, home, farewell }
    }

    /// Where it begins, and whether that is for good.
    #[cold]
    pub fn whereabouts(&self) -> (DeviceAddress, bool) {
        let is_settled = self.is_settled.load(SeqCst);
        (DeviceAddress::new(self.start.load(SeqCst)), is_settled)
    }

    /// Until `stage`, the graph may use that memory for something else.
    pub fn move_to(&self, start: DeviceAddress, stage: Stage) {
        self.start.store(start.get(), SeqCst);
        self.arrives_in.store(stage.0, SeqCst);
    }

    pub fn arrives_in(&self) -> Stage {
        Stage(self.arrives_in.load(SeqCst))
    }

    #[cold]
    pub fn note_disclosed(&self) {
        self.is_disclosed.store(true, SeqCst);
    }

    /// Whether the user has been told its address.
    pub fn is_disclosed(&self) -> bool {
        self.is_disclosed.load(SeqCst)
    }

    /// Makes it an ordinary buffer, whose memory `home` keeps.
    pub fn settle(&self, home: Box<dyn Storage>) {
        *self.home.lock() = Some(home);
        self.is_settled.store(true, SeqCst);
    }

    pub fn release(&self, after: Points) {
        let Some(home) = self.home.lock().take() else { return };
        home.release(after);
    }

    #[cold]
    pub fn refusal() -> Error {
        Error::invalid(
            "the buffer was allocated in a capture that has not finished, or that failed, so only that capture can use it",
        )
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        _ = self.farewell.send(self.id);
    }
}

impl fmt::Debug for Temporary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Temporary").field(&self.id.0).finish()
    }
}
