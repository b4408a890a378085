//! Routes, each of which sends some requests to a private pool, during a graph's capture or a `use_mem_pool`.
//!
//! A capture can spread to any of PyTorch's streams unannounced, so while its route is open, none of them gets an event. From
//! 2.13, PyTorch also marks where each capture begins and ends, and that protects one which has no route.

use std::ffi::c_void;
use std::thread::{self, ThreadId};

use tidegate::__private::{ForeignCapture, QueuedWork, is_capturing};
use tidegate::{Device, RawStream};

use super::types::PoolId;
use crate::failure::{Failure, Result};
use crate::tensor::{Object, TorchStream};

/// Tells whether a request on a stream, from the calling thread, is for a pool.
#[derive(Debug)]
#[repr(C)]
pub struct Filter {
    object: Object,
    accepts: unsafe extern "C" fn(*const c_void, RawStream) -> bool,
}

pub struct Capture {
    _guard: ForeignCapture,
    stream: TorchStream,
    begun_by: ThreadId,
    /// Whether the driver has been seen capturing.
    has_started: bool,
}

impl Capture {
    /// Must come before PyTorch begins to capture `stream`, and not under the state's lock.
    pub fn announce(device: &Device, stream: TorchStream) -> Self {
        // SAFETY: a stream is alive during the call that names it.
        if !unsafe { is_capturing(device, stream.handle) } {
            // The work that free memory is behind gets its events now, so that the capture can have that memory.
            QueuedWork::on_free_memory(device).poll_over();
        }
        Self { _guard: ForeignCapture::begin(device), stream, begun_by: thread::current().id(), has_started: false }
    }

    /// One that has begun already. Unless it is of `current`, only its owner can say when it ends. Not under the state's lock.
    pub fn begun(device: &Device, current: TorchStream) -> Self {
        // SAFETY: a stream is alive during the call that names it.
        let can_ask = current.is_permanent && unsafe { is_capturing(device, current.handle) };
        let stream = TorchStream { is_permanent: can_ask, ..current };
        Self { _guard: ForeignCapture::begin(device), stream, begun_by: thread::current().id(), has_started: true }
    }

    fn has_ended(&self, device: &Device) -> bool {
        let has_started = self.has_started || self.begun_by == thread::current().id();
        // SAFETY: a permanent stream is alive.
        has_started && self.stream.is_permanent && !unsafe { is_capturing(device, self.stream.handle) }
    }
}

struct Route {
    pool: PoolId,
    /// None once its capture has been seen to have ended.
    filter: Option<Filter>,
    capture: Option<Capture>,
}

#[derive(Default)]
pub struct Routes {
    /// The latest last.
    open: Vec<Route>,
    /// The captures whose ends have yet to be marked, the latest last. Each is None once it has been seen to have ended.
    marked: Vec<Option<Capture>>,
}

impl Routes {
    pub fn begin(&mut self, device: &Device, pool: PoolId, filter: Filter, capture: Option<Capture>) -> Result<()> {
        self.close_ended(device);
        self.open.retain(|route| route.pool != pool || route.filter.is_some());
        if self.open.iter().any(|route| route.pool == pool) {
            return Err(Failure::invalid(format!("already recording to {pool:?}")));
        }
        self.open.push(Route { pool, filter: Some(filter), capture });
        Ok(())
    }

    pub fn end(&mut self, pool: PoolId) -> Result<()> {
        let place = self.open.iter().position(|route| route.pool == pool);
        self.open.remove(place.ok_or_else(|| Failure::invalid(format!("not currently recording to {pool:?}")))?);
        Ok(())
    }

    pub fn mark(&mut self, capture: Capture) {
        self.marked.push(Some(capture));
    }

    /// PyTorch does not say which capture has ended. If none is seen to have, it was the innermost.
    pub fn unmark(&mut self, device: &Device) {
        self.close_ended(device);
        let innermost = self.marked.len().checked_sub(1);
        self.marked.iter().position(Option::is_none).or(innermost).map(|place| self.marked.remove(place));
    }

    pub fn has_marked(&self) -> bool {
        !self.marked.is_empty()
    }

    /// The pool of the innermost route that accepts a request on `stream`.
    #[inline]
    pub fn pool_for(&mut self, device: &Device, stream: RawStream) -> Option<PoolId> {
        if self.open.is_empty() { None } else { self.search(device, stream) }
    }

    fn search(&mut self, device: &Device, stream: RawStream) -> Option<PoolId> {
        // SAFETY: the adapter gave the function with the object, and the stream is alive.
        let accepts = |filter: &Filter| unsafe { (filter.accepts)(filter.object.as_ptr(), stream) };
        let Some(route) = self.open.iter_mut().rfind(|route| route.filter.as_ref().is_some_and(accepts)) else {
            self.close_ended(device);
            return None;
        };
        route.capture.iter_mut().for_each(|capture| capture.has_started = true);
        Some(route.pool)
    }

    /// Closes the routes whose captures have ended. PyTorch may never end one that failed, and no stream would get an event again.
    pub fn close_ended(&mut self, device: &Device) {
        for route in &mut self.open {
            if route.capture.take_if(|capture| capture.has_ended(device)).is_some() {
                route.filter = None;
            }
        }
        self.marked.iter_mut().for_each(|marked| _ = marked.take_if(|capture| capture.has_ended(device)));
    }
}
