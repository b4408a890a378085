//! A device's events, pooled so that a warm program creates none.

use std::sync::Arc;

use super::gate::CaptureGate;
use crate::driver::{EventKind, OomRetry, ProcessLocal, RawEvent, SharedDriver, TrimScope};
use crate::error::Result;
use crate::primitives::QuickMutex;
use crate::wait::reactor::Reactor;

pub struct EventPool {
    pub driver: SharedDriver,
    pub oom_retry: OomRetry,
    pub reactor: Reactor,
    pub gate: CaptureGate,
    /// Idle events, by kind.
    idle: ProcessLocal<QuickMutex<[Vec<RawEvent>; 2]>>,
}

impl EventPool {
    pub fn new(driver: SharedDriver) -> Arc<Self> {
        let (oom_retry, gate, idle) = Default::default();
        Arc::new(Self { reactor: Reactor::new(driver.clone()), driver, oom_retry, gate, idle })
    }

    pub fn take(self: &Arc<Self>, kind: EventKind) -> Result<PooledEvent> {
        let idle = self.idle.lock()[kind as usize].pop();
        let raw =
            idle.map_or_else(|| self.oom_retry.retry(TrimScope::KnownIdle, || self.driver.create_event(kind)), Ok)?;
        Ok(PooledEvent { raw, kind, pool: self.clone() })
    }

    /// Destroys the idle events.
    pub fn trim(&self) {
        let idle = self.idle.get().map(|idle| std::mem::take(&mut *idle.lock())).unwrap_or_default();
        for event in idle.into_iter().flatten() {
            // SAFETY: the event was idle, and has left the pool.
            _ = unsafe { self.driver.destroy_event(event) };
        }
    }
}

impl Drop for EventPool {
    fn drop(&mut self) {
        self.trim();
    }
}

/// An event that goes back to its pool when dropped. It need not have finished by then, because a
/// stream's wait binds to the record that was current when the wait was queued.
pub struct PooledEvent {
    pub raw: RawEvent,
    pub kind: EventKind,
    pub pool: Arc<EventPool>,
}

impl Drop for PooledEvent {
    fn drop(&mut self) {
        if let Ok(idle) = self.pool.idle.get() {
            idle.lock()[self.kind as usize].push(self.raw);
        }
    }
}
