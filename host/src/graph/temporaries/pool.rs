//! The memory that graphs let later graphs share.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Weak};

use crate::allocator::Group;
use crate::buffer::Span;
use crate::id::{DeviceAddress, DeviceId};
use crate::primitives::Mutex;

/// Lets graphs share the memory of their temporaries, through [`Stream::capture_in`](crate::Stream::capture_in). Graphs
/// that do never run at once. A pool holds no memory itself: each allocation goes with the last graph that uses it.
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
pub struct GraphPool(Arc<Mutex<Shared>>);

/// A slab's size and address.
type Key = (usize, DeviceAddress);

#[derive(Default)]
struct Shared {
    slabs: BTreeMap<Key, Weak<Span>>,
    /// How many were left when those that had been freed were last taken out.
    swept: usize,
}

impl GraphPool {
    /// A pool that no graph has used yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Its slabs on `device` and in `group`, largest first. A capture takes only as many as it needs, since there may be many.
    pub(super) fn slabs(
        &self,
        device: DeviceId,
        group: Option<Arc<Group>>,
    ) -> impl Iterator<Item = Arc<Span>> + Send + use<> {
        let (pool, mut below) = (self.clone(), (usize::MAX, DeviceAddress::NULL));
        let all = std::iter::from_fn(move || {
            let slabs = &mut pool.0.lock().slabs;
            loop {
                let (&key, slab) = slabs.range(..below).next_back()?;
                below = key;
                match slab.upgrade() {
                    Some(slab) => return Some(slab),
                    None => _ = slabs.remove(&key),
                }
            }
        });
        all.filter(move |slab| is_in(slab, device, &group)).fuse()
    }

    /// Its smallest slabs on `device` and in `group` that have at least `bytes`, of the first `tries`.
    pub(super) fn fitting(
        &self,
        device: DeviceId,
        group: &Option<Arc<Group>>,
        bytes: usize,
        tries: usize,
    ) -> Vec<Arc<Span>> {
        let shared = self.0.lock();
        let slabs = shared.slabs.range((bytes, DeviceAddress::NULL)..).take(tries);
        slabs.filter_map(|(_, slab)| slab.upgrade()).filter(|slab| is_in(slab, device, group)).collect()
    }

    pub(super) fn add(&self, slab: &Arc<Span>) {
        let Shared { slabs, swept } = &mut *self.0.lock();
        if slabs.len() > 2 * *swept {
            slabs.retain(|_, slab| slab.strong_count() > 0);
            *swept = slabs.len();
        }
        slabs.insert((slab.extent.bytes, slab.extent.start), Arc::downgrade(slab));
    }
}

fn is_in(slab: &Span, device: DeviceId, group: &Option<Arc<Group>>) -> bool {
    slab.place.device == device && slab.tracker.group() == *group
}

impl fmt::Debug for GraphPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GraphPool").finish_non_exhaustive()
    }
}
