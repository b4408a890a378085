//! Which requests go to a private pool, and for how long PyTorch is capturing.

use std::ffi::c_void;
use std::thread::{self, ThreadId};

use tidegate::__private::{Hush, Insides};
use tidegate::{Device, RawStream};

use super::types::{Object, PoolId, StreamName};
use crate::failure::{Failure, Result};

/// Tells whether a request on a stream, from the calling thread, is for a pool.
#[derive(Debug)]
#[repr(C)]
pub struct Filter {
    object: Object,
    accepts: unsafe extern "C" fn(*const c_void, RawStream) -> bool,
}

pub struct Capture {
    _hush: Hush,
    stream: StreamName,
    begun_by: ThreadId,
    /// Whether the driver has been seen capturing.
    has_started: bool,
}

impl Capture {
    /// Must come before PyTorch begins to capture `stream`, and not under the books' lock.
    pub fn announce(device: &Device, stream: StreamName) -> Self {
        // SAFETY: a stream is alive during the call that names it.
        if !unsafe { Insides(device).is_capturing(stream.handle) } {
            // The work that free memory is behind gets its events now, so that the capture can have that memory.
            Insides(device).pending_work().poll_over();
        }
        Self { _hush: Insides(device).hush(), stream, begun_by: thread::current().id(), has_started: false }
    }

    fn has_ended(&self, device: &Device) -> bool {
        let has_started = self.has_started || self.begun_by == thread::current().id();
        // SAFETY: a lasting stream is alive.
        has_started && self.stream.is_lasting && !unsafe { Insides(device).is_capturing(self.stream.handle) }
    }
}

struct Route {
    pool: PoolId,
    /// None once its capture has been seen to have ended.
    filter: Option<Filter>,
    capture: Option<Capture>,
}

/// The latest last.
#[derive(Default)]
pub struct Routes(Vec<Route>);

impl Routes {
    pub fn begin(&mut self, device: &Device, pool: PoolId, filter: Filter, capture: Option<Capture>) -> Result<()> {
        self.notice_ends(device);
        self.0.retain(|route| route.pool != pool || route.filter.is_some());
        if self.0.iter().any(|route| route.pool == pool) {
            return Err(Failure::invalid(format!("already recording to {pool:?}")));
        }
        self.0.push(Route { pool, filter: Some(filter), capture });
        Ok(())
    }

    pub fn end(&mut self, pool: PoolId) -> Result<()> {
        let place = self.0.iter().position(|route| route.pool == pool);
        self.0.remove(place.ok_or_else(|| Failure::invalid(format!("not currently recording to {pool:?}")))?);
        Ok(())
    }

    /// The pool of the innermost route that accepts a request on `stream`.
    #[inline]
    pub fn pool_for(&mut self, device: &Device, stream: RawStream) -> Option<PoolId> {
        if self.0.is_empty() { None } else { self.search(device, stream) }
    }

    fn search(&mut self, device: &Device, stream: RawStream) -> Option<PoolId> {
        // SAFETY: the adapter gave the function with the object, and the stream is alive.
        let accepts = |filter: &Filter| unsafe { (filter.accepts)(filter.object.as_ptr(), stream) };
        let Some(route) = self.0.iter_mut().rfind(|route| route.filter.as_ref().is_some_and(accepts)) else {
            self.notice_ends(device);
            return None;
        };
        route.capture.iter_mut().for_each(|capture| capture.has_started = true);
        Some(route.pool)
    }

    /// When a capture fails, PyTorch never ends its route. No stream would get an event again.
    pub fn notice_ends(&mut self, device: &Device) {
        for route in &mut self.0 {
            if route.capture.take_if(|capture| capture.has_ended(device)).is_some() {
                route.filter = None;
            }
        }
    }
}
