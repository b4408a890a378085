//! The pool of pinned host memory. Pinning takes milliseconds, and unpinning waits for the device.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::Storage;
use crate::context::Context;
use crate::driver::{HostCaching, HostMapping};
use crate::error::{Error, Result};
use crate::primitives::Mutex;
use crate::size::{GIB, KIB, MIB};
use crate::timeline::Points;
use crate::wait::{Deadline, poll_until};

const PAGE: usize = 4 * KIB;

/// How long a request that the driver refused waits for the kept pieces to be unpinned.
const EVICTION_WAIT: Duration = Duration::from_secs(5);

/// A device's pool of pinned host memory, from [`Device::pinned_pool`](crate::Device::pinned_pool).
///
/// Sizes are rounded up by at most a page or an eighth, so that buffers of similar sizes share
/// memory. A dropped buffer is kept, and handed out again only when the GPU has finished with it.
///
/// ```
/// let device = tidegate::Device::simulated()?;
/// drop(device.alloc_pinned::<f32>(1000)?);
/// assert_eq!(device.pinned_pool().release(), 4096);
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone)]
pub struct PinnedPool(Arc<Shared>);

/// A pinned pool's bytes, and its caps.
///
/// ```
/// let device = tidegate::Device::simulated()?;
/// let _buffer = device.alloc_pinned::<u8>(5000)?;
/// assert_eq!(device.pinned_pool().stats().in_use_bytes, 8192);
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PinnedStats {
    /// Pinned for buffers that have not been dropped.
    pub in_use_bytes: usize,
    /// Pinned, and kept for later buffers.
    pub kept_bytes: usize,
    /// The largest buffer that is kept: 128 MiB unless it has been set.
    pub buffer_cap_bytes: usize,
    /// The most that is kept in all: 1 GiB unless it has been set.
    pub total_cap_bytes: usize,
}

struct Shared {
    context: Arc<Context>,
    state: Mutex<State>,
}

struct State {
    stats: PinnedStats,
    /// Each with the work that may still use it, oldest first.
    kept: HashMap<Class, Vec<(HostMapping, Points)>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Class {
    bytes: usize,
    caching: HostCaching,
}

/// Memory out of the pool.
pub struct PinnedPiece {
    pool: PinnedPool,
    class: Class,
    pub mapping: HostMapping,
}

impl PinnedPool {
    pub(crate) fn new(context: &Arc<Context>) -> Self {
        let stats = PinnedStats { in_use_bytes: 0, kept_bytes: 0, buffer_cap_bytes: 128 * MIB, total_cap_bytes: GIB };
        Self(Arc::new(Shared { context: context.clone(), state: Mutex::new(State { stats, kept: HashMap::new() }) }))
    }

    /// The pool's bytes and caps.
    pub fn stats(&self) -> PinnedStats {
        self.0.state.lock().stats
    }

    /// Sets the largest buffer that is kept. A larger one is pinned to the page, and unpinned when dropped.
    pub fn set_buffer_cap(&self, bytes: usize) {
        self.0.state.lock().stats.buffer_cap_bytes = bytes;
        self.0.evict(|class, stats| class.bytes > stats.buffer_cap_bytes);
    }

    /// Sets the most that is kept in all. It does not limit the buffers in use.
    pub fn set_total_cap(&self, bytes: usize) {
        self.0.state.lock().stats.total_cap_bytes = bytes;
        self.0.evict(|_, stats| stats.kept_bytes > stats.total_cap_bytes);
    }

    /// Frees everything that is kept, and returns its bytes. This does not wait: the memory is unpinned
    /// in the background, and [`Device::synchronize`](crate::Device::synchronize) waits for that.
    pub fn release(&self) -> usize {
        self.0.evict(|_, _| true)
    }

    /// At least `bytes`, which is not zero, of memory that no work uses.
    pub(crate) fn take(&self, bytes: usize, caching: HostCaching) -> Result<PinnedPiece> {
        self.0.context.process().check()?;
        let mut state = self.0.state.lock();
        let class = Class { bytes: rounded(bytes, state.stats.buffer_cap_bytes), caching };
        let known_idle = state.take_idle(class);
        drop(state);
        let mapping = match known_idle {
            Some(mapping) => mapping,
            None => self.0.take_slowly(class)?.ok_or_else(|| self.out_of_memory(bytes))?,
        };
        Ok(PinnedPiece { pool: self.clone(), class, mapping })
    }

    pub(crate) fn out_of_memory(&self, requested: usize) -> Error {
        let stats = self.stats();
        Error::OutOfPinnedMemory { requested_bytes: requested, pinned_bytes: stats.in_use_bytes + stats.kept_bytes }
    }
}

impl fmt::Debug for PinnedPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PinnedPool").field(&self.stats()).finish()
    }
}

/// Eight classes to each power of two, none finer than a page, and none past the cap.
fn rounded(bytes: usize, cap: usize) -> usize {
    let whole_pages = bytes.next_multiple_of(PAGE);
    let step = PAGE.max((1 << bytes.ilog2()) / 8);
    bytes.next_multiple_of(step).min(cap / PAGE * PAGE).max(whole_pages)
}

impl State {
    fn take_idle(&mut self, class: Class) -> Option<HostMapping> {
        let kept = self.kept.get_mut(&class)?;
        let (mapping, _) = kept.remove(kept.iter().rposition(|(_, after)| after.are_finished())?);
        self.stats.kept_bytes -= class.bytes;
        self.stats.in_use_bytes += class.bytes;
        Some(mapping)
    }
}

impl Shared {
    fn take_slowly(&self, class: Class) -> Result<Option<HostMapping>> {
        let busy: Points =
            self.state.lock().kept.get(&class).into_iter().flatten().flat_map(|(_, after)| after.iter()).collect();
        busy.refresh();
        if let Some(mapping) = self.state.lock().take_idle(class) {
            return Ok(Some(mapping));
        }
        let pin = || self.context.driver().allocate_host(class.bytes, class.caching);
        let mut mapping = pin()?;
        if mapping.is_none() && class.bytes <= self.state.lock().stats.kept_bytes {
            self.evict(|_, _| true);
            let (janitor, deadline) = (self.context.janitor(), Deadline::after(EVICTION_WAIT));
            let receipt = janitor.receipt();
            _ = poll_until(deadline, "memory to be unpinned", || Ok(janitor.has_finished(receipt)));
            mapping = pin()?;
        }
        Ok(mapping.inspect(|_| self.state.lock().stats.in_use_bytes += class.bytes))
    }

    /// Unpins the kept pieces that are `unwanted`, and returns their bytes.
    fn evict(&self, unwanted: impl Fn(Class, &PinnedStats) -> bool) -> usize {
        let mut evicted = Vec::new();
        let mut state = self.state.lock();
        let State { stats, kept } = &mut *state;
        let before = stats.kept_bytes;
        for (&class, pieces) in kept {
            while let Some(piece) = pieces.pop_if(|_| unwanted(class, stats)) {
                stats.kept_bytes -= class.bytes;
                evicted.push(piece);
            }
        }
        let bytes = before - stats.kept_bytes;
        drop(state);
        evicted.into_iter().for_each(|(mapping, after)| self.unpin(mapping, after));
        bytes
    }

    fn unpin(&self, mapping: HostMapping, after: Points) {
        let driver = self.context.driver().clone();
        // SAFETY: the piece has left the pool, has no buffer, and `after` is all the work on it.
        self.context.janitor().after(after, move || unsafe { driver.free_host(mapping.host) });
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.context.process().is_current() {
            self.evict(|_, _| true);
        }
    }
}

impl PinnedPiece {
    pub fn bytes(&self) -> usize {
        self.class.bytes
    }
}

impl Storage for PinnedPiece {
    fn release(self: Box<Self>, after: Points) {
        let Self { pool: PinnedPool(shared), class, mapping } = *self;
        if !shared.context.process().is_current() {
            return;
        }
        let mut state = shared.state.lock();
        let stats = &mut state.stats;
        stats.in_use_bytes -= class.bytes;
        if class.bytes <= stats.buffer_cap_bytes && stats.kept_bytes + class.bytes <= stats.total_cap_bytes {
            stats.kept_bytes += class.bytes;
            state.kept.entry(class).or_default().push((mapping, after));
        } else {
            drop(state);
            shared.unpin(mapping, after);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_class_wastes_at_most_a_page_or_an_eighth() {
        for bytes in (1..200 * MIB).step_by(4093) {
            let class = rounded(bytes, 128 * MIB);
            let allowed = if bytes > 128 * MIB { PAGE } else { PAGE.max(bytes / 8) };
            assert!((bytes..=bytes + allowed).contains(&class), "{bytes} became {class}");
        }
    }
}
