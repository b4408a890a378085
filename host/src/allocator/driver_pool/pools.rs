//! Allocating from driver pools, freeing to them and trimming them.

use std::sync::{Arc, Weak};

use super::frees::Frees;
use crate::allocator::allocation::Allocation;
use crate::allocator::ledger::Held;
use crate::allocator::out_of_memory::MemorySpace;
use crate::driver::{EventKind, RawPool};
use crate::error::{Error, Result};
use crate::id::DeviceAddress;
use crate::primitives::Mutex;
use crate::timeline::{Context, Mark, Points, Queue};

/// Its lock is held while the driver is asked or told which pool is current, so that the two agree.
/// Those calls never block.
#[derive(Default)]
pub struct DriverPools(Mutex<Known>);

#[derive(Default)]
struct Known {
    /// The pool that was current when last asked.
    current: Option<Arc<Pool>>,
    /// Every pool that is current or has buffers.
    all: Vec<Weak<Pool>>,
}

struct Pool {
    context: Arc<Context>,
    raw: RawPool,
    /// Set only on a pool of our own. It is enforced here, because the driver rounds it far up.
    cap: Option<usize>,
    usage: Mutex<Usage>,
}

struct Usage {
    in_buffers: usize,
    held: Held,
    frees: Frees,
}

impl Known {
    fn make_current(&mut self, space: &impl MemorySpace, raw: RawPool, cap: Option<usize>) -> Arc<Pool> {
        self.all.retain(|pool| pool.strong_count() > 0);
        let pool = self.all.iter().filter_map(Weak::upgrade).find(|pool| pool.raw == raw).unwrap_or_else(|| {
            let usage = Usage { in_buffers: 0, held: Held::nothing(space.ledger()), frees: Frees::default() };
            let pool = Arc::new(Pool { context: space.context().clone(), raw, cap, usage: Mutex::new(usage) });
            self.all.push(Arc::downgrade(&pool));
            pool
        });
        self.current.insert(pool).clone()
    }
}

impl DriverPools {
    /// `None` if the pool will not serve, for whatever reason: the caller has a fallback.
    pub fn try_allocate(
        &self,
        space: &impl MemorySpace,
        queue: &Arc<Queue>,
        bytes: usize,
    ) -> Result<Option<Allocation>> {
        if !space.context().info().driver_pools {
            return Ok(None);
        }
        match self.current(space).and_then(|pool| pool.try_allocate(space, queue, bytes)) {
            Err(error @ Error::Driver { .. }) => {
                tracing::debug!(%error, "the driver pool refused, so a plain allocation serves");
                Ok(None)
            }
            outcome => outcome,
        }
    }

    /// Makes a new pool with this cap current, or with none, the device's default pool.
    pub fn set_cap(&self, space: &impl MemorySpace, cap: Option<usize>) -> Result<()> {
        let (context, driver) = (space.context(), space.context().driver());
        if !context.info().driver_pools {
            return Err(Error::unavailable("a driver pool", format!("{} has none", context.info().id)));
        }
        self.trim()?;
        let raw = cap.map(|cap| context.with_room(|| driver.create_pool(Some(cap)))).transpose()?;
        let mut known = self.0.lock();
        // The earlier pool is destroyed only after it has stopped being current.
        let _earlier = known.current.take();
        let _new = raw.map(|raw| known.make_current(space, raw, cap));
        // SAFETY: `known` keeps the new pool alive.
        unsafe { driver.set_current_pool(raw) }
    }

    /// Returns the bytes that no longer count as held.
    pub fn trim(&self) -> Result<usize> {
        self.all().iter().map(|pool| pool.trim()).sum()
    }

    /// The frees that must finish before trimming can give everything back.
    pub fn unfinished(&self) -> Points {
        let frees = self.all().into_iter().flat_map(|pool| pool.usage.lock().frees.marks());
        frees.map(|free| free.point()).filter(|free| !free.is_over()).collect()
    }

    fn current(&self, space: &impl MemorySpace) -> Result<Arc<Pool>> {
        let mut known = self.0.lock();
        Ok(known.make_current(space, space.context().driver().current_pool()?, None))
    }

    fn all(&self) -> Vec<Arc<Pool>> {
        self.0.lock().all.iter().filter_map(Weak::upgrade).collect()
    }
}

impl Pool {
    fn try_allocate(
        self: Arc<Self>,
        space: &impl MemorySpace,
        queue: &Arc<Queue>,
        bytes: usize,
    ) -> Result<Option<Allocation>> {
        queue.refuse_driver_capture()?;
        if queue.raw() == crate::RawStream::PER_THREAD {
            return Err(crate::Error::invalid(
                "only its own thread could free a driver pool's memory on a per-thread default stream",
            ));
        }
        let Some(growth) = self.count_out(queue, bytes) else { return Ok(None) };
        // SAFETY: a pool of ours lives while `self` does, and another library's must while it is current.
        let allocate = || unsafe { self.context.driver().allocate_from_pool(self.raw, bytes, queue.raw()) };
        let outcome = space.hold(growth, allocate);
        let mut usage = self.usage.lock();
        let Ok(Some((start, held))) = outcome else {
            usage.in_buffers -= bytes;
            return outcome.map(|_| None);
        };
        usage.held.absorb(held);
        usage.frees.reuse(queue, bytes);
        drop(usage);
        let (own_queue, live) = (queue.clone(), space.ledger().count_live(bytes));
        let release = move |after| {
            self.free(own_queue, start, bytes, after);
            drop(live);
        };
        // The memory exists only from this point of the stream on.
        Ok(Some(Allocation { inherited: queue.tick().into(), ..Allocation::idle(start, release) }))
    }

    /// Counts `bytes` as out of the pool, if its cap allows, and returns how many of them are new.
    fn count_out(&self, queue: &Queue, bytes: usize) -> Option<usize> {
        let mut usage = self.usage.lock();
        usage.frees.review();
        let cached = usage.cached().saturating_sub(usage.frees.unavailable_to(queue));
        usage.in_buffers = Some(usage.in_buffers + bytes).filter(|&total| self.cap.is_none_or(|cap| total <= cap))?;
        Some(bytes.saturating_sub(cached))
    }

    /// Frees on `queue`, the allocating stream: at once if that follows every use, so that it can have the
    /// memory again, and otherwise when the uses have finished, so that it is not held up.
    fn free(self: Arc<Self>, queue: Arc<Queue>, start: DeviceAddress, bytes: usize, mut after: Points) {
        let context = self.context.clone();
        after.retain(|point| !queue.follows(point));
        let mut leaving = (!after.is_empty()).then(|| self.begin_leaving(bytes));
        let mut is_freed = false;
        context.reclaimer().soon_after(after, move || {
            let mut free_and_mark = || {
                queue.refuse_driver_capture()?;
                if !is_freed {
                    // SAFETY: every use has finished, or the stream follows it.
                    unsafe { self.context.driver().free_to_pool(start, queue.raw()) }?;
                    is_freed = true;
                    queue.tick();
                }
                queue.mark(EventKind::Plain)
            };
            // The reclaimer will try again, so a request that is short of memory should wait for it.
            let free = free_and_mark().inspect_err(|_| _ = leaving.get_or_insert_with(|| self.begin_leaving(bytes)))?;
            _ = self.forget_dropped_streams();
            let mut usage = self.usage.lock();
            usage.frees.note(free, bytes);
            match leaving.take() {
                Some(returned) => usage.held.absorb(returned),
                None => usage.in_buffers -= bytes,
            }
            Ok(())
        });
    }

    /// Counts a buffer's bytes as being with the reclaimer.
    fn begin_leaving(&self, bytes: usize) -> Held {
        let mut usage = self.usage.lock();
        usage.in_buffers -= bytes;
        usage.held.split_off(bytes).leaving()
    }

    /// `frees` must have finished, so this does not block.
    fn acknowledge(&self, frees: &[Arc<Mark>]) -> Result<()> {
        // SAFETY: a mark keeps its event.
        frees.iter().try_for_each(|free| unsafe { self.context.driver().acknowledge_frees(free.raw()) })
    }

    /// Forgets the last frees of the streams that have gone, which no later mark will cover. They stay
    /// listed until the driver has seen them, or a trim could count memory as gone that it still keeps.
    fn forget_dropped_streams(&self) -> Result<()> {
        let frees = self.usage.lock().frees.review();
        self.acknowledge(&frees).map(|()| self.usage.lock().frees.forget(&frees))
    }

    fn trim(&self) -> Result<usize> {
        let (mut frees, has_idle) = {
            let usage = self.usage.lock();
            (usage.frees.marks(), usage.cached() > usage.frees.unfinished_bytes)
        };
        frees.retain(|free| free.point().poll_over());
        if frees.is_empty() && !has_idle {
            return Ok(0);
        }
        let driver = self.context.driver();
        // Another library may have destroyed its pool since it was current.
        if self.cap.is_some() || driver.current_pool()? == self.raw {
            self.acknowledge(&frees)?;
            // SAFETY: the pool is ours or current, so it is alive.
            unsafe { driver.trim_pool(self.raw) }?;
        }
        let mut usage = self.usage.lock();
        usage.frees.forget(&frees);
        let cached = usage.cached().saturating_sub(usage.frees.unfinished_bytes);
        Ok(usage.held.split_off(cached).bytes())
    }
}

impl Usage {
    /// The bytes that the pool keeps, and no buffer has.
    fn cached(&self) -> usize {
        self.held.bytes().saturating_sub(self.in_buffers)
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if self.cap.is_some() {
            // SAFETY: the pool is ours. The driver lets frees that are still queued finish.
            _ = unsafe { self.context.driver().destroy_pool(self.raw) };
        }
    }
}
