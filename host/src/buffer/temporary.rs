//! Where a buffer that a capture allocated is. Until the capture ends, it usually has a provisional address, with no
//! memory behind it. `graph::temporaries` gives it memory.

use std::cell::RefCell;
use std::fmt;
use std::sync::mpsc::Sender;
use std::sync::{Arc, Weak};

use super::in_graphs::{GraphId, TemporaryId};
use crate::allocator::{Group, Storage};
use crate::error::{Error, Result};
use crate::id::DeviceAddress;
use crate::primitives::Ordering::SeqCst;
use crate::primitives::{AtomicBool, AtomicU64, Mutex, per_thread};
use crate::stream::Stream;
use crate::timeline::Points;
use crate::wait::Deadline;

/// A capture, as its temporaries see it from any thread.
pub trait Placer: Send + Sync {
    fn allocate(&self, stream: &Stream, bytes: usize, deadline: Deadline) -> Result<Arc<Temporary>>;

    /// The memory group that its temporaries are in.
    fn group(&self) -> Option<Arc<Group>>;

    /// Moves a temporary to real memory. If there is none, the capture fails.
    fn disclose(&self, temporary: &Temporary);
}

per_thread! {
    static PLACER: RefCell<Option<Arc<dyn Placer>>> = const { RefCell::new(None) };
}

/// Says where the calling thread's allocations come from while it is capturing.
pub fn set_placer(placer: Option<Arc<dyn Placer>>) {
    PLACER.with(|slot| slot.replace(placer));
}

/// Whether the temporaries of the calling thread's capture are in `group`, or like it in none.
pub(super) fn are_in(group: &Option<Arc<Group>>) -> bool {
    PLACER.with(|slot| slot.borrow().as_ref().is_some_and(|placer| placer.group() == *group))
}

pub(super) fn allocate(stream: &Stream, bytes: usize, deadline: Deadline) -> Result<Arc<Temporary>> {
    PLACER.with(|slot| slot.borrow().as_ref().expect("the thread is capturing").allocate(stream, bytes, deadline))
}

pub struct Temporary {
    pub id: TemporaryId,
    pub graph: GraphId,
    pub capture: Weak<dyn Placer>,
    start: AtomicU64,
    /// Set last, after which nothing above changes.
    is_settled: AtomicBool,
    storage: Mutex<Option<Box<dyn Storage>>>,
    /// Tells the capture when it has been dropped.
    drops: Sender<TemporaryId>,
}

impl Temporary {
    pub fn new(
        id: TemporaryId,
        graph: GraphId,
        capture: Weak<dyn Placer>,
        start: DeviceAddress,
        drops: Sender<TemporaryId>,
    ) -> Self {
        let (is_settled, storage) = Default::default();
        Self { id, graph, capture, start: AtomicU64::new(start.get()), is_settled, storage, drops }
    }

    /// Where it begins, and whether that is for good.
    #[cold]
    pub fn start(&self) -> (DeviceAddress, bool) {
        let is_settled = self.is_settled.load(SeqCst);
        (DeviceAddress::new(self.start.load(SeqCst)), is_settled)
    }

    pub fn move_to(&self, start: DeviceAddress) {
        self.start.store(start.get(), SeqCst);
    }

    /// Must come before a user is told its address.
    #[cold]
    pub fn disclose(&self) {
        self.capture.upgrade().inspect(|capture| capture.disclose(self));
    }

    /// Makes it an ordinary buffer at `start`, whose memory `storage` keeps.
    pub fn settle(&self, start: DeviceAddress, storage: Box<dyn Storage>) {
        self.move_to(start);
        *self.storage.lock() = Some(storage);
        self.is_settled.store(true, SeqCst);
    }

    pub fn release(&self, after: Points) {
        let Some(storage) = self.storage.lock().take() else { return };
        storage.release(after);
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
        _ = self.drops.send(self.id);
    }
}

impl fmt::Debug for Temporary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Temporary").field(&self.id.0).finish()
    }
}
