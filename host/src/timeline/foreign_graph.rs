//! Graphs that other libraries capture. We are never told of their replays, only of their end, by a user object of the driver's.

use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, Weak};

use super::points::Points;
use super::queue::Queue;
use super::reclaimer::Reclaimer;
use crate::driver::CaptureId;
use crate::error::{Error, Result};
use crate::primitives::Mutex;

/// It lives until the graph and all its copies have been destroyed, and their replays have finished.
#[derive(Debug, Default)]
pub struct ForeignGraph {
    kept: Mutex<Vec<Box<dyn Any + Send>>>,
}

/// Those of a device that have any work of ours.
#[derive(Default)]
pub struct ForeignGraphs(Mutex<HashMap<CaptureId, Weak<ForeignGraph>>>);

/// The driver's reference. That is dropped on a thread which may not call the driver, so it leaves the rest to the reclaimer.
struct HeldByDriver(Option<Arc<ForeignGraph>>, Reclaimer);

impl ForeignGraph {
    /// The one that the driver is capturing `queue` into. It fails if there is none, or that has been spoiled.
    pub fn of(queue: &Queue) -> Result<Arc<Self>> {
        let (context, stream) = (queue.context(), queue.raw());
        // SAFETY: the stream is alive while it is given work.
        let (id, raw) = unsafe { context.driver().capture_on(stream) }?.ok_or(Error::Capturing { stream })?;
        if let Some(graph) = context.foreign_graphs.0.lock().get(&id).and_then(Weak::upgrade) {
            return Ok(graph);
        }
        let graph = Arc::new(Self::default());
        let reference = HeldByDriver(Some(graph.clone()), context.reclaimer().clone());
        // SAFETY: the graph lives at least until its capture ends, which nobody does while giving its stream work.
        unsafe { context.driver().keep_with_graph(raw, Box::new(reference)) }?;
        let mut all = context.foreign_graphs.0.lock();
        all.retain(|_, graph| graph.strong_count() > 0);
        all.insert(id, Arc::downgrade(&graph));
        Ok(graph)
    }

    pub fn keep(&self, needed: impl Any + Send) {
        self.kept.lock().push(Box::new(needed));
    }
}

impl Drop for HeldByDriver {
    fn drop(&mut self) {
        let mut graph = self.0.take();
        self.1.after(Points::default(), move || {
            drop(graph.take());
            Ok(())
        });
    }
}
