//! Stream-ordered allocation from the device's current driver pool.
//!
//! A pool keeps what is freed to it, so the ledger is charged for the most that tidegate has had out
//! of it at once, until it is trimmed.

mod frees;

use std::sync::{Arc, Weak};

use self::frees::Frees;
use super::ledger::{Held, LiveBytes};
use super::{Allocation, Allocators, Storage};
use crate::driver::{EventKind, RawPool};
use crate::error::{Error, Result};
use crate::id::DeviceAddress;
use crate::primitives::Mutex;
use crate::timeline::{Context, Mark, Points, Queue};

/// Its lock is held while the driver is asked or told which pool is current, so that the two agree.
/// Those calls never block.
#[derive(Default)]
pub struct DriverPools {
    /// The pool that was current when last asked.
    current: Option<Arc<Pool>>,
    /// Every pool that is current or has buffers.
    known: Vec<Weak<Pool>>,
}

struct Pool {
    context: Arc<Context>,
    raw: RawPool,
    /// Set only on a pool of our own. It is enforced here, because the driver rounds it far up.
    cap: Option<usize>,
    usage: Mutex<Usage>,
}

#[derive(Default)]
struct Usage {
    in_buffers: usize,
    held: Option<Held>,
    frees: Frees,
}

struct Pooled {
    pool: Arc<Pool>,
    queue: Arc<Queue>,
    start: DeviceAddress,
    bytes: usize,
    live: LiveBytes,
}

impl DriverPools {
    fn make_current(&mut self, context: &Arc<Context>, raw: RawPool, cap: Option<usize>) -> Arc<Pool> {
        self.known.retain(|pool| pool.strong_count() > 0);
        let pool = self.known.iter().filter_map(Weak::upgrade).find(|pool| pool.raw == raw).unwrap_or_else(|| {
            let pool = Arc::new(Pool { context: context.clone(), raw, cap, usage: Mutex::default() });
            self.known.push(Arc::downgrade(&pool));
            pool
        });
        self.current.insert(pool).clone()
    }

    fn all(&self) -> Vec<Arc<Pool>> {
        self.known.iter().filter_map(Weak::upgrade).collect()
    }
}

impl Allocators {
    /// `None` if the pool will not serve, for whatever reason: the caller has a fallback.
    pub(super) fn try_driver_pool(&self, queue: &Arc<Queue>, bytes: usize) -> Result<Option<Allocation>> {
        if !self.context.info().driver_pools {
            return Ok(None);
        }
        match self.current_pool().and_then(|pool| self.allocate_from(pool, queue, bytes)) {
            Err(error @ Error::Driver { .. }) => {
                tracing::debug!(%error, "the driver pool refused, so a plain allocation serves");
                Ok(None)
            }
            outcome => outcome,
        }
    }

    /// Makes a new pool with this cap current, or with none, the device's default pool.
    pub fn set_driver_pool_cap(&self, cap: Option<usize>) -> Result<()> {
        if !self.context.info().driver_pools {
            return Err(Error::unavailable("a driver pool", format!("{} has none", self.context.info().id)));
        }
        self.trim_driver_pools()?;
        let driver = self.context.driver();
        let raw = cap.map(|cap| self.context.with_room(|| driver.create_pool(Some(cap)))).transpose()?;
        let mut pools = self.pools.lock();
        // The earlier pool is destroyed only after it has stopped being current.
        let _earlier = pools.current.take();
        let _new = raw.map(|raw| pools.make_current(&self.context, raw, cap));
        // SAFETY: `pools` keeps the new pool alive.
        unsafe { driver.set_current_pool(raw) }
    }

    /// Returns the bytes that no longer count as held.
    pub(super) fn trim_driver_pools(&self) -> Result<usize> {
        let pools = self.pools.lock().all();
        pools.iter().map(|pool| pool.trim()).sum()
    }

    /// The frees that must finish before trimming can give everything back.
    pub(super) fn unfinished_pool_frees(&self) -> Points {
        let pools = self.pools.lock().all();
        let frees = pools.iter().flat_map(|pool| pool.usage.lock().frees.marks());
        frees.map(|free| free.point()).filter(|free| !free.is_over()).collect()
    }

    fn current_pool(&self) -> Result<Arc<Pool>> {
        let mut pools = self.pools.lock();
        Ok(pools.make_current(&self.context, self.context.driver().current_pool()?, None))
    }

    fn allocate_from(&self, pool: Arc<Pool>, queue: &Arc<Queue>, bytes: usize) -> Result<Option<Allocation>> {
        queue.refuse_capture()?;
        let Some(growth) = pool.claim(queue, bytes) else { return Ok(None) };
        // SAFETY: a pool of ours lives while `pool` does, and another library's must while it is current.
        let allocate = || unsafe { self.context.driver().allocate_from_pool(pool.raw, bytes, queue.raw()) };
        let outcome = self.hold(growth, allocate);
        let mut usage = pool.usage.lock();
        let Ok(Some((start, held))) = outcome else {
            usage.in_buffers -= bytes;
            return outcome.map(|_| None);
        };
        match &mut usage.held {
            Some(all) => all.absorb(held),
            none => *none = Some(held),
        }
        usage.frees.reuse(queue, bytes);
        drop(usage);
        let pooled = Pooled { pool, queue: queue.clone(), start, bytes, live: self.ledger.count_live(bytes) };
        // The memory exists only from this point of the stream on.
        Ok(Some(Allocation { start, inherited: queue.tick().into(), owner: Box::new(pooled).into() }))
    }
}

impl Pool {
    /// Counts `bytes` as out of the pool, if its cap allows, and returns how many of them are new.
    fn claim(&self, queue: &Queue, bytes: usize) -> Option<usize> {
        let mut usage = self.usage.lock();
        usage.frees.review();
        let spare = usage.spare().saturating_sub(usage.frees.out_of_reach(queue));
        usage.in_buffers = Some(usage.in_buffers + bytes).filter(|&total| self.cap.is_none_or(|cap| total <= cap))?;
        Some(bytes.saturating_sub(spare))
    }

    /// Counts a buffer's bytes as being with the janitor.
    fn begin_leaving(&self, bytes: usize) -> Option<Held> {
        let mut usage = self.usage.lock();
        usage.in_buffers -= bytes;
        usage.held.as_mut().map(|held| held.split_off(bytes).leaving())
    }

    /// `frees` must have finished, so this does not block.
    fn acknowledge(&self, frees: &[Arc<Mark>]) -> Result<()> {
        // SAFETY: a mark keeps its event.
        frees.iter().try_for_each(|free| unsafe { self.context.driver().acknowledge_frees(free.raw()) })
    }

    /// Forgets the last frees of the streams that have gone, which no later mark will cover. They stay
    /// listed until the driver has seen them, or a trim could count memory as gone that it still keeps.
    fn retire_orphans(&self) -> Result<()> {
        let orphans = self.usage.lock().frees.review();
        self.acknowledge(&orphans).map(|()| self.usage.lock().frees.forget(&orphans))
    }

    fn trim(&self) -> Result<usize> {
        let (mut frees, has_idle) = {
            let usage = self.usage.lock();
            (usage.frees.marks(), usage.spare() > usage.frees.withheld())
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
        let spare = usage.spare().saturating_sub(usage.frees.withheld());
        Ok(usage.held.as_mut().map_or(0, |held| held.split_off(spare).bytes()))
    }
}

impl Usage {
    fn spare(&self) -> usize {
        self.held.as_ref().map_or(0, Held::bytes).saturating_sub(self.in_buffers)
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

impl Storage for Pooled {
    /// Frees on the allocating stream: at once if that follows every use, so that it can have the
    /// memory again, and otherwise when the uses have finished, so that it is not held up.
    fn release(self: Box<Self>, mut after: Points) {
        let Self { pool, queue, start, bytes, live: _until_it_has_left } = *self;
        let context = pool.context.clone();
        if !context.process().is_current() {
            return std::mem::forget(pool);
        }
        after.retain(|point| !queue.follows(point));
        let mut leaving = if after.is_empty() { None } else { pool.begin_leaving(bytes) };
        let mut is_freed = false;
        context.janitor().soon_after(after, move || {
            let mut free_and_mark = || {
                queue.refuse_capture()?;
                if !is_freed {
                    // SAFETY: every use has finished, or the stream follows it.
                    unsafe { pool.context.driver().free_to_pool(start, queue.raw()) }?;
                    is_freed = true;
                    queue.tick();
                }
                queue.mark(EventKind::Plain)
            };
            // The janitor will try again, so a request that is short of memory should wait for it.
            let free =
                free_and_mark().inspect_err(|_| leaving = leaving.take().or_else(|| pool.begin_leaving(bytes)))?;
            _ = pool.retire_orphans();
            let mut usage = pool.usage.lock();
            usage.frees.note(free, bytes);
            match (leaving.take(), &mut usage.held) {
                (Some(returned), Some(held)) => held.absorb(returned),
                _ => usage.in_buffers -= bytes,
            }
            Ok(())
        });
    }
}
