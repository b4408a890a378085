//! The memory that graphs let later graphs share.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Weak};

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

/// A piece's size and address.
type Key = (usize, DeviceAddress);

#[derive(Default)]
struct Shared {
    pieces: BTreeMap<Key, Weak<Span>>,
    /// How many were left when those that had been freed were last taken out.
    swept: usize,
}

impl GraphPool {
    /// A pool that no graph has used yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Its pieces on `device`, largest first. A capture takes only as many as it needs, since there may be many.
    pub(super) fn pieces(&self, device: DeviceId) -> impl Iterator<Item = Arc<Span>> + Send + use<> {
        let (pool, mut below) = (self.clone(), (usize::MAX, DeviceAddress::NULL));
        let all = std::iter::from_fn(move || {
            let pieces = &mut pool.0.lock().pieces;
            loop {
                let (&key, piece) = pieces.range(..below).next_back()?;
                below = key;
                match piece.upgrade() {
                    Some(piece) => return Some(piece),
                    None => _ = pieces.remove(&key),
                }
            }
        });
        all.filter(move |piece| piece.place.device == device).fuse()
    }

    /// Its smallest pieces on `device` that have at least `bytes`, of the first `tries`.
    pub(super) fn fitting(&self, device: DeviceId, bytes: usize, tries: usize) -> Vec<Arc<Span>> {
        let shared = self.0.lock();
        let pieces = shared.pieces.range((bytes, DeviceAddress::NULL)..).take(tries);
        pieces.filter_map(|(_, piece)| piece.upgrade()).filter(|piece| piece.place.device == device).collect()
    }

    pub(super) fn add(&self, piece: &Arc<Span>) {
        let Shared { pieces, swept } = &mut *self.0.lock();
        if pieces.len() > 2 * *swept {
            pieces.retain(|_, piece| piece.strong_count() > 0);
            *swept = pieces.len();
        }
        pieces.insert((piece.extent.bytes, piece.extent.start), Arc::downgrade(piece));
    }
}

impl fmt::Debug for GraphPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GraphPool").finish_non_exhaustive()
    }
}
